"""A .npy file with one row for each input, and their names beside it, in bounded memory."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from byolkit.core.console import counted, say
from byolkit.core.errors import UserError
from byolkit.core.outputs import output_file
from byolkit.formats.outputs import VECTOR_NAMES, VECTORS
from byolkit.neighbors.search import Floats
from byolkit.readers.inputs import Input


def write_vectors(
    path: Path, names_path: Path, batches: Iterable[tuple[list[Input], Floats]]
) -> None:
    """Write what `Embedder.batches` yields. Neither file appears before both are complete."""
    num_rows = 0
    num_unusable = 0
    size = 0
    with (
        output_file(path, VECTORS) as vectors_staging,
        output_file(names_path, VECTOR_NAMES) as names_staging,
        vectors_staging.open("wb") as vectors_file,
        names_staging.open("w", encoding="utf-8", errors="backslashreplace") as names_file,
    ):
        _write_header(vectors_file, num_rows, size)
        for items, vectors in batches:
            names_file.writelines(_one_line(item.name) + "\n" for item in items)
            vectors_file.write(vectors.astype("<f4").tobytes())
            num_rows += len(vectors)
            num_unusable += np.isnan(vectors[:, 0]).sum()
            size = vectors.shape[1]
        if num_rows == num_unusable:
            raise UserError(
                "--input holds nothing that can be embedded. Check its rows and column."
            )
        _write_header(vectors_file, num_rows, size)
    note = f" ({num_unusable:,} of them NaN)" if num_unusable else ""
    say(
        f"Wrote {counted(num_rows, 'vector')} of size {size}{note} to {path}, "
        f"and their names to {names_path}."
    )


def _write_header(file: BinaryIO, num_rows: int, size: int) -> None:
    """numpy pads a header to 128 bytes, so the true one can overwrite the placeholder."""
    file.seek(0)
    header = {"descr": "<f4", "fortran_order": False, "shape": (num_rows, size)}
    np.lib.format.write_array_header_1_0(file, header)


def _one_line(name: str) -> str:
    return name if name.splitlines() == [name] else json.dumps(name)
