"""Noisy copies of texts, drawn from each example's own seed."""

from collections.abc import Callable, Sequence

import numpy as np

from byolkit.core.data.randomness import Seeds, uniform
from byolkit.tokens.tokenizing import TextTokenizer
from byolkit.tokens.words import characters, join_words, split_words

_CHOICE, _KIND, _PLACE, _VARIANT = range(10, 14)  # apart from the masker's keys

# A change edits `words` at `index`, with two draws from 0 to 1: the place in the word, and which
# variant of the change it is. A word that is left empty is dropped.
_Change = Callable[[list[str], int, float, float], None]


def _delete(words: list[str], index: int, place: float, variant: float) -> None:
    words[index] = ""


def _swap(words: list[str], index: int, place: float, variant: float) -> None:
    words[index : index + 2] = words[index : index + 2][::-1]


def _typo(words: list[str], index: int, place: float, variant: float) -> None:
    """A character is dropped, doubled, or typed after the next. This needs no alphabet."""
    word = characters(words[index])
    if len(word) > 1:
        at = int(place * (len(word) - 1))
        first, second = word[at : at + 2]
        typed = (second, first + first + second, second + first)[int(variant * 3)]
        words[index] = "".join([*word[:at], typed, *word[at + 2 :]])


def _spacing(words: list[str], index: int, place: float, variant: float) -> None:
    """A word breaks in two or runs into the next, as in text taken from a PDF."""
    word = characters(words[index])
    if variant < 0.5 and len(word) > 1:
        at = 1 + int(place * (len(word) - 1))
        words[index] = "".join([*word[:at], " ", *word[at:]])
    elif index + 1 < len(words):
        words[index : index + 2] = words[index] + words[index + 1], ""


_CHANGES: dict[str, _Change] = {
    "delete": _delete,
    "swap": _swap,
    "typo": _typo,
    "spacing": _spacing,
}


class WordNoise:
    """Gives each word, with `probability`, one of the `kinds` of change. No text ends up empty."""

    def __init__(self, tokenizer: TextTokenizer, probability: float, kinds: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._probability = probability if kinds else 0
        self._changes = [_CHANGES[kind] for kind in kinds]

    def __call__(self, sequences: Sequence[list[int]], seeds: Seeds) -> list[list[int]]:
        """Each sequence's noisy copy, tokenized anew; or the sequence, if no word changed."""
        if not self._probability:
            return list(sequences)
        texts = [self._tokenizer.text(sequence) for sequence in sequences]
        noisy = [self.noisy(text, seed) for text, seed in zip(texts, seeds, strict=True)]
        copies = zip(sequences, texts, noisy, self._tokenizer(noisy), strict=True)
        return [sequence if new == old else ids for sequence, old, new, ids in copies]

    def noisy(self, text: str, seed: np.uint64) -> str:
        words = split_words(text, size=2)
        keys = np.array([_CHOICE, _KIND, _PLACE, _VARIANT])[:, None]
        choices, kinds, places, variants = uniform(seed, keys, np.arange(len(words)))
        chosen = np.flatnonzero(choices < self._probability).tolist()
        for index in reversed(chosen):  # so that each change finds its own word in its place
            change = self._changes[int(kinds[index] * len(self._changes))]
            change(words, index, places[index], variants[index])
        return join_words(list(filter(None, words))) if chosen and any(words) else text
