"""Decoded images by index: on the device, in a memory-mapped cache, or decoded as they are needed.

Each is stretched to one square size, and kept beside its true height and width, so that crops have
the right shape. Every image is decoded once before training, which settles for all processes which
ones are usable. All three kinds of storage then give the same pixels.
"""

import copy
import hashlib
import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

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
from byolkit.core.pt.parallel import in_parallel
from byolkit.jobs.image.sources import ImageSource
from byolkit.vision.decoding import (
    DECODER_VERSION,
    UnreadableImageError,
    decode,
    square,
    warn_of_cropping,
)
from byolkit.vision.encoded import open_bytes
from byolkit.vision.tensors import on_device

Indices = NDArray[np.int64]

NO_LABEL = -1

_DECODED_AT_ONCE = 256
_NAMED_IN_FULL = 20  # unreadable images; a file lists the others
_MEMORY_FRACTION = 1 / 5  # of the device's memory that pixels may take; training needs the rest
_DISK_FRACTION = 1 / 2  # of the free disk that they may take


class ImageBatch(NamedTuple):
    pixels: Tensor  # uint8, (batch, 3, stored size, stored size)
    sizes: NDArray[np.int64]  # (batch, 2): the height and width that views take each to have
    labels: Tensor  # (batch,): class numbers, or NO_LABEL
    rows: Tensor  # (batch,): each image's index in its `Images`, by which targets are looked up


class PixelFormat(NamedTuple):
    side: int
    fit: str
    pixel_range: tuple[float, ...]


class PixelStore:
    """The readable images of one source, at one size.

    Attributes:
        source_rows: Where each image stands in the source.
        hashes: A hash of each image's file, to find copies.
        unreadable: Why each of the others was skipped, by its place in the source.
    """

    def __init__(
        self,
        source: ImageSource,
        pixel_format: PixelFormat,
        storage: str,
        cache_dir: str | None,
        device: torch.device,
    ) -> None:
        self._source = source
        self._format = pixel_format
        folder = cache_folder(cache_dir, "images", DECODER_VERSION, source.key, pixel_format)
        if storage == "auto":
            storage = _choose_storage(len(source) * 3 * pixel_format.side**2, folder, device)
        self.storage = storage
        self._folder = folder.with_name(f"{folder.name}-list") if storage == "files" else folder
        try:
            entry = _read_entry(self._folder)
        except (OSError, ValueError, KeyError, EOFError):  # it is new, or damaged
            _write_entry(self._folder, source, pixel_format, keeps_pixels=storage != "files")
            entry = _read_entry(self._folder)

        self.fingerprint = entry.fingerprint
        self.unreadable = entry.unreadable
        self._report_unreadable()
        if not len(entry.table):
            raise UserError(f"none of the images in {source.name} can be read. Check the files.")
        self.source_rows: Indices = entry.table[:, 0]
        self.hashes: Indices = entry.table[:, 3]
        self._full_sizes = entry.table[:, 1:3]
        self._sizes = _sizes_for_views(self._full_sizes, pixel_format)
        self._mapped: NDArray[np.uint8] | None = None
        self._pixels: Tensor | None = None
        if storage == "device":  # on a CPU, all processes share the pages
            self._pixels = torch.from_numpy(self._map()).to(device)

    def __len__(self) -> int:
        return len(self.source_rows)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_mapped": None}  # a spawned worker maps the file, and copies nothing

    def take(self, indices: Sequence[int] | Indices) -> tuple[Tensor, NDArray[np.int64]]:
        """Return `pixels` and `sizes`, as an `ImageBatch` has them."""
        rows = np.asarray(indices)
        if self._pixels is not None:
            pixels = self._pixels.index_select(0, on_device(rows, self._pixels, torch.int64))
        elif self.storage == "cache":
            if self._mapped is None:
                self._mapped = self._map()
            pixels = torch.from_numpy(np.array(self._mapped[rows]))
        else:
            decoded = [self._decode_again(row) for row in self.source_rows[rows].tolist()]
            pixels = torch.from_numpy(np.stack(decoded))
        return pixels, self._sizes[rows]

    def resized(self, side: int, fit: str) -> Self:
        """Return the same images in another format. They are decoded as they are needed."""
        other = copy.copy(self)
        other.storage = "files"
        other._pixels = None
        other._format = self._format._replace(side=side, fit=fit)
        other._sizes = _sizes_for_views(self._full_sizes, other._format)
        return other

    def _map(self) -> NDArray[np.uint8]:
        shape = (len(self), 3, self._format.side, self._format.side)
        return np.memmap(self._folder / "pixels.u8", np.uint8, "c", shape=shape)

    def _decode_again(self, row: int) -> NDArray[np.uint8]:
        image = _decode(self._source, self._format, row)
        if isinstance(image, str):
            raise UserError(
                f"{self._source.name_of(row)} could be read before training, and now cannot "
                f"({image}). Restore it, and run the same command again."
            )
        return image.pixels

    def _report_unreadable(self) -> None:
        faults = [f"{self._source.name_of(row)}: {why}" for row, why in self.unreadable.items()]
        for fault in faults[:_NAMED_IN_FULL]:
            warn(f"skipped {fault}.")
        if len(faults) > _NAMED_IN_FULL:
            listing = self._folder / "unreadable.txt"
            listing.write_text("\n".join(faults) + "\n", "utf-8", "backslashreplace")
            warn(f"skipped {len(faults) - _NAMED_IN_FULL:,} more images; {listing} names all.")


@dataclass(frozen=True)
class Images:
    """Some of a store's images with their labels, as the loaders take them."""

    store: PixelStore
    store_rows: Indices
    labels: Indices  # class numbers, or NO_LABEL
    fingerprint: str = ""
    details: str = ""  # a resume checks this too

    @property
    def is_on_device(self) -> bool:
        return self.store.storage == "device"

    @property
    def hashes(self) -> Indices:
        return self.store.hashes[self.store_rows]

    def __len__(self) -> int:
        return len(self.store_rows)

    def take(self, indices: Sequence[int]) -> ImageBatch:
        rows = np.array(indices, dtype=np.int64)
        pixels, sizes = self.store.take(self.store_rows[rows])
        labels = torch.from_numpy(self.labels[rows])
        return ImageBatch(pixels, sizes, labels, torch.from_numpy(rows))

    def select(self, rows: Indices) -> "Images":
        return Images(self.store, self.store_rows[rows], self.labels[rows])

    def resized(self, side: int, fit: str) -> "Images":
        return replace(self, store=self.store.resized(side, fit))


class _Decoded(NamedTuple):
    pixels: NDArray[np.uint8]  # (3, side, side)
    full_size: tuple[int, int]
    file_hash: int


class _Entry(NamedTuple):
    """What the cache holds beside the pixels."""

    table: Indices  # (images, 4): the row in the source, the height, the width and the hash
    fingerprint: str  # of the pixels, so that the same images resume from anywhere
    unreadable: dict[int, str]


def _decode(source: ImageSource, pixel_format: PixelFormat, row: int) -> _Decoded | str:
    """Return one image, or why it cannot be read."""
    side, fit, pixel_range = pixel_format
    encoded = source.encoded(row)
    try:
        image, full_size = decode(encoded, side, pixel_range)
    except UnreadableImageError as error:
        return str(error)
    with open_bytes(encoded) as file:
        file_hash = int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:7])  # fits int64
    return _Decoded(np.asarray(square(image, side, fit)).transpose(2, 0, 1), full_size, file_hash)


def _decode_all(source: ImageSource, pixel_format: PixelFormat) -> Iterator[_Decoded | str]:
    rows = range(len(source))
    decode_one = partial(_decode, source, pixel_format)
    with tqdm(desc="decoding", total=len(rows), leave=False, file=sys.stdout, disable=None) as bar:
        for start in rows[::_DECODED_AT_ONCE]:
            images = in_parallel(decode_one, rows[start : start + _DECODED_AT_ONCE])
            bar.update(len(images))
            yield from images


def _write_entry(
    folder: Path, source: ImageSource, pixel_format: PixelFormat, *, keeps_pixels: bool
) -> None:
    index = []
    unreadable = {}
    content = hashlib.sha256()
    with whole_folder(folder, shared=True) as staging, (staging / "pixels.u8").open("wb") as file:
        for row, image in enumerate(_decode_all(source, pixel_format)):
            if isinstance(image, str):
                unreadable[row] = image
                continue
            index.append((row, *image.full_size, image.file_hash))
            pixels = image.pixels.tobytes()
            content.update(pixels)
            if keeps_pixels:
                file.write(pixels)
        np.save(staging / "index.npy", np.array(index, dtype=np.int64).reshape(-1, 4))
        fingerprint = content.hexdigest()[:24]
        about = {"fingerprint": fingerprint, "unreadable": unreadable, "bytes": file.tell()}
        (staging / "about.json").write_text(json.dumps(about))


def _read_entry(folder: Path) -> _Entry:
    about = json.loads((folder / "about.json").read_text())
    if (folder / "pixels.u8").stat().st_size != about["bytes"]:
        raise ValueError("pixels are missing")
    unreadable = {int(row): why for row, why in about["unreadable"].items()}
    return _Entry(np.load(folder / "index.npy"), about["fingerprint"], unreadable)


def _sizes_for_views(full_sizes: Indices, pixel_format: PixelFormat) -> Indices:
    """To views, a squashed or padded image is a square. Only "crop" keeps its true shape."""
    aspects = full_sizes.max(1) / full_sizes.min(1)
    if pixel_format.fit == "crop":
        warn_of_cropping(full_sizes[aspects.argmax()].tolist())
    elif aspects.max() > 1:
        return np.full_like(full_sizes, pixel_format.side)
    return full_sizes


def _choose_storage(size: int, cache: Path, device: torch.device) -> str:
    existing = next(parent for parent in cache.absolute().parents if parent.exists())
    if not cache.exists() and size > _DISK_FRACTION * shutil.disk_usage(existing).free:
        return "files"
    if device.type == "cuda":
        memory = torch.cuda.mem_get_info(device)[1]
    else:
        memory = psutil.virtual_memory().total
    fits = size < _MEMORY_FRACTION * memory and device.type in ("cpu", "cuda")
    return "device" if fits else "cache"
