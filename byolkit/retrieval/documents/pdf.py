"""PDF through PDFium, which gives words in the order of drawing. They are put in reading order."""

import itertools
import math
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pypdfium2
import regex
from pypdfium2 import raw

from byolkit.retrieval.documents import Line

_WORD = regex.compile(r"([^\s\x02]+\x02?)\s*")  # \x02 is a hyphen at the end of a line
# A word may go on in the next line; or on the next page, past a footer and a running head.
_BROKEN = regex.compile(
    r"""(?x) [-\x02\xad\u2010] (?=[\n\f]) (?<= (://\S{0,200})? \b (\p{L}+) . )
    ( \n | \n+ (?!\p{Lu}) | (?: \n+ (?&aside) ){0,2} \f (?: (?&aside) \n+ ){0,2} (?!\p{Lu}) )
    (\p{L}+) (\S*) [ \n]? (?(DEFINE) (?P<aside> [^\n\f\p{Ll}] [^\n\f]{0,80} ) )"""
)
_BEFORE_A_HYPHEN = ("non", "self", "third", "well")
_LOOSE_ACCENT = regex.compile(r"([\xa8\xb4\xb8\u02c6\u02c7\u02d8-\u02dd])(\p{Latin})")  # as in TeX
_TEX_LIGATURES = dict(zip(range(0x1B, 0x20), ("ff", "fi", "fl", "ffi", "ffl"), strict=True))
_RIGHT_TO_LEFT = regex.compile(r"(?V1)([[\p{Arabic}\p{Hebrew}]&&\p{L}]\p{M}*)+")
_DIGIT = regex.compile(r"\d")
_CAPTION_CHARACTERS = 80  # a page of images with fewer has at most a manifest or a number
_COLUMN_CHARACTERS = 20  # in a line of prose; a table's cells have fewer


@dataclass(slots=True)
class _Run:
    """Words that were drawn one after another, close together on one line."""

    text: str
    left: float
    right: float
    middle: float
    height: float
    drawn: int

    def is_level_with(self, other: "_Run") -> bool:
        return abs(self.middle - other.middle) < 0.5 * max(self.height, other.height)

    def opens(self, other: "_Run") -> bool:
        """As a large first letter does, which may stand beside several lines."""
        is_large = len(self.text) == 1 and self.text.isupper() and self.height > 1.8 * other.height
        is_close = -0.5 * other.height < other.left - self.right < other.height
        return is_large and is_close and self.is_level_with(other)

    def is_raised_over(self, other: "_Run") -> bool:
        return self.height < 0.9 * other.height and self.middle > other.middle + 0.1 * other.height


def read_pdf(file: Path) -> tuple[list[Line], list[int]]:
    """The lines, and the numbers of the pages that are only images."""
    pages, scans = [], []
    with closing(pypdfium2.PdfDocument(file)) as document:
        for number in range(1, len(document) + 1):
            with closing(_flattened(document, number - 1)) as page:
                pages.append(_page_text(page.get_textpage()))
                pictures = page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])
                if len(pages[-1]) < _CAPTION_CHARACTERS and next(pictures, None):
                    scans.append(number)
    text = "\f".join(pages).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    text = _LOOSE_ACCENT.sub(_accented, text)
    text = unicodedata.normalize("NFC", text)
    words = set(regex.findall(r"\w+(?:-\w+)?", text.lower()))

    def whole(found: Any) -> str:
        """The hyphen stays in a name, an address, and a word that the document writes so."""
        is_address, first, gap, second, rest = found.groups()[:5]
        is_own = f"{first}-{second}".lower() in words or first.lower() in _BEFORE_A_HYPHEN
        is_own = (is_own or is_address) and (first + second).lower() not in words
        return "-" * (is_own or second.istitle()) + second + rest + gap

    pages = _BROKEN.sub(whole, text).replace("\x02", "-").split("\f")
    lines = (
        [Line("", level=1), *(Line(row, number, number) for row in page.split("\n"))]
        for number, page in enumerate(pages, 1)
    )
    return list(itertools.chain.from_iterable(lines)), scans


def _flattened(document: Any, index: int) -> Any:
    """The page, on which a form's answers and typed notes have become text."""
    page, kinds = document[index], set()
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        note = raw.FPDFPage_GetAnnot(page, number)
        kinds.add(raw.FPDFAnnot_GetSubtype(note))
        raw.FPDFPage_CloseAnnot(note)
    if not kinds & {raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_FREETEXT}:
        return page
    with closing(page):
        raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
    return document[index]


def _accented(found: Any) -> str:
    name = unicodedata.name(found[1]).removeprefix("MODIFIER LETTER ").removeprefix("SMALL ")
    return found[2].replace("\u0131", "i") + unicodedata.lookup(f"COMBINING {name}")


def _page_text(page: Any) -> str:
    handle, box = page.raw, raw.FS_RECTF()
    codes = map(raw.FPDFText_GetUnicode, itertools.repeat(handle), range(page.count_chars()))
    text = "".join(map(chr, codes)).replace("\f", " ")
    is_backwards = len(text) - len(_RIGHT_TO_LEFT.sub("", text)) > len(text) / 10

    def at(place: int) -> _Run:
        raw.FPDFText_GetLooseCharBox(handle, place, box)
        top, bottom = box.top, box.bottom
        return _Run(text[place], box.left, box.right, (top + bottom) / 2, top - bottom, place)

    def in_logical_order(letters: Any) -> str:
        is_turned_round = at(letters.start()).left < at(letters.end() - 1).left
        return letters[0][::-1] if is_turned_round else letters[0]

    def accent_or_apostrophe(sign: Any) -> str:
        own = at(sign.start())
        return "\u2019" if at(sign.end()).left > (own.left + own.right) / 2 else sign[0]

    def with_powers(start: int, stop: int) -> str:
        if text[start:stop].isalpha():
            return text[start:stop]
        digits = _DIGIT.finditer(text, start + 1, stop)
        raised = [n for n in (d.start() for d in digits) if at(n).is_raised_over(at(n - 1))]
        return "^".join(text[a:b] for a, b in itertools.pairwise([start, *raised, stop]))

    text = _RIGHT_TO_LEFT.sub(in_logical_order, text)
    text = regex.sub(r"\xb4(?=\p{L})", accent_or_apostrophe, text)
    runs, as_drawn = list[_Run](), ""
    for word in _WORD.finditer(text.translate(dict.fromkeys(_TEX_LIGATURES, "f"))):
        start, stop = word.span(1)
        first, last = at(start), at(stop - 1)
        is_stacked = stop - start > 1 and last.left < first.right and not first.is_level_with(last)
        is_turned = math.cos(raw.FPDFText_GetCharAngle(handle, start)) < 0.7
        if is_backwards or is_turned or (is_stacked and not word[1].isascii()):
            as_drawn += word[0].replace("\r", "").replace("\x02", "\x02\n")
            continue
        first.text, first.right = with_powers(start, stop), max(first.right, last.right)
        # PDFium takes single characters below each other, as in a table, for one vertical word.
        for run in map(at, range(start, stop)) if is_stacked else [first]:
            gap = (run.left - runs[-1].right) / (run.height or 1) if runs else 1
            if -0.5 < gap < 0.9 and run.is_level_with(runs[-1]) and not runs[-1].opens(run):
                # PDFium may break a line before a ligature.
                space = "" if abs(gap) < 0.05 and text[run.drawn - 1] == "\n" else " "
                runs[-1].text, runs[-1].right = runs[-1].text + space + run.text, run.right
            else:
                runs.append(run)
    ordered = list(_in_reading_order(_with_initials_joined(runs)))
    gaps = ["", *itertools.starmap(_between, itertools.pairwise(ordered))]
    shown = "".join(gap + run.text for gap, run in zip(gaps, ordered, strict=False))
    return f"{shown}\n\n{as_drawn}".translate(_TEX_LIGATURES).strip()


def _with_initials_joined(runs: list[_Run]) -> list[_Run]:
    for initial in [run for run in runs if len(run.text) == 1 and run.text.isupper()]:
        beside = list(filter(initial.opens, runs))
        if beside and (top := max(beside, key=lambda run: run.middle)).text[0].islower():
            top.text = initial.text + top.text
            runs.remove(initial)
    return runs


def _between(before: _Run, run: _Run) -> str:
    if run.is_level_with(before) and run.left > before.left:
        return " "
    return "\n\n" if before.middle - run.middle > 1.7 * run.height else "\n"


def _in_reading_order(runs: list[_Run]) -> Iterator[_Run]:
    """From the top down. Rows that share a gutter are columns of prose, or else a table."""
    regions: list[list[_Run]] = []
    for row in _rows(runs):
        regions.append(row)
        while len(regions) > 1 and _belong_together(*regions[-2:]):
            regions[-2:] = [regions[-2] + regions[-1]]
    for region in regions:
        columns, rows = _columns(region), _rows(region)
        drawn = sorted((run.drawn, n) for n, column in enumerate(columns) for run in column)
        changes = sum(a[1] != b[1] for a, b in itertools.pairwise(drawn))
        prose = [
            c for c in columns if sum(len(r.text) >= _COLUMN_CHARACTERS for r in c) > len(c) / 2
        ]
        is_by_column = changes < len(columns) < len(region)
        starts_small = sum(not run.text[0].isupper() for column in prose for run in column)
        is_interleaved = changes > 0.7 * len(region) and starts_small > len(region) / 3
        has_sidebar = len(columns) > 1 and starts_small > sum(map(len, prose)) / 2
        if (is_by_column and has_sidebar) or (
            len(prose) > 1 and (is_by_column or (is_interleaved and len(rows) > 2))
        ):
            yield from (run for column in columns for run in _in_reading_order(column))
        elif len(rows) == 1 or (is_by_column and 1.7 < len(region) / len(rows) <= len(columns)):
            yield from (run for row in rows for run in sorted(row, key=lambda run: run.left))
        else:  # a cell's lines are drawn together
            yield from sorted(region, key=lambda run: run.drawn)


def _belong_together(above: list[_Run], below: list[_Run]) -> bool:
    """They share a gutter, or were drawn by turns, as are columns that a long line joins."""
    first, second = ([run.drawn for run in runs] for runs in (above, below))
    by_turns = min(first) < max(second) and min(second) < max(first)
    return by_turns or len(_columns(above + below)) > 1


def _rows(runs: list[_Run]) -> list[list[_Run]]:
    rows: list[list[_Run]] = []
    for run in sorted(runs, key=lambda run: -run.middle):
        if not (rows and run.is_level_with(rows[-1][0])):
            rows.append([])
        rows[-1].append(run)
    return rows


def _columns(runs: list[_Run]) -> list[list[_Run]]:
    columns, edge = list[list[_Run]](), -math.inf
    for run in sorted(runs, key=lambda run: run.left):
        if run.left > edge:
            columns.append([])
        columns[-1].append(run)
        edge = max(edge, run.right)
    return columns
