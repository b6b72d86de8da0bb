"""BERT's masking, drawn from each example's own seed."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from byolkit.core.data.randomness import Seeds, uniform

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

IGNORED = -100  # the label that cross_entropy passes over

_CHOICE, _ROUNDING, _ACTION, _REPLACEMENT = range(4)  # keys that keep the draws apart


class Masks(NamedTuple):
    """The tokens that masked LM must predict."""

    texts: Tensor  # (masked tokens,) which text each is in
    offsets: Tensor  # and where in it
    labels: Tensor  # the token that stood there
    counts: Tensor  # (texts,) masked tokens in each


class Masker:
    """Chooses `probability` of each text's tokens, at least one, and never a special token.

    Of those, 80% become the mask token, 10% a random token, and 10% stay. With `fixed_length`, the
    result is filled up with ignored labels to one size for all batches of texts that long. The
    first `spared` tokens, a prompt's, are never chosen.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerFast",
        probability: float,
        fixed_length: int | None = None,
        spared: int = 0,
    ) -> None:
        self._probability = probability
        self._spared = spared
        self._mask_id = tokenizer.mask_token_id
        self._is_ordinary = np.ones(len(tokenizer), dtype=bool)
        self._is_ordinary[tokenizer.all_special_ids] = False
        self._ordinary_ids = np.flatnonzero(self._is_ordinary)
        self._slots_per_text = math.ceil(probability * fixed_length) if fixed_length else None

    def __call__(
        self, sequences: Sequence[Sequence[int]], seeds: Seeds
    ) -> tuple[list[list[int]], Masks]:
        """The masked sequences, and what was masked."""
        lengths = np.array([len(sequence) for sequence in sequences])
        starts = np.cumsum(lengths) - lengths
        tokens = np.fromiter(itertools.chain.from_iterable(sequences), np.int64, lengths.sum())
        texts = np.repeat(np.arange(len(sequences)), lengths)
        offsets = np.arange(len(tokens)) - starts[texts]

        is_ordinary = self._is_ordinary[tokens] & (offsets >= self._spared)
        available = np.bincount(texts[is_ordinary], minlength=len(sequences))
        # Rounding at random keeps the mean fraction exact.
        counts = np.floor(self._probability * available + uniform(seeds, _ROUNDING))
        counts = np.clip(counts, 1, available).astype(np.int64)
        # Each text's tokens with the lowest draws are chosen. A special token's draw is too high.
        draws = np.where(is_ordinary, uniform(seeds[texts], _CHOICE, offsets), 2)
        by_draw = np.lexsort((draws, texts))
        chosen = np.sort(by_draw[offsets < counts[texts]])

        labels = tokens[chosen]
        texts = texts[chosen]
        offsets = offsets[chosen]
        action = uniform(seeds[texts], _ACTION, offsets)
        picks = uniform(seeds[texts], _REPLACEMENT, offsets) * len(self._ordinary_ids)
        replacements = self._ordinary_ids[picks.astype(np.int64)]
        tokens[chosen] = np.select(
            [action < 0.8, action < 0.9], [self._mask_id, replacements], labels
        )

        if self._slots_per_text:
            spare = (0, self._slots_per_text * len(sequences) - len(chosen))
            texts = np.pad(texts, spare)
            offsets = np.pad(offsets, spare)
            labels = np.pad(labels, spare, constant_values=IGNORED)
        masked = [piece.tolist() for piece in np.split(tokens, starts[1:])]
        return masked, Masks(*map(torch.from_numpy, (texts, offsets, labels, counts)))
