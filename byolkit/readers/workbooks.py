"""Which sheets of an Excel workbook hold the table."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from byolkit.core.console import listing, warn
from byolkit.core.errors import UserError
from byolkit.readers.cells import are_prose, distinct_fraction, filled_cells
from byolkit.readers.columns import LABEL, Column, is_known_name
from byolkit.readers.layout import (
    SAMPLE_ROWS,
    GridRow,
    Layout,
    RawRow,
    Request,
    find_layout,
    grid_rows,
    without_titles,
)
from byolkit.readers.xlsx import load_sheets

_ROWS_OF_DATA = 10  # a sheet with fewer, and under half of the main sheet's, is taken for notes
_CLASS_COLUMN = Column(LABEL.usual + LABEL.likely)


class _Sheet(NamedTuple):
    name: str
    where: str
    rows: list[GridRow]

    def layout(self, request: Request) -> Layout:
        return find_layout(self.where, self.rows[:SAMPLE_ROWS], request)


def workbook_rows(path: Path, request: Request) -> Iterator[RawRow]:
    """The rows of the main sheet, and of every other that has its columns, in the sheets' order."""
    sheets = [
        _Sheet(name, f"{path}, sheet {name}, row", rows) for name, rows in load_sheets(path).items()
    ]
    if not sheets:
        return
    main = max(sheets, key=lambda sheet: _rank(sheet, request.columns))
    main_layout = main.layout(request)
    layouts = {
        sheet.name: main_layout if sheet is main else _layout_by_names(sheet, main_layout, request)
        for sheet in sheets
    }
    named = [main_layout, *filter(None, layouts.values())]
    for sheet in sheets:
        layouts[sheet.name] = layouts[sheet.name] or _layout_by_shape(sheet, named, request)

    left_out = [name for name, layout in layouts.items() if layout is None]
    if left_out and not request.quiet:
        warn(f"{path}: left out the sheets {listing(left_out)}, which lack {main.name}'s columns.")
    for sheet in sheets:
        if layout := layouts[sheet.name]:
            rows = (row for row in sheet.rows if row.line >= layout.start)
            yield from grid_rows(sheet.where, layout, rows, request)


def _rank(sheet: _Sheet, columns: Sequence[Column]) -> tuple[int, bool, int]:
    """The main sheet has the most usual names, or else any known name, and then the most rows."""
    header, *body = (row.cells for row in without_titles(sheet.rows[:SAMPLE_ROWS], columns))
    usual = [column for column in columns if column.required and column.find(header) is not None]
    if _is_legend(header, body) and len(usual) < sum(column.required for column in columns):
        return 0, False, len(sheet.rows)
    return len(usual), any(is_known_name(cell, columns) for cell in header), len(sheet.rows)


def _is_legend(header: list[str], body: list[list[str]]) -> bool:
    """Whether it lists each class once, as a sheet that explains them does."""
    index = _CLASS_COLUMN.find(header)
    return index is not None and distinct_fraction(filled_cells(body, len(header))[index]) == 1


def _layout_by_names(sheet: _Sheet, main: Layout, request: Request) -> Layout | None:
    """The layout of a sheet whose header has the names of the main sheet's required columns."""
    if not main.header:
        return None
    columns = [
        column.named(main.header[index]) if column.required and index is not None else column
        for column, index in zip(request.columns, main.indices, strict=True)
    ]
    layout = _layout_or_none(sheet, request._replace(columns=columns))
    return layout if layout and layout.header else None


def _layout_by_shape(sheet: _Sheet, others: list[Layout], request: Request) -> Layout | None:
    """The layout of a sheet that continues one of `others`, where one of the two has no header.

    None for notes, legends and summaries. Any other sheet is refused, lest its rows be lost.
    """
    layout = _layout_or_none(sheet, request)
    if layout is None or _is_legend(layout.header, layout.sample):
        return None
    for other in others:
        if _continues(layout, other, request.columns):
            return layout._replace(indices=other.indices)

    main = others[0]
    rows = len(sheet.rows) - 1 if layout.header else len(sheet.rows)
    is_small = rows < min(_ROWS_OF_DATA, max(2, len(main.sample) / 2))
    is_unlike = layout.width == 1 < main.width or _has_prose(main) > _has_prose(layout)
    if is_small or is_unlike:
        return None
    raise UserError(
        f"{sheet.where} {layout.start}: this sheet holds data too, but lacks the others' header "
        f"({listing(main.header)}). Give them the same header, or hide this sheet."
    )


def _continues(layout: Layout, other: Layout, columns: Sequence[Column]) -> bool:
    if layout.width != other.width or (layout.header and other.header):
        return False
    if layout.width == 1:  # under a header, nothing tells such rows from a sheet of instructions
        return not (layout.header or other.header) and bool(layout.sample)
    pairs = zip(columns, layout.indices, other.indices, strict=True)
    return all(index == other_index for column, index, other_index in pairs if column.required)


def _has_prose(layout: Layout) -> bool:
    columns = filled_cells(layout.sample, layout.width)
    return any(are_prose(columns[index]) for index in layout.indices if index is not None)


def _layout_or_none(sheet: _Sheet, request: Request) -> Layout | None:
    try:
        return sheet.layout(request._replace(quiet=True))
    except UserError:
        return None
