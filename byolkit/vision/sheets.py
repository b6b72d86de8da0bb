"""Grids of pictures for TensorBoard."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.utils import make_grid

from byolkit.data.examples import Examples
from byolkit.vision.augment import centre_crop

_QUERIES = _NEIGHBOURS = 8


def contact_sheet(rows: Sequence[Tensor]) -> Any:
    """Batches of images from 0 to 1, one batch a row, as uint8 of shape (height, width, 3)."""
    grid = make_grid(torch.cat(list(rows)).float().cpu(), nrow=len(rows[0]), pad_value=1)
    return grid.mul(255).round().clamp(0, 255).byte().permute(1, 2, 0).numpy()


def neighbour_sheet(examples: Examples, features: Tensor, size: int) -> Any:
    """Each row is one picture, then those whose features are nearest to its own."""
    features = functional.normalize(features.float())
    queries = torch.linspace(0, len(features) - 1, min(_QUERIES, len(features))).long()
    similarity = (features[queries] @ features.T).nan_to_num()
    similarity[torch.arange(len(queries)), queries] = torch.inf
    nearest = similarity.topk(min(1 + _NEIGHBOURS, len(features))).indices
    rows = (examples.take(indices) for indices in nearest.tolist())
    return contact_sheet([centre_crop(row.pixels, row.sizes, min(size, 96)) for row in rows])
