"""BM25, for hard negatives and as the baseline."""

from collections.abc import Iterable, Sequence

import bm25s
import numpy as np


class BM25:
    """Lower-cased words, no stemming and no stop list, with Anserini's k1 and b. Held in memory."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._index = bm25s.BM25(k1=0.9, b=0.4)
        self._index.index(_tokenize(texts, return_ids=True), show_progress=False)

    def search(self, query: str, depth: int) -> tuple[list[int], list[float]]:
        """The best rows and their scores. A score of 0 means that no word is shared."""
        [words] = _tokenize([query], return_ids=False)
        scores = self._index.get_scores_from_ids(self._index.get_tokens_ids(words))
        rows = np.arange(len(scores))
        if depth < len(scores):
            threshold = np.partition(scores, -depth)[-depth]
            rows = np.flatnonzero(scores >= threshold)
        rows = rows[np.argsort(-scores[rows], kind="stable")[:depth]]
        return rows.tolist(), scores[rows].tolist()


def _tokenize(texts: Iterable[str], *, return_ids: bool) -> Sequence[list[str]]:
    return bm25s.tokenize(
        texts, token_pattern=r"\w+", stopwords=[], return_ids=return_ids, show_progress=False
    )
