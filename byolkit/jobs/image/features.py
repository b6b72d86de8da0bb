"""A backbone's features of whole sets of images: for a bank, from a teacher, and to score."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torchvision.utils import make_grid
from tqdm import tqdm

from byolkit.core import pt
from byolkit.core.atomic import whole_folder
from byolkit.core.console import say
from byolkit.core.data.cache import cache_folder
from byolkit.core.data.examples import Examples
from byolkit.core.errors import UserError
from byolkit.core.manifests import read_manifest
from byolkit.core.pt.loaders import keep_examples
from byolkit.core.runs import Run
from byolkit.core.runs.checkpoints import Writer
from byolkit.encoders.quantization import for_inference
from byolkit.evaluator import Evaluator, Outputs
from byolkit.jobs.image.augment import centre_crop
from byolkit.jobs.image.datasets import ImageData
from byolkit.jobs.image.probes import probe_metrics
from byolkit.jobs.image.store import ImageBatch
from byolkit.metrics.embeddings import collapse_metrics
from byolkit.vision.backbones import Settings, find_model
from byolkit.vision.embedding import ImageEncoder
from byolkit.vision.tensors import normalize

_QUERIES = _NEIGHBOURS = 8  # on the sheet


def features_of(backbone: nn.Module, pictures: ImageBatch, settings: Settings) -> Tensor:
    """Of a run's images as they are. Unless its fit is crop, their central square is all."""
    images = centre_crop(pictures.pixels, pictures.sizes, settings["image_size"])
    with pt.evaluation_mode(backbone):
        return backbone(normalize(images, settings["image_mean"], settings["image_std"]))


@dataclass
class Passes:
    """All processes call each method together, and get the same answer."""

    accelerator: Accelerator
    run: Run
    batch_size: int
    workers: int

    def loader(self, pictures: Examples, make_batch: Any) -> Any:
        sizes = {"batch_size": self.batch_size, "workers": self.workers}
        return pt.evaluation_loader(pictures, make_batch, self.accelerator, **sizes)

    def outputs(self, backbone: nn.Module, settings: Settings, pictures: Examples) -> Outputs:
        """`features`, `labels` and `rows`, on the CPU."""
        loader, device = self.loader(pictures, keep_examples), self.accelerator.device
        backbone.to(device)
        quiet = not self.accelerator.is_main_process or None
        with tqdm(total=len(loader), file=sys.stdout, leave=False, disable=quiet) as bar:

            def predict(backbone: nn.Module, some: Any) -> Outputs:
                bar.update()
                features = features_of(backbone, some, settings)
                if not features.isfinite().all():  # it may have overflowed in fp16
                    with pt.full_precision(device):
                        features = features_of(backbone, some, settings)
                return {"features": features, "labels": some.labels, "rows": some.rows}

            return Evaluator(loader, accelerator=self.accelerator).outputs(backbone, predict)

    def targets(self, who: str, model: nn.Module, settings: Settings, some: Examples) -> Outputs:
        """The same, to learn from."""
        say(f"The {who} is embedding {len(some):,} images.")
        began, outputs = time.monotonic(), self.outputs(model, settings, some)
        if not outputs["features"].isfinite().all():
            raise UserError(f"the {who}'s vectors are not finite, even in fp32. Use another model.")
        say(f"That took {time.monotonic() - began:.0f} s.")
        return outputs

    def teacher_vectors(
        self, teacher: ImageEncoder, pictures: Examples, int8: bool, cache_dir: str | None
    ) -> Tensor:
        """The teacher runs once. Its vectors go to the cache, where any later launch finds them."""
        key = teacher.weights_fingerprint, teacher.settings, pictures.fingerprint, int8
        path, vectors = cache_folder(cache_dir, "teacher-vectors", *key) / "vectors.npy", None
        with suppress(OSError, ValueError, EOFError):
            vectors = torch.from_numpy(np.load(path))
        if not all(self.run.processes.gather(vectors is not None)) or vectors is None:
            for_inference(teacher.to(self.accelerator.device), int8=int8)
            outputs = self.targets("teacher", teacher.backbone, teacher.settings, pictures)
            vectors = outputs["features"]
            with whole_folder(path.parent, shared=True) as staging:
                np.save(staging / path.name, vectors.numpy())
        return vectors.to(self.accelerator.device)

    def scores(
        self, backbone: nn.Module, settings: Settings, data: ImageData, step: int
    ) -> dict[str, float]:
        """The probes, the collapse monitor and the proof. It also logs a sheet of neighbours."""
        embed = partial(self.outputs, backbone, settings)
        held_out, fitting = embed(data.evaluation), embed(data.probe) if data.probe else None
        sheet = _neighbour_sheet(data.evaluation, held_out["features"], settings["image_size"])
        self.run.log_image(step, "nearest_neighbours", sheet)

        def measure() -> dict[str, float]:
            monitor = {f"eval_{n}": v for n, v in collapse_metrics(held_out["features"]).items()}
            return (probe_metrics(held_out, fitting) if data.has_labels else {}) | monitor

        metrics = self.run.processes.on_main(measure)  # a last digit could split them over best/
        if data.before_after and data.labelled:
            is_start = step == 0 and self.run.options.do_train
            score = data.before_after.score_baseline if is_start else data.before_after.score
            metrics |= score(embed(data.labelled)["features"])
        return metrics

    def score_start(
        self, model: Path, settings: Settings, data: ImageData, export: Callable[..., None]
    ) -> None:
        """For labels that arrive after training: the start of the model's run is scored too."""

        def load(name: str) -> tuple[Tensor, Writer]:
            start = find_model(name, "its start")
            backbone = start.load(its := start.untouched(settings))
            pictures: Any = (data if its == settings else data.seen_with(its)).labelled
            vectors = self.outputs(backbone, its, pictures)["features"]
            return vectors, partial(export, backbone=backbone, settings=its)

        if data.before_after and read_manifest(model):
            data.before_after.score_baseline_of(model, load)


def contact_sheet(rows: list[Tensor]) -> Any:
    """Batches of images from 0 to 1, one batch a row, as uint8 of shape (height, width, 3)."""
    grid = make_grid(torch.cat(rows).float().cpu(), nrow=len(rows[0]), pad_value=1)
    return grid.mul(255).round().clamp(0, 255).byte().permute(1, 2, 0).numpy()


def _neighbour_sheet(examples: Examples, features: Tensor, size: int) -> Any:
    """Each row is one image, then those whose features are nearest to its own."""
    features = nn.functional.normalize(features.float())
    queries = torch.linspace(0, len(features) - 1, min(_QUERIES, len(features))).long()
    similarity = (features[queries] @ features.T).nan_to_num()
    similarity[torch.arange(len(queries)), queries] = torch.inf
    nearest = similarity.topk(min(1 + _NEIGHBOURS, len(features))).indices
    rows = (examples.take(indices) for indices in nearest.tolist())
    return contact_sheet([centre_crop(row.pixels, row.sizes, min(size, 96)) for row in rows])
