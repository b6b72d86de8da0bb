"""A .npy file with one row for each input, and their names beside it, in bounded memory."""

import itertools
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from byolkit.base.atomic import whole_file
from byolkit.base.console import say, warn
from byolkit.base.errors import UserError
from byolkit.readers.inputs import Input


def write_vectors(
    path: Path, inputs: Iterable[Input], embed: Callable[[list[Any]], Any], batch_size: int
) -> None:
    names_path = path.with_suffix(".names.txt")
    source = iter(tqdm(inputs, unit=" inputs", file=sys.stdout, disable=None, leave=False))
    rows = unusable = pending = width = 0
    with (
        whole_file(path) as vectors_staging,
        whole_file(names_path) as names_staging,
        vectors_staging.open("wb") as vectors,
        names_staging.open("w", encoding="utf-8", errors="backslashreplace") as names,
    ):
        _write_header(vectors, 0, 0)
        while batch := list(itertools.islice(source, batch_size)):
            usable = [item.content is not None for item in batch]
            for item in batch:
                names.write(_one_line(item.name) + "\n")
                if item.content is None:
                    warn(f"{item.name}: {item.fault}; its row is NaN.")
            rows, unusable = rows + len(batch), unusable + usable.count(False)
            embedded = None
            if any(usable):
                embedded = np.asarray(embed([i.content for i in batch if i.content is not None]))
                width = embedded.shape[1]
            if not width:  # the size of a NaN row is not known yet
                pending += len(batch)
                continue
            block = np.full((pending + len(batch), width), np.nan, dtype="<f4")
            if embedded is not None:
                block[pending:][usable] = embedded
            vectors.write(block.tobytes())
            pending = 0
        if not width:
            raise UserError("--input holds nothing that can be embedded. Check the path.")
        _write_header(vectors, rows, width)
    note = f" ({unusable:,} are NaN)" if unusable else ""
    say(f"Wrote {rows:,} vectors of size {width}{note} to {path}, and their names to {names_path}.")


def _write_header(file: BinaryIO, rows: int, width: int) -> None:
    """numpy pads a header to 128 bytes, so the true one can overwrite the placeholder."""
    file.seek(0)
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    np.lib.format.write_array_header_1_0(file, header)


def _one_line(name: str) -> str:
    return name if name.splitlines() == [name] else json.dumps(name)
