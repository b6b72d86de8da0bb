"""What the cells of a table hold: numbers, codes, classes or prose."""

import re
from collections.abc import Sequence

from byolkit.tokens.words import split_words

# Such as T-1001, a path, an address, or a date in words.
_CODE = re.compile(r"[!-~]*?([\d/@]|\.\w)[!-~]*|(?=.{,32}$).*\b\d\d?\b.*\b(19|20)\d\d\b.*")
_WORDS_OF_PROSE = 3  # in the mean cell; names and classes have one or two
_INSPECTED_CHARACTERS = 200  # of each cell
_SHORTEST_DATE = len("2024-1-1")


class UncomputedFormula(str):
    """A workbook's formula that was stored without a value. Only reading it is an error."""


def filled_cells(rows: Sequence[Sequence[object]], width: int) -> list[list[str]]:
    """Each column's cells as texts, without the blank and the nested ones."""
    columns: list[list[str]] = [[] for _ in range(width)]
    for row in rows:
        for column, cell in zip(columns, row, strict=False):
            if not isinstance(cell, dict | list | None) and (text := str(cell).strip()):
                column.append(text)
    return columns


def distinct_fraction(cells: Sequence[str]) -> float:
    return len(set(cells)) / max(len(cells), 1)


def are_words(cells: Sequence[str]) -> bool:
    """Whether most cells hold words, rather than numbers, dates or codes."""
    worded = (has_letters(c) and not _CODE.fullmatch(c[:_INSPECTED_CHARACTERS]) for c in cells)
    return 2 * sum(worded) > len(cells)


def are_prose(cells: Sequence[str]) -> bool:
    words = (word for cell in cells for word in split_words(cell[:_INSPECTED_CHARACTERS], 2))
    return sum(map(has_letters, words)) >= _WORDS_OF_PROSE * max(len(cells), 1)


def are_texts(cells: Sequence[str]) -> bool:
    """Whether they are prose, and mostly differ from each other."""
    return are_words(cells) and are_prose(cells) and distinct_fraction(cells) > 0.5


def are_classes(cells: Sequence[str]) -> bool:
    """Whether they are short or repeated words, or short numbers that repeat."""
    if are_words(cells):
        return not are_texts(cells)
    return 0 < distinct_fraction(cells) < 1 and max(map(len, cells)) < _SHORTEST_DATE


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))
