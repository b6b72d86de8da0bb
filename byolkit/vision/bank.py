"""Pictures in the bank: as a frozen teacher sees them, or as the target does."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from tqdm import tqdm

from byolkit.base.atomic import whole_folder
from byolkit.base.console import say
from byolkit.data.cache import cache_folder
from byolkit.data.examples import Examples, at_most
from byolkit.encoders.bank import Bank, Entries
from byolkit.encoders.inference import for_inference
from byolkit.encoders.pretrained import weights_digest
from byolkit.evaluator import Evaluator
from byolkit.pt.collectives import TorchProcesses
from byolkit.pt.loaders import evaluation_loader
from byolkit.vision.augment import centre_crop
from byolkit.vision.embedding import PictureEncoder

Embed = Callable[[Any], Tensor]  # from numbered pictures to a vector for each

_MAX_NEIGHBOR_ROWS = 16_384


class _Settings(Protocol):
    teacher: str | None
    teacher_image_size: int | None
    int8: bool
    cache_dir: str | None
    per_device_eval_batch_size: int


class PictureBank(Bank):
    """With `--teacher`, row n is training picture n's for good. Otherwise it is a sample."""

    def __init__(self, options: _Settings, accelerator: Accelerator) -> None:
        super().__init__(accelerator.device)
        self._options, self._accelerator = options, accelerator
        self._teacher, self.size, self.image_size = None, 0, 0  # of the teacher's vectors and views
        if options.teacher:
            size = {"image_size": options.teacher_image_size} if options.teacher_image_size else {}
            self._teacher = PictureEncoder(options.teacher, "--teacher", **size)
            self.size, self.image_size = self._teacher.size, self._teacher.settings["image_size"]

    @staticmethod
    def entries(rows: Tensor, embeddings: Tensor) -> Entries:
        return Entries(rows, embeddings, rows[:, None] * 0)

    def fill_with(self, pictures: Examples, embed: Embed) -> None:
        outputs = self._pass(at_most(pictures, _MAX_NEIGHBOR_ROWS), embed, "The target")
        self.fill(self.entries(outputs["rows"], outputs["vectors"]))

    def fill_from_teacher(self, pictures: Examples) -> None:
        """It runs once. Its vectors go to the cache, where any later launch finds them."""
        teacher, self._teacher = self._teacher, None  # so that its memory is freed
        assert teacher is not None
        key = weights_digest(teacher), teacher.settings, pictures.fingerprint, self._options.int8
        path, vectors = cache_folder(self._options.cache_dir, "teacher", *key) / "vectors.npy", None
        with suppress(OSError, ValueError, EOFError):
            vectors = torch.from_numpy(np.load(path))
        if not all(TorchProcesses(self._accelerator).gather(vectors is not None)):
            for_inference(teacher.to(self._device), int8=self._options.int8)

            def embed(some: Any) -> Tensor:
                return teacher(centre_crop(some.pixels, some.sizes, self.image_size))

            vectors = self._pass(pictures, embed, "The teacher")["vectors"]
            with whole_folder(path.parent, shared=True) as staging:
                np.save(staging / path.name, vectors.numpy())
        assert vectors is not None
        self.fill(self.entries(torch.arange(len(vectors)), vectors))

    def _pass(self, pictures: Examples, embed: Embed, who: str) -> dict[str, Tensor]:
        say(f"{who} is embedding {len(pictures):,} pictures.")
        began, accelerator = time.monotonic(), self._accelerator
        loader = evaluation_loader(pictures, _as_they_are, self._options, accelerator)
        quiet = not accelerator.is_main_process or None
        with tqdm(
            total=len(loader), unit="batch", file=sys.stdout, leave=False, disable=quiet
        ) as bar:

            def predict(model: nn.Module, some: Any) -> dict[str, Tensor]:
                bar.update()
                return {"rows": some.rows, "vectors": embed(some)}

            outputs = Evaluator(loader, accelerator=accelerator).outputs(nn.Identity(), predict)
        say(f"That took {time.monotonic() - began:.0f} s.")
        return outputs


def _as_they_are(pictures: Any, seeds: Any) -> Any:
    return pictures
