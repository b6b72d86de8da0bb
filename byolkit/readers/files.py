"""From a file, folder or glob to the files that it means."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from byolkit.console import warn
from byolkit.errors import UserError, suggestion
from byolkit.readers.lines import is_binary

_COMPRESSED = (".gz", ".bz2", ".xz")
_ABOUT_THE_DATA = ("readme", "license", "licence")


def data_suffix(path: Path) -> str:
    """The suffix that tells the format: `.csv` for `Data.CSV.gz`."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in _COMPRESSED else suffix


def find_files(pattern: str, flag: str) -> list[Path]:
    """All files that `pattern` names, sorted by path. Hidden ones must be named outright."""
    check_exists(pattern, flag)
    return sorted(set(_matches(pattern)))


def check_exists(pattern: str, flag: str) -> None:
    if next(_matches(pattern), None):
        return
    path = Path(pattern).expanduser()
    if path.is_dir():
        raise UserError(f"{flag}: the folder {pattern} holds no files. Check the path.")
    if path.exists():
        raise UserError(f"{flag}: {pattern} is a pipe or device. Save the data to a file first.")
    neighbours = [entry.name for entry in path.parent.glob("*")]
    hint = suggestion(path.name, neighbours) or " Check the path."
    raise UserError(f"{flag}: there is no file or folder {pattern}.{hint}")


def find_data_files(pattern: str, flag: str) -> list[Path]:
    """As `find_files`, but without a folder's pictures, archives, README and licence."""
    files = find_files(pattern, flag)
    if len(files) == 1:
        return files
    strays = {
        file
        for file in files
        if file.stem.lower() in _ABOUT_THE_DATA
        or (data_suffix(file) != ".parquet" and is_binary(file))
    }
    if len(strays) == len(files):
        raise UserError(f"{flag}: none of the files in {pattern} is text or a table.")
    if strays:
        warn(f"{flag}: skipped {len(strays)} files that hold no data, such as {min(strays)}.")
    return [file for file in files if file not in strays]


def _matches(pattern: str) -> Iterator[Path]:
    path = Path(pattern).expanduser()
    # Unlike Path.glob, this takes absolute patterns and passes over hidden files.
    tops = [path] if path.exists() else map(Path, glob.iglob(str(path), recursive=True))
    return (file for top in tops for file in _walk(top))


def _walk(top: Path) -> Iterator[Path]:
    if top.is_file():
        yield top
    for folder, subfolders, names in os.walk(top, followlinks=True):
        here = Path(folder)
        above = {parent.resolve() for parent in (here, *here.parents)}
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith((".", "__MACOSX")) and (here / name).resolve() not in above
        ]
        visible = (here / name for name in names if not name.startswith("."))
        yield from (file for file in visible if file.is_file())
