"""Image BYOL beside lightly's, on the same network and images, in the same time.

    python benchmarks/image_quality.py --train_dir cifar10/train --test_dir cifar10/test \\
        --output_dir runs/image-quality

Curves come from held-out training images. The table is the last step's backbone on the test set.
lightly installs from benchmarks/requirements.txt.
"""

import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from equal_time import ROOT, Contest, Job, Row, compare, evaluated, run_script, sample, write_log
from safetensors.torch import save_file

from byolkit.core.atomic import whole_folder
from byolkit.core.errors import plain_errors
from byolkit.core.options import option, parse_options
from byolkit.core.runs.hardware import keep_freed_memory
from byolkit.vision.sources import image_files

SCRIPT = "pretrain_image_byol.py"
CURVES = {"linear probe": "eval_linear_accuracy", "kNN": "eval_knn_accuracy"}
_VALIDATION_PICTURES = 2000


@dataclass(frozen=True)
class Options(Contest):
    """The data."""

    train_dir: Path = option(..., "Images in a folder for each class.")
    test_dir: Path = option(..., "Likewise.")
    recipe: Path = option(ROOT / "configs/image_cpu.yaml", "Ours. It names the network.")
    minutes: float = 30.0

    def part(self, name: str) -> Path:
        return self.output_dir / "data" / name


def link_pictures(pictures: Iterable[Path], source: Path, destination: Path) -> None:
    with whole_folder(destination) as folder:
        for path in pictures:
            link = folder / path.relative_to(source)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.resolve())


def split_data(options: Options) -> None:
    if options.part("train").exists():
        return
    pictures = image_files(str(options.train_dir), "--train_dir")
    held_out = set(sample(pictures, min(_VALIDATION_PICTURES, len(pictures) // 5)))
    link_pictures(held_out, options.train_dir, options.part("valid"))
    link_pictures(set(pictures) - held_out, options.train_dir, options.part("train"))


def probed(options: Options, eval_dir: Path, **model: Any) -> dict[str, float]:
    data = {"train_dir": options.part("train"), "eval_dir": eval_dir}
    return evaluated(SCRIPT, config=options.recipe, **data, **model)


def accuracies(results: dict[str, float]) -> dict[str, float]:
    return {title: results[metric] for title, metric in CURVES.items()}


def train_ours(options: Options, job: Job) -> None:
    data = {"train_dir": options.part("train"), "eval_dir": options.part("valid")}
    sizes = {"max_eval_samples": 100, "max_probe_samples": 100} if job.is_trial else {}
    run_script(SCRIPT, config=options.recipe, **data | sizes | job.flags)


def train_lightly(options: Options, job: Job) -> None:
    """With the settings of lightly's CIFAR-10 benchmark."""
    from lightly_peer import Learner, view_batches

    def save(folder: Path) -> Path:
        weights = learner.backbone.state_dict()
        path = folder / "model.safetensors"
        save_file({name: value.cpu().contiguous() for name, value in weights.items()}, path)
        return path

    def validation(step: int) -> list[dict[str, float]]:
        if not job.evaluates_after(step):
            return []
        with tempfile.TemporaryDirectory() as scratch:
            results = probed(options, options.part("valid"), init_from=save(Path(scratch)))
        return [results | {"step": step}]

    keep_freed_memory()  # as the scripts do
    torch.manual_seed(job.seed)
    recipe = yaml.safe_load(options.recipe.read_text())
    learner = Learner(recipe["arch"], recipe["image_size"], 1024, 256)
    weights = [weight for weight in learner.parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(weights, 0.06, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, job.steps)
    unblurred = [{"gaussian_blur": 0.0}] * 2
    batches = view_batches(options.part("train"), recipe["image_size"], unblurred, 128)
    log = validation(0)
    for step in range(1, job.steps + 1):
        began = time.monotonic()
        learner.step(next(batches), optimizer, decay=0.99)
        schedule.step()
        log += [{"step": step, "step_seconds": time.monotonic() - began}, *validation(step)]
    write_log(job.folder, log)
    with whole_folder(job.folder / "model") as folder:
        save(folder)


def main(options: Options) -> None:
    def score(run: Path) -> dict[str, float]:
        weights = run / "model/model.safetensors"
        return accuracies(probed(options, options.test_dir, init_from=weights))

    split_data(options)
    rows = {
        "untrained": Row(lambda _: accuracies(probed(options, options.test_dir))),
        "lightly": Row(score, partial(train_lightly, options), trial_steps=200),
        "ours": Row(score, partial(train_ours, options), trial_steps=800),
    }
    compare(rows, options, CURVES)


if __name__ == "__main__":
    with plain_errors():
        main(parse_options(Options, description=__doc__))
