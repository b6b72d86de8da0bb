"""Words in any script, those that are written without spaces included."""

import itertools
from collections.abc import Iterator

import regex

_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar")
_UNSPACED = "[" + "".join(rf"\p{{{script}}}" for script in _SCRIPTS) + "\u30fc]"

_UNSPACED_RUN = regex.compile(rf"((?:{_UNSPACED}\p{{M}}*)+)")
_WORD = regex.compile(r"[\p{L}\p{N}\p{M}_]+")  # a vowel mark belongs to its word
_GAP = regex.compile(rf"(?<={_UNSPACED}\p{{M}}*) (?={_UNSPACED})")
_LONGEST_CHARACTER = 4  # code points: a letter and its marks


def characters(text: str) -> list[str]:
    """The characters as a reader counts them: each with its combining marks."""
    return list(text) if text.isascii() else regex.findall(r"\X", text)


def split_words(text: str, size: int = 1) -> list[str]:
    """What spaces set apart. In a script without spaces, every `size` characters are a word."""
    words = []
    for run, is_unspaced in _runs(text):
        if is_unspaced:
            units = characters(run)
            words += ["".join(units[at : at + size]) for at in range(0, len(units), size)]
        else:
            words += run.split()
    return words


def join_words(words: list[str]) -> str:
    """The reverse of `split_words`: with spaces, except within a script that has none."""
    pieces = words[:1]
    for before, word in itertools.pairwise(words):
        ending = before[-_LONGEST_CHARACTER:]
        is_unspaced = _GAP.search(f"{ending} {word[:1]}", pos=len(ending))
        pieces.append(word if is_unspaced else f" {word}")
    return "".join(pieces)


def search_terms(text: str) -> list[str]:
    """Lower-cased words. In a script without spaces, each character and each two in a row."""
    terms = []
    for run, is_unspaced in _runs(text.lower()):
        if is_unspaced:
            units = characters(run)
            terms += [*units, *map("".join, itertools.pairwise(units))]
        else:
            terms += _WORD.findall(run)
    return terms


def _runs(text: str) -> Iterator[tuple[str, bool]]:
    """The text in stretches, each with whether its script is written without spaces."""
    return zip(_UNSPACED_RUN.split(text), itertools.cycle([False, True]))
