"""The cells of an Excel workbook, each as its user sees it."""

from __future__ import annotations

import datetime
import io
import re
import warnings
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from byolkit.core.errors import refusing
from byolkit.readers.cells import UncomputedFormula
from byolkit.readers.layout import GridRow

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell import Cell
    from openpyxl.worksheet.worksheet import Worksheet

MAX_UNPACKED_BYTES = 200_000_000

Position = tuple[int, int]  # row and column, from 1

_CACHED_WORKBOOKS = 4  # a command reads its labels and its corpus several times each
_COUNTED_EMPTY_COLUMNS = 100  # up to here, a column's number is the one that the user counts
_DIGITS = re.compile(r"(0+)(?:\.(0+))?(%?)")  # a number format such as 000.0
# Strict Open XML differs from the usual kind in its namespaces, which openpyxl does not know.
_STRICT_NAMESPACE = re.compile(rb'(?<==")http://purl\.oclc\.org/ooxml/(\w+)/')
_USUAL_NAMESPACE = rb"http://schemas.openxmlformats.org/\1/2006/"
_FORMULA_TAG = re.compile(rb"<(\w+:)?f[ >]")
_RECALCULATE_ON_LOAD = re.compile(rb'fullCalcOnLoad="(1|true)"')

_STRING = r'"(?:[^"]|"")*"'
_REFERENCE = re.compile(r"=\$?([A-Z]{1,3})\$?(\d+)")
_LONGEST_REFERENCE_CHAIN = 100
# What no formula is, outside its quotes: without an operand at its start, a smiley such as =D,
# two words in a row, or a question.
_PROSE = re.compile(r"^=\s*([^\w\s\"'(+\-$@{\[]|[A-Za-z]?$)|\w\s+\w|\)\s*\w|\?")


def load_sheets(path: Path) -> dict[str, list[GridRow]]:
    """The filled rows of each visible sheet that has any. The caller must not change them."""
    cure = "Save it again as .xlsx without a password, or as CSV."
    with refusing(f"{path} cannot be read as a workbook", cure):
        status = path.stat()
        return _load_sheets(path.resolve(), status.st_mtime_ns, status.st_size)


@lru_cache(_CACHED_WORKBOOKS)
def _load_sheets(path: Path, *version: int) -> dict[str, list[GridRow]]:
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(f"over {MAX_UNPACKED_BYTES // 10**6} MB when unpacked")
        parts = {name: archive.read(name) for name in archive.namelist()}
    main_part = parts.get("xl/workbook.xml", b"")
    has_formulas = any(_FORMULA_TAG.search(parts[name]) for name in parts if "worksheets/" in name)
    file = _with_usual_namespaces(parts) if _STRICT_NAMESPACE.search(main_part) else path
    del parts

    book = _open(file, data_only=True)
    formulas = _open(file, data_only=False) if has_formulas else None
    # Libraries that cannot compute store a 0, and ask the spreadsheet to compute on opening.
    distrusts_zeros = bool(_RECALCULATE_ON_LOAD.search(main_part))
    sheets = {}
    for sheet in book.worksheets:
        if sheet.sheet_state != "visible":
            continue
        # `iter_rows` would make every cell up to the last coloured one, a million rows down.
        shown = {position: _shown(cell) for position, cell in sheet._cells.items()}
        if formulas:
            _fill_uncomputed(shown, _uncomputed(sheet, formulas[sheet.title], distrusts_zeros))
        if rows := _rows(sheet, shown):
            sheets[sheet.title] = rows
    return sheets


def _open(file: Path | io.BytesIO, *, data_only: bool) -> Workbook:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):
        return openpyxl.load_workbook(file, data_only=data_only, keep_links=False)


def _with_usual_namespaces(parts: dict[str, bytes]) -> io.BytesIO:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, _STRICT_NAMESPACE.sub(_USUAL_NAMESPACE, content))
    return file


def _uncomputed(
    values: Worksheet, formulas: Worksheet, distrusts_zeros: bool
) -> dict[Position, str]:
    """The formulas for which the workbook stores no value."""
    found = {}
    for position, cell in formulas._cells.items():
        if cell.data_type != "f":
            continue
        stored = values.cell(*position)
        is_number = stored.data_type == "n"  # a computed empty text has a type of its own
        if is_number and (stored.value is None or (distrusts_zeros and stored.value == 0)):
            found[position] = str(getattr(cell.value, "text", cell.value))
    return found


def _fill_uncomputed(shown: dict[Position, str], formulas: dict[Position, str]) -> None:
    """Constants and references are evaluated. What is no formula at all is the user's text."""
    from openpyxl.utils import column_index_from_string

    def evaluate(position: Position) -> str:
        for _ in range(_LONGEST_REFERENCE_CHAIN):
            if position not in formulas:
                return shown.get(position, "")
            formula = formulas[position]
            if not (reference := _REFERENCE.fullmatch(formula)):
                break
            position = int(reference[2]), column_index_from_string(reference[1])
        if re.fullmatch(f"={_STRING}", formula):
            return formula[2:-1].replace('""', '"')
        bare = re.sub(rf"{_STRING}|'[^']*'(?=!)|\[[^\]]*\]", '""', formula)
        is_text = _PROSE.search(bare) or bare.count("(") != bare.count(")")
        return formula if is_text else UncomputedFormula(formula)

    shown |= {position: evaluate(position) for position in formulas}


def _rows(sheet: Worksheet, shown: dict[Position, str]) -> list[GridRow]:
    filled = {position: text for position, text in shown.items() if text.strip()}
    for block in sheet.merged_cells.ranges:  # one label beside several rows
        if text := filled.get((block.min_row, block.min_col), ""):
            filled |= dict.fromkeys(block.left, text)
    used = {column for _, column in filled}
    columns = sorted(used | {*range(1, min(_COUNTED_EMPTY_COLUMNS, max(used, default=0)))})
    rows = sorted({row for row, _ in filled})
    return [GridRow(row, [filled.get((row, column), "") for column in columns]) for row in rows]


def _shown(cell: Cell) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or cell.data_type == "e":  # such as #N/A, where a look-up failed
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int | float):
        return _shown_number(value, cell.number_format)
    return unescape(str(value)).replace("\r\n", "\n")


def _shown_number(value: float, number_format: str) -> str:
    """With the zeros of a format such as 00000, unless the format would round the number."""
    if digits := _DIGITS.fullmatch(number_format):
        _, decimals, percent = digits.groups("")
        number = 100 * value if percent else value
        if abs(round(number, len(decimals)) - number) < 1e-9:
            width = len(number_format) - len(percent) + (number < 0)
            return f"{number:0{width}.{len(decimals)}f}{percent}"
    return str(int(value)) if value == int(value) else f"{value:.15g}"
