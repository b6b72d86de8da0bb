"""Where pictures come from: folders, shards, `datasets`, torchvision, or the demo's generator."""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from byolkit.base.console import warn
from byolkit.base.errors import UserError, first_line
from byolkit.base.paths import data_suffix, find_files
from byolkit.data.cache import cache_root, digest, hash_sample
from byolkit.readers.columns import Column
from byolkit.readers.hub import load_shards, split_files
from byolkit.readers.sources import Source
from byolkit.vision.decoding import SUFFIXES
from byolkit.vision.deep import Encoded
from byolkit.vision.shapes import draw_shapes

_SHARDS = {".parquet": "parquet", ".tar": "webdataset", ".tgz": "webdataset"}
_TORCHVISION = ("cifar10", "cifar100", "stl10")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing", "unlabeled"}
_FILES_COMPARED = 50_000
METADATA = "metadata.csv"


@dataclass
class PictureSet:
    name: str
    content: str  # a hash
    labels: Sequence[str | None]  # a class name for each picture
    encoded: Callable[[int], Encoded]
    names: Sequence[object] | None = None

    def name_of(self, index: int) -> str:
        return str(self.names[index]) if self.names else f"{self.name}, row {index + 1}"


def picture_files(pattern: str, flag: str, found: Sequence[Path] = ()) -> list[Path]:
    files = [file for file in found or find_files(pattern, flag) if file.name != METADATA]
    pictures = [file for file in files if file.suffix.lower() in SUFFIXES]
    if not pictures:
        raise UserError(
            f"{flag}: {pattern} holds no pictures, such as .jpg or .png. Check the path."
        )
    if strays := [file for file in files if file.suffix.lower() not in SUFFIXES]:
        warn(
            f"{flag}: passed over {len(strays):,} files that are no pictures, such as {strays[0]}."
        )
    return pictures


def picture_set(source: Source, flag: str, columns: tuple[Column, Column]) -> PictureSet:
    """A split; a tree of pictures, whose top folders are classes; or parquet or tar shards."""
    if source.split is not None:
        return _from_split(source.split, source.name, columns)
    shards = [file for file in source.files if data_suffix(file) in _SHARDS]
    if shards and not any(file.suffix.lower() in SUFFIXES for file in source.files):
        split = load_shards(_SHARDS[data_suffix(shards[0])], shards, flag)
        return _from_split(split, source.name, columns)
    pictures = picture_files(source.name, flag, source.files)
    names = _relative_names([file.as_posix() for file in pictures])
    content = digest(names, hash_sample(pictures))
    return PictureSet(source.name, content, _top_folders(names), pictures.__getitem__, pictures)


def torchvision_sets(
    name: str | None, cache_dir: str | None
) -> tuple[PictureSet, PictureSet] | None:
    plain = (name or "").lower().replace("-", "")
    if plain not in _TORCHVISION or Path(name or "").exists():
        return None
    return _from_torchvision(plain, cache_root(cache_dir) / "torchvision")


def demo() -> PictureSet:
    pixels, labels = draw_shapes(4000)
    return _from_array(
        "a demo on generated shapes (give --train_dir to use your own pictures)", pixels, labels
    )


def _from_array(name: str, pixels: Any, labels: Sequence[str | None]) -> PictureSet:
    content = hashlib.sha256()
    for picture in pixels:
        content.update(picture.tobytes())
    return PictureSet(name, content.hexdigest(), labels, pixels.__getitem__)


def _from_torchvision(name: str, root: Path) -> tuple[PictureSet, PictureSet]:
    """torchvision checks each download against its published checksum before it opens it."""
    from torchvision import datasets

    load = partial(getattr(datasets, name.upper()), root, download=True)
    try:
        if name == "stl10":
            splits = [load(split="train+unlabeled"), load(split="test")]
            arrays = [(split.data.transpose(0, 2, 3, 1), split.labels) for split in splits]
        else:
            splits = [load(train=True), load(train=False)]
            arrays = [(split.data, split.targets) for split in splits]
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"--dataset_name: cannot download {name} ({first_line(error)}). Check the connection, "
            f"or put its archive in {root}."
        ) from None
    training, test = (
        _from_array(title, pixels, [str(label) if label >= 0 else None for label in labels])
        for title, (pixels, labels) in zip((name, f"{name} (test)"), arrays, strict=True)
    )
    return training, test


def _from_split(split: Any, name: str, columns: tuple[Column, Column]) -> PictureSet:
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
        labels = _top_folders(_relative_names(split.data.column("__key__").to_pylist()))
    cells = split.select_columns([image_column]).with_format("arrow")
    content = digest(hash_sample(split_files(split)), image_column)
    return PictureSet(name, content, labels, partial(_cell_content, cells))


def _cell_content(cells: Any, index: int) -> Encoded:
    cell = cells[index].column(0)[0].as_py()
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    return Path(cell) if isinstance(cell, str) else cell or b""


def _relative_names(paths: Sequence[str]) -> list[str]:
    """Below the deepest folder that holds them all, so that a moved tree keeps its names."""
    shared = os.path.commonpath({os.path.dirname(path) for path in paths})
    return [os.path.normpath(path).removeprefix(f"{shared}/") for path in paths]


def _top_folders(names: Sequence[str]) -> list[str | None]:
    tops = [PurePosixPath(name).parts[0] if "/" in name else None for name in names]
    found = sorted({top for top in tops if top})
    if found and {top.lower() for top in found} <= _SPLITS:
        warn(
            f"the folders {', '.join(found)} are splits and no classes, and all of them are used "
            "together. To keep them apart, give one to --train_dir and another to --eval_dir."
        )
        inner = (PurePosixPath(name).parts[1:] for name in names)
        return [parts[0] if len(parts) > 1 else None for parts in inner]
    return tops


def count_copies(evaluation: PictureSet, training: PictureSet) -> int:
    """How many evaluation files have the bytes of a training file. Only equal sizes are read."""
    ours, theirs = (
        {path: path.stat().st_size for path in source.names or () if isinstance(path, Path)}
        for source in (evaluation, training)
    )
    sizes = set(ours.values()) & set(theirs.values())

    def contents(files: dict[Path, int]) -> Iterator[tuple[int, bytes]]:
        for path, size in files.items():
            if size in sizes and os.access(path, os.R_OK):
                yield size, hashlib.sha256(path.read_bytes()).digest()

    known = set(itertools.islice(contents(theirs), _FILES_COMPARED))
    return sum(content in known for content in contents(ours))
