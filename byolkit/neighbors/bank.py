"""A bounded memory of the target's embeddings, in which each example finds its neighbours."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn import functional

from byolkit.core.pt.collectives import gather_with_gradients
from byolkit.core.pt.devices import full_precision

_STEPS_BETWEEN_FITS = 20
_RIDGE = 0.01  # of the mean eigenvalue: directions that hold only noise are not blown up
_LINKS, _ROWS_FOR_A_LINK = 20, 100  # from each row, in smoothing; a small bank has fewer
_ONE_WAY = 0.05  # the strength of a link that is not returned
_OWN_SHARE = 0.7  # of a row's first vector, which keeps the order within a group
# Of their length, rows keep so much in smoothing. With no groups, all flow to the centre.
_CLEAR_GROUPS, _WIDE_GROUPS, _TIGHT_GROUPS = 0.15, 0.35, 0.6
_ROWS_AT_ONCE = 256


class Entries(NamedTuple):
    keys: Tensor  # (examples,) a hash of the content, so that duplicates share a row
    embeddings: Tensor  # (examples, size)
    words: Tensor  # (examples, slots) distinct token ids, filled up with 0


class Bank:
    """All processes hold the same bank, and call `fill` and `refresh` together.

    - `whitening` evens out the embeddings' directions: 0 not at all, 1 fully.
    - `word_weight` is TF-IDF's share in the choice of neighbours.
    - `smoothing` is the number of times that each row moves to the mean of its neighbours.
    """

    vectors: Tensor  # (rows, size): centred, whitened, smoothed, and of length 1
    _kept_length = _WIDE_GROUPS

    def __init__(
        self,
        device: torch.device,
        *,
        centering: bool = True,
        whitening: float = 0.0,
        vocabulary: int = 1,
        word_weight: float = 0.0,
        smoothing: int = 0,
    ) -> None:
        self._device, self._vocabulary, self._word_weight = device, vocabulary, word_weight
        self._centering, self._whitening, self._smoothing = centering, whitening, smoothing

    def fill(self, entries: Entries) -> None:
        """These rows are all that the bank will ever have. Their keys must differ."""
        self._keys, embeddings, self._words = (part.to(self._device) for part in entries)
        self._embeddings = _unit(embeddings)
        self._fit()
        if self._smoothing:
            self._smooth()

    @property
    def grouping(self) -> float:
        """From 0 to 1: how clearly smoothing showed groups. Without smoothing, 1."""
        return min(1.0, self._kept_length / _CLEAR_GROUPS)

    @property
    def looseness(self) -> float:
        """From 0, for small and tight groups, to 1. Without smoothing, 1."""
        return float(np.interp(self._kept_length, [_WIDE_GROUPS, _TIGHT_GROUPS], [1, 0]))

    def entries(self, keys: Tensor) -> Entries:
        """Of examples that have a row."""
        rows = (keys[:, None] == self._keys).max(1).indices
        return Entries(keys, self._embeddings[rows], self._words[rows])

    def refresh(self, parts: Sequence[Entries], step: int) -> None:
        """Take in one step's entries, of all micro-batches and processes.

        An example that has no row takes the one that its key points to. So the bank follows a
        stream, or a corpus that is larger than it. A smoothed bank is never refreshed.
        """
        if self._smoothing:
            return
        keys, embeddings, words = (
            gather_with_gradients(torch.cat(column)) for column in zip(*parts, strict=True)
        )
        is_known, rows = (keys[:, None] == self._keys).max(1)
        rows = torch.where(is_known, rows, keys % len(self._keys))
        # Writes to one row race. So all of them write the same entry, whatever the batch's layout.
        winners = torch.where(rows[:, None] == rows, keys, -1).argmax(1)
        self._keys[rows], self._words[rows] = keys[winners], words[winners]
        self._embeddings[rows] = _unit(embeddings)[winners]
        if step % _STEPS_BETWEEN_FITS:
            self.vectors[rows] = self._projected(self._embeddings[rows])
        else:
            self._fit()

    def neighbors(self, entries: Entries, count: int) -> Tensor:
        """(examples, count): the nearest rows, the nearest first. An example's own is one."""
        with full_precision(self._device):
            embeddings = _unit(entries.embeddings)
            if self._smoothing:  # it stands where its own row, or the one most like it, has moved
                own = (embeddings @ self._embeddings.T).argmax(1)
                similarity = self.vectors[own] @ self.vectors.T
            else:
                similarity = self._similarity(self._projected(embeddings), entries.words)
        return similarity.topk(min(count, len(self.vectors))).indices

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in _STATE}
        return state | ({"kept_length": self._kept_length} if self._smoothing else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._kept_length = state["kept_length"] if self._smoothing else _WIDE_GROUPS
        for name in _STATE:
            setattr(self, name, state[name].to(self._device))

    def _fit(self) -> None:
        self._mean = self._embeddings.mean(0) * self._centering
        self._whitener = torch.eye(len(self._mean), device=self._device)
        if whitening := self._whitening:
            centred = self._embeddings - self._mean
            sizes, directions = torch.linalg.eigh((centred.T @ centred).cpu().double())
            scales = (sizes.clamp(min=0) + _RIDGE * sizes.mean() + 1e-12) ** (-whitening / 2)
            self._whitener.copy_((directions * scales) @ directions.T)
        self.vectors = self._projected(self._embeddings)

    def _projected(self, embeddings: Tensor) -> Tensor:
        centred = embeddings - self._mean
        return functional.normalize(centred @ self._whitener)

    def _similarity(self, vectors: Tensor, words: Tensor) -> Tensor:
        cosines = vectors @ self.vectors.T
        weight = self._word_weight
        return cosines.lerp_(self._word_cosines(words), weight) if weight else cosines

    def _smooth(self) -> None:
        """Rows flow together along mutual links, and so within groups of any size."""
        rows, count = len(self.vectors), min(_LINKS, max(2, len(self.vectors) // _ROWS_FOR_A_LINK))
        parts = zip(
            self.vectors.split(_ROWS_AT_ONCE), self._words.split(_ROWS_AT_ONCE), strict=True
        )
        nearest = torch.cat([self._similarity(*p).topk(min(count, rows)).indices for p in parts])
        ranks = np.arange(1, nearest.shape[1] + 1, dtype=np.float32)
        starts = np.arange(rows + 1) * len(ranks)
        links = csr_array(
            (np.tile(ranks**-0.5, rows), nearest.cpu().flatten(), starts), (rows,) * 2
        )
        links = (links * links.T).sqrt() + _ONE_WAY * (links + links.T) / 2
        moved, totals = self.vectors.cpu().numpy(), links.sum(1)[:, None]
        path = torch.zeros(moved.shape)  # early rounds show small groups, and late ones large
        for _ in range(self._smoothing):
            moved = (links @ moved / totals).astype(np.float32)
            moved -= moved.mean(0)
            path += functional.normalize(torch.from_numpy(moved))
        together = functional.normalize(path).to(self.vectors)
        self.vectors = functional.normalize(together + _OWN_SHARE * self.vectors)
        self._kept_length = float(np.linalg.norm(moved, axis=1).mean())

    def _word_cosines(self, words: Tensor) -> Tensor:
        """(examples, rows): the cosines of TF-IDF vectors, in which a token counts once."""
        tokens = self._words.flatten()
        counts = self.vectors.new_zeros(self._vocabulary)
        counts.index_add_(0, tokens, counts.new_ones(len(tokens)))
        idf = ((len(self._words) + 1) / (counts + 1)).log()
        idf[0].zero_()
        queries = idf.new_zeros(self._vocabulary, len(words))
        queries.scatter_(0, words.T, functional.normalize(idf[words]).T)
        weights = functional.normalize(idf[self._words])
        # A sparse matrix times a dense one, in the form that every device has.
        return functional.embedding_bag(
            self._words, queries, mode="sum", per_sample_weights=weights
        ).T


_STATE = ("_keys", "_embeddings", "_words", "_mean", "_whitener", "vectors")


def _unit(embeddings: Tensor) -> Tensor:
    """One overflow in fp16 must not stay in the bank's mean for ever."""
    return functional.normalize(embeddings.float().nan_to_num(0, 0, 0))
