"""The reading order of a PDF page, from where its text stands and the order in which it was drawn.

PDFium gives text in the order of drawing. That is right for LaTeX and browsers, and wrong for
programs that draw two columns line by line, or a table column by column.
benchmarks/pdf_reading.py compares the two. Distances here are in units of the text's height.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

_INITIAL_HEIGHT = 1.8  # a capital that is so much taller than the text is a drop cap
_PARAGRAPH_GAP = 1.7  # lines are about 1.2 apart
_PROSE_CHARACTERS = 20  # a line of a column of prose has at least so many, and a table's cell fewer
_BY_TURNS = 0.7  # if this fraction of the runs is in another column than the last, they alternate
_CELLS_IN_A_ROW = 1.7  # a table has more on average; a list with a few notes beside it has fewer


@dataclass(slots=True)
class Run:
    """Words that were drawn one after another, close together on one line."""

    text: str
    left: float
    right: float
    middle: float  # vertical, and rising towards the top of the page
    height: float
    drawn: int  # the index of its first character in the order of drawing

    def is_level_with(self, other: "Run") -> bool:
        return abs(self.middle - other.middle) < 0.5 * max(self.height, other.height)

    def is_drop_cap_of(self, other: "Run") -> bool:
        """A paragraph's large first letter, which may stand beside several lines."""
        is_capital = len(self.text) == 1 and self.text.isupper()
        is_large = self.height > _INITIAL_HEIGHT * other.height
        is_close = -0.5 * other.height < other.left - self.right < other.height
        return is_capital and is_large and is_close and self.is_level_with(other)

    def is_superscript_of(self, other: "Run") -> bool:
        return self.height < 0.9 * other.height and self.middle > other.middle + 0.1 * other.height


def text_in_reading_order(runs: list[Run]) -> str:
    """Join a page's runs, with line breaks between lines and blank lines between paragraphs."""
    ordered = list(_in_reading_order(_with_drop_caps_joined(runs)))
    parts = [run.text for run in ordered[:1]]
    for before, run in itertools.pairwise(ordered):
        parts += [_separator(before, run), run.text]
    return "".join(parts)


def _with_drop_caps_joined(runs: list[Run]) -> list[Run]:
    for capital in [run for run in runs if len(run.text) == 1 and run.text.isupper()]:
        beside = list(filter(capital.is_drop_cap_of, runs))
        if beside and (top := max(beside, key=lambda run: run.middle)).text[0].islower():
            top.text = capital.text + top.text
            runs.remove(capital)
    return runs


def _separator(before: Run, run: Run) -> str:
    if run.is_level_with(before) and run.left > before.left:
        return " "
    return "\n\n" if before.middle - run.middle > _PARAGRAPH_GAP * run.height else "\n"


def _in_reading_order(runs: list[Run]) -> Iterator[Run]:
    """Region by region from the top: prose down its columns, and a table across its rows."""
    for region in _regions(runs):
        columns = _columns(region)
        rows = _rows(region)
        changes = _column_changes(columns)
        is_drawn_by_column = changes < len(columns) < len(region)
        is_drawn_by_turns = changes > _BY_TURNS * len(region) and len(rows) > 2
        is_table = _CELLS_IN_A_ROW < len(region) / len(rows) <= len(columns)
        if _are_columns_of_prose(columns, is_drawn_by_column, is_drawn_by_turns):
            for column in columns:
                yield from _in_reading_order(column)
        elif len(rows) == 1 or (is_drawn_by_column and is_table):
            for row in rows:
                yield from sorted(row, key=lambda run: run.left)
        else:  # the lines of a table's cell are drawn together
            yield from sorted(region, key=lambda run: run.drawn)


def _are_columns_of_prose(
    columns: list[list[Run]], is_drawn_by_column: bool, is_drawn_by_turns: bool
) -> bool:
    """Most lines of prose go on with a sentence, while a table's cells begin with a capital."""
    prose = [
        column
        for column in columns
        if sum(len(run.text) >= _PROSE_CHARACTERS for run in column) > len(column) / 2
    ]
    continuing = sum(not run.text[0].isupper() for column in prose for run in column)
    if is_drawn_by_column:
        has_sidebar = len(columns) > 1 and continuing > sum(map(len, prose)) / 2
        if has_sidebar or len(prose) > 1:
            return True
    return is_drawn_by_turns and len(prose) > 1 and continuing > sum(map(len, columns)) / 3


def _column_changes(columns: list[list[Run]]) -> int:
    """How often the drawing moved from one column to another."""
    drawn = sorted((run.drawn, number) for number, column in enumerate(columns) for run in column)
    return sum(before != after for (_, before), (_, after) in itertools.pairwise(drawn))


def _regions(runs: list[Run]) -> list[list[Run]]:
    """Bands of the page, from the top. Rows that share a gutter between columns are one band."""
    regions: list[list[Run]] = []
    for row in _rows(runs):
        regions.append(row)
        while len(regions) > 1 and _belong_together(*regions[-2:]):
            regions[-2:] = [regions[-2] + regions[-1]]
    return regions


def _belong_together(above: list[Run], below: list[Run]) -> bool:
    """They share a gutter, or were drawn by turns, as are columns that one long line joins."""
    first = [run.drawn for run in above]
    second = [run.drawn for run in below]
    by_turns = min(first) < max(second) and min(second) < max(first)
    return by_turns or len(_columns(above + below)) > 1


def _rows(runs: list[Run]) -> list[list[Run]]:
    rows: list[list[Run]] = []
    for run in sorted(runs, key=lambda run: -run.middle):
        if not (rows and run.is_level_with(rows[-1][0])):
            rows.append([])
        rows[-1].append(run)
    return rows


def _columns(runs: list[Run]) -> list[list[Run]]:
    columns: list[list[Run]] = []
    edge = -math.inf
    for run in sorted(runs, key=lambda run: run.left):
        if run.left > edge:
            columns.append([])
        columns[-1].append(run)
        edge = max(edge, run.right)
    return columns
