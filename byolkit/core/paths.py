"""From a file, folder or glob to the files that it means."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from byolkit.core.console import warn
from byolkit.core.errors import UserError, suggestion
from byolkit.core.lines import is_binary

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_STORED = re.compile(r"(model|heads)\.safetensors|(byolkit|checksums|config|tokenizer)\.json")
_OF_A_RUN = re.compile(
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
    dead: list[Path] = []
    files = sorted(set(_matches(pattern, dead)))
    if dead:
        warn(f"{flag}: skipped {len(dead):,} links that lead nowhere, such as {min(dead)}.")
    return files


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
    """As `find_files`, but without a folder's images, archives, README and licence."""
    files = find_files(pattern, flag)
    if len(files) == 1:
        return files
    strays = {
        file
        for file in files
        if file.stem.lower() in _ABOUT_THE_DATA
        or _names_vectors(file)
        or (data_suffix(file) not in (".parquet", *WORKBOOK_SUFFIXES) and is_binary(file))
    }
    if len(strays) == len(files):
        raise UserError(f"{flag}: none of the files in {pattern} is text or a table.")
    if strays:
        warn(f"{flag}: skipped {len(strays)} files that hold no data, such as {min(strays)}.")
    return [file for file in files if file not in strays]


def check_output(output: Path, inputs: Mapping[str, str | None], own: str = "--output") -> None:
    """Before any work: `output` must be free to become a file. `inputs` are patterns, by flag."""
    if not output.exists():
        return
    if not output.is_file():
        kind = "a folder" if output.is_dir() else "a pipe or device"
        raise UserError(f"{own}: {output} is {kind}. Name a file.")
    if _STORED.fullmatch(output.name):
        raise UserError(f"{own}: {output} is part of a model or an index. Choose another name.")
    for flag, pattern in inputs.items():
        for file in _matches(pattern) if pattern else ():
            is_ours = file != Path(pattern or "") and (
                file.suffix == ".npy" or _names_vectors(file)
            )
            if file.samefile(output) and not is_ours:
                raise UserError(f"{own} would overwrite {output}, of {flag}. Choose another name.")


def _names_vectors(file: Path) -> bool:
    """What embed.py wrote beside its vectors is not an input."""
    stem = file.name.removesuffix(".names.txt")
    return stem != file.name and file.with_name(f"{stem}.npy").exists()


def _matches(pattern: str, dead_links: list[Path] | None = None) -> Iterator[Path]:
    path = Path(pattern).expanduser()
    # Unlike Path.glob, this takes absolute patterns and passes over hidden files.
    tops = [path] if path.exists() else map(Path, glob.iglob(str(path), recursive=True))
    for found in (found for top in tops for found in _walk(top)):
        if found.is_file():
            yield found
        elif dead_links is not None and found.is_symlink() and not found.exists():
            dead_links.append(found)


def _walk(top: Path) -> Iterator[Path]:
    yield top
    for folder, subfolders, names in os.walk(top, followlinks=True):
        here = Path(folder)
        if {"environment.json", "config.yaml"} <= {*names}:  # a run, perhaps among the user's data
            for entries in (subfolders, names):
                entries[:] = [name for name in entries if not _OF_A_RUN.fullmatch(name)]
        above = {parent.resolve() for parent in (here, *here.parents)}
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith((".", "__MACOSX")) and (here / name).resolve() not in above
        ]
        # Office keeps a `~$` file beside each document that is open.
        yield from (here / name for name in names if not name.startswith((".", "~$")))
