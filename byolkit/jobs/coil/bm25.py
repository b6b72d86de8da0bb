"""BM25, for hard negatives and as the baseline."""

import os
from collections.abc import Iterable

import numpy as np

from byolkit.tokens.words import search_terms


class BM25:
    """Lower-cased words, no stemming and no stop list, with Anserini's k1 and b. Held in memory."""

    def __init__(self, texts: Iterable[str]) -> None:
        # If JAX is installed, importing bm25s starts it, which would take most of a GPU's memory.
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
        import bm25s

        vocabulary: dict[str, int] = {}
        ids = [
            [vocabulary.setdefault(term, len(vocabulary)) for term in search_terms(text)]
            for text in texts
        ]
        self._index = bm25s.BM25(k1=0.9, b=0.4)
        self._index.index(bm25s.tokenization.Tokenized(ids, vocabulary), show_progress=False)

    def search(self, query: str, depth: int) -> tuple[list[int], list[float]]:
        """The best rows and their scores. A score of 0 means that they have no word in common."""
        scores = self._index.get_scores_from_ids(self._index.get_tokens_ids(search_terms(query)))
        rows = np.arange(len(scores))
        if depth < len(scores):
            threshold = np.partition(scores, -depth)[-depth]
            rows = np.flatnonzero(scores >= threshold)
        rows = rows[np.argsort(-scores[rows], kind="stable")[:depth]]
        return rows.tolist(), scores[rows].tolist()
