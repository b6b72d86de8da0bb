"""A bounded memory of the target's embeddings, in which each example finds its neighbours."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from byolkit.evaluator import full_precision
from byolkit.pt.collectives import gather_with_gradients

_STEPS_BETWEEN_FITS = 20
_RIDGE = 0.01  # of the mean eigenvalue: directions that hold only noise are not blown up


class Entries(NamedTuple):
    keys: Tensor  # (examples,) a hash of the content, so that duplicates share a row
    embeddings: Tensor  # (examples, size)
    words: Tensor  # (examples, slots) distinct token ids, filled up with 0


class _Settings(Protocol):
    bank_centering: bool
    bank_whitening: float  # evens out the embeddings' directions: 0 not at all, 1 fully
    bank_word_weight: float  # TF-IDF's share in the choice of neighbours


class _Centred:
    bank_centering, bank_whitening, bank_word_weight = True, 0.0, 0.0


class Bank:
    """All processes hold the same bank, and call `fill` and `refresh` together."""

    vectors: Tensor  # (rows, size): centred, whitened, and of length 1

    def __init__(
        self, device: torch.device, vocabulary: int = 1, settings: _Settings | None = None
    ) -> None:
        self._device, self._vocabulary, self._settings = device, vocabulary, settings or _Centred()

    def fill(self, entries: Entries) -> None:
        """These rows are all that the bank will ever have. Their keys must differ."""
        self._keys, embeddings, self._words = (part.to(self._device) for part in entries)
        self._embeddings = _unit(embeddings)
        self._fit()

    def refresh(self, parts: Sequence[Entries], step: int) -> None:
        """Take in one step's entries, of all micro-batches and processes.

        An example that has no row takes the one that its key points to. So the bank follows a
        stream, or a corpus that is larger than it.
        """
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
            similarity = self._projected(_unit(entries.embeddings)) @ self.vectors.T
            if word_weight := self._settings.bank_word_weight:
                similarity.lerp_(self._word_cosines(entries.words), word_weight)
        return similarity.topk(min(count, len(self.vectors))).indices

    def state_dict(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in _STATE}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name in _STATE:
            setattr(self, name, state[name].to(self._device))

    def _fit(self) -> None:
        self._mean = self._embeddings.mean(0) * self._settings.bank_centering
        self._whitener = torch.eye(len(self._mean), device=self._device)
        if whitening := self._settings.bank_whitening:
            centred = self._embeddings - self._mean
            sizes, directions = torch.linalg.eigh((centred.T @ centred).cpu().double())
            scales = (sizes.clamp(min=0) + _RIDGE * sizes.mean() + 1e-12) ** (-whitening / 2)
            self._whitener.copy_((directions * scales) @ directions.T)
        self.vectors = self._projected(self._embeddings)

    def _projected(self, embeddings: Tensor) -> Tensor:
        centred = embeddings - self._mean
        return functional.normalize(centred @ self._whitener)

    def _word_cosines(self, words: Tensor) -> Tensor:
        """(examples, rows): the cosines of TF-IDF vectors, in which a token counts once."""
        tokens = self._words.flatten()
        counts = self.vectors.new_zeros(self._vocabulary)
        counts.index_add_(0, tokens, counts.new_ones(len(tokens)))
        idf = ((len(self._words) + 1) / (counts + 1)).log()
        idf[0].zero_()
        queries = idf.new_zeros(len(words), self._vocabulary)
        queries.scatter_(1, words, functional.normalize(idf[words]))
        weights = functional.normalize(idf[self._words])
        # A sparse matrix times a dense one, in the form that every device has.
        return functional.embedding_bag(
            self._words, queries.T.contiguous(), mode="sum", per_sample_weights=weights
        ).T


_STATE = ("_keys", "_embeddings", "_words", "_mean", "_whitener", "vectors")


def _unit(embeddings: Tensor) -> Tensor:
    """One overflow in fp16 must not stay in the bank's mean for ever."""
    return functional.normalize(embeddings.float().nan_to_num(0, 0, 0))
