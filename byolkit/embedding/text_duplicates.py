"""Whether one text repeats another.

A measure of similarity cannot tell: one word reverses a request, and a footer can be nine tenths
of it. So the two must have the same words in the same order, and every difference must be of a
kind that is known to be harmless. Only a long document may also have been revised a little.
"""

import hashlib
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np
import regex

from byolkit.embedding.passages import (
    BOILERPLATE_TEXTS,
    count_passages,
    passage_key,
    passages_of,
    quote_start,
)
from byolkit.neighbors.search import Rows

Words = tuple[str, ...]

# A number, one character of a script without spaces, a word, or a symbol such as + or an emoji.
_WORD = regex.compile(
    r"(?V1)(?<!\w)-?\d++(?:[.,:/-]\d++)++"
    r"|(?<!\w)-\d++"
    r"|[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=SA}]"
    r"|[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=SA}]]++"
    r"|[:;]-?[()]"
    r"|[\p{S}#%&*]"
)
_IGNORED = regex.compile(r"(?m)['\u2019`\p{Cf}]|^[ \t>]+")  # apostrophes, and quotation marks

# What a mail program or a help desk puts before a message: "Fwd:", "[Ticket #48213]".
_PREFIX = regex.compile(
    r"(?i)\A(?:\s*(?:(?:re|fwd?|aw|wg|tr|rv) ?:|\[?(?:ticket|case|ref)? ?#\d{4,}[\]:]?))+"
)
_NAME_LINE = r"(?:[\p{Lu}\d+(|][^\s?!]*+[ \t]*+|\S+@\S++[ \t]*+){1,6}"
_GREETING = regex.compile(
    r"\A\s*(?i:hi|hello|hey|dear|hallo|bonjour|hola)\b"
    r"(?: (?:there|team|all)\b|(?: \p{Lu}[\p{Ll}.]+){1,3}(?=,))?"
)
# A closing formula on a line of its own, and the names, titles and numbers under it.
_SIGNATURE = regex.compile(
    r"(?m)^[ \t]*(?i:(?:(?:best|kind|warm) )?regards|(?:many )?thanks|thank you|cheers|best"
    r"|sincerely|--|viele grüße|mit freundlichen grüßen|cordialement|saludos)"
    rf"[,.!]?[ \t]*(?:\r?\n{_NAME_LINE}){{0,4}}\r?$"
)
_CLOSING = regex.compile(
    r"(?:\b(?i:(?:many )?thanks|thank you)(?i: in advance)?|\bSent from my \p{L}+)[.!\s]*\Z",
    regex.REVERSE,
)
_LEAST_WORDS = 3  # A text that would keep fewer is compared as it stands: "No, thanks".

_DATE_OR_TIME = regex.compile(r"\d{1,4}([./-])\d\d?\1\d{2,4}|\d\d?(:\d\d){1,2}")
_YEAR_OR_AMOUNT = regex.compile(r"(19|20)\d\d|\d+00|\d+[.,]\d+([.,]\d+)?|0x\w+")
# Four digits alone; five among other signs, unlike rtx3080; or a random code such as a7x9k2.
_REFERENCE = regex.compile(r"^\d{4}$|^(?:\D*+\d){5}|^(?=\w{6})\w*?\d[a-z]++\d++[a-z]")
_MASK = "\0"
# In this many notices that differ in a reference number, other numbers may differ too.
_TEMPLATE_TEXTS = 5

_WORDS_PER_TYPO = 30
_TYPO_LETTERS = 4  # Shorter words that differ by a letter are usually two words: car, card.
_WRONG_LETTER_LETTERS = 7  # So are longer ones in which one is replaced: shirt, skirt.

_DOCUMENT_WORDS = 150  # Shorter texts are messages, which cannot be revised and stay the same.
_REVISED_FRACTION = 0.1  # The words removed plus the words added, in a revision.
_OPENING_WORDS = 30  # A new request or reply would stand here, so these must stay the same.
_ARTICLE_WORDS = 300  # But a text that is longer than any footer
_TITLE_WORDS = 4  # may have this many new words in its title.
_NEGATIONS = regex.compile(
    r"no|not|never|none|nor|neither|without|cannot|cant|wont"
    r"|(do|does|did|is|are|was|were|has|have|had|would|could|should|must)nt"
    r"|nicht|nie|kein\w*|ohne|ne|pas|jamais|sans|non|nunca|sin|não|niet|не|нет|[不没沒无無未]"
)


def words_of(text: str) -> Words:
    """The words of a message, without case, punctuation, greeting or signature."""
    text = unicodedata.normalize("NFKC", text)
    message = _GREETING.sub("", _PREFIX.sub("", text))
    message = _CLOSING.sub("", _SIGNATURE.sub("", message))
    words = _split(message)
    return words if len(words) >= _LEAST_WORDS else _split(text) or (text,)


def _split(text: str) -> Words:
    return tuple(_WORD.findall(_IGNORED.sub("", text).casefold()))


def _is_reference(word: str) -> bool:
    """An order's or a ticket's number, a date or a time; not a year, an amount or a version."""
    if word.isalpha():
        return False
    if _DATE_OR_TIME.fullmatch(word):
        return True
    return bool(_REFERENCE.match(word)) and not _YEAR_OR_AMOUNT.fullmatch(word)


def _without_references(words: Words) -> Words:
    """Where there is little else, as in "error 10054", the number is the message."""
    if sum(word.isalpha() for word in words) < _LEAST_WORDS:
        return words
    return tuple(_MASK if _is_reference(word) else word for word in words)


def _digest(words: Words) -> bytes:
    return hashlib.blake2b(" ".join(words).encode(errors="replace"), digest_size=16).digest()


class TextComparison:
    """Compares the rows of a list of texts, and keeps little more than a hash of each.

    Attributes:
        firsts: (texts,) for each text, the first one with the same words but for its numbers.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        self._texts = texts
        self._words = lru_cache(maxsize=64)(self._read)
        self._texts_with = Counter[str]()
        self._lengths = np.zeros(len(texts), np.int64)
        self.firsts: Rows = np.arange(len(texts))

        seen: dict[bytes, int] = {}
        templates = defaultdict[bytes, list[int]](list)
        references = np.zeros(len(texts), np.int64)
        for row, text in enumerate(texts):
            written = words_of(text)
            words = _without_references(written)
            self._lengths[row] = len(words)
            self.firsts[row] = seen.setdefault(_digest(words), row)
            if self.firsts[row] == row:
                self._texts_with.update(set(words))
            if _MASK in words:
                references[row] = hash(tuple(filter(_is_reference, written)))
            template = tuple(_MASK if word[0].isdigit() else word for word in words)
            if _MASK in template:
                templates[_digest(template)].append(row)
        for rows in templates.values():
            if len(set(references[rows].tolist()) - {0}) >= _TEMPLATE_TEXTS:
                self.firsts[rows] = rows[0]
        self.firsts = self.firsts[self.firsts]

    def repeats(self, row: int, earlier: int) -> bool:
        """Whether a text is an earlier one with typing errors, or a slight revision of it."""
        shorter, longer = sorted((self._lengths[row], self._lengths[earlier]))
        if shorter == longer and self._differ_by_typos(self._words(row), self._words(earlier)):
            return True
        if shorter < _DOCUMENT_WORDS or longer - shorter > _REVISED_FRACTION * shorter:
            return False
        return self._is_revision(row, earlier)

    def _read(self, row: int) -> Words:
        return _without_references(words_of(self._texts[row]))

    def _differ_by_typos(self, first: Words, second: Words) -> bool:
        changes = [(a, b) for a, b in zip(first, second, strict=True) if a != b]
        if len(first) < _LEAST_WORDS or len(changes) > 2 + len(first) // _WORDS_PER_TYPO:
            return False
        # If both spellings occur elsewhere too, they are two words.
        return all(
            min(self._texts_with[a], self._texts_with[b]) <= 1 and _is_typo(a, b)
            for a, b in changes
        )

    def _is_revision(self, row: int, earlier: int) -> bool:
        first = self._words(row)
        second = self._words(earlier)
        # Pairs of words, since the same words in another order are another text.
        pairs = Counter(pairwise(first))
        pairs.subtract(pairwise(second))
        changed = sum(map(abs, pairs.values()))
        if changed > _REVISED_FRACTION * len(first):
            return False
        if _negations(first) != _negations(second) or _ends_otherwise(first, second):
            return False
        written = min(self._written_words(row), self._written_words(earlier))
        if written < _DOCUMENT_WORDS or changed > _REVISED_FRACTION * written:
            return False
        opening = first[:_OPENING_WORDS]
        other_opening = second[:_OPENING_WORDS]
        new_words = (Counter(opening) - Counter(other_opening)).total()
        is_retitled = written >= _ARTICLE_WORDS and new_words <= _TITLE_WORDS
        return is_retitled or self._differ_by_typos(opening, other_opening)

    def _written_words(self, row: int) -> int:
        """The number of words that are neither quoted nor boilerplate."""
        text = self._texts[row]
        return sum(
            len(_split(passage))
            for passage in passages_of(text[: quote_start(text)])
            if self._passage_counts[passage_key(passage)] < BOILERPLATE_TEXTS
        )

    @cached_property
    def _passage_counts(self) -> Counter[int]:
        return count_passages(self._texts[row] for row in np.unique(self.firsts))


def _is_typo(first: str, second: str) -> bool:
    """One letter is missing, swapped or wrong. Never the first: typical, atypical; eine, keine."""
    short, long = sorted((first, second), key=len)
    if len(short) < _TYPO_LETTERS or short[0] != long[0] or not (short + long).isalpha():
        return False
    at = next((n for n, letter in enumerate(short) if letter != long[n]), len(short))
    if len(short) != len(long):
        return short[at:] == long[at + 1 :]
    if short[at + 1 :] == long[at + 1 :]:
        return len(short) >= _WRONG_LETTER_LETTERS
    return short[at : at + 2] == long[at : at + 2][::-1] and short[at + 2 :] == long[at + 2 :]


def _negations(words: Words) -> list[str]:
    return [word for word in words if _NEGATIONS.fullmatch(word)]


def _ends_otherwise(first: Words, second: Words) -> bool:
    """Each has an ending that the other lacks, as two questions under one passage have."""

    def has_ending(words: Words, other: Words) -> bool:
        return " ".join(other[-_OPENING_WORDS // 2 :]) in " ".join(words)

    return not has_ending(first, second) and not has_ending(second, first)
