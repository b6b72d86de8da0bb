"""CSV and TSV: the separator, the quoting and the cells."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from byolkit.core.errors import UserError
from byolkit.core.lines import MAX_LINE_CHARACTERS, read_lines
from byolkit.core.paths import data_suffix
from byolkit.readers.columns import Column, is_known_name
from byolkit.readers.layout import Located, Record, grid_rows, usual_width, without_titles

T = TypeVar("T")

_TSV_CELL = r'(?:"(?:[^"]++|"")*+"|[^"\t]*+)'
_QUOTED_TSV_ROW = re.compile(rf"{_TSV_CELL}(?:\t{_TSV_CELL})*+")
_ROWS_THAT_PROVE_QUOTING = 100


class Dialect(NamedTuple):
    separator: str
    is_quoted: bool


def delimited_rows(
    path: Path, columns: Sequence[Column], by_position: bool, quiet: bool
) -> Iterator[Located]:
    """By the separator that gives the plainest header, or else the most regular rows."""
    separators = ",;\t|" if data_suffix(path) == ".csv" else "\t,;|"
    # Only tabs are written both with and without quoting. Spare a CSV the search for quotes.
    may_be_tsv = separators[0] == "\t" or any(
        "\t" in line for _, line in first_few(read_lines(path))
    )
    dialects = [Dialect(s, s != "\t" or not may_be_tsv or _uses_quoting(path)) for s in separators]
    samples = {own: list(first_few(_records(path, own, strict=False))) for own in dialects}
    if not all(samples.values()):  # nothing but separators
        return
    wanted = sum(column.required for column in columns)

    def fitness(dialect: Dialect) -> tuple[int, ...]:
        rows = [cells for _, cells in without_titles(samples[dialect], columns)]
        width, share = usual_width(rows)
        known = sum(is_known_name(cell, columns) for cell in rows[0])
        is_named = known > 0 and (width > 1 or len(rows[0]) > 1 or share == 1)
        width, share = usual_width([cells for _, cells in samples[dialect]])
        is_table = width > 1 and share >= (0.95 if wanted == 1 else 0.6)
        size = known + len(rows[0]) if is_named else 0
        return size, is_table, is_table and width == wanted, share == 1

    best = max(samples, key=fitness)
    records = partial(_records, path, best)
    yield from grid_rows(f"{path}, line", samples[best], records, columns, by_position, quiet)


def first_few(rows: Iterable[T]) -> Iterator[T]:
    """A hundred lines or records to judge a file by; fewer if they are very long."""
    size = 0
    for row in itertools.islice(rows, 100):
        yield row
        size += len(str(row))
        if size > MAX_LINE_CHARACTERS:
            return


def _records(
    path: Path, dialect: Dialect, start: int = 1, width: int = 0, *, strict: bool = True
) -> Iterator[Record]:
    """All rows that are not blank. Unless `strict`, broken quoting is read as well as it can be."""
    numbered = itertools.islice(read_lines(path), start - 1, None)
    if not dialect.is_quoted:
        yield from ((number, line.split("\t")) for number, line in numbered if line.strip())
        return
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    last = ""
    lines = (f"{(last := line)}\n" for _, line in numbered)
    reader = csv.reader(lines, delimiter=dialect.separator, strict=strict, skipinitialspace=True)
    first_line, has_rows = start, False
    try:
        for cells in reader:
            # In a table of one column, a writer quotes an empty cell to keep its row.
            if "".join(cells).strip() or (width == 1 and last == '""'):
                has_rows = True
                yield start, cells
            start = first_line + reader.line_num
    except csv.Error as error:
        if strict or not has_rows:  # or the file would pass for an empty one
            limit = f" within {MAX_LINE_CHARACTERS:,} characters" * ("field limit" in str(error))
            raise UserError(
                f"{path}, line {start}: a cell opens with a quote and does not end with one"
                f'{limit}. Put the whole cell in quotes, and double those inside it ("").'
            ) from None


def _uses_quoting(path: Path) -> bool:
    """Spreadsheets quote a TSV's cells; corpora leave quotes bare, and so outside quoted cells."""
    row, quotes, quoted_rows = "", 0, 0
    for _, line in read_lines(path):
        row += line
        quotes += line.count('"')
        if quotes % 2 and len(row) < MAX_LINE_CHARACTERS:  # the row goes on
            continue
        if quotes and not _QUOTED_TSV_ROW.fullmatch(row):
            return False
        row, quotes, quoted_rows = "", 0, quoted_rows + bool(quotes)
        if quoted_rows == _ROWS_THAT_PROVE_QUOTING:
            break
    return quoted_rows > 0 and not quotes
