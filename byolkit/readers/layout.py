"""From a grid of cells to rows: skip its titles, find its header, and locate the columns."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from byolkit.core.console import warn
from byolkit.core.errors import UserError
from byolkit.core.lines import MAX_LINE_CHARACTERS
from byolkit.readers.cells import filled_cells, has_letters
from byolkit.readers.columns import Column, find_columns, is_known_name

T = TypeVar("T")

SAMPLE_ROWS = 100  # from which a file's layout is judged
MAX_TITLE_ROWS = 20

_TOTAL = re.compile(r"(grand )?(totals?|sum|count):?(\t[-+$€£]?[\d.,]+%?)+", re.IGNORECASE)
# What may be a column's name: up to three words in 30 characters, or nothing.
_NAME = re.compile(r"(?=.{1,30}$)#?[^\W\d][\w-]*([ /][\w()-]+){0,2}|")


class Request(NamedTuple):
    """What to read from a file. `tables.read_rows` explains the settings."""

    columns: Sequence[Column]
    by_position: bool = False
    quiet: bool = False


class GridRow(NamedTuple):
    line: int  # where it starts
    cells: list[str]


class RawRow(NamedTuple):
    """A row of data, with all of its cells as the file has them."""

    place: str
    names: Sequence[str]  # of the cells; empty without a header
    indices: Sequence[int | None]  # for each requested column, its cell
    cells: Sequence[object]


class Layout(NamedTuple):
    start: int  # the line of the table's first row, below any title
    width: int
    header: list[str]  # empty if the first row is data
    indices: list[int | None]  # of the requested columns
    sample: list[list[str]]  # the rows below the first


def first_few(rows: Iterable[T]) -> Iterator[T]:
    """The rows to judge a file by: SAMPLE_ROWS, or fewer if they are very long."""
    size = 0
    for row in itertools.islice(rows, SAMPLE_ROWS):
        yield row
        size += len(str(row))
        if size > MAX_LINE_CHARACTERS:
            return


def find_layout(where: str, head: list[GridRow], request: Request) -> Layout:
    """Judge a grid by its first rows. `where` is a place without its number: "a.csv, line"."""
    columns = request.columns
    top, *others = without_titles(head, columns)
    place = f"{where} {top.line}"
    first = _stripped(top.cells)
    below = [row.cells for row in others if _stripped(row.cells) != first]

    is_numbered = any(column.position is not None for column in columns)
    is_header = _names_all(first, columns) or _is_header(first, below, columns)
    # In doubt the row is tried as a header, unless the user has given the columns by number.
    has_names = not is_numbered if is_header is None else is_header
    if has_names:
        names, sample = first, below
    else:
        sample = [first, *below]
        names = [""] * max(len(first), usual_width(sample)[0])
    indices = find_columns(columns, names, sample, place, by_position=request.by_position)

    flags = " ".join(
        f"{column.flag} {index + 1}"
        for column, index in zip(columns, indices, strict=True)
        if column.required and column.flag and index is not None
    )
    if is_header is None and has_names and flags:
        raise UserError(
            f"{place}: cannot tell whether {first} is a header or data. Start the file with a "
            f"header that has {columns[0].name!r}, or say that there is none: {flags}."
        )
    if not request.quiet:
        if head[0].line < top.line:
            warn(f"{place}: took what stands above it for a title.")
        if has_names and not is_numbered and not any(is_known_name(n, columns) for n in names):
            kind = "a header" if is_header else "data"
            warn(f"{place}: took {first} for {kind}. The usual names would leave no doubt.")
    return Layout(top.line, len(names), first if is_header else [], indices, below)


def grid_rows(
    where: str, layout: Layout, rows: Iterable[GridRow], request: Request
) -> Iterator[RawRow]:
    """The data among `rows`, which begin at the layout's start."""
    width = layout.width
    located = zip(request.columns, layout.indices, strict=True)
    # Editors drop the empty cells that end a row, so an optional one may be missing.
    needed = max((i + 1 for column, i in located if column.required and i is not None), default=0)
    for (line, cells), is_last in _marking_last(rows):
        if is_last and width > 1 and _is_total(cells, layout.sample):
            if not request.quiet:
                warn(f"{where} {line}: took the last row for a total.")
            continue
        may_be_header = layout.header and (line == layout.start or width > 1)
        if may_be_header and _stripped(cells) == layout.header:  # joined files repeat it
            continue
        if len(cells) < needed or any(cell.strip() for cell in cells[width:]):
            raise UserError(
                f"{where} {line}: {len(cells)} cells where the table has {width}. Mend the row; a "
                "text that holds the separator or a line break needs quotes."
            )
        padded = cells + [""] * (width - len(cells))
        yield RawRow(f"{where} {line}", layout.header, layout.indices, padded)


def without_titles(rows: list[GridRow], columns: Sequence[Column]) -> list[GridRow]:
    """The rows from the table's first on: the first to fill the columns that most rows fill.

    A lower row takes its place only as a plainer header: it has more known names, and either two
    of them, or more cells than any row above it. So a lone `text` among the data is never one.
    """
    filled = [{i for i, cell in enumerate(row.cells) if cell.strip()} for row in rows]
    body = filled[min(MAX_TITLE_ROWS, len(rows) // 2) :]
    counts = Counter(index for row in body for index in row)
    used = {index for index, count in counts.items() if 2 * count > len(body)}
    top = range(min(len(rows), MAX_TITLE_ROWS + 1))
    # pandas leaves its first column without a name.
    start = next((n for n in top if used - {0} <= filled[n]), 0)
    if not _look_like_names(rows[start].cells):
        # Above data, a row of two cells is no title: it is a header or data with a gap.
        start = next((n for n in range(start) if len(filled[n]) > 1), start)

    known = [sum(is_known_name(cell, columns) for cell in rows[n].cells) for n in top]
    for n in top[start + 1 :]:
        above = rows[n - 1]
        if len(filled[n - 1]) > 1 and above.cells[0].strip().isdecimal():
            break  # numbered rows are data, so no header follows them
        is_wider = len(filled[n]) > max(map(len, filled[:n]))
        is_plainer = known[n] > 1 or is_wider or (len(used) == 1 and _is_apart(above, rows[n]))
        if known[n] > known[start] and is_plainer and not _names_all(rows[start].cells, columns, 2):
            start = n
    return rows[start:]


def usual_width(rows: Sequence[list[str]]) -> tuple[int, float]:
    """The commonest number of cells, and the fraction of rows that have it."""
    counts = Counter(map(len, rows))
    width = max(counts, key=lambda width: (counts[width], width))
    return width, counts[width] / len(rows)


def _marking_last(rows: Iterable[GridRow]) -> Iterator[tuple[GridRow, bool]]:
    for row, following in itertools.pairwise(itertools.chain(rows, [None])):
        assert row is not None
        yield row, following is None


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells]


def _look_like_names(cells: list[str]) -> bool:
    return all(_NAME.fullmatch(cell.strip()) for cell in cells)


def _is_apart(title: GridRow, row: GridRow) -> bool:
    """With one column, only a blank line or a mark of its own sets a title apart."""
    text = title.cells[0]
    return row.line > title.line + 1 + text.count("\n") or text.startswith(("# ", "sep="))


def _is_total(cells: list[str], rows: list[list[str]]) -> bool:
    """The word, and then numbers that no other row has in their columns, as it would a class."""
    if not _TOTAL.fullmatch("\t".join(filter(None, _stripped(cells)))):
        return False
    columns = filled_cells([row for row in rows if row != cells], len(cells))
    return not any(cell.strip() in column for cell, column in zip(cells, columns, strict=True))


def _names_all(cells: list[str], columns: Sequence[Column], at_least: int = 1) -> bool:
    """Whether the row has the name of each column that must be found by its name."""
    named = [c for c in columns if (c.required or c.given) and c.position is None]
    return len(named) >= at_least and all(column.find(cells) is not None for column in named)


def _is_header(first: list[str], below: list[list[str]], columns: Sequence[Column]) -> bool | None:
    """For a first row that lacks some usual name. None if the cells do not tell."""
    if len(first) == 1 and [columns[0].name] in below[:MAX_TITLE_ROWS]:
        # The usual name further down is a header under a title, or else one of the texts.
        return is_known_name(first[0], columns) or None
    # Each filled cell of the first row, and the cells under it.
    tops = [pair for pair in zip(first, filled_cells(below, len(first)), strict=True) if pair[0]]
    are_names = _look_like_names(first)

    # `question` may be a class, which then comes again.
    known = sum(
        is_known_name(top, columns) and (top not in cells or "" in first) for top, cells in tops
    )
    if known > 1 or (known and are_names):
        return True
    if any(top in cells for top, cells in tops):
        return False
    is_over_numbers = any(
        cells and has_letters(top) and not has_letters("".join(cells)) for top, cells in tops
    )
    if is_over_numbers and (are_names or all(column.kind != "number" for column in columns)):
        return True
    is_in_series = any(cells and _shape(top) == _shape(cells[0]) for top, cells in tops)  # q1, q2
    if not are_names or is_in_series:
        return False
    is_over_classes = any(0 < 4 * len(set(cells)) <= len(cells) for _, cells in tops)
    is_unlike_the_rest = bool(below) and not any(map(_look_like_names, below))
    return True if is_over_classes or is_unlike_the_rest else None


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)
