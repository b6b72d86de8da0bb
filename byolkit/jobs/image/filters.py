"""Separable filters, where each image of a batch has its own."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from byolkit.core.pt import full_precision

_LARGEST_DENSE_SIDE = 64  # above it, a CPU is quicker if it skips a matrix's zeros


class Taps(NamedTuple):
    """Along one axis, each output pixel is a weighted sum of a few source pixels."""

    sources: Tensor  # (batch, outputs, taps)
    weights: Tensor  # the same shape


def resampling_taps(start: Tensor, extent: Tensor, side: int, size: int) -> Taps:
    """Bilinear resampling with antialiasing. `start` and `extent` are fractions of the `side`."""
    start, extent = (fraction.view(-1, 1, 1) * side for fraction in (start, extent))
    stride = extent / size
    reach = stride.clamp(min=1)
    centres = start + stride * (torch.arange(size, device=start.device)[:, None] + 0.5)
    count = max(2, -(-2 * side // size))
    sources = (centres - reach + 0.5).floor() + torch.arange(count, device=start.device)
    weights = (sources + 0.5 - centres).abs_().div_(-reach).add_(1).clamp_(min=0)
    # A pixel on the box's edge counts by the part of it that is inside.
    inside = torch.minimum(sources + 1, start + extent) - torch.maximum(sources, start)
    weights *= inside.clamp(min=0)
    weights /= weights.sum(2, keepdim=True).clamp(min=1e-12)
    return Taps(sources.long().clamp_(0, side - 1), weights)


def gaussian_taps(sigma: Tensor, side: int, radius: int) -> Taps:
    """A Gaussian with mirrored edges. `sigma` has one value for each image."""
    offsets = torch.arange(-radius, radius + 1, device=sigma.device)
    weights = (-0.5 * (offsets / sigma[:, None]).square()).softmax(1)
    weights *= weights > 1e-12  # denormal numbers would slow a CPU down
    sources = (torch.arange(side, device=sigma.device)[:, None] + offsets).abs()
    sources = (side - 1) - (side - 1 - sources).abs()
    shape = (len(sigma), side, len(offsets))
    return Taps(sources.expand(shape), weights[:, None].expand(shape))


def filtered(images: Tensor, rows: Taps, columns: Taps) -> Tensor:
    """Filter (batch, 3, height, width) of any type along both axes, and return floats."""
    with full_precision(images.device):
        if not images.is_cpu or images.shape[3] <= _LARGEST_DENSE_SIDE:
            across = images.float().flatten(1, 2) @ _matrices(columns, images.shape[3]).mT
            planes = across.unflatten(1, images.shape[1:3])
            return _matrices(rows, images.shape[2])[:, None] @ planes
        result = torch.empty(*images.shape[:2], rows.sources.shape[1], columns.sources.shape[1])
        for number, image in enumerate(images):
            down = _summed_rows(image.float(), rows.sources[number], rows.weights[number])
            across = _summed_rows(down.mT, columns.sources[number], columns.weights[number])
            result[number] = across.mT
        return result


def _matrices(taps: Taps, side: int) -> Tensor:
    zeros = taps.weights.new_zeros(*taps.weights.shape[:2], side)
    return zeros.scatter_add_(2, taps.sources, taps.weights)


def _summed_rows(image: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """An embedding bag is just such a weighted sum of rows, and its kernel is quick."""
    channels, height, width = image.shape
    rows = (sources + height * torch.arange(channels)[:, None, None]).flatten(0, 1)
    table = image.reshape(-1, width)
    row_weights = weights.repeat(channels, 1)
    sums = functional.embedding_bag(rows, table, mode="sum", per_sample_weights=row_weights)
    return sums.view(channels, -1, width)
