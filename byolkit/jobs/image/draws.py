"""Each image's own random choices, made on the host from its seed."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from byolkit.core.data.randomness import Seeds, mix, uniform
from byolkit.vision.tensors import chunk_size, on_device

Values = NDArray[np.float64]
Operation = Callable[..., Tensor]

_CROP_ATTEMPTS = 10  # as in torchvision's RandomResizedCrop


class Draws:
    """The draws for one view of a batch. The nth draw is a function of seed, view and n."""

    def __init__(self, seeds: Seeds, view: int) -> None:
        self._seeds = mix(seeds, view)
        self._count = 0

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Values:
        """Draw one number for each image."""
        return low + (high - low) * self._next(1)[:, 0]

    def factor(self, strength: float) -> Values:
        """Draw a factor from 1 - strength to 1 + strength for each image, never below 0."""
        return self.uniform(max(0.0, 1 - strength), 1 + strength)

    def boxes(self, sizes: NDArray[np.int64], min_area: float, max_ratio: float = 4 / 3) -> Values:
        """Draw (batch, 4) boxes for `resized_crop` as RandomResizedCrop does, given the `sizes`."""
        fractions = min_area + (1 - min_area) * self._next(_CROP_ATTEMPTS)
        area = sizes.prod(1, keepdims=True) * fractions
        ratio = max_ratio ** (2 * self._next(_CROP_ATTEMPTS) - 1)
        extents = np.sqrt(np.stack([area / ratio, area * ratio], 2)) / sizes[:, None]
        # An attempt that rounds to the image's own size fits, as it does in whole pixels.
        fits = (extents <= 1 + 0.5 / sizes[:, None]).all(2)
        chosen = extents[np.arange(len(sizes)), fits.argmax(1)]
        largest = max_ratio * sizes[:, ::-1] / sizes
        extent = np.minimum(np.where(fits.any(1, keepdims=True), chosen, largest), 1)
        return np.hstack([self._next(2) * (1 - extent), extent])

    def apply(
        self, probability: float, operation: Operation, images: Tensor, *parameters: Values | float
    ) -> Tensor:
        """Run `operation(images, *parameters)` in place, on each image with this probability."""
        return _applied(self.uniform() < probability, operation, images, *parameters)

    def apply_shuffled(
        self, probability: float, operations: Mapping[Operation, Values], images: Tensor
    ) -> Tensor:
        """As `apply`, for several operations that each chosen image gets in an order of its own."""
        chosen = self.uniform() < probability
        for turn in self._next(len(operations)).argsort(1).T:
            for number, (operation, parameter) in enumerate(operations.items()):
                images = _applied(chosen & (turn == number), operation, images, parameter)
        return images

    def each(self, transform: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """Run a transform that draws from torch, as torchvision's do, seeded for each image."""
        changed = []
        with torch.random.fork_rng(devices=[]):
            for image, draw in zip(images, self.uniform(), strict=True):
                torch.default_generator.manual_seed(int(draw * 2**53))
                changed.append(transform(image))
        return torch.stack(changed)

    def _next(self, count: int) -> Values:
        self._count += 1
        return uniform(self._seeds[:, None], self._count, np.arange(count))


def _applied(
    chosen: NDArray[np.bool_], operation: Operation, images: Tensor, *parameters: Values | float
) -> Tensor:
    rows = np.flatnonzero(chosen)
    if not len(rows):
        return images
    per_image = [on_device(np.broadcast_to(p, chosen.shape)[rows], images) for p in parameters]
    index = on_device(rows, images, torch.int64)
    size = chunk_size(images)
    for start in range(0, len(rows), size):
        part = slice(start, start + size)
        chunk = images[rows[start], None] if size == 1 else images.index_select(0, index[part])
        changed = operation(chunk, *(values[part] for values in per_image))
        if size == 1:
            chunk.copy_(changed.contiguous())  # an operation may return a view of its input
        else:
            images.index_copy_(0, index[part], changed)
    return images
