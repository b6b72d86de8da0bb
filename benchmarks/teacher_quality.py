"""A small backbone that learns from a teacher, beside other ways to adapt it, in equal time.

    python benchmarks/teacher_quality.py --train_dir eurosat/train --test_dir eurosat/test \\
        --output_dir runs/teacher --minutes 8

Ours takes its config's steps, and the teacher's pass is on its clock. Shots and voters are
training images, whose labels no run sees.
"""

import itertools
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from equal_time import ROOT, Contest, Job, Row, compare, script_words, write_log
from safetensors.torch import save_file
from sklearn.preprocessing import normalize

from byolkit.core.errors import plain_errors
from byolkit.core.manifests import write_manifest
from byolkit.core.options import option, parse_options
from byolkit.core.runs.hardware import keep_freed_memory
from byolkit.metrics.labelled import vote
from byolkit.vision.backbones import USUAL, load_backbone_weights
from byolkit.vision.embedding import ImageEncoder, image_inputs
from byolkit.vision.labelled import image_labels

_DRAWS = 20
_SCRIPT = ROOT / "scripts/pretrain_image_byol.py"


@dataclass(frozen=True)
class Options(Contest):
    """The data."""

    train_dir: Path = option(..., "Images in a folder for each class.")
    test_dir: Path = option(..., "Likewise.")
    recipe: Path = option(ROOT / "configs/image_adapt.yaml", "Ours. It names start and teacher.")


def score(options: Options, model: str | Path, **size: Any) -> dict[str, float]:
    encoder = ImageEncoder(str(model), **size)
    began, sides = time.monotonic(), []
    for folder in (options.train_dir, options.test_dir):
        rows = image_labels(str(folder), None)
        inputs = image_inputs((row.content for row in rows), encoder.settings)
        batches = (list(itertools.islice(inputs, 32)) for _ in range(0, len(rows), 32))
        vectors = torch.cat([encoder.embed([one.content for one in batch]) for batch in batches])
        labels = np.unique([row.label for row in rows], return_inverse=True)[1]
        sides.append((normalize(vectors.numpy()), labels))
    (known, classes), (asked, truth) = sides
    rate = (len(known) + len(asked)) / (time.monotonic() - began)
    rng, figures = np.random.default_rng(0), {}
    for shots in (1, 5):
        draws = (
            [
                known[rng.choice(np.flatnonzero(classes == c), shots, False)].mean(0)
                for c in set(classes)
            ]
            for _ in range(_DRAWS)
        )
        figures[f"{shots}-shot"] = np.mean(
            [(asked @ normalize(m).T).argmax(1) == truth for m in draws]
        )
    figures["kNN"] = (vote(known, classes, asked) == truth).mean()
    return {name: float(value) for name, value in figures.items()} | {"images a second": rate}


def train_script(options: Options, settings: dict[str, Any], job: Job) -> None:
    flags = settings | job.flags | {"train_dir": options.train_dir, "max_eval_samples": 128}
    flags |= {
        "max_probe_samples": 100,
        "baseline": "same",  # the rows are scored afterwards
        "eval_steps": job.steps,
        "cache_dir": options.output_dir / "cache",
    }
    job.folder.parent.mkdir(parents=True, exist_ok=True)
    with job.folder.with_suffix(".log").open("a") as log:
        subprocess.run([sys.executable, _SCRIPT, *script_words(**flags)], stdout=log, check=True)


def train_further(options: Options, job: Job) -> None:
    """A second run, from the model of ours."""
    settings = {
        "init_from": job.folder_of("ours") / "model",
        "num_neighbors": 30,
        "learning_rate": 6e-4,
    }
    train_script(options, settings | {"per_device_train_batch_size": 64}, job)


def seconds_of_the_pass(options: Options, folder: Path) -> float:
    """The teacher runs once for all rows, and counts for each."""
    logs = "".join(path.read_text() for path in options.output_dir.rglob("*.log"))
    return float(re.findall(r"The teacher .*\nThat took (\d+) s", logs)[0])


def train_lightly(options: Options, recipe: dict[str, Any], job: Job) -> None:
    """With its own views and BatchNorm, and the gentle rates of our plain BYOL."""
    from lightly_peer import Learner, view_batches

    torch.manual_seed(job.seed)
    learner = Learner("resnet18", recipe["image_size"], 1024, 256)
    for backbone in (learner.backbone, learner.target[0]):
        load_backbone_weights(backbone, recipe["init_from"], "resnet18")
    heads = [*learner.online[1].parameters(), *learner.predictor.parameters()]
    groups: Any = [{"params": learner.backbone.parameters(), "lr": 3e-5}, {"params": heads}]
    optimizer, log = torch.optim.AdamW(groups, 1e-3, fused=True), []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, job.steps)
    batches = view_batches(options.train_dir, recipe["image_size"], [{}, {}], 64)
    for step in range(1, job.steps + 1):
        began = time.monotonic()
        learner.step(next(batches), optimizer, decay=0.99)
        schedule.step()
        log.append({"step": step, "step_seconds": time.monotonic() - began})
    write_log(job.folder, log)
    (folder := job.folder / "model").mkdir()
    weights = {name: value.contiguous() for name, value in learner.backbone.state_dict().items()}
    save_file(weights, folder / "model.safetensors")
    write_manifest(folder, "image", **USUAL | {"image_size": recipe["image_size"]})


def main(options: Options) -> None:
    keep_freed_memory()  # as the scripts do
    recipe = yaml.safe_load(options.recipe.read_text())
    start = {name: recipe[name] for name in ("init_from", "image_size")}
    teacher = {"init_from": recipe["teacher"], "image_size": recipe["teacher_image_size"]}
    random = {"init_from": "none", "arch": "resnet18", "image_size": recipe["image_size"]}
    ours = partial(train_script, options)
    trained = partial(Row, lambda folder: score(options, folder / "model"))
    taught = partial(
        trained, steps=recipe["max_steps"], set_up_seconds=partial(seconds_of_the_pass, options)
    )
    rows = {
        "untouched": Row(lambda _: score(options, start["init_from"])),
        "untouched-small": Row(
            lambda _: score(options, start["init_from"], image_size=start["image_size"])
        ),
        "teacher": Row(
            lambda _: score(options, teacher["init_from"], image_size=teacher["image_size"])
        ),
        "ours": taught(partial(ours, {"config": options.recipe})),
        "smoothed": taught(partial(ours, {"config": options.recipe, "teacher_smoothing": 20})),
        "then-neighbours": trained(partial(train_further, options), steps=150),
        "neighbours": trained(
            partial(ours, start | {"num_neighbors": 10, "per_device_train_batch_size": 64})
        ),
        "two-views": trained(partial(ours, start)),
        "lightly": trained(partial(train_lightly, options, recipe)),
        "random-taught": taught(partial(ours, {"config": options.recipe, **random})),
        "random-alone": trained(
            partial(ours, {"config": ROOT / "configs/image_cpu.yaml", **random})
        ),
        "teacher-adapted": trained(
            partial(ours, {"config": options.recipe, **teacher}), trial_steps=5
        ),
    }
    compare(rows, options, {})


if __name__ == "__main__":
    with plain_errors():
        main(parse_options(Options, description=__doc__))
