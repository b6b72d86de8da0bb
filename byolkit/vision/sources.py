"""Where images come from: folders, shards, `datasets`, torchvision, or the demo's generator."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torchvision

from byolkit.core.console import warn
from byolkit.core.data.cache import cache_root, digest, hash_files
from byolkit.core.errors import UserError, refusing
from byolkit.core.paths import data_suffix, find_files
from byolkit.readers.columns import Column
from byolkit.readers.sources import Source, split_files
from byolkit.vision.decoding import SUFFIXES, Encoded
from byolkit.vision.shapes import draw_shapes

_SHARDS = {".parquet": "parquet", ".tar": "webdataset", ".tgz": "webdataset"}
_ARCHIVES = (".zip", ".7z", ".rar", ".tar", ".tgz")
_TORCHVISION = ("cifar10", "cifar100", "stl10")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing", "unlabeled"}
_BYTES_HASHED = 2_000_000_000
METADATA = "metadata.csv"


@dataclass
class PictureSet:
    name: str
    content: str  # the cache's key
    labels: Sequence[str | None]  # a class name for each image
    encoded: Callable[[int], Encoded]
    paths: Sequence[Path] = ()  # if each image is a file

    def name_of(self, index: int) -> str:
        return str(self.paths[index]) if self.paths else f"{self.name}, row {index + 1}"


def files_key(files: Sequence[Path]) -> str:
    """Any edit changes it. A set too large to read at every launch is known by its files' times."""
    states = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files)]
    if sum(size for size, *_ in states) > _BYTES_HASHED:
        return digest(states)
    return digest([hash_files([file]) if os.access(file, os.R_OK) else "" for file in files])


def image_files(pattern: str, flag: str, found: Sequence[Path] = ()) -> list[Path]:
    files = [file for file in found or find_files(pattern, flag) if file.name != METADATA]
    pictures = [file for file in files if file.suffix.lower() in SUFFIXES]
    if not pictures:
        is_packed = any(data_suffix(file) in _ARCHIVES for file in files)
        cure = "Unpack it first" if is_packed else "Check the path"
        raise UserError(f"{flag}: {pattern} holds no images, such as .jpg. {cure}.")
    if strays := [file for file in files if file.suffix.lower() not in SUFFIXES]:
        warn(f"{flag}: passed over {len(strays):,} files that are no images, like {strays[0]}.")
    return pictures


def picture_set(source: Source | None, flag: str, columns: Sequence[Column]) -> PictureSet | None:
    """A split; a tree of images, whose top folders are classes; or parquet or tar shards."""
    if source is None:
        return None
    if source.split is not None:
        return _from_split(source.split, source.name, columns)
    shards = [file for file in source.files if data_suffix(file) in _SHARDS]
    if shards and not any(file.suffix.lower() in SUFFIXES for file in source.files):
        import datasets

        builder, files = _SHARDS[data_suffix(shards[0])], list(map(str, shards))
        with refusing(f"{flag}: cannot read {shards[0]}", "Unpack it to a folder."):
            split = datasets.load_dataset(builder, data_files=files, split="train")
        return _from_split(split, source.name, columns)
    pictures = image_files(source.name, flag, source.files)
    paths = [file.as_posix() for file in pictures]
    content = digest(_relative_names(paths), files_key(pictures))
    return PictureSet(source.name, content, class_folders(paths), pictures.__getitem__, pictures)


def demo() -> PictureSet:
    return _from_array("a demo on generated shapes (--train_dir gives yours)", *draw_shapes(4000))


def _from_array(name: str, pixels: Any, labels: Sequence[str | None]) -> PictureSet:
    content = digest([hashlib.sha256(picture.tobytes()).hexdigest() for picture in pixels])
    return PictureSet(name, content, labels, pixels.__getitem__)


def torchvision_sets(given: str, cache_dir: str | None) -> list[PictureSet]:
    """The training and test sets, if torchvision has them. It opens only what has its checksum."""
    name, root = given.lower().replace("-", ""), cache_root(cache_dir) / "torchvision"
    if name not in _TORCHVISION or Path(given).exists():
        return []
    load = partial(getattr(torchvision.datasets, name.upper()), root, download=True)
    cure = f"Check the connection, or put its archive in {root}."
    with refusing(f"--dataset_name: cannot download {name}", cure, OSError, RuntimeError):
        if name == "stl10":
            splits = [load(split="train+unlabeled"), load(split="test")]
            arrays = [(split.data.transpose(0, 2, 3, 1), split.labels) for split in splits]
        else:
            splits = [load(train=True), load(train=False)]
            arrays = [(split.data, split.targets) for split in splits]
    return [
        _from_array(title, pixels, [str(label) if label >= 0 else None for label in labels])
        for title, (pixels, labels) in zip((name, f"{name} (test)"), arrays, strict=True)
    ]


def _from_split(split: Any, name: str, columns: Sequence[Column]) -> PictureSet:
    import datasets

    image, label = columns
    names, features = split.column_names, split.features
    typed = [column for column in names if isinstance(features[column], datasets.Image)]
    found = image.find(names)
    if found is None and (image.given or not typed):
        raise image.missing(name, names)
    image_column = typed[0] if found is None else names[found]
    labels: list[str | None] = [None] * len(split)
    if (index := label.find(names)) is not None:
        classes = getattr(features[names[index]], "names", None)
        labels = [
            None if value in (None, -1, "") else str(classes[value] if classes else value)
            for value in split.data.column(names[index]).to_pylist()
        ]
    elif label.given:
        raise label.missing(name, names)
    elif "__key__" in names:  # a tar file of class folders
        labels = class_folders(split.data.column("__key__").to_pylist())
        if others := split.data.column(image_column).null_count:
            warn(f"{name}: {others:,} entries are no .{image_column}. Unpack it to use them too.")
    cells = split.select_columns([image_column]).with_format("arrow")
    content = digest(files_key(split_files(split)), image_column)
    return PictureSet(name, content, labels, partial(_cell_content, cells))


def _cell_content(cells: Any, index: int) -> Encoded:
    cell = cells[index].column(0)[0].as_py()
    cell = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
    return Path(cell) if isinstance(cell, str) else cell or b""


def _relative_names(paths: Sequence[str]) -> list[str]:
    """Below the deepest folder that holds them all, so that a moved tree keeps its names."""
    shared = os.path.commonpath({os.path.dirname(path) for path in paths})
    return [os.path.normpath(path).removeprefix(f"{shared}/") for path in paths]


def _are_splits(names: Sequence[str]) -> bool:
    """As `train` and `val` are, or `seg_train` and `seg_test`; but not `test_1` and `test_2`."""
    words = [frozenset(re.findall(r"[^\W\d_]+", name.lower())) for name in names]
    kinds, rests = {own & _SPLITS for own in words}, {own - _SPLITS for own in words}
    return all(kinds) and len(kinds) == len(names) and len(rests) == 1


def class_folders(paths: Sequence[str]) -> list[str | None]:
    """Each image's top folder, or the one below a split's."""
    folders = [name.split("/")[:-1] for name in _relative_names(paths)]
    tops = sorted({own[0] for own in folders if own})
    if _are_splits(tops):
        warn(
            f"the folders {', '.join(tops)} are splits and no classes, and all of them are used "
            "together. To keep them apart, give one to --train_dir and another to --eval_dir."
        )
        folders = [own[1:] for own in folders]
    return [own[0] if own else None for own in folders]
