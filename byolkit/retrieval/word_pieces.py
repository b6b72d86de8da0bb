"""BM25 on an encoder's own word pieces, as a fraction of the most that a query can reach."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from byolkit.tokens.tokenizing import TextTokenizer, bounded_batches

# Lucene's defaults.
_K1 = 1.2
_B = 0.75
_MAX_COUNT = 255  # it fits a byte, and the score has long stopped growing


class Words(NamedTuple):
    """A sparse (texts, vocabulary) matrix: the distinct word pieces of each text."""

    ids: NDArray[np.int64]
    owners: NDArray[np.int64]  # the text that each is in, rising
    values: np.ndarray  # counts or weights


class Statistics(NamedTuple):
    """What BM25 needs to know of a collection."""

    frequencies: NDArray[np.int64]  # for each id, the number of passages that hold it
    passages: int
    mean_length: float

    def query_weights(self, counts: Words) -> Words:
        """Count times idf, scaled to add up to 1 for each query."""
        frequencies = self.frequencies[counts.ids]
        idf = np.log1p((self.passages - frequencies + 0.5) / (frequencies + 0.5))
        weights = counts.values * idf
        totals = np.bincount(counts.owners, weights)[counts.owners]
        return counts._replace(values=(weights / totals).astype(np.float32))

    def passage_weights(self, counts: Words) -> Words:
        """The saturated term frequencies, between 0 and 1."""
        lengths = np.bincount(counts.owners, counts.values)[counts.owners]
        return counts._replace(values=saturation(counts.values, self.length_norms(lengths)))

    def length_norms(self, lengths: np.ndarray) -> NDArray[np.float32]:
        """k1 * (1 - b + b * length / mean length)."""
        slope = float(_K1 * _B / (self.mean_length or 1))
        return slope * lengths.astype(np.float32) + _K1 * (1 - _B)


def saturation(counts: np.ndarray, length_norms: NDArray[np.float32]) -> NDArray[np.float32]:
    return counts / (counts + length_norms)


class WordPieces:
    """Counts them in whole texts, in lower case and without special or unknown tokens."""

    def __init__(self, tokenizer: TextTokenizer, vocabulary: int, specials: Sequence[int]) -> None:
        self.vocabulary = vocabulary
        self._tokenizer = copy.copy(tokenizer)
        self._tokenizer.prepare_texts("", lower_case=True)
        self._is_word = np.ones(vocabulary, bool)
        self._is_word[list(specials)] = False

    def count(self, texts: Sequence[str]) -> Words:
        # With a space first, a byte-level vocabulary splits the first word as it does any other.
        pieces = [
            ids
            for batch in bounded_batches(texts, len)
            for ids in self._tokenizer.words([f" {text}" for text in batch])
        ]
        ids = np.fromiter(itertools.chain.from_iterable(pieces), np.int64)
        owners = np.repeat(np.arange(len(pieces)), list(map(len, pieces))) if pieces else ids
        cells = (owners * self.vocabulary + ids)[self._is_word[ids]]
        cells, counts = np.unique(cells, return_counts=True)
        owners, ids = np.divmod(cells, self.vocabulary)
        return Words(ids, owners, counts.clip(max=_MAX_COUNT).astype(np.uint8))

    def statistics(self, texts: Iterable[str]) -> Statistics:
        frequencies = np.zeros(self.vocabulary, np.int64)
        passages = 0
        length = 0
        for batch in bounded_batches(texts, len):
            counts = self.count(batch)
            frequencies += np.bincount(counts.ids, minlength=self.vocabulary)
            passages += len(batch)
            length += int(counts.values.sum())
        return Statistics(frequencies, passages, length / passages)
