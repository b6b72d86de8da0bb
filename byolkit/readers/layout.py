"""Where the wanted columns are in a CSV or TSV, judged from its first rows."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from byolkit.base.errors import UserError
from byolkit.base.paths import data_suffix
from byolkit.readers.columns import Column, as_number, plain_name
from byolkit.readers.delimited import Dialect, Record, first_few, possible_dialects, read_records

_MAX_TITLE_ROWS = 20
_NAME = re.compile(r"(?=.{1,30}$)#?[^\W\d][\w-]*([ /][\w()-]+){0,2}")


@dataclass
class Layout:
    dialect: Dialect
    first_line: int  # of the header, or of the data if there is none
    header: list[str] | None
    width: int
    indices: list[int | None]  # of each wanted column; None if an optional one is absent
    guess: str = ""  # what the user should be told


def find_layout(path: Path, columns: Sequence[Column], *, by_position: bool) -> Layout | None:
    """None for a file without rows. `by_position`: the columns have a customary order."""
    separators = ",;\t|" if data_suffix(path) == ".csv" else "\t,;|"
    samples = {
        dialect: list(first_few(read_records(path, dialect, strict=False)))
        for dialect in possible_dialects(path, separators)
    }
    if not all(samples.values()):
        return None
    named = [_by_name(path, dialect, rows, columns) for dialect, rows in samples.items()]
    if layouts := [layout for layout in named if layout]:
        # With one column, the separator is one that no row holds.
        return max(
            layouts,
            key=lambda found: (found.width, _usual_width(samples[found.dialect]) == (1, 1)),
        )
    wanted = sum(column.required for column in columns)
    dialect = max(samples, key=lambda dialect: _regularity(samples[dialect], wanted))
    return _by_position(path, dialect, samples[dialect], columns, by_position)


def _by_name(
    path: Path, dialect: Dialect, rows: list[Record], columns: Sequence[Column]
) -> Layout | None:
    for line, cells in rows[: _MAX_TITLE_ROWS + 1]:
        names = [cell.strip() for cell in cells]
        indices = [column.find(names) for column in columns]
        needed = [i for i, c in zip(indices, columns, strict=True) if c.required or c.given]
        numbered = any(column.position is not None for column in columns)
        if None in needed or (numbered and line != rows[0][0]):
            continue
        for index in needed:
            if index is not None and names.count(names[index]) > 1:
                raise UserError(
                    f"{path}, line {line}: two columns are called {names[index]!r}. Rename one."
                )
        return Layout(dialect, line, names, len(names), indices)
    return None


def _usual_width(rows: list[Record]) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows that have it."""
    counts = Counter(len(cells) for _, cells in rows)
    width = max(counts, key=lambda width: (counts[width], width))
    return width, counts[width] / len(rows)


def _regularity(rows: list[Record], wanted: int) -> tuple[bool, bool, bool]:
    width, share = _usual_width(rows)
    is_table = width > 1 and share >= (0.95 if wanted == 1 else 0.6)
    return is_table, is_table and width == wanted, share == 1


def _by_position(
    path: Path, dialect: Dialect, rows: list[Record], columns: Sequence[Column], customary: bool
) -> Layout:
    width, _ = _usual_width(rows)
    filled = max(max(i for i, cell in enumerate(cells) if cell.strip()) for _, cells in rows) + 1
    if width > 1:  # a title fills fewer cells than the rows below it
        body = itertools.dropwhile(lambda row: sum(map(bool, row[1])) < min(2, filled), rows)
        rows = list(body) or rows
    line, first = rows[0][0], [cell.strip() for cell in rows[0][1]]
    required = [column for column in columns if column.required]
    in_order = min(width, filled) == len(required) and (customary or len(required) == 1)
    numbered = any(column.position is not None for column in columns)

    indices: list[int | None] = []
    for place, column in enumerate(columns):
        index = column.find(first) if column.position is None else column.position
        if index is None and column.required and not column.given and (in_order or numbered):
            index = sum(other.required for other in columns[:place])
        if index is None and (column.required or column.given):
            raise _not_found(f"{path}, line {line}", column, first, columns)
        if index is not None and index >= width:
            raise UserError(
                f"{path} has {width} columns, so there is no column {index + 1}. "
                f"Check {column.flag or 'the file'}."
            )
        indices.append(index)

    found = [index for index in indices if index is not None]
    if len(set(found)) < len(found) and not numbered:  # a name contradicts the customary order
        raise _not_found(
            f"{path}, line {line}",
            next((c for c in required if c.find(first) is None), required[0]),
            first,
            columns,
        )

    has_header = _is_header(rows, columns, indices)
    flags = " ".join(f"{c.flag} {i + 1}" for i, c in enumerate(required) if c.flag)
    if has_header is None and flags and not numbered:
        names = dialect.separator.join(column.label for column in required)
        raise UserError(
            f"{path}, line {line}: cannot tell whether {first} is a header or data. Make the "
            f"header {names!r}, or say that there is none with {flags}."
        )
    guess = ""
    if has_header is not False and not numbered:
        guess = f"took line {line}, {first}, for {'a header' if has_header else 'data'}"
    return Layout(dialect, line, first if has_header else None, width, indices, guess)


def _is_header(
    rows: list[Record], columns: Sequence[Column], indices: list[int | None]
) -> bool | None:
    """Whether the first row names the columns; None if there is no telling."""
    found = [(c, i) for c, i in zip(columns, indices, strict=True) if i is not None]
    first, *others = [[_cell(cells, index) for _, index in found] for _, cells in rows]
    for (column, _), cell in zip(found, first, strict=True):
        if plain_name(cell) in map(plain_name, column.usual):
            return True
    for (column, _), cell in zip(found, first, strict=True):
        if column.kind == "number":
            return as_number(cell) is None and all(map(_NAME.fullmatch, first))
    shapes = [[re.sub(r"\d+", "0", cell) for cell in row] for row in (first, *others[:1])]
    counts_up = any(
        a == b and "0" in a for a, b in zip(shapes[0], shapes[-1], strict=True)
    )  # q1, q2
    if (others and counts_up) or not all(map(_NAME.fullmatch, first)):
        return False
    alike = sum(all(map(_NAME.fullmatch, row)) for row in others)
    return True if others and not alike else None


def _cell(cells: list[str], index: int) -> str:
    return cells[index].strip() if index < len(cells) else ""


def _not_found(
    place: str, column: Column, first: list[str], columns: Sequence[Column]
) -> UserError:
    if column.given or all(len(cell) <= 30 for cell in first):
        return column.missing(place, first)
    numbers = " ".join(f"{c.flag} {i + 1}" for i, c in enumerate(columns) if c.flag)
    cure = f"give the columns by number, as in {numbers}" if numbers else "add a header"
    return UserError(
        f"{place}: {len(first)} columns and no header that names {column.label!r}. "
        f"To say which is which, {cure}."
    )
