"""One text or image that is to be embedded or labelled."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from byolkit.core.console import listing, say
from byolkit.core.paths import find_data_files
from byolkit.readers.columns import ID, TEXT, Column, ColumnNames
from byolkit.readers.tables import matched_names, read_rows


class Input(NamedTuple):
    name: str  # the row's file and line, or the image's path
    content: Any  # a text, an image or its path, as the reader says; None if it is unusable
    fault: str = ""  # why it is unusable
    id: str | None = None  # if it is not the name
    label: str = ""
    purpose: str = ""  # why it was labelled, in a sheet of explore.py: "fit", "check" or "bulk"


def read_texts(
    pattern: str, flag: str, text_column: ColumnNames = None, id_column: str | None = None
) -> Iterator[Input]:
    """Every row of the files that `pattern` names, blank ones included.

    Without a column of ids, a row's id is its number. A row that lacks an id where others have
    one gets `row-N`, since a bare number might be another row's id.
    """
    files = find_data_files(pattern, flag)
    columns = TEXT.named(text_column), ID.named(id_column)
    id_names = sorted({name for file in files if (name := _id_name(file, columns))})
    if id_names and not id_column:
        say(f"{flag}: the ids come from the column {listing(id_names)}. --id_column names another.")
    prefix = "row-" if id_names else ""
    for number, (place, (text, cell)) in enumerate(read_rows(files, columns), 1):
        yield Input(place, text or None, "blank", _as_id(cell) or f"{prefix}{number}")


def _id_name(file: Path, columns: tuple[Column, Column]) -> str | None:
    return matched_names(file, columns)[-1]


def _as_id(cell: object) -> str:
    is_missing = cell is None or (isinstance(cell, float) and math.isnan(cell))
    return "" if is_missing else str(cell).strip()
