"""Image files in a folder: which they are, and the classes that their folders give them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from byolkit.core.console import warn
from byolkit.core.data.cache import digest, hash_files
from byolkit.core.errors import UserError
from byolkit.core.paths import data_suffix, find_files
from byolkit.vision.encoded import SUFFIXES

METADATA = "metadata.csv"  # Hugging Face's name for a table of labels among the images

_BYTES_HASHED = 2_000_000_000  # a few seconds of reading, at every launch
_ARCHIVES = (".zip", ".7z", ".rar", ".tar", ".tgz")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing", "unlabeled"}


def is_image_name(name: str | Path) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def image_files(pattern: str, flag: str, found: Sequence[Path] = ()) -> list[Path]:
    """Return the images that a file, folder or glob names, or those among the files `found`."""
    files = [file for file in found or find_files(pattern, flag) if file.name != METADATA]
    images = [file for file in files if is_image_name(file)]
    if not images:
        is_packed = any(data_suffix(file) in _ARCHIVES for file in files)
        cure = "Unpack it first" if is_packed else "Check the path"
        raise UserError(f"{flag}: {pattern} holds no images, such as .jpg. {cure}.")
    if others := [file for file in files if not is_image_name(file)]:
        warn(f"{flag}: skipped {len(others):,} files that are not images, such as {others[0]}.")
    return images


def files_key(files: Sequence[Path]) -> str:
    """Return a cache key that any edit changes. A very large set is known by its files' times."""
    states = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files)]
    if sum(size for size, *_ in states) > _BYTES_HASHED:
        return digest(states)
    return digest([hash_files([file]) if os.access(file, os.R_OK) else "" for file in files])


def relative_names(paths: Sequence[str]) -> list[str]:
    """Return the paths below the deepest folder that holds them all, which a move keeps."""
    common = os.path.commonpath({os.path.dirname(path) for path in paths})
    return [os.path.normpath(path).removeprefix(f"{common}/") for path in paths]


def class_folders(paths: Sequence[str]) -> list[str | None]:
    """Return each image's top folder, or the one below that if the top folders are splits."""
    parents = [name.split("/")[:-1] for name in relative_names(paths)]
    tops = sorted({folders[0] for folders in parents if folders})
    if _are_splits(tops):
        warn(
            f"the folders {', '.join(tops)} are splits and not classes, and all of them are used "
            "together. To keep them apart, give one to --train_dir and another to --eval_dir."
        )
        parents = [folders[1:] for folders in parents]
    return [folders[0] if folders else None for folders in parents]


def _are_splits(names: Sequence[str]) -> bool:
    """`train` and `val` are, and so are `seg_train` and `seg_test`; `test_1` and `test_2` not."""
    words = [frozenset(re.findall(r"[^\W\d_]+", name.lower())) for name in names]
    split_words = {some & _SPLITS for some in words}
    other_words = {some - _SPLITS for some in words}
    return all(split_words) and len(split_words) == len(names) and len(other_words) == 1
