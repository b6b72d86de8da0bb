"""From a file, folder or glob to the files that it means."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from byolkit.core.console import warn
from byolkit.core.errors import UserError, suggestion
from byolkit.core.lines import is_binary

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_WRITTEN_BY_A_RUN = re.compile(
    r"best|model|untouched|tensorboard|wandb|(checkpoint|set-aside|profile)-\d+|config\.yaml"
    r"|(environment|results|evaluation-\d+)\.json|metrics\.jsonl|\w+\.py"
)
_ABOUT_THE_DATA = ("readme", "license", "licence")


def data_suffix(path: Path) -> str:
    """The suffix that tells the format: `.csv` for `Data.CSV.gz`."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in _COMPRESSED else suffix


def find_files(pattern: str, flag: str) -> list[Path]:
    """All files that `pattern` names, sorted by path. Hidden ones must be named outright."""
    check_exists(pattern, flag)
    found = set(_matches(pattern))
    files = sorted(path for path in found if path.is_file())
    dead_links = [path for path in found.difference(files) if not path.exists()]
    if dead_links:
        warn(
            f"{flag}: skipped {len(dead_links):,} links that lead nowhere, "
            f"such as {min(dead_links)}."
        )
    return files


def check_exists(pattern: str, flag: str) -> None:
    """Raise UserError unless `pattern` names at least one file."""
    if any(path.is_file() for path in _matches(pattern)):
        return
    path = Path(pattern).expanduser()
    if path.is_dir():
        raise UserError(f"{flag}: the folder {pattern} holds no files. Check the path.")
    if path.exists():
        raise UserError(f"{flag}: {pattern} is a pipe or device. Save the data to a file first.")
    siblings = [entry.name for entry in path.parent.glob("*")]
    hint = suggestion(path.name, siblings) or " Check the path."
    raise UserError(f"{flag}: there is no file or folder {pattern}.{hint}")


def find_data_files(pattern: str, flag: str) -> list[Path]:
    """As `find_files`, but without a folder's images, arrays, archives, README and licence."""
    files = find_files(pattern, flag)
    if len(files) == 1:
        return files
    skipped = {file for file in files if not _holds_data(file)}
    if len(skipped) == len(files):
        raise UserError(f"{flag}: none of the files in {pattern} is text or a table.")
    if skipped:
        warn(f"{flag}: skipped {len(skipped)} files that hold no data, such as {min(skipped)}.")
    return [file for file in files if file not in skipped]


def would_match(pattern: str, file: Path) -> bool:
    """Whether `pattern` would name `file`, which need not exist yet."""
    path = Path(pattern).expanduser()
    parts = path.parts
    fixed = len(parts)  # how many parts come before the first wildcard
    if not path.exists():
        fixed = next((n for n, part in enumerate(parts) if glob.escape(part) != part), fixed)
    root = Path(*parts[:fixed])
    # A link may lead into the folder, or out of it.
    for locate in (os.path.abspath, os.path.realpath):
        located = Path(locate(file))
        if located.is_relative_to(locate(root)):
            below = located.relative_to(locate(root)).parts
            if not any(map(_is_hidden, below)) and _starts_with(below, parts[fixed:]):
                return True
    return False


def _starts_with(names: Sequence[str], wildcards: Sequence[str]) -> bool:
    """Whether the wildcards match this path, or one of the folders that it lies in."""
    if not wildcards:
        return True
    first, *rest = wildcards
    if first == "**":
        return any(_starts_with(names[start:], rest) for start in range(len(names) + 1))
    return bool(names) and fnmatch.fnmatchcase(names[0], first) and _starts_with(names[1:], rest)


def _holds_data(file: Path) -> bool:
    if file.stem.lower() in _ABOUT_THE_DATA or _lists_rows_of_an_array(file):
        return False
    return data_suffix(file) in (".parquet", *WORKBOOK_SUFFIXES) or not is_binary(file)


def _lists_rows_of_an_array(file: Path) -> bool:
    """`x.names.txt` beside `x.npy` belongs to that array."""
    stem = file.name.removesuffix(".names.txt")
    return stem != file.name and file.with_name(f"{stem}.npy").exists()


def _is_hidden(name: str) -> bool:
    """Archives made on a Mac hold `__MACOSX`, and Office keeps `~$x` beside an open document."""
    return name.startswith((".", "__MACOSX", "~$"))


def _matches(pattern: str) -> Iterator[Path]:
    """What the pattern names, and all files below that."""
    path = Path(pattern).expanduser()
    # Unlike Path.glob, this takes absolute patterns and skips hidden files.
    tops = [path] if path.exists() else map(Path, glob.iglob(str(path), recursive=True))
    for top in tops:
        yield top
        yield from _files_below(top)


def _files_below(top: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(top, followlinks=True):
        here = Path(folder)
        if {"environment.json", "config.yaml"} <= {*names}:  # a run, perhaps among the user's data
            for entries in (subfolders, names):
                entries[:] = [name for name in entries if not _WRITTEN_BY_A_RUN.fullmatch(name)]
        above = {parent.resolve() for parent in (here, *here.parents)}  # a link there is a loop
        subfolders[:] = [
            name
            for name in subfolders
            if not _is_hidden(name) and (here / name).resolve() not in above
        ]
        yield from (here / name for name in names if not _is_hidden(name))
