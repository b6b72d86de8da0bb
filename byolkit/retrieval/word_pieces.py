"""BM25 on an encoder's own word pieces, as a share of the most that a query can reach."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from byolkit.tokens.tokenizing import TextTokenizer, bounded_batches

_K1, _B = 1.2, 0.75

Whole = NDArray[np.int64]


class Words(NamedTuple):
    """Each text's distinct pieces, with a count or a weight."""

    ids: Whole
    owners: Whole  # rising
    values: NDArray[Any]


class Statistics(NamedTuple):
    frequencies: Whole  # for each id, the passages that hold it
    passages: int
    mean_length: float

    def idf(self, ids: Whole) -> NDArray[np.float64]:
        found = self.frequencies[ids]
        return np.log1p((self.passages - found + 0.5) / (found + 0.5))

    def of_queries(self, counted: Words) -> Words:
        """Weights that add up to 1 for each query."""
        weights = counted.values * self.idf(counted.ids)
        totals = np.bincount(counted.owners, weights)[counted.owners]
        return counted._replace(values=(weights / totals).astype(np.float32))

    def of_passages(self, counted: Words) -> Words:
        lengths = np.bincount(counted.owners, counted.values)[counted.owners]
        return counted._replace(values=saturation(counted.values, self.damping(lengths)))

    def damping(self, lengths: NDArray[Any]) -> NDArray[np.float32]:
        slope = float(_K1 * _B / (self.mean_length or 1))
        return slope * lengths.astype(np.float32) + _K1 * (1 - _B)


def saturation(counts: NDArray[Any], damping: NDArray[np.float32]) -> NDArray[np.float32]:
    return counts / (counts + damping)


class WordPieces:
    """Of whole texts, however long, in lower case and without special or unknown tokens."""

    def __init__(self, tokenizer: TextTokenizer, vocabulary: int, specials: Sequence[int]) -> None:
        self._tokenizer, self.vocabulary = copy.copy(tokenizer), vocabulary
        self._tokenizer.prepare_texts("", lower_case=True)
        self._is_word = np.ones(vocabulary, bool)
        self._is_word[list(specials)] = False

    def count(self, texts: Sequence[str]) -> Words:
        """A count stops at 255, where its score has long stopped growing."""
        # With a space first, a byte-level vocabulary splits the first word as it does any other.
        pieces = [
            ids
            for some in bounded_batches(texts, len)
            for ids in self._tokenizer.words([f" {text}" for text in some])
        ]
        ids = np.fromiter(itertools.chain.from_iterable(pieces), np.int64)
        owners = np.repeat(np.arange(len(pieces)), list(map(len, pieces))) if pieces else ids
        kept = self._is_word[ids]
        cells, counts = np.unique((owners * self.vocabulary + ids)[kept], return_counts=True)
        owners, ids = np.divmod(cells, self.vocabulary)
        return Words(ids, owners, counts.clip(max=255).astype(np.uint8))

    def statistics(self, texts: Iterable[str]) -> Statistics:
        frequencies, passages, length = np.zeros(self.vocabulary, np.int64), 0, 0
        for some in bounded_batches(texts, len):
            counted = self.count(some)
            frequencies += np.bincount(counted.ids, minlength=self.vocabulary)
            passages, length = passages + len(some), length + int(counted.values.sum())
        return Statistics(frequencies, passages, length / passages)
