"""PDF through PDFium: whole words in reading order, page by page."""

import itertools
import math
import unicodedata
from contextlib import closing
from functools import partial
from pathlib import Path

import regex
from pypdfium2 import PdfDocument, PdfTextPage, raw

from byolkit.retrieval.documents import Line
from byolkit.retrieval.documents.pdf_layout import Run, text_in_reading_order
from byolkit.retrieval.documents.pdf_marks import flattened_page, missing_entries, struck_characters

_WORD = regex.compile(r"([^\s\x02]+\x02?)\s*")  # \x02 is PDFium's hyphen at the end of a line
# A word may go on in the next line; or on the next page, past a footer and a running head.
_BROKEN_WORD = regex.compile(
    r"""(?x) [-\x02\xad\u2010] (?=[\n\f]) (?<= (?P<url> ://\S{0,200} )? \b (?P<first> \p{L}+ ) . )
    (?P<gap> \n | \n+ (?!\p{Lu})
        | (?: \n+ (?&aside) ){0,2} \f (?: (?&aside) \n+ ){0,2} (?!\p{Lu}) )
    (?P<second> \p{L}+ ) (?P<rest> \S* ) [ \n]?
    (?(DEFINE) (?P<aside> [^\n\f\p{Ll}] [^\n\f]{0,80} ) )"""
)
_KEEP_THEIR_HYPHEN = ("non", "self", "third", "well")
# TeX's older fonts draw an accent before its letter, and have ligatures among the control codes.
_LOOSE_ACCENT = regex.compile(r"([\xa8\xb4\xb8\u02c6\u02c7\u02d8-\u02dd])(\p{Latin})")
_TEX_LIGATURES = dict(zip(range(0x1B, 0x20), ("ff", "fi", "fl", "ffi", "ffl"), strict=True))
_RIGHT_TO_LEFT = regex.compile(r"(?V1)([[\p{Arabic}\p{Hebrew}]&&\p{L}]\p{M}*)+")
_RIGHT_TO_LEFT_PAGE = 0.1  # with this fraction of such letters, the order of drawing is kept
_DIGIT = regex.compile(r"\d")
_CAPTION_CHARACTERS = 80  # a page of images with fewer has at most a stamp or a number
_UPRIGHT = 0.7  # the cosine of 45 degrees
# Between two words, in units of the text's height.
_MAX_OVERLAP = 0.5
_MAX_SPACE = 0.9  # a wider gap is a gutter, or a table's next cell
_NO_SPACE = 0.05


def read_pdf(file: Path) -> tuple[list[Line], list[int]]:
    """Return the lines, and the numbers of the pages that are only images."""
    pages = []
    scans = []
    with closing(PdfDocument(file)) as document:
        document.init_forms()  # so that PDFium draws the answers that have no stored appearance
        for index in range(len(document)):
            page, marks = flattened_page(document, index)
            with closing(page):
                characters = page.get_textpage()
                text = _PageText(characters, struck_characters(page, characters, marks)).text()
                pages.append("\n".join([text, *missing_entries(marks, text)]))
                images = page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])
                if len(text) < _CAPTION_CHARACTERS and next(images, None):
                    scans.append(index + 1)
    lines = []
    for number, text in enumerate(_with_whole_words("\f".join(pages)).split("\f"), 1):
        lines.append(Line("", level=1))  # no passage spans two pages
        lines += [Line(row, number, number) for row in text.split("\n")]
    return lines, scans


def _with_whole_words(text: str) -> str:
    """Join surrogate pairs, accents and their letters, and the halves of hyphenated words."""
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    text = unicodedata.normalize("NFC", _LOOSE_ACCENT.sub(_accented, text))
    vocabulary = set(regex.findall(r"\w+(?:-\w+)?", text.lower()))
    return _BROKEN_WORD.sub(partial(_rejoined, vocabulary=vocabulary), text).replace("\x02", "-")


def _accented(found: regex.Match[str]) -> str:
    name = unicodedata.name(found[1]).removeprefix("MODIFIER LETTER ").removeprefix("SMALL ")
    return found[2].replace("\u0131", "i") + unicodedata.lookup(f"COMBINING {name}")


def _rejoined(found: regex.Match[str], vocabulary: set[str]) -> str:
    """The hyphen stays in a name, in an address, and in a word that has it elsewhere too."""
    first = found["first"].lower()
    second = found["second"].lower()
    is_compound = found["url"] or first in _KEEP_THEIR_HYPHEN or f"{first}-{second}" in vocabulary
    has_hyphen = found["second"].istitle() or (is_compound and first + second not in vocabulary)
    return ("-" if has_hyphen else "") + found["second"] + found["rest"] + found["gap"]


class _PageText:
    """One page's characters, in the order of drawing. The `struck` ones count as spaces."""

    def __init__(self, page: PdfTextPage, struck: set[int]) -> None:
        self._page = page.raw
        self._box = raw.FS_RECTF()
        indices = range(page.count_chars())
        characters = list(map(chr, map(partial(raw.FPDFText_GetUnicode, self._page), indices)))
        for index in struck:
            characters[index] = " "
        # No replacement changes the length, so an index stays that of PDFium's character.
        self._text = "".join(characters).replace("\f", " ")
        self._text = _RIGHT_TO_LEFT.sub(self._in_logical_order, self._text)
        self._text = regex.sub(r"\xb4(?=\p{L})", self._accent_or_apostrophe, self._text)

    def text(self) -> str:
        """Upright text in reading order, and then any turned or vertical text as it was drawn."""
        right_to_left = len(self._text) - len(_RIGHT_TO_LEFT.sub("", self._text))
        keeps_drawing_order = right_to_left > _RIGHT_TO_LEFT_PAGE * len(self._text)
        runs: list[Run] = []
        as_drawn = ""
        # The ligatures' codes would otherwise count as white space.
        for word in _WORD.finditer(self._text.translate(dict.fromkeys(_TEX_LIGATURES, "f"))):
            start, stop = word.span(1)
            first, last = self._character(start), self._character(stop - 1)
            is_stacked = (
                last.left < first.right and not first.is_level_with(last) and stop > start + 1
            )
            is_turned = math.cos(raw.FPDFText_GetCharAngle(self._page, start)) < _UPRIGHT
            if keeps_drawing_order or is_turned or (is_stacked and not word[1].isascii()):
                as_drawn += word[0].replace("\r", "").replace("\x02", "\x02\n")
            elif is_stacked:  # PDFium takes a table's column of single characters for one word
                for index in range(start, stop):
                    self._add(self._character(index), runs)
            else:
                first.text = self._with_powers(start, stop)
                first.right = max(first.right, last.right)
                self._add(first, runs)
        return f"{text_in_reading_order(runs)}\n\n{as_drawn}".translate(_TEX_LIGATURES).strip()

    def _add(self, word: Run, runs: list[Run]) -> None:
        """Extend the last run if the word follows it on its line, or else begin a new one."""
        if runs:
            last = runs[-1]
            gap = (word.left - last.right) / (word.height or 1)
            follows = -_MAX_OVERLAP < gap < _MAX_SPACE and word.is_level_with(last)
            if follows and not last.is_drop_cap_of(word):
                # PDFium may break a line before a ligature, in the middle of a word.
                is_one_word = abs(gap) < _NO_SPACE and self._text[word.drawn - 1] == "\n"
                last.text += word.text if is_one_word else f" {word.text}"
                last.right = word.right
                return
        runs.append(word)

    def _character(self, index: int) -> Run:
        box = self._box
        raw.FPDFText_GetLooseCharBox(self._page, index, box)
        middle = (box.top + box.bottom) / 2
        return Run(self._text[index], box.left, box.right, middle, box.top - box.bottom, index)

    def _in_logical_order(self, letters: regex.Match[str]) -> str:
        first, last = self._character(letters.start()), self._character(letters.end() - 1)
        return letters[0][::-1] if first.left < last.left else letters[0]

    def _accent_or_apostrophe(self, sign: regex.Match[str]) -> str:
        """An acute accent that stands beside the next letter, and not over it, is an apostrophe."""
        accent, letter = self._character(sign.start()), self._character(sign.end())
        return "\u2019" if letter.left > (accent.left + accent.right) / 2 else sign[0]

    def _with_powers(self, start: int, stop: int) -> str:
        """The word, with a `^` before each raised number."""
        if self._text[start:stop].isalpha():
            return self._text[start:stop]
        digits = (digit.start() for digit in _DIGIT.finditer(self._text, start + 1, stop))
        raised = [n for n in digits if self._character(n).is_superscript_of(self._character(n - 1))]
        return "^".join(self._text[a:b] for a, b in itertools.pairwise([start, *raised, stop]))
