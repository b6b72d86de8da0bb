"""Sequence packing: several texts share a row, and get the states that each would get alone.

A block-diagonal attention mask keeps them apart, and the position ids restart for each text.
"""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from byolkit.core.console import warn
from byolkit.core.pt.devices import to_device
from byolkit.encoders.pretrained import first_position, max_positions
from byolkit.evaluator import evaluation_mode
from byolkit.tokens.packing import Placement, one_per_row, pack, pack_in_few_shapes, round_width

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_WIDEST_SHARED_ROW = 512  # attention's cost grows with the square of the width
_TOLERANCE = 1e-4  # between packed and unpacked states, as a fraction of the largest


class PackedTexts(NamedTuple):
    input_ids: Tensor  # (rows, width)
    position_ids: Tensor | None  # None if the model must find them itself, with one text a row
    text_ids: Tensor  # which text each token belongs to; padding has the number of texts
    starts: Tensor  # (texts,) of each text's first token, counted through all rows
    lengths: Tensor  # (texts,)


@dataclass(frozen=True)
class Packer:
    """Call it on lists of token ids. `Packer.for_encoder` finds out what the model allows."""

    pad_id: int
    first_position: int
    max_width: int
    shares_rows: bool = True
    fixed_width: int | None = None
    has_few_shapes: bool = False  # for devices that plan their kernels for each new shape

    @classmethod
    def for_encoder(
        cls, encoder: nn.Module, pad_id: int, *, fixed_width: int | None = None
    ) -> "Packer":
        """With `fixed_width`, each text gets a row of that width, as TPUs need."""
        packer = cls(
            pad_id, first_position(encoder), min(max_positions(encoder), _WIDEST_SHARED_ROW)
        )
        if not _gives_the_same_states(cast("PreTrainedModel", encoder), packer):
            warn("this architecture cannot share rows among texts, so batches are padded: slower.")
            packer = replace(packer, shares_rows=False)
        on_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
        has_few_shapes = torch.accelerator.is_available() and not on_cpu
        return replace(packer, fixed_width=fixed_width, has_few_shapes=has_few_shapes)

    def __call__(self, sequences: Sequence[Sequence[int]]) -> PackedTexts:
        sizes = [len(sequence) for sequence in sequences]
        placement = self._place(sizes)
        lengths = np.array(sizes)
        starts = np.array(placement.starts)
        # For each token: its text, and its place in that text.
        owners = np.repeat(np.arange(len(sizes)), lengths)
        offsets = np.arange(len(owners)) - (np.cumsum(lengths) - lengths)[owners]

        def laid_out(values: ArrayLike, padding: int) -> Tensor:
            flat = np.full(placement.rows * placement.width, padding, dtype=np.int64)
            flat[starts[owners] + offsets] = values
            return torch.from_numpy(flat).view(placement.rows, placement.width)

        tokens = np.fromiter(itertools.chain.from_iterable(sequences), np.int64, len(owners))
        positions = laid_out(offsets + self.first_position, self.first_position)
        return PackedTexts(
            input_ids=laid_out(tokens, self.pad_id),
            position_ids=positions if self.shares_rows else None,
            text_ids=laid_out(owners, len(sizes)),
            starts=torch.from_numpy(starts),
            lengths=torch.from_numpy(lengths),
        )

    def _place(self, sizes: list[int]) -> Placement:
        if self.fixed_width:
            return one_per_row(sizes, self.fixed_width)
        if min(sizes) == max(sizes) and not self.has_few_shapes:  # these will need no mask
            return one_per_row(sizes, sizes[0])
        if self.shares_rows and self.has_few_shapes:
            return pack_in_few_shapes(sizes, self.max_width)
        if self.shares_rows:
            return pack(sizes, self.max_width)
        if self.has_few_shapes:
            return one_per_row(sizes, round_width(max(sizes), max(*sizes, self.max_width)))
        return one_per_row(sizes, max(sizes))


def encode(encoder: nn.Module, texts: PackedTexts) -> Tensor:
    """Token states of shape (rows * width, hidden)."""
    return encoder(**model_inputs(encoder, texts))[0].flatten(0, 1)


def pool(states: Tensor, texts: PackedTexts, pooling: str) -> Tensor:
    """One vector for each text: the "mean" of its token states, or the "first"."""
    if pooling == "first":
        return states.index_select(0, texts.starts).float()
    sums = states.new_zeros((len(texts.starts) + 1, states.shape[1]), dtype=torch.float32)
    sums = sums.index_add(0, texts.text_ids.flatten(), states.float())
    return sums[:-1] / texts.lengths[:, None]


def model_inputs(encoder: nn.Module, texts: PackedTexts) -> dict[str, Tensor | dict[str, Tensor]]:
    """The keyword arguments for a transformers model's forward."""
    if texts.position_ids is None:
        is_text = texts.text_ids < len(texts.starts)
        return {"input_ids": texts.input_ids, "attention_mask": is_text.long()}

    # Texts that each fill a row need no mask. Only a CPU can tell without waiting for a device.
    if texts.lengths.is_cpu and texts.lengths.min() == texts.input_ids.shape[1]:
        return {"input_ids": texts.input_ids, "position_ids": texts.position_ids}

    dtype = cast("PreTrainedModel", encoder).dtype

    def additive(allowed: Tensor) -> Tensor:
        # Eager attention would add a boolean mask as 0 and 1, and be wrong without a word.
        zeros = torch.zeros(allowed.shape, dtype=dtype, device=allowed.device)
        return zeros.masked_fill(~allowed, torch.finfo(dtype).min)

    same_text = texts.text_ids[:, None, :, None] == texts.text_ids[:, None, None, :]
    mask: Tensor | dict[str, Tensor] = additive(same_text)
    if window := _local_window(encoder):
        columns = torch.arange(texts.input_ids.shape[1], device=same_text.device)
        near = (columns[:, None] - columns).abs() <= window // 2
        mask = {
            "full_attention": additive(same_text),
            "sliding_attention": additive(same_text & near),
        }
    return {
        "input_ids": texts.input_ids,
        "position_ids": texts.position_ids,
        "attention_mask": mask,
    }


def _local_window(encoder: nn.Module) -> int:
    """ModernBERT's; 0 if every layer attends to the whole text."""
    return getattr(encoder.config, "local_attention", None) or 0


@torch.no_grad()
def _gives_the_same_states(encoder: "PreTrainedModel", packer: Packer) -> bool:
    """A model that ignores the mask or the positions raises nothing, so it has to be tried."""
    beyond_window = max(24, _local_window(encoder) // 2 + 8)
    longest = max(2, min(packer.max_width // 2, beyond_window))
    ordinary = [i for i in range(min(encoder.config.vocab_size, 2000)) if i != packer.pad_id]
    rng = np.random.default_rng(0)
    sizes = (longest, longest // 2, 1, longest)
    sequences = [rng.choice(ordinary, size).tolist() for size in sizes]
    texts = to_device(packer(sequences), encoder.device)
    with evaluation_mode(encoder):
        alone = [encoder(torch.tensor([ids], device=encoder.device))[0][0] for ids in sequences]
        try:
            states = encode(encoder, texts)
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError):
            return False
    return all(
        (states[start : start + len(expected)] - expected).abs().max()
        <= _TOLERANCE * expected.abs().max()
        for start, expected in zip(texts.starts.tolist(), alone, strict=True)
    )
