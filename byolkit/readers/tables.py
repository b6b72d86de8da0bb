"""Rows from txt, JSON, JSON Lines, CSV, TSV, Excel and parquet files, through one interface."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from byolkit.core.errors import UserError
from byolkit.core.lines import read_lines
from byolkit.core.paths import WORKBOOK_SUFFIXES, data_suffix
from byolkit.readers.columns import Column
from byolkit.readers.delimited import delimited_rows, has_header
from byolkit.readers.layout import RawRow, Request, first_few
from byolkit.readers.records import Record, json_records, keyed_rows, parquet_rows
from byolkit.readers.workbooks import workbook_rows

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (*JSON_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet", ".csv", ".tsv", ".tab")

_SAMPLED_ROWS = 50


class Row(NamedTuple):
    place: str  # the file and the line, for messages
    values: tuple[Any, ...]  # one for each column, of its kind; None for an absent optional one


def read_rows(
    files: Iterable[Path],
    columns: Sequence[Column],
    *,
    by_position: bool = False,
    quiet: bool = False,
    with_rest: bool = False,
) -> Iterator[Row]:
    """The given columns of every row. A blank line of plain text is a row with an empty text.

    - `by_position`: a table that has just the required columns needs no header.
    - `quiet`: do not warn of what was taken for a title, a header or a total.
    - `with_rest`: add one more value, a dict of the other cells by their columns' names.
    """
    request = Request(_parts(columns), by_position, quiet)
    for path in files:
        yield from _converted(_raw_rows(path, request, with_rest), columns, with_rest)


def read_records(
    records: Iterable[tuple[str, Record]], columns: Sequence[Column], with_rest: bool = False
) -> Iterator[Row]:
    """As `read_rows`, from mappings that each come with their place."""
    return _converted(keyed_rows(iter(records), _parts(columns)), columns, with_rest)


def row_of(record: Record, columns: Sequence[Column], place: str, with_rest: bool = False) -> Row:
    return next(read_records([(place, record)], columns, with_rest))


def sample_rows(path: Path, columns: Sequence[Column], by_position: bool = False) -> list[Row]:
    """The first rows, or none if the file lacks such columns. For telling layouts apart."""
    try:
        rows = read_rows([path], columns, by_position=by_position, quiet=True)
        first = next(rows)
    except (UserError, StopIteration):
        return []
    return [first, *itertools.islice(rows, _SAMPLED_ROWS)]


def column_names(path: Path, columns: Sequence[Column], by_position: bool = False) -> list[str]:
    """All names in the header of a table that has `columns`. Empty for any other file."""
    rows = _first_raw_rows(path, Request(_parts(columns), by_position, quiet=True))
    return list(dict.fromkeys(name for row in rows for name in row.names))


def matched_names(path: Path, columns: Sequence[Column]) -> list[str | None]:
    """The name, or else the number, under which the file has each column. None if it lacks it."""
    request = Request(_parts(columns), quiet=True)
    matched: list[str | None] = [None] * len(request.columns)
    for row in _first_raw_rows(path, request):
        for number, index in enumerate(row.indices):
            if index is not None and matched[number] is None:
                name = row.names[index] if row.names else ""
                matched[number] = name or str(index + 1)
    return matched


def is_tab_separated(path: Path) -> bool:
    """Whether most of its first lines hold a tab. Commas prove nothing, since prose has them."""
    lines = [line for _, line in first_few(read_lines(path)) if line]
    return 2 * sum("\t" in line for line in lines) > len(lines)


def _parts(columns: Sequence[Column]) -> list[Column]:
    return [part for column in columns for part in column.parts()]


def _first_raw_rows(path: Path, request: Request) -> list[RawRow]:
    """A fault is passed over here, and reported when the file is read."""
    rows: list[RawRow] = []
    try:
        rows.extend(first_few(_raw_rows(path, request)))
    except UserError:
        return rows
    return rows


def _raw_rows(path: Path, request: Request, with_rest: bool = False) -> Iterator[RawRow]:
    suffix = data_suffix(path)
    if suffix == ".parquet":
        return parquet_rows(path, request.columns, with_rest)
    if suffix in JSON_SUFFIXES:
        return keyed_rows(json_records(path, request.columns), request.columns)
    if suffix in WORKBOOK_SUFFIXES:
        return workbook_rows(path, request)
    if suffix in TABLE_SUFFIXES or _is_read_as_table(path, request):
        return delimited_rows(path, request)
    indices = [0 if column.required else None for column in request.columns]
    return (RawRow(f"{path}, line {n}", (), indices, [line]) for n, line in read_lines(path))


def _is_read_as_table(path: Path, request: Request) -> bool:
    """For a file whose suffix does not say."""
    columns = request.columns
    needed = [column for column in columns if column.required or column.given]
    if len(needed) > 1 or needed[0].position is not None:
        return True
    if not needed[0].role:
        return False
    may_have_labels = request.by_position and any(column.role == "label" for column in columns)
    return (may_have_labels and is_tab_separated(path)) or has_header(path, columns)


def _converted(rows: Iterable[RawRow], columns: Sequence[Column], with_rest: bool) -> Iterator[Row]:
    """From raw rows, whose indices are those of the columns' parts."""
    parts = _parts(columns)
    for place, names, indices, cells in rows:
        values = []
        for part, index in zip(parts, indices, strict=True):
            if index is not None:
                values.append(part.convert(cells[index], place))
            else:
                values.append("" if part.required else None)
        if len(parts) > len(columns):
            values = _joined(values, columns)
        if with_rest:
            values.append({n: cells[i] for i, n in enumerate(names) if n and i not in indices})
        yield Row(place, tuple(values))


def _joined(part_values: list[object], columns: Sequence[Column]) -> list[object]:
    """One value for each column. The filled cells of several parts become the lines of a text."""
    remaining = iter(part_values)
    values: list[object] = []
    for column in columns:
        cells = list(itertools.islice(remaining, 1 + len(column.joined_with)))
        if column.joined_with:
            values.append("\n".join(str(cell) for cell in cells if cell))
        else:
            values.append(cells[0])
    return values
