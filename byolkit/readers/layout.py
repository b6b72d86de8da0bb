"""From a grid of cells to rows: its titles, its header, and its wanted columns."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from byolkit.core.console import warn
from byolkit.core.errors import UserError
from byolkit.readers.columns import Column, filled_cells, find_columns, has_letters, is_known_name

Record = tuple[int, list[str]]  # the line where it starts, and its cells
# A row's place, its columns' names, the index of each wanted one, and its cells.
Located = tuple[str, Sequence[str], Sequence[int | None], Sequence[Any]]

_MAX_TITLE_ROWS = 20
_TOTAL = re.compile(r"(grand )?(totals?|sum|count):?(\t[-+$€£]?[\d.,]+%?)+", re.IGNORECASE)
_NAME = re.compile(r"(?=.{1,30}$)#?[^\W\d][\w-]*([ /][\w()-]+){0,2}|")


def grid_rows(
    where: str,
    head: list[Record],
    records_from: Callable[[int, int], Iterable[Record]],
    columns: Sequence[Column],
    by_position: bool,
    quiet: bool,
) -> Iterator[Located]:
    """`where` is a place but for its number. `records_from` takes a line and the grid's width."""
    (start, first), *others = without_titles(head, columns)
    place, first = f"{where} {start}", [cell.strip() for cell in first]
    below = [cells for _, cells in others if [cell.strip() for cell in cells] != first]
    is_numbered = any(column.position is not None for column in columns)
    has_header = _names_all(first, columns) or _is_header(first, below, columns)
    has_names = has_header or (has_header is None and not is_numbered)
    width = len(first) if has_names else max(len(first), usual_width([first, *below])[0])
    names, body = (first, below) if has_names else ([""] * width, [first, *below])
    indices = find_columns(columns, names, body, place, by_position=by_position)
    wanted = zip(columns, indices, strict=True)
    found = [(column.flag, i + 1) for column, i in wanted if column.required and i is not None]
    flags = " ".join(f"{flag} {number}" for flag, number in found if flag)
    if has_header is None and has_names and flags:
        raise UserError(
            f"{place}: cannot tell whether {first} is a header or data. Start the file with a "
            f"header that has {columns[0].label!r}, or say that there is none: {flags}."
        )
    if head[0][0] < start and not quiet:
        warn(f"{place}: took what stands above it for a title.")
    if has_names and not (quiet or is_numbered or any(is_known_name(n, columns) for n in names)):
        kind = "a header" if has_header else "data"
        warn(f"{place}: took {first} for {kind}. The usual names would leave no doubt.")

    # Editors drop the empty cells that end a row, so an optional one may be missing.
    needed = max((number for _, number in found), default=0)
    records = itertools.chain(records_from(start, width), [(0, [])])
    for (line, cells), (next_line, _) in itertools.pairwise(records):
        if not next_line and width > 1 and _is_total(cells, below):
            if not quiet:
                warn(f"{where} {line}: took the last row for a total.")
            continue
        may_be_header = has_header and (line == start or width > 1)  # joined files repeat it
        if may_be_header and [cell.strip() for cell in cells] == first:
            continue
        if len(cells) < needed or any(cell.strip() for cell in cells[width:]):
            raise UserError(
                f"{where} {line}: {len(cells)} cells where the table has {width}. Mend the row; a "
                "text that holds the separator or a line break needs quotes."
            )
        padded = cells + [""] * (width - len(cells))
        yield f"{where} {line}", first if has_header else (), indices, padded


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
        if len(filled[n - 1]) > 1 and rows[n - 1][1][0].strip().isdecimal():
            break  # numbered rows are data, so no header follows them
        is_wider = len(filled[n]) > max(map(len, filled[:n]))
        # With one column, only a blank line or its own mark sets a title apart.
        (above, (cell, *_)), line = rows[n - 1], rows[n][0]
        is_apart = line > above + 1 + cell.count("\n") or cell.startswith(("# ", "sep="))
        is_plain = known[n] > 1 or is_wider or (is_apart and len(used) == 1)
        if known[n] > known[start] and is_plain and not _names_all(rows[start][1], columns, 2):
            start = n
    return rows[start:]


def _is_total(cells: list[str], rows: list[list[str]]) -> bool:
    """The word, and then numbers that no other row has in their columns, as it would a class."""
    values = filled_cells([row for row in rows if row != cells], len(cells))
    is_usual = any(cell.strip() in own for cell, own in zip(cells, values, strict=True))
    return bool(_TOTAL.fullmatch("\t".join(filter(None, map(str.strip, cells))))) and not is_usual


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
    if len(first) == 1 and [columns[0].label] in below[:_MAX_TITLE_ROWS]:
        # The usual name further down is a header under a title, or else one of the texts.
        return is_known_name(first[0], columns) or None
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
