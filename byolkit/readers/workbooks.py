"""Excel's workbooks, with each cell as its user sees it."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from byolkit.core.console import listing, warn
from byolkit.core.errors import refusing
from byolkit.readers.columns import Column, is_known_name, plain_name
from byolkit.readers.layout import Located, Record, grid_rows, without_titles

MAX_UNPACKED_BYTES = 200_000_000

_DIGITS = re.compile(r"(0+)(?:\.(0+))?(%?)")  # a number format such as 000.0


def workbook_rows(
    path: Path, columns: Sequence[Column], by_position: bool, quiet: bool
) -> Iterator[Located]:
    """The largest sheet with the most usual names, and all that have a header like it."""
    sheets, wanted = _sheets(path), [column for column in columns if column.required]
    tops = {name: without_titles(rows[:100], columns)[0][1] for name, rows in sheets.items()}
    usual = {name: sum(c.find(top) is not None for c in wanted) for name, top in tops.items()}
    known = {
        n: {plain_name(c) for c in top if is_known_name(c, columns)} for n, top in tops.items()
    }
    best = max(sheets, key=lambda n: (usual[n], bool(known[n]), len(sheets[n])), default="")
    chosen = [name for name in sheets if name == best or known[name] == known[best] != set()]
    if len(sheets) > 1 and not quiet:
        warn(f"{path}: of its {len(sheets)} sheets, read {listing(chosen)}.")

    def below(name: str, start: int, width: int) -> Iterator[Record]:
        return (record for record in sheets[name] if record[0] >= start)

    for name in chosen:
        where, head = f"{path}, sheet {name}, row", sheets[name][:100]
        yield from grid_rows(where, head, partial(below, name), columns, by_position, quiet)


def _sheets(path: Path) -> dict[str, list[Record]]:
    """The rows that are not blank, of each visible sheet that has any."""
    import openpyxl

    cure = "Save it again as .xlsx without a password, or as CSV."
    with refusing(f"{path} cannot be read as a workbook", cure), zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(f"over {MAX_UNPACKED_BYTES // 10**6} MB when unpacked")
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(path, data_only=True, keep_links=False)
    visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
    return {sheet.title: records for sheet in visible if (records := _records(sheet))}


def _records(sheet: Any) -> list[Record]:
    # `iter_rows` would make every cell up to the last coloured one, which may be a million down.
    shown = {place: text for place, cell in sheet._cells.items() if (text := _shown(cell)).strip()}
    for block in sheet.merged_cells.ranges:  # one label beside several rows
        if text := shown.get((block.min_row, block.min_col), ""):
            shown |= dict.fromkeys(block.left, text)
    used = {column for _, column in shown}
    every = sorted(used | {*range(1, min(100, max(used, default=0)))})  # empty ones count too
    rows = sorted({row for row, _ in shown})
    return [(row, [shown.get((row, column), "") for column in every]) for row in rows]


def _shown(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = None if cell.data_type == "e" else cell.value  # as #N/A, where a look-up failed
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return "" if value is None else unescape(str(value)).replace("\r\n", "\n")
    if digits := _DIGITS.fullmatch(cell.number_format):
        places, number = len(digits[2] or ""), value * (100 if digits[3] else 1)
        if abs(round(number, places) - number) < 1e-9:  # a score keeps what its format hides
            width = len(digits[0]) - len(digits[3]) + (number < 0)
            return f"{number:0{width}.{places}f}{digits[3]}"
    return str(int(value)) if value == int(value) else f"{value:.15g}"
