"""Which sheets of an Excel workbook hold the table."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from byolkit.core.console import listing, warn
from byolkit.core.errors import UserError
from byolkit.readers.cells import distinct_fraction, filled_cells
from byolkit.readers.columns import LABEL, Column, is_known_name, plain_name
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

_ROWS_OF_DATA = 10  # a smaller sheet under other names is taken for notes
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
        sheet.name: main_layout if sheet is main else _like_main(sheet, main, main_layout, request)
        for sheet in sheets
    }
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


def _like_main(sheet: _Sheet, main: _Sheet, main_layout: Layout, request: Request) -> Layout | None:
    """The layout of a sheet that continues the main one. None for notes, legends and summaries."""
    quiet = request._replace(quiet=True)
    if main_layout.header:
        located = zip(request.columns, main_layout.indices, strict=True)
        by_name = [
            column.named(main_layout.header[index])
            if column.required and index is not None
            else column
            for column, index in located
        ]
        named = _layout_or_none(sheet, quiet._replace(columns=by_name))
        if named and named.header:
            return named

    layout = _layout_or_none(sheet, quiet)
    if layout and not layout.header and layout.width == main_layout.width:
        pairs = zip(request.columns, layout.indices, main_layout.indices, strict=True)
        is_aligned = all(index == main_index for c, index, main_index in pairs if c.required)
        if is_aligned and (layout.width > 1 or not main_layout.header):
            return main_layout._replace(start=layout.start, sample=layout.sample)

    if not layout or len(sheet.rows) < _ROWS_OF_DATA or layout.width == 1 < main_layout.width:
        return None
    if _is_legend(layout.header, layout.sample):
        return None
    names = listing([name for name in main_layout.header if plain_name(name)])
    raise UserError(
        f"{sheet.where} {layout.start}: this sheet holds data too, but lacks the header of the "
        f"sheet {main.name} ({names}). Give both the same header, or hide one of them."
    )


def _layout_or_none(sheet: _Sheet, request: Request) -> Layout | None:
    try:
        return sheet.layout(request)
    except UserError:
        return None
