"""Which row of a table is its header, judged from its first rows."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from byolkit.base.errors import UserError
from byolkit.readers.columns import Column, filled_cells, find_columns, has_letters, is_known_name

Record = tuple[int, list[str]]  # the line where it starts, and its cells

_MAX_TITLE_ROWS = 20
_NAME = re.compile(r"(?=.{1,30}$)#?[^\W\d][\w-]*([ /][\w()-]+){0,2}|")


class Layout(NamedTuple):
    first_line: int  # of the header, or of the data if there is none
    header: list[str] | None
    width: int
    indices: list[int | None]  # of each wanted column; None if an optional one is absent
    guess: str  # what the user should be told


def find_layout(
    where: str, rows: list[Record], columns: Sequence[Column], *, by_position: bool
) -> Layout:
    """`where` is a place but for its number. `by_position`: the columns have a customary order."""
    (line, first), *others = without_titles(rows, columns)
    place, first = f"{where} {line}", [cell.strip() for cell in first]
    below = [cells for _, cells in others if [cell.strip() for cell in cells] != first]
    is_numbered = any(column.position is not None for column in columns)
    has_header = _names_all(first, columns) or _is_header(first, below, columns)
    if len(first) == 1 and not is_known_name(first[0], columns):
        # The usual name further down is a header under a title, or else one of the texts.
        has_header = None if [columns[0].label] in below[:_MAX_TITLE_ROWS] else has_header

    has_names = bool(has_header) or (has_header is None and not is_numbered)
    names, body = (first, below) if has_names else ([""] * len(first), [first, *below])
    indices = find_columns(columns, names, body, place, by_position=by_position)
    flags = [
        f"{c.flag} {i + 1}"
        for c, i in zip(columns, indices, strict=True)
        if c.flag and i is not None
    ]
    if has_header is None and flags and not is_numbered:
        raise UserError(
            f"{place}: cannot tell whether {first} is a header or data. Start the file with a "
            f"header that has {columns[0].label!r}, or say that there is none: {' '.join(flags)}."
        )
    is_sure = is_numbered or has_header is False or any(is_known_name(c, columns) for c in first)
    guess = f"took {first} for {'a header' if has_header else 'data'}"
    width = len(first) if has_header else max(len(first), usual_width([first, *below])[0])
    return Layout(line, first if has_header else None, width, indices, "" if is_sure else guess)


def without_titles(rows: list[Record], columns: Sequence[Column]) -> list[Record]:
    """From the table's first row on: the first to fill the columns that most rows fill.

    A lower row takes its place only as a plainer header: it has more known names, and either two
    of them, or more cells than any row above it. So a lone `text` among the data is never one.
    """
    filled = [{i for i, cell in enumerate(cells) if cell.strip()} for _, cells in rows]
    body = filled[min(_MAX_TITLE_ROWS, len(rows) // 2) :]
    counts = Counter(index for row in body for index in row)
    used = {index for index, count in counts.items() if 2 * count > len(body)}
    top = range(min(len(rows), _MAX_TITLE_ROWS + 1))
    # pandas leaves its first column without a name.
    start = next((n for n in top if used - {0} <= filled[n]), 0)
    if not all(_NAME.fullmatch(cell.strip()) for cell in rows[start][1]):
        # Above data, a row of two cells is no title: it is a header or data with a gap.
        start = next((n for n in range(start) if len(filled[n]) > 1), start)
    known = [sum(is_known_name(cell, columns) for cell in rows[n][1]) for n in top]
    for n in top[start + 1 :]:
        is_wider = len(filled[n]) > max(map(len, filled[:n]))
        # With one column, only a blank line or its own mark sets a title apart.
        (above, (cell, *_)), line = rows[n - 1], rows[n][0]
        is_apart = line > above + 1 + cell.count("\n") or cell.startswith(("# ", "sep="))
        is_plain = known[n] > 1 or is_wider or (is_apart and len(used) == 1)
        if known[n] > known[start] and is_plain and not _names_all(rows[start][1], columns, 2):
            start = n
    return rows[start:]


def usual_width(rows: Sequence[list[str]]) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows that have it."""
    counts = Counter(map(len, rows))
    width = max(counts, key=lambda width: (counts[width], width))
    return width, counts[width] / len(rows)


def _names_all(cells: list[str], columns: Sequence[Column], least: int = 1) -> bool:
    wanted = [c for c in columns if (c.required or c.given) and c.position is None]
    found = [column.find(cells) for column in wanted]
    return len(found) >= least and None not in found


def _is_header(first: list[str], below: list[list[str]], columns: Sequence[Column]) -> bool | None:
    """For a first row that lacks some usual name. None if there is no telling."""
    pairs = [pair for pair in zip(first, filled_cells(below, len(first)), strict=True) if pair[0]]
    are_names = all(map(_NAME.fullmatch, first))
    # `question` may be a class, which then comes again.
    known = sum(is_known_name(c, columns) and (c not in cells or "" in first) for c, cells in pairs)
    if known > 1 or (known and are_names):
        return True
    if any(cell in cells for cell, cells in pairs):
        return False
    tops_numbers = any(own and has_letters(c) > has_letters("".join(own)) for c, own in pairs)
    if tops_numbers and (are_names or all(column.kind != "number" for column in columns)):
        return True
    shapes = ([re.sub(r"\d+", "0", text) for text in (c, *cells[:1])] for c, cells in pairs)
    if not are_names or any(shape[1:] == shape[:1] for shape in shapes):  # as q1, q2
        return False
    tops_classes = any(0 < 4 * len(set(cells)) <= len(cells) for _, cells in pairs)
    has_like = any(all(_NAME.fullmatch(cell.strip()) for cell in row) for row in below)
    return True if tops_classes or (below and not has_like) else None
