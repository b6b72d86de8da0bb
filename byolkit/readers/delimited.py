"""CSV and TSV: the separator, the quoting and the cells."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from byolkit.core.errors import UserError
from byolkit.core.lines import MAX_LINE_CHARACTERS, read_lines
from byolkit.core.paths import data_suffix
from byolkit.readers.columns import Column, is_known_name
from byolkit.readers.layout import (
    MAX_TITLE_ROWS,
    GridRow,
    RawRow,
    Request,
    find_layout,
    first_few,
    grid_rows,
    usual_width,
    without_titles,
)

_TSV_CELL = r'(?:"(?:[^"]++|"")*+"|[^"\t]*+)'
_QUOTED_TSV_ROW = re.compile(rf"{_TSV_CELL}(?:\t{_TSV_CELL})*+")
_ROWS_THAT_PROVE_QUOTING = 100
# The fraction of rows that must have the same number of cells. A single column of prose often
# has one comma a line, so it takes more to split a file from which one column is read.
_REGULAR_ROWS = 0.6
_REGULAR_ROWS_FOR_ONE_COLUMN = 0.95


class Dialect(NamedTuple):
    separator: str
    is_quoted: bool


class Fit(NamedTuple):
    """How well a dialect fits a file. The fields are compared in this order."""

    header_size: int  # its cells and its known names; 0 if it has no known name
    is_table: bool
    has_just_the_columns: bool
    is_regular: bool


def delimited_rows(path: Path, request: Request) -> Iterator[RawRow]:
    """Read by the separator that gives the plainest header, or else the most regular rows."""
    samples = _samples(path)
    if not all(samples.values()):  # the file holds nothing but separators
        return
    dialect = max(samples, key=lambda dialect: _fit(samples[dialect], request.columns))
    where = f"{path}, line"
    layout = find_layout(where, samples[dialect], request)
    yield from grid_rows(where, layout, _grid(path, dialect, layout.start, layout.width), request)


def has_header(path: Path, columns: Sequence[Column]) -> bool:
    """Whether a file that may be prose is a table of several columns, with a known name on top."""
    top = itertools.islice(first_few(read_lines(path)), MAX_TITLE_ROWS + 1)
    cells = (cell for _, line in top for cell in re.split("[\t,;|]", line))
    if not any(is_known_name(cell.strip('" '), columns) for cell in cells):
        return False  # before the dialects are tried, which may read a whole corpus
    for dialect, sample in _samples(path).items():
        if not sample:
            continue
        table = [row.cells for row in without_titles(sample, columns)]
        header = table[0]
        width, regular = usual_width(table)
        is_regular = width == len(header) and regular >= _REGULAR_ROWS_FOR_ONE_COLUMN
        is_table = width > 1 and (is_regular or dialect.separator == "\t")  # prose has no tabs
        if is_table and any(is_known_name(cell, columns) for cell in header):
            return True
    return False


def _samples(path: Path) -> dict[Dialect, list[GridRow]]:
    return {
        dialect: list(first_few(_grid(path, dialect, strict=False))) for dialect in _dialects(path)
    }


def _dialects(path: Path) -> list[Dialect]:
    """The likeliest first. Only tabs are written both with and without quoting."""
    comma, semicolon, bar = (Dialect(separator, is_quoted=True) for separator in ",;|")
    if data_suffix(path) != ".csv":
        return [Dialect("\t", _uses_quoting(path)), comma, semicolon, bar]
    has_tabs = any("\t" in line for _, line in first_few(read_lines(path)))
    return [comma, semicolon, Dialect("\t", not has_tabs or _uses_quoting(path)), bar]


def _fit(sample: list[GridRow], columns: Sequence[Column]) -> Fit:
    table = [row.cells for row in without_titles(sample, columns)]
    header = table[0]
    known = sum(is_known_name(cell, columns) for cell in header)
    width, regular = usual_width(table)
    has_header = known > 0 and (width > 1 or len(header) > 1 or regular == 1)

    required = sum(column.required for column in columns)
    width, regular = usual_width([row.cells for row in sample])
    enough = _REGULAR_ROWS_FOR_ONE_COLUMN if required == 1 else _REGULAR_ROWS
    is_table = width > 1 and regular >= enough
    header_size = known + len(header) if has_header else 0
    return Fit(header_size, is_table, is_table and width == required, regular == 1)


def _grid(
    path: Path, dialect: Dialect, start: int = 1, width: int = 0, *, strict: bool = True
) -> Iterator[GridRow]:
    """The filled rows from line `start` on. Only if `strict` is broken quoting refused."""
    numbered = itertools.islice(read_lines(path), start - 1, None)
    if not dialect.is_quoted:
        yield from (GridRow(number, line.split("\t")) for number, line in numbered if line.strip())
        return

    latest_line = ""

    def lines() -> Iterator[str]:
        nonlocal latest_line
        for _, line in numbered:
            latest_line = line
            yield f"{line}\n"

    csv.field_size_limit(MAX_LINE_CHARACTERS)
    reader = csv.reader(lines(), delimiter=dialect.separator, strict=strict, skipinitialspace=True)
    row_start = start
    has_rows = False
    try:
        for cells in reader:
            # In a table of one column, a writer quotes an empty cell to keep its row.
            if "".join(cells).strip() or (width == 1 and latest_line == '""'):
                has_rows = True
                yield GridRow(row_start, cells)
            row_start = start + reader.line_num
    except csv.Error as error:
        if strict or not has_rows:  # or the file would pass for an empty one
            is_too_long = "field limit" in str(error)
            limit = f" within {MAX_LINE_CHARACTERS:,} characters" if is_too_long else ""
            raise UserError(
                f"{path}, line {row_start}: a cell opens with a quote and does not end with one"
                f'{limit}. Put the whole cell in quotes, and double those inside it ("").'
            ) from None


def _uses_quoting(path: Path) -> bool:
    """Spreadsheets quote a TSV's cells. Corpora do not, and have quotes outside quoted cells."""
    row = ""
    quotes = quoted_rows = 0
    for _, line in read_lines(path):
        row += line
        quotes += line.count('"')
        if quotes % 2 and len(row) < MAX_LINE_CHARACTERS:  # the row goes on in the next line
            continue
        if quotes:
            if not _QUOTED_TSV_ROW.fullmatch(row):
                return False
            quoted_rows += 1
        row = ""
        quotes = 0
        if quoted_rows == _ROWS_THAT_PROVE_QUOTING:
            break
    return quoted_rows > 0 and not quotes
