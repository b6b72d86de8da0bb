"""A backbone's features of whole sets of images: for a bank, from a teacher, and to score."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from byolkit.core import pt
from byolkit.core.atomic import whole_folder
from byolkit.core.console import say
from byolkit.core.data.cache import cache_folder
from byolkit.core.data.examples import Examples
from byolkit.core.data.randomness import Seeds
from byolkit.core.errors import UserError
from byolkit.core.options import TorchOptions
from byolkit.core.pt.loaders import keep_examples
from byolkit.core.runs.processes import Processes
from byolkit.encoders.quantization import for_inference
from byolkit.evaluator import Evaluator
from byolkit.jobs.image.augment import centre_crop
from byolkit.jobs.image.store import ImageBatch, Images
from byolkit.vision.embedding import ImageEncoder
from byolkit.vision.settings import ImageSettings
from byolkit.vision.tensors import normalize

Batch = TypeVar("Batch")


class Features(NamedTuple):
    """A whole set's features on the CPU, with the `labels` and `rows` of its `ImageBatch`es."""

    vectors: Tensor  # (images, features)
    labels: Tensor
    rows: Tensor


def features_of(backbone: nn.Module, settings: ImageSettings, images: ImageBatch) -> Tensor:
    """Return (batch, features) of a batch without augmentation, in evaluation mode."""
    pixels = centre_crop(images.pixels, images.sizes, settings.image_size)
    with pt.evaluation_mode(backbone):
        return backbone(normalize(pixels, settings.image_mean, settings.image_std))


@dataclass(frozen=True)
class FeatureExtractor:
    """Splits a set among the processes. All call each method together, and get the same answer."""

    accelerator: Accelerator
    processes: Processes
    options: TorchOptions

    def loader(
        self, images: Examples[ImageBatch], make_batch: Callable[[ImageBatch, Seeds], Batch]
    ) -> DataLoader:
        """Return this process's part of the images, for an `Evaluator`."""
        return pt.evaluation_loader(
            images,
            make_batch,
            self.accelerator,
            batch_size=self.options.per_device_eval_batch_size,
            workers=self.options.dataloader_num_workers,
        )

    def features(
        self, backbone: nn.Module, settings: ImageSettings, images: Examples[ImageBatch]
    ) -> Features:
        device = self.accelerator.device
        loader = self.loader(images, keep_examples)
        is_hidden = None if self.accelerator.is_main_process else True  # None: only on a terminal
        with tqdm(total=len(loader), file=sys.stdout, leave=False, disable=is_hidden) as bar:

            def predict(backbone: nn.Module, batch: ImageBatch) -> dict[str, Tensor]:
                bar.update()
                vectors = features_of(backbone, settings, batch)
                if not vectors.isfinite().all():  # it may have overflowed in fp16
                    with pt.full_precision(device):
                        vectors = features_of(backbone, settings, batch)
                return Features(vectors, batch.labels, batch.rows)._asdict()

            evaluator = Evaluator(loader, accelerator=self.accelerator)
            return Features(**evaluator.outputs(backbone.to(device), predict))

    def targets(
        self,
        role: str,
        backbone: nn.Module,
        settings: ImageSettings,
        images: Examples[ImageBatch],
    ) -> Features:
        """As `features`, for vectors that will be learned, and so must be finite."""
        say(f"The {role} is embedding {len(images):,} images.")
        began = time.monotonic()
        features = self.features(backbone, settings, images)
        if not features.vectors.isfinite().all():
            raise UserError(
                f"the {role}'s vectors are not finite, even in fp32. Use another model."
            )
        say(f"That took {time.monotonic() - began:.0f} s.")
        return features

    def teacher_vectors(
        self, teacher: ImageEncoder, images: Images, int8: bool, cache_dir: str | None
    ) -> Tensor:
        """Return (images, features) on the device. Later launches find them in the cache."""
        key = teacher.weights_fingerprint, teacher.settings.as_dict(), images.fingerprint, int8
        path = cache_folder(cache_dir, "teacher-vectors", *key) / "vectors.npy"
        vectors = None
        with suppress(OSError, ValueError, EOFError):
            vectors = torch.from_numpy(np.load(path))
        all_have_them = all(self.processes.gather(vectors is not None))
        if vectors is None or not all_have_them:
            for_inference(teacher.to(self.accelerator.device), int8=int8)
            vectors = self.targets("teacher", teacher.backbone, teacher.settings, images).vectors
            with whole_folder(path.parent, shared=True) as staging:
                np.save(staging / path.name, vectors.numpy())
        return vectors.to(self.accelerator.device)
