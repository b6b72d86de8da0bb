"""An image recipe beside other ways to spend the same time, on frozen features of test images.

    python benchmarks/image_quality.py --train_dir eurosat/train --test_dir eurosat/test \\
        --output_dir runs/teacher --minutes 8
    python benchmarks/image_quality.py --train_dir cifar10/train --test_dir cifar10/test \\
        --recipe configs/image_cpu.yaml --output_dir runs/cifar --minutes 23

A recipe with a teacher takes its own number of steps, and the teacher's pass is on its clock. The
shots, the voters and the probe's examples are training images, whose labels no run trains on.
lightly installs from benchmarks/requirements.txt.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import yaml
from equal_time import ROOT, Contest, Job, Row, compare, run_script, sample, write_log
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import normalize

from byolkit.core.errors import plain_errors
from byolkit.core.options import option, parse_options
from byolkit.core.runs.hardware import keep_freed_memory
from byolkit.formats.manifests import write_manifest
from byolkit.jobs.image.probes import knn_classes, linear_classes
from byolkit.vision.backbones import build_backbone, load_backbone_weights
from byolkit.vision.embedding import ImageEncoder
from byolkit.vision.files import image_files
from byolkit.vision.reading import ImageReader
from byolkit.vision.settings import ImageSettings

Flags = Mapping[str, object]

_DRAWS = 20  # of the few shots
_MAX_KNOWN_IMAGES = 10_000
_BATCH_SIZE = 32
_TIMED_IMAGES = 256  # for the teacher's speed


@dataclass(frozen=True)
class Options(Contest):
    """The data."""

    train_dir: Path = option(..., "The training images, in a folder for each class.")
    test_dir: Path = option(..., "The test images, in the same folders.")
    recipe: Path = option(ROOT / "configs/image_adapt.yaml", "Our config. It names the network.")


class Recipe(NamedTuple):
    """What the other rows take from our config."""

    image_size: int
    max_steps: int
    arch: str = "resnet18"
    init_from: str | None = None
    teacher: str | None = None
    teacher_image_size: int | None = None


def embed(encoder: ImageEncoder, paths: list[Path]) -> Tensor:
    reader = ImageReader(encoder.settings)
    batches = (
        reader.read(paths[at : at + _BATCH_SIZE]) for at in range(0, len(paths), _BATCH_SIZE)
    )
    return torch.cat([encoder.embed([image.content for image in batch]) for batch in batches])


def few_shot_accuracy(
    known: Tensor, labels: Tensor, queries: Tensor, answers: Tensor, shots: int
) -> float:
    """The nearest class mean by cosine, averaged over draws of the shots."""
    rng = np.random.default_rng(0)
    members = [normalize(known[labels == label]) for label in labels.unique()]
    accuracies = []
    for _ in range(_DRAWS):
        means = torch.stack([m[rng.choice(len(m), shots, replace=False)].mean(0) for m in members])
        predicted = (queries @ normalize(means).T).argmax(1)
        accuracies.append((predicted == answers).float().mean().item())
    return float(np.mean(accuracies))


def score(options: Options, model: object, image_size: int | None = None) -> dict[str, float]:
    encoder = ImageEncoder(str(model), image_size=image_size)
    train = sample(image_files(str(options.train_dir), "--train_dir"), _MAX_KNOWN_IMAGES)
    test = image_files(str(options.test_dir), "--test_dir")
    began = time.monotonic()
    known, queries = embed(encoder, train + test).cpu().split([len(train), len(test)])
    rate = (len(train) + len(test)) / (time.monotonic() - began)
    numbers = np.unique([path.parent.name for path in train + test], return_inverse=True)[1]
    labels, answers = torch.from_numpy(numbers).split([len(train), len(test)])

    figures = {f"{k}-shot": few_shot_accuracy(known, labels, queries, answers, k) for k in (1, 5)}
    for name, classify in {"kNN": knn_classes, "linear probe": linear_classes}.items():
        figures[name] = (classify(known, labels, queries) == answers).float().mean().item()
    return figures | {"images a second": rate}


def save_model(backbone: nn.Module, recipe: Recipe, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: value.cpu().contiguous() for name, value in backbone.state_dict().items()}
    save_file(weights, folder / "model.safetensors")
    settings = ImageSettings(arch=recipe.arch, image_size=recipe.image_size)
    write_manifest(folder, "image", **settings.as_dict())
    return folder


def train_script(options: Options, flags: Flags, job: Job) -> None:
    """The script's own evaluation is kept small, since every row is scored afterwards."""
    quick = {"max_eval_samples": 128, "max_probe_samples": 100, "baseline": "same"}
    data = {"train_dir": options.train_dir, "cache_dir": options.output_dir / "cache"}
    run_script("pretrain_image_byol.py", **{**flags, **job.flags, **quick, **data})


def train_further(options: Options, job: Job) -> None:
    """A second run with neighbours, from the model of our row."""
    flags = {
        "init_from": job.folder_of("ours") / "model",
        "num_neighbors": 30,
        "learning_rate": 6e-4,
        "per_device_train_batch_size": 64,
    }
    train_script(options, flags, job)


def train_lightly(options: Options, recipe: Recipe, job: Job) -> None:
    """From random weights, as in its CIFAR-10 benchmark. Otherwise at our BYOL's gentle rates."""
    from lightly_peer import Learner, view_batches

    torch.manual_seed(job.seed)
    learner = Learner(recipe.arch, recipe.image_size, 1024, 256)
    heads = [*learner.online[1].parameters(), *learner.predictor.parameters()]
    optimizer: torch.optim.Optimizer
    if recipe.init_from:
        for backbone in (learner.backbone, learner.target[0]):
            load_backbone_weights(backbone, recipe.init_from, recipe.arch)
        groups: list[dict] = [{"params": learner.backbone.parameters(), "lr": 3e-5}]
        optimizer = torch.optim.AdamW([*groups, {"params": heads}], 1e-3, fused=True)
        batches = view_batches(options.train_dir, recipe.image_size, [{}, {}], 64)
    else:
        weights = [*learner.backbone.parameters(), *heads]
        optimizer = torch.optim.SGD(weights, 0.06, momentum=0.9, weight_decay=5e-4)
        unblurred = [{"gaussian_blur": 0.0}] * 2
        batches = view_batches(options.train_dir, recipe.image_size, unblurred, 128)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, job.steps)
    log = []
    for step in range(1, job.steps + 1):
        began = time.monotonic()
        learner.step(next(batches), optimizer, decay=0.99)
        schedule.step()
        log.append({"step": step, "step_seconds": time.monotonic() - began})
    write_log(job.folder, log)
    save_model(learner.backbone, recipe, job.folder / "model")


@cache
def seconds_of_the_teacher(train_dir: Path, recipe: Recipe) -> float:
    """Rows find the teacher's vectors in the cache, so its pass is timed here, on a sample."""
    teacher = ImageEncoder(str(recipe.teacher), image_size=recipe.teacher_image_size)
    paths = image_files(str(train_dir), "--train_dir")
    timed = sample(paths, _TIMED_IMAGES)
    began = time.monotonic()
    embed(teacher, timed).cpu()
    return (time.monotonic() - began) * len(paths) / len(timed)


def score_run(options: Options, run: Path) -> dict[str, float]:
    return score(options, run / "model")


def rows_from_scratch(options: Options, recipe: Recipe) -> dict[str, Row]:
    def score_untrained(folder: Path) -> dict[str, float]:
        torch.manual_seed(0)
        backbone = build_backbone(recipe.arch, recipe.image_size)
        return score(options, save_model(backbone, recipe, folder))

    trained = partial(Row, partial(score_run, options))
    return {
        "untrained": Row(score_untrained),
        "lightly": trained(partial(train_lightly, options, recipe), trial_steps=200),
        "ours": trained(
            partial(train_script, options, {"config": options.recipe}), trial_steps=800
        ),
    }


def rows_with_teacher(options: Options, recipe: Recipe) -> dict[str, Row]:
    def script_row(flags: Flags) -> Row:
        return Row(partial(score_run, options), partial(train_script, options, flags))

    def taught_row(flags: Flags) -> Row:
        return script_row({"config": options.recipe, **flags})._replace(
            steps=recipe.max_steps,
            set_up_seconds=lambda _: seconds_of_the_teacher(options.train_dir, recipe),
        )

    base = {"init_from": recipe.init_from, "image_size": recipe.image_size}
    random = {"init_from": "none", "arch": recipe.arch, "image_size": recipe.image_size}
    teacher = {"init_from": recipe.teacher, "image_size": recipe.teacher_image_size}
    trained = partial(Row, partial(score_run, options))
    return {
        "baseline": Row(lambda _: score(options, recipe.init_from)),
        "baseline-small": Row(lambda _: score(options, recipe.init_from, recipe.image_size)),
        "teacher": Row(lambda _: score(options, recipe.teacher, recipe.teacher_image_size)),
        "ours": taught_row({}),
        "smoothed": taught_row({"teacher_smoothing": 20}),
        "then-neighbours": trained(partial(train_further, options), steps=150),
        "neighbours": script_row(base | {"num_neighbors": 10, "per_device_train_batch_size": 64}),
        "two-views": script_row(base),
        "lightly": trained(partial(train_lightly, options, recipe)),
        "random-taught": taught_row(random),
        "random-alone": script_row({"config": ROOT / "configs/image_cpu.yaml", **random}),
        "teacher-adapted": script_row({"config": options.recipe, **teacher})._replace(
            trial_steps=5
        ),
    }


def main(options: Options) -> None:
    keep_freed_memory()  # as the scripts do
    config = yaml.safe_load(options.recipe.read_text())
    recipe = Recipe(**{name: config[name] for name in Recipe._fields if name in config})
    rows = rows_with_teacher if recipe.teacher else rows_from_scratch
    compare(rows(options, recipe), options, {})


if __name__ == "__main__":
    with plain_errors():
        main(parse_options(Options, description=__doc__))
