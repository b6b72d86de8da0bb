"""Words in any script, those that are written without spaces included."""

import itertools

import regex

_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar")
_UNSPACED = "[" + "".join(rf"\p{{{script}}}" for script in _SCRIPTS) + "\u30fc]"

_UNSPACED_RUN = regex.compile(rf"((?:{_UNSPACED}\p{{M}}*)+)")
_WORD = regex.compile(r"[\p{L}\p{N}\p{M}_]+")  # a vowel mark belongs to its word
_GAP = regex.compile(rf"(?<={_UNSPACED}\p{{M}}*) (?={_UNSPACED})")


def characters(text: str) -> list[str]:
    """As a reader counts them: each with its marks."""
    return list(text) if text.isascii() else regex.findall(r"\X", text)


def split_words(text: str, size: int = 1) -> list[str]:
    """What spaces set apart. In a script without spaces, every `size` characters."""
    words = []
    for number, part in enumerate(_UNSPACED_RUN.split(text)):
        if number % 2:
            units = characters(part)
            words += ["".join(units[at : at + size]) for at in range(0, len(units), size)]
        else:
            words += part.split()
    return words


def join_words(words: list[str]) -> str:
    return " ".join(words[:1]) + "".join(
        word if _GAP.search(f"{before[-4:]} {word[:1]}", pos=len(before[-4:])) else f" {word}"
        for before, word in itertools.pairwise(words)
    )


def search_terms(text: str) -> list[str]:
    """Lower-cased words. In a script without spaces, each character and each two in a row."""
    terms = []
    for number, part in enumerate(_UNSPACED_RUN.split(text.lower())):
        if number % 2:
            units = characters(part)
            terms += [*units, *map("".join, itertools.pairwise(units))]
        else:
            terms += _WORD.findall(part)
    return terms
