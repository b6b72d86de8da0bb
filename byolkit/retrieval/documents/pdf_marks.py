"""What people add to a PDF page: answers in a form, typed notes, and lines through text."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

from pypdfium2 import PdfDocument, PdfPage, PdfTextPage, raw

_MAX_STROKE = 3.0  # points; a thicker path is a box, and not a line
_MAX_OVERHANG = 0.6  # of the font's size: how far a line through words may reach beyond them
_MIN_COVERAGE = 0.5  # of its length lies on letters; the grid of a chart or table has less
_ABOVE_BASELINE = 0.15  # of the font's size, which an underline is not


class Stroke(NamedTuple):
    """A horizontal line, in points."""

    left: float
    right: float
    y: float


class Entry(NamedTuple):
    """Something that was typed or chosen, and which flattening may fail to draw."""

    value: str
    label: str = ""
    is_drawn: bool = True  # False for a tick or a selection, which only its label explains


class Marks(NamedTuple):
    entries: list[Entry]
    strike_outs: list[Stroke]  # of a reviewer's annotations


def flattened_page(document: PdfDocument, index: int) -> tuple[PdfPage, Marks]:
    """Return the page, on which a form's answers and typed notes have become ordinary text."""
    page = document[index]
    marks = Marks([], [])
    needs_flattening = False
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, number)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        needs_flattening |= kind in (raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_FREETEXT)
        if raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN:
            pass
        elif kind == raw.FPDF_ANNOT_WIDGET and document.formenv:
            marks.entries.extend(_answers(document, annotation))
        elif kind == raw.FPDF_ANNOT_FREETEXT:
            note = _string(partial(raw.FPDFAnnot_GetStringValue, annotation, b"Contents"))
            marks.entries.append(Entry(note))
        elif kind == raw.FPDF_ANNOT_STRIKEOUT:
            marks.strike_outs.extend(_strike_outs(annotation))
        raw.FPDFPage_CloseAnnot(annotation)
    if needs_flattening:
        with closing(page):
            raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
        page = document[index]
    return page, marks


def missing_entries(marks: Marks, text: str) -> list[str]:
    """A line for each entry that the page's text does not show."""
    shown = " ".join(text.split())
    return [
        f"{entry.label}: {entry.value}" if entry.label else entry.value
        for entry in marks.entries
        if entry.value and not (entry.is_drawn and entry.value in shown)
    ]


def struck_characters(page: PdfPage, text: PdfTextPage, marks: Marks) -> set[int]:
    """The indices of the characters that an annotation or a drawn line strikes out."""
    # This test runs in PDFium, and rules out nearly every line of a table.
    drawn = [
        stroke
        for stroke in _drawn_strokes(page)
        if text.get_text_bounded(stroke.left, stroke.y - 0.1, stroke.right, stroke.y + 0.1).strip()
    ]
    if not (drawn or marks.strike_outs):
        return set()
    glyphs = [_glyph(text, index) for index in range(text.count_chars())]
    struck: set[int] = set()
    for stroke in [*marks.strike_outs, *drawn]:
        crossed = {index: glyph for index, glyph in enumerate(glyphs) if glyph.is_under(stroke)}
        if crossed and (stroke in marks.strike_outs or _fits(stroke, list(crossed.values()))):
            struck |= crossed.keys()
    return struck


class _Glyph(NamedTuple):
    left: float
    right: float
    baseline: float
    size: float

    def is_under(self, stroke: Stroke) -> bool:
        is_within = stroke.left <= (self.left + self.right) / 2 <= stroke.right
        return is_within and _ABOVE_BASELINE * self.size < stroke.y - self.baseline < self.size / 2


def _glyph(text: PdfTextPage, index: int) -> _Glyph:
    x, y = ctypes.c_double(), ctypes.c_double()
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetCharOrigin(text, index, x, y)
    raw.FPDFText_GetMatrix(text, index, matrix)
    left, _, right, _ = text.get_charbox(index, loose=True)
    return _Glyph(left, right, y.value, raw.FPDFText_GetFontSize(text, index) * abs(matrix.d))


def _fits(stroke: Stroke, glyphs: list[_Glyph]) -> bool:
    """Whether the line begins and ends with these characters, as a strike-through does."""
    overhang = max(
        min(glyph.left for glyph in glyphs) - stroke.left,
        stroke.right - max(glyph.right for glyph in glyphs),
    )
    coverage = sum(glyph.right - glyph.left for glyph in glyphs) / (stroke.right - stroke.left)
    return overhang < _MAX_OVERHANG * glyphs[0].size and coverage > _MIN_COVERAGE


def _drawn_strokes(page: PdfPage) -> Iterator[Stroke]:
    left, bottom, right, top = (ctypes.c_float() for _ in range(4))
    for number in range(raw.FPDFPage_CountObjects(page)):
        drawing = raw.FPDFPage_GetObject(page, number)
        if raw.FPDFPageObj_GetType(drawing) == raw.FPDF_PAGEOBJ_PATH:
            raw.FPDFPageObj_GetBounds(drawing, left, bottom, right, top)
            if top.value - bottom.value <= _MAX_STROKE < right.value - left.value:
                yield Stroke(left.value, right.value, (top.value + bottom.value) / 2)


def _strike_outs(annotation: raw.FPDF_ANNOTATION) -> Iterator[Stroke]:
    """A line through the middle of each quadrilateral, of which there is one for each row."""
    quad = raw.FS_QUADPOINTSF()
    for number in range(raw.FPDFAnnot_CountAttachmentPoints(annotation)):
        raw.FPDFAnnot_GetAttachmentPoints(annotation, number, quad)
        xs = quad.x1, quad.x2, quad.x3, quad.x4
        yield Stroke(min(xs), max(xs), (quad.y1 + quad.y2 + quad.y3 + quad.y4) / 4)


def _answers(document: PdfDocument, widget: raw.FPDF_ANNOTATION) -> list[Entry]:
    """A form field's answer, if it has one. A password is none."""
    field = document.formenv.raw, widget
    kind = raw.FPDFAnnot_GetFormFieldType(*field)
    value = _string(partial(raw.FPDFAnnot_GetFormFieldValue, *field))
    label = _string(partial(raw.FPDFAnnot_GetFormFieldAlternateName, *field))
    label = label or _string(partial(raw.FPDFAnnot_GetFormFieldName, *field))
    if kind == raw.FPDF_FORMFIELD_TEXTFIELD:
        is_password = raw.FPDFAnnot_GetFormFieldFlags(*field) & raw.FPDF_FORMFLAG_TEXT_PASSWORD
        return [] if is_password else [Entry(value, label)]
    if kind == raw.FPDF_FORMFIELD_LISTBOX or raw.FPDFAnnot_IsChecked(*field):
        return [Entry(value, label, is_drawn=False)]
    return []


def _string(getter: Callable[[object, int], int]) -> str:
    """Call one of PDFium's getters, first for the size and then for the UTF-16 text."""
    size = getter(None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    getter(buffer, size)
    return " ".join(bytes(buffer).decode("utf-16-le", "replace").rstrip("\0").split())
