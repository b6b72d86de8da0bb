"""A memory bank of the target's embeddings, in which each example finds its neighbours."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from byolkit.core.pt.collectives import gather_with_gradients
from byolkit.core.pt.devices import full_precision
from byolkit.neighbors.diffusion import diffuse, num_links

_STEPS_BETWEEN_FITS = 20  # of the mean and the whitening, which move slowly
_RIDGE = 0.01  # of the mean eigenvalue, so that whitening does not blow up pure noise
_TEACHER_WEIGHT = 1.5  # beside 1 for the target, which the student knows already
_ROWS_AT_ONCE = 256
# Mean vector norms after diffusion. Near 0 means that the corpus has no clusters.
_CLEAR_CLUSTERS = 0.15
_WIDE_CLUSTERS = 0.35
_TIGHT_CLUSTERS = 0.6
_STORED_TENSORS = ("_keys", "_embeddings", "_words", "_mean", "_whitener", "vectors")


class Entries(NamedTuple):
    """What the bank keeps of some examples."""

    keys: Tensor  # (examples,) a hash of the content, so that duplicates have one row
    embeddings: Tensor  # (examples, size)
    words: Tensor  # (examples, slots) distinct token ids, filled up with 0


class Bank:
    """All processes hold the same bank, and call `fill` and `refresh` together.

    - `centering` subtracts the mean embedding.
    - `whitening` evens out the embeddings' directions: 0 not at all, 1 fully.
    - `word_weight` is the weight of TF-IDF, over `vocabulary` token ids, in finding neighbours.
    - `smoothing` is the number of rounds of diffusion. A bank that has any is frozen once filled.
    """

    vectors: Tensor  # (rows, size): centred, whitened, diffused, and of length 1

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
        self.is_frozen = smoothing > 0
        self._device = device
        self._centering = centering
        self._whitening = whitening
        self._vocabulary = vocabulary
        self._word_weight = word_weight
        self._diffusion_rounds = smoothing
        self._diffused_norm = _WIDE_CLUSTERS

    @property
    def cluster_strength(self) -> float:
        """From 0 to 1: how clearly diffusion showed clusters. Without diffusion, 1."""
        return min(1.0, self._diffused_norm / _CLEAR_CLUSTERS)

    @property
    def looseness(self) -> float:
        """From 0, for small and tight clusters, to 1 for wide ones. Without diffusion, 1."""
        return float(np.interp(self._diffused_norm, [_WIDE_CLUSTERS, _TIGHT_CLUSTERS], [1, 0]))

    def fill(self, entries: Entries, teachers: Sequence[Tensor] = ()) -> None:
        """Give the bank all the rows that it will ever have. Their keys must differ.

        `teachers` are other encoders' embeddings of the same examples, of any size. A frozen bank
        blends them into its rows before the diffusion.
        """
        self._keys = entries.keys.to(self._device)
        self._words = entries.words.to(self._device)
        self._embeddings = _finite_unit(entries.embeddings.to(self._device))
        self._fit()
        if teachers:
            assert self.is_frozen, "a refresh would replace the blended rows"
            rotated = sum(_rotated_onto(self.vectors, teacher) for teacher in teachers)
            self.vectors = normalize(self.vectors + _TEACHER_WEIGHT * rotated)
        if self.is_frozen:
            self._diffuse()

    def entries(self, keys: Tensor) -> Entries:
        """The stored entries of examples that have a row."""
        rows = (keys[:, None] == self._keys).max(1).indices
        return Entries(keys, self._embeddings[rows], self._words[rows])

    def refresh(self, parts: Sequence[Entries], step: int) -> None:
        """Take in one step's entries, of all micro-batches and processes, unless it is frozen.

        An example that has no row takes the one that its key points to. So the bank follows a
        stream, or a corpus that is larger than it.
        """
        if self.is_frozen:
            return
        columns = zip(*parts, strict=True)
        keys, embeddings, words = (gather_with_gradients(torch.cat(column)) for column in columns)
        has_row, rows = (keys[:, None] == self._keys).max(1)
        rows = torch.where(has_row, rows, keys % len(self._keys))
        # Writes to one row race. So all of them write the same entry, whatever the batch's layout.
        winners = torch.where(rows[:, None] == rows, keys, -1).argmax(1)
        self._keys[rows] = keys[winners]
        self._words[rows] = words[winners]
        self._embeddings[rows] = _finite_unit(embeddings)[winners]
        with full_precision(self._device):
            if step % _STEPS_BETWEEN_FITS == 0:
                self._fit()
            else:
                self.vectors[rows] = self._projected(self._embeddings[rows])

    def neighbors(self, entries: Entries, count: int) -> Tensor:
        """(examples, count): the nearest rows, the nearest first. An example's own row is one."""
        with full_precision(self._device):
            embeddings = _finite_unit(entries.embeddings)
            if self.is_frozen:
                # An example stands where diffusion has moved its row, or the row most like it.
                rows = (embeddings @ self._embeddings.T).argmax(1)
                similarity = self.vectors[rows] @ self.vectors.T
            else:
                cosines = self._projected(embeddings) @ self.vectors.T
                similarity = self._with_tf_idf(cosines, entries.words)
        return similarity.topk(min(count, len(self.vectors))).indices

    def state_dict(self) -> dict[str, Tensor | float]:
        state = {name: getattr(self, name) for name in _STORED_TENSORS}
        if self.is_frozen:
            state["kept_length"] = self._diffused_norm
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if self.is_frozen:
            self._diffused_norm = float(state["kept_length"])
        for name in _STORED_TENSORS:
            setattr(self, name, state[name].to(self._device))

    def _fit(self) -> None:
        """Find the mean and the whitening matrix, and project every row with them."""
        self._mean = self._embeddings.mean(0)
        if not self._centering:
            self._mean.zero_()
        self._whitener = torch.eye(len(self._mean), device=self._device)
        if self._whitening:
            centred = self._embeddings - self._mean
            variances, directions = torch.linalg.eigh((centred.T @ centred).cpu().double())
            padded = variances.clamp(min=0) + _RIDGE * variances.mean() + 1e-12
            self._whitener.copy_((directions * padded ** (-self._whitening / 2)) @ directions.T)
        self.vectors = self._projected(self._embeddings)

    def _projected(self, embeddings: Tensor) -> Tensor:
        return normalize((embeddings - self._mean) @ self._whitener)

    def _diffuse(self) -> None:
        links = num_links(len(self.vectors))
        nearest = []
        for start in range(0, len(self.vectors), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            similarity = self._with_tf_idf(self.vectors[rows] @ self.vectors.T, self._words[rows])
            nearest.append(similarity.topk(links).indices)
        self.vectors, self._diffused_norm = diffuse(
            self.vectors, torch.cat(nearest), self._diffusion_rounds
        )

    def _with_tf_idf(self, cosines: Tensor, words: Tensor) -> Tensor:
        """Mix cosines of shape (examples, rows) with those of TF-IDF, where a token counts once."""
        if not self._word_weight:
            return cosines
        tokens = self._words.flatten()
        counts = self.vectors.new_zeros(self._vocabulary)
        counts.index_add_(0, tokens, counts.new_ones(len(tokens)))
        idf = ((len(self._words) + 1) / (counts + 1)).log()
        idf[0].zero_()  # the filler
        queries = idf.new_zeros(self._vocabulary, len(words))
        queries.scatter_(0, words.T, normalize(idf[words]).T)
        # A sparse matrix times a dense one, in the form that every device has.
        weights = normalize(idf[self._words])
        word_cosines = embedding_bag(self._words, queries, mode="sum", per_sample_weights=weights)
        return cosines.lerp_(word_cosines.T, self._word_weight)


def _rotated_onto(vectors: Tensor, embeddings: Tensor) -> Tensor:
    """Another encoder's embeddings, centred and rotated to lie as near to `vectors` as they can.

    This is the orthogonal Procrustes problem. A rotation keeps the cosines among the embeddings.
    """
    unit = _finite_unit(embeddings.to(vectors.device))
    centred = normalize(unit - unit.mean(0))
    left, _, right = torch.linalg.svd((centred.T @ vectors).cpu().double(), full_matrices=False)
    return centred @ (left @ right).to(vectors)


def _finite_unit(embeddings: Tensor) -> Tensor:
    """One overflow in fp16 must not stay in the bank's mean for ever."""
    return normalize(embeddings.float().nan_to_num(0, 0, 0))
