"""Where images come from: folders, shards, `datasets`, torchvision, or the demo's generator."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torchvision
from numpy.typing import NDArray

from byolkit.core.data.cache import cache_root, digest
from byolkit.core.errors import UserError, refusing
from byolkit.core.paths import data_suffix, find_files
from byolkit.jobs.image.options import ImageDataOptions
from byolkit.jobs.image.tars import Member, read_tars
from byolkit.readers.columns import Column
from byolkit.readers.sources import dataset_sources, split_files
from byolkit.vision.encoded import Encoded
from byolkit.vision.files import (
    class_folders,
    files_key,
    image_files,
    is_image_name,
    relative_names,
)
from byolkit.vision.shapes import draw_shapes

if TYPE_CHECKING:
    from datasets import Dataset

_IMAGE = Column(("image", "img", "jpg", "jpeg", "png", "webp"), "--image_column")
_LABEL = Column(("label", "labels", "fine_label", "cls", "class"), "--label_column")
_SHARD_KINDS = {".parquet": "parquet", ".tar": "tar", ".tgz": "tar"}
_TORCHVISION_SETS = ("cifar10", "cifar100", "stl10")
# Shards beside loose images are a backup or a table, unless they are this many times as large.
_BACKUP_RATIO = 3
_DEMO_IMAGES = 4000


@dataclass
class ImageSource:
    """A set of images that are not decoded yet."""

    name: str
    key: str  # for the cache: it changes with any image
    labels: Sequence[str | None]  # each image's class, as it is written
    encoded: Callable[[int], Encoded]
    names: Sequence[str | Path] = ()  # if the images have any
    has_columns: bool = False  # it is a dataset or shards, to which the column options apply

    def __len__(self) -> int:
        return len(self.labels)

    def name_of(self, index: int) -> str:
        return str(self.names[index]) if self.names else f"{self.name}, row {index + 1}"


def find_sources(options: ImageDataOptions) -> tuple[ImageSource | None, ImageSource | None]:
    """Return the training and the evaluation images, as far as the options name them."""
    training = evaluation = None
    if options.train_dir:
        training = _from_files(options.train_dir, "--train_dir", options)
    elif name := options.dataset_name:
        training, evaluation = _from_torchvision(name, options) or _from_dataset(name, options)
    if options.eval_dir:
        evaluation = _from_files(options.eval_dir, "--eval_dir", options)
    return training, evaluation


def demo_source() -> ImageSource:
    name = "a demo on generated shapes (--train_dir gives yours)"
    return _from_array(name, *draw_shapes(_DEMO_IMAGES))


def _from_files(pattern: str, flag: str, options: ImageDataOptions) -> ImageSource:
    """Read a tree of images, whose top folders are their classes, or parquet or tar shards."""
    files = find_files(pattern, flag)
    shards = [file for file in files if data_suffix(file) in _SHARD_KINDS]
    loose = [file for file in files if is_image_name(file)]
    if not shards or (loose and _total_bytes(shards) <= _BACKUP_RATIO * _total_bytes(loose)):
        return _from_folder(pattern, flag, files)
    kinds = {_SHARD_KINDS[data_suffix(shard)] for shard in shards}
    if loose or len(kinds) > 1:
        other = loose[0] if loose else next(s for s in shards if s.suffix != shards[0].suffix)
        raise UserError(
            f"{flag}: {pattern} holds both {shards[0].name} and {other.name}, and one kind would "
            f"be left out. Name one kind, as in '{shards[0].parent}/*{shards[0].suffix}'."
        )
    if kinds == {"tar"}:
        return _from_tars(pattern, flag, shards, options)
    import datasets

    with refusing(f"{flag}: cannot read {shards[0]}", "Unpack it to a folder."):
        split = datasets.load_dataset("parquet", data_files=list(map(str, shards)), split="train")
    return _from_split(split, pattern, options)


def _total_bytes(files: Sequence[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _from_folder(pattern: str, flag: str, files: Sequence[Path]) -> ImageSource:
    images = image_files(pattern, flag, files)
    paths = [file.as_posix() for file in images]
    key = digest(relative_names(paths), files_key(images))
    return ImageSource(pattern, key, class_folders(paths), images.__getitem__, images)


def _from_tars(
    pattern: str, flag: str, archives: Sequence[Path], options: ImageDataOptions
) -> ImageSource:
    members, labels = read_tars(archives, flag, *_columns(options), options.cache_dir)
    key = digest(files_key(archives), [member.name for member in members])
    names = [f"{pattern}: {member.name}" for member in members]
    return ImageSource(
        pattern, key, labels, partial(_member_content, members), names, has_columns=True
    )


def _member_content(members: Sequence[Member], index: int) -> bytes:
    return members[index].read()


def _from_array(name: str, pixels: NDArray[np.uint8], labels: Sequence[str | None]) -> ImageSource:
    key = digest([hashlib.sha256(image.tobytes()).hexdigest() for image in pixels])
    return ImageSource(name, key, labels, pixels.__getitem__)


def _from_torchvision(
    given: str, options: ImageDataOptions
) -> tuple[ImageSource, ImageSource] | None:
    """Return the training and test sets, if torchvision has them. It verifies their checksums."""
    name = given.lower().replace("-", "")
    if name not in _TORCHVISION_SETS or Path(given).exists():
        return None
    root = cache_root(options.cache_dir) / "torchvision"
    load = partial(getattr(torchvision.datasets, name.upper()), root, download=True)
    cure = f"Check the connection, or put its archive in {root}."
    with refusing(f"--dataset_name: cannot download {name}", cure, OSError, RuntimeError):
        if name == "stl10":
            splits = [load(split="train+unlabeled"), load(split="test")]
            arrays = [(split.data.transpose(0, 2, 3, 1), split.labels) for split in splits]
        else:
            splits = [load(train=True), load(train=False)]
            arrays = [(split.data, split.targets) for split in splits]
    training, test = (
        _from_array(title, pixels, [str(label) if label >= 0 else None for label in labels])
        for title, (pixels, labels) in zip((name, f"{name} (test)"), arrays, strict=True)
    )
    return training, test


def _from_dataset(name: str, options: ImageDataOptions) -> tuple[ImageSource, ImageSource | None]:
    training, validation = dataset_sources(name, options.dataset_config_name)
    images = _from_split(training.split, training.name, options)
    if validation is None:
        return images, None
    return images, _from_split(validation.split, validation.name, options)


def _columns(options: ImageDataOptions) -> tuple[Column, Column]:
    return _IMAGE.named(options.image_column), _LABEL.named(options.label_column)


def _from_split(split: "Dataset", name: str, options: ImageDataOptions) -> ImageSource:
    import datasets

    image, label = _columns(options)
    columns = split.column_names
    typed = [column for column in columns if isinstance(split.features[column], datasets.Image)]
    if (index := image.find(columns)) is not None:
        image_column = columns[index]
    elif typed and not image.given:
        image_column = typed[0]
    else:
        raise image.missing(name, columns)

    labels: list[str | None] = [None] * len(split)
    if (index := label.find(columns)) is not None:
        classes = getattr(split.features[columns[index]], "names", None)
        labels = [
            None if value in (None, -1, "") else str(classes[value] if classes else value)
            for value in split.data.column(columns[index]).to_pylist()
        ]
    elif label.given:
        raise label.missing(name, columns)
    cells = split.select_columns([image_column]).with_format("arrow")
    key = digest(files_key(split_files(split)), image_column)
    return ImageSource(name, key, labels, partial(_cell_content, cells), has_columns=True)


def _cell_content(cells: "Dataset", index: int) -> Encoded:
    """A cell holds an image's bytes, its path, or a dict of both."""
    cell = cells[index].column(0)[0].as_py()
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    return Path(cell) if isinstance(cell, str) else cell or b""
