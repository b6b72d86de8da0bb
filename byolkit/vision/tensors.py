"""Batches of images as tensors of shape (batch, 3, height, width): their layout and scale."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from byolkit.core.pt import to_device

_VALUES_IN_CPU_CACHE = 200_000  # 800 KB of floats, which fit a core's L2 or L3 cache


def on_device(values: ArrayLike, like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Copy host values to the device of `like`, without waiting for that device."""
    return to_device(torch.as_tensor(np.asarray(values), dtype=dtype), like.device)


def memory_format(device: torch.device) -> torch.memory_format:
    """Convolutions are fastest with the channels last, but MPS then gets BatchNorm wrong."""
    return torch.channels_last if device.type in ("cpu", "cuda") else torch.contiguous_format


def chunk_size(images: Tensor) -> int:
    """How many images to work on at once: on a CPU, as many as stay in its cache."""
    if not images.is_cpu:
        return len(images)
    return max(1, _VALUES_IN_CPU_CACHE // images[0].numel())


def normalize(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Standardise each channel. The result has the device's `memory_format`."""
    centre, scale = on_device([mean, std], images).view(2, -1, 1, 1)
    result = torch.empty_like(images, memory_format=memory_format(images.device))
    size = chunk_size(images)
    for start in range(0, len(images), size):
        chunk = slice(start, start + size)
        result[chunk] = (images[chunk] - centre).div_(scale)
    return result
