"""Prepared data, written once as an Arrow file and memory-mapped from then on."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from byolkit.core.atomic import whole_folder
from byolkit.core.console import warn
from byolkit.core.errors import UserError, first_line

_FORMAT_VERSION = 3  # raise it whenever the same files would give other rows
_BYTES_HASHED = 2_000_000_000

Batches = Iterator[Sequence[tuple[Any, ...]]]  # of rows, whose cells are in the schema's order


def cache_root(cache_dir: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "byolkit"
    return Path(cache_dir or default).expanduser()


def cache_folder(cache_dir: str | None, kind: str, *ingredients: Any) -> Path:
    """The entry for these ingredients: content hashes and settings, never paths."""
    return cache_root(cache_dir) / f"{kind}-{digest(_FORMAT_VERSION, *ingredients)}"


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def hash_files(paths: Iterable[Path]) -> str:
    """Stands for the files' bytes, in this order."""
    hashes = []
    for path in paths:
        try:
            with path.open("rb") as file:
                hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}. Check the file.") from None
    return digest(hashes)


def hash_sample(files: Sequence[Path]) -> str:
    """All sizes, and the bytes of evenly spaced files: of every file, in a set under 2 GB."""
    sizes = [file.stat().st_size for file in files]
    stride = max(1, math.ceil(sum(sizes) / _BYTES_HASHED))
    return digest(sizes, hash_files(file for file in files[::stride] if os.access(file, os.R_OK)))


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

    def take(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        return [{name: cells[i].as_py() for name, cells in self._columns.items()} for i in indices]

    def column(self, name: str, indices: Sequence[int]) -> list[Any]:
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
