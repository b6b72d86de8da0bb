"""Quicker forwards for networks that take no gradient."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn


def for_inference(model: nn.Module, *, int8: bool) -> None:
    pass


def like_batches(lengths: Sequence[int], size: int, device: torch.device) -> Iterator[list[int]]:
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    return (order[at : at + size] for at in range(0, len(order), size))
