"""The demo's images: a shape is the class, and colour, place and size say nothing."""

import numpy as np
from numpy.typing import NDArray

_SIDE = 32


def draw_shapes(count: int) -> tuple[NDArray[np.uint8], list[str]]:
    """Return pixels of shape (count, 32, 32, 3), and each image's class."""
    rng = np.random.RandomState(0)  # numpy promises never to change this generator's stream
    rows, columns = np.mgrid[:_SIDE, :_SIDE] + 0.5
    images = []
    labels = []
    for number in range(count):
        radius = rng.uniform(8, 14)
        top, left = rng.uniform(radius, _SIDE - radius, 2)
        y, x = (rows - top) / radius, (columns - left) / radius
        distance = np.hypot(x, y)
        in_square = np.maximum(abs(x), abs(y)) < 0.9
        shapes = {
            "disc": distance < 1,
            "ring": (distance < 1) & (distance > 0.65),
            "square": in_square,
            "triangle": (y < 0.9) & (2 * abs(x) < y + 1),
            "cross": in_square & (abs(abs(x) - abs(y)) < 0.3),
            "stripes": in_square & (np.sin(8 * y) > 0),
        }
        label = list(shapes)[number % len(shapes)]
        dark = rng.uniform(0, 120, 3)
        light = rng.uniform(135, 255, 3)
        ink, paper = (dark, light) if rng.rand() < 0.5 else (light, dark)
        image = np.where(shapes[label][..., None], ink, paper)
        images.append((image + rng.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8))
        labels.append(label)
    return np.stack(images), labels
