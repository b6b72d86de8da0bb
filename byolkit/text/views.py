"""Crops of long texts, and texts with tokens deleted, drawn from each example's own seed."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from byolkit.core.data.randomness import Seeds, uniform
from byolkit.text.masking import Masks
from byolkit.tokens.tokenizing import TextTokenizer

# Takes sequences and their seeds, and returns the corrupted sequences and what was masked.
Corruption = Callable[[Sequence[list[int]], Seeds], tuple[list[list[int]], Masks]]

_CROP, _DELETION = 20, 21  # apart from the masker's and the noise's keys


def crop(
    sequences: Sequence[list[int]], seeds: Seeds, tokenizer: TextTokenizer, length: int, view: int
) -> list[list[int]]:
    """A random stretch of `length` tokens from each text that is longer; another for each view."""
    crops = []
    for sequence, place in zip(sequences, uniform(seeds, _CROP, view), strict=True):
        words = tokenizer.unframed(sequence)
        start = int(place * max(len(words) - length + 1, 1))
        crops.append(tokenizer.cut(words[start : start + length]))
    return crops


class TokenDeleter:
    """In a Masker's place, for a model that never learnt the mask token. No text ends up empty."""

    def __init__(self, tokenizer: TextTokenizer, probability: float) -> None:
        self._tokenizer = tokenizer
        self._probability = probability

    def __call__(
        self, sequences: Sequence[list[int]], seeds: Seeds
    ) -> tuple[list[list[int]], Masks]:
        corrupted = []
        for sequence, seed in zip(sequences, seeds, strict=True):
            words = self._tokenizer.unframed(sequence)
            draws = uniform(seed, _DELETION, np.arange(len(words)))
            kept = np.array(words)[draws >= self._probability].tolist()
            corrupted.append(self._tokenizer.cut(kept or words))
        nothing = torch.zeros(0, dtype=torch.int64)
        return corrupted, Masks(nothing, nothing, nothing, nothing.new_zeros(len(sequences)))
