"""A .npy file with one row for each input, and their names beside it, in bounded memory."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from byolkit.core.atomic import whole_file
from byolkit.core.console import say
from byolkit.core.errors import UserError
from byolkit.neighbors.search import Floats
from byolkit.readers.inputs import Input


def write_vectors(path: Path, batches: Iterable[tuple[list[Input], Floats]]) -> None:
    names_path = path.with_suffix(".names.txt")
    rows = unusable = width = 0
    with (
        whole_file(path) as vectors_staging,
        whole_file(names_path) as names_staging,
        vectors_staging.open("wb") as vectors,
        names_staging.open("w", encoding="utf-8", errors="backslashreplace") as names,
    ):
        _write_header(vectors, 0, 0)
        for items, block in batches:
            names.writelines(_one_line(item.name) + "\n" for item in items)
            vectors.write(block.astype("<f4").tobytes())
            rows, width = rows + len(block), block.shape[1]
            unusable += np.isnan(block[:, 0]).sum()
        if rows == unusable:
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
