"""Images by index: on the device, in a memory-mapped cache, or decoded as they are needed.

Each is stretched to one square size, beside its true height and width, so crops keep their shape.
Every image is decoded once before training, which settles for all processes which are usable.
All three ways then give the same pixels.
"""

import copy
import hashlib
import json
import shutil
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from byolkit.core.atomic import whole_folder
from byolkit.core.console import warn
from byolkit.core.data.cache import cache_folder
from byolkit.core.errors import UserError
from byolkit.vision.decoding import UnreadableImageError, decode, opened, square, warn_of_cropping
from byolkit.vision.sources import PictureSet
from byolkit.vision.tensors import on_device

_NAMED_IN_FULL = 20


class ImageBatch(NamedTuple):
    pixels: Tensor  # uint8, (batch, 3, stored size, stored size)
    sizes: NDArray[np.int64]  # (batch, 2): the height and width that views take it to have
    labels: Tensor  # -1 where there is none
    rows: Tensor  # each one's place in the training data, to look up its vector in a bank


class Look(NamedTuple):
    side: int
    fit: str
    pixel_range: tuple[float, ...]


class ImageStore:
    details = ""  # for a resume: the classes

    def __init__(
        self,
        source: PictureSet,
        classes: Mapping[str, int],
        look: Look,
        storage: str,
        cache_dir: str | None,
        device: torch.device,
    ) -> None:
        self._source, self._look, side = source, look, look.side
        with_pixels = cache_folder(cache_dir, "pictures", source.content, look)
        size = len(source.labels) * 3 * side * side
        self.storage = _choose_storage(size, with_pixels, device) if storage == "auto" else storage
        keeps_pixels = self.storage != "files"
        self._folder = with_pixels.with_name(with_pixels.name + ("" if keeps_pixels else "-list"))
        about = self._open() or self._prepare(keeps_pixels)
        self.fingerprint: str = about["fingerprint"]
        self.unreadable: dict[str, str] = about["unreadable"]
        self._report_unreadable()
        if not len(self):
            raise UserError(f"none of the images in {source.name} can be read. Check the files.")
        self.numbers, self.hashes = self._index[:, 0], self._index[:, 3]
        self.labels = np.array([classes.get(source.labels[i] or "", -1) for i in self.numbers])
        self.rows = np.full(len(self), -1)  # until the training data is chosen
        self._fit(look.fit)
        self._mapped: Any = None
        if self.is_on_device:  # on a CPU, all processes share the pages
            self._pixels = torch.from_numpy(self._map()).to(device)

    @property
    def is_on_device(self) -> bool:
        return self.storage == "device"

    def seen_as(self, side: int, fit: str) -> "ImageStore":
        """The same images, decoded anew for another model."""
        other = copy.copy(self)
        other._look, other.storage = self._look._replace(side=side, fit=fit), "files"
        other._fit(fit)
        return other

    def __len__(self) -> int:
        return len(self._index)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mapped": None}  # a spawned worker maps the file, and copies nothing

    def take(self, indices: Sequence[int]) -> ImageBatch:
        rows = np.asarray(indices)
        if self.storage == "device":
            pixels = self._pixels.index_select(0, on_device(rows, self._pixels, torch.int64))
        elif self.storage == "cache":
            self._mapped = self._map() if self._mapped is None else self._mapped
            pixels = torch.from_numpy(np.array(self._mapped[rows]))
        else:
            pixels = torch.from_numpy(np.stack([self._decode_again(n) for n in self.numbers[rows]]))
        labels, places = (torch.from_numpy(own[rows]) for own in (self.labels, self.rows))
        return ImageBatch(pixels, self._sizes[rows], labels, places)

    def _fit(self, fit: str) -> None:
        """Squashed or padded, an image is a square for good. A set of squares needs neither."""
        self._sizes = sizes = self._index[:, 1:3]
        if fit == "crop":
            warn_of_cropping(sizes[(sizes.max(1) / sizes.min(1)).argmax()].tolist())
        elif (sizes[:, 0] != sizes[:, 1]).any():
            self._sizes = np.full_like(sizes, self._look.side)

    def _open(self) -> dict[str, Any]:
        try:
            about = json.loads((self._folder / "about.json").read_text())
            self._index = np.load(self._folder / "index.npy")  # number, height, width, hash
            is_whole = (self._folder / "pixels.u8").stat().st_size == about["bytes"]
        except (OSError, ValueError, KeyError, EOFError):
            return {}
        return about if is_whole else {}

    def _prepare(self, keeps_pixels: bool) -> dict[str, Any]:
        index, unreadable, content = [], {}, hashlib.sha256()
        numbers = range(len(self._source.labels))
        with (
            whole_folder(self._folder, shared=True) as staging,
            ThreadPoolExecutor(torch.get_num_threads()) as pool,
            (staging / "pixels.u8").open("wb") as file,
        ):
            decoded = (
                p for n in numbers[::256] for p in pool.map(self._read, numbers[n : n + 256])
            )
            progress = tqdm(decoded, "decoding", len(numbers), False, sys.stdout, disable=None)
            for number, picture in enumerate(progress):
                if isinstance(picture, str):
                    unreadable[number] = picture
                    continue
                pixels, facts = picture[0].tobytes(), picture[1]
                index.append((number, *facts))
                content.update(pixels)
                file.write(pixels * keeps_pixels)
            np.save(staging / "index.npy", np.array(index, dtype=np.int64).reshape(-1, 4))
            about = {"fingerprint": content.hexdigest()[:24], "unreadable": unreadable}
            (staging / "about.json").write_text(json.dumps(about | {"bytes": file.tell()}))
        return self._open()

    def _read(self, number: int) -> tuple[NDArray[np.uint8], tuple[int, ...]] | str:
        """The pixels, with the original size and a hash of the file; or why there are none."""
        (side, fit, pixel_range), source = self._look, self._source.encoded(int(number))
        try:
            image, size = decode(source, side, pixel_range)
        except UnreadableImageError as error:
            return str(error)
        with opened(source) as file:
            own = int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:7])
        return np.asarray(square(image, side, fit)).transpose(2, 0, 1), (*size, own)

    def _report_unreadable(self) -> None:
        faults = [f"{self._source.name_of(int(n))}: {why}" for n, why in self.unreadable.items()]
        for fault in faults[:_NAMED_IN_FULL]:
            warn(f"skipped {fault}.")
        if len(faults) > _NAMED_IN_FULL:
            listing = self._folder / "unreadable.txt"
            listing.write_text("\n".join(faults) + "\n", "utf-8", "backslashreplace")
            warn(f"skipped {len(faults) - _NAMED_IN_FULL:,} more images; {listing} names all.")

    def _map(self) -> NDArray[np.uint8]:
        shape = (len(self), 3, self._look.side, self._look.side)
        return np.memmap(self._folder / "pixels.u8", np.uint8, "c", shape=shape)

    def _decode_again(self, number: int) -> NDArray[np.uint8]:
        if isinstance(picture := self._read(number), str):
            raise UserError(
                f"{self._source.name_of(number)} could be read at the start, and now cannot "
                f"({picture}). Restore it, and run the same command again."
            )
        return picture[0]


def _choose_storage(size: int, cache: Path, device: torch.device) -> str:
    is_gpu = device.type == "cuda"
    memory = torch.cuda.mem_get_info(device)[1] if is_gpu else psutil.virtual_memory().total
    disk = shutil.disk_usage(next(parent for parent in cache.absolute().parents if parent.exists()))
    if not cache.exists() and size > disk.free / 2:
        return "files"
    return "device" if size < memory / 5 and device.type in ("cpu", "cuda") else "cache"
