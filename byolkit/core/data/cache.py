"""Prepared data, written once as an Arrow file and memory-mapped from then on."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from byolkit.core.atomic import whole_folder, write_whole
from byolkit.core.console import warn
from byolkit.core.errors import UserError, first_line

_FORMAT_VERSION = 3  # raise it whenever the same files would give other rows
_SAMPLED_BYTES = 2_000_000_000

# What follows this in a fingerprint is not compared with a checkpoint that predates it.
FINGERPRINT_EXTENSION = ";all="

Cell = Any  # or a row of cells; only the table's schema knows their types
Batches = Iterator[Sequence[tuple[object, ...]]]  # of rows, whose cells are in the schema's order


def cache_root(cache_dir: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "byolkit"
    return Path(cache_dir or default).expanduser()


def cache_folder(cache_dir: str | None, kind: str, *ingredients: object) -> Path:
    """The cache entry for these ingredients, which are hashes and settings, and never paths."""
    return cache_root(cache_dir) / f"{kind}-{digest(_FORMAT_VERSION, *ingredients)}"


def digest(*values: object) -> str:
    """A short hash of values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def hash_files(paths: Iterable[Path]) -> str:
    """A hash of the files' bytes, in this order."""
    return digest([_hash_file(path) for path in paths])


def hash_sample(files: Sequence[Path]) -> str:
    """A fingerprint of a stream's files: of their sizes, and of all their bytes.

    Up to 0.3, only evenly spaced files of a set over 2 GB were hashed. That hash comes first, so
    that those checkpoints resume, and the hash of all files follows it.
    """
    sizes = [file.stat().st_size for file in files]
    stride = max(1, math.ceil(sum(sizes) / _SAMPLED_BYTES))
    hash_file = _hash_file if stride == 1 else _remembered_hash
    hashes = [hash_file(file) if os.access(file, os.R_OK) else None for file in files]
    sampled = digest(sizes, digest([found for found in hashes[::stride] if found]))
    return sampled if stride == 1 else f"{sampled}{FINGERPRINT_EXTENSION}{digest(hashes)}"


def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the file.") from None


def _remembered_hash(path: Path) -> str:
    """A large corpus is read once, and not at each launch. Any write changes a file's ctime."""
    status = path.stat()
    version = digest(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    entry = cache_root(None) / "file-hashes" / version
    with suppress(OSError):
        return entry.read_text()
    content = _hash_file(path)
    with suppress(UserError):  # another process may be writing it, or the cache is read-only
        write_whole(entry, content)
    return content


class CachedTable:
    """Rows of a memory-mapped Arrow file, with the counts that were kept while writing it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        about = json.loads((folder / "about.json").read_text())
        self.fingerprint: str = about["fingerprint"]
        self.counts: dict[str, int] = about["counts"]
        self.arrow = pa.ipc.open_stream(pa.memory_map(str(folder / "rows.arrow"))).read_all()
        if len(self.arrow) != about["rows"]:
            raise ValueError("rows are missing")
        self._columns = dict(zip(self.arrow.column_names, self.arrow.columns, strict=True))

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return CachedTable, (self.folder,)  # a worker maps the file again, instead of a copy

    def __len__(self) -> int:
        return len(self.arrow)

    def take(self, indices: Sequence[int]) -> list[Cell]:
        """Each row as a dict, whose keys are the schema's."""
        return [{name: cells[i].as_py() for name, cells in self._columns.items()} for i in indices]

    def column(self, name: str, indices: Sequence[int]) -> list[Cell]:
        """Cell by cell, since Arrow's own `take` would first copy the whole column."""
        return [self._columns[name][index].as_py() for index in indices]


def cached_table(
    folder: Path, schema: pa.Schema, prepare: Callable[[dict[str, int]], Batches]
) -> CachedTable:
    """Open the entry, first writing it from `prepare(counts)` if it is not there or is damaged."""
    if folder.exists():
        try:
            return CachedTable(folder)
        except (OSError, ValueError, KeyError) as error:
            warn(f"{folder} is damaged ({first_line(error)}); preparing the data again.")
    counts: dict[str, int] = {}
    content = hashlib.sha256()
    rows = 0
    with whole_folder(folder, shared=True) as staging:
        path = str(staging / "rows.arrow")
        with pa.OSFile(path, "wb") as file, pa.ipc.new_stream(file, schema) as writer:
            for batch in filter(None, prepare(counts)):
                writer.write_batch(pa.record_batch(list(zip(*batch, strict=True)), schema=schema))
                rows += len(batch)
                # Row by row, so that the same rows in another file format are the same data.
                content.update("".join(map(repr, batch)).encode())
        about = {"fingerprint": content.hexdigest()[:24], "rows": rows, "counts": counts}
        (staging / "about.json").write_text(json.dumps(about))
    return CachedTable(folder)
