"""BYOL's loss (Grill et al. 2020, arXiv 2006.07733), and the contrastive one."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def byol_loss(prediction: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """`2 - 2 cos(prediction, target)` over the last dimension: one direction of BYOL's loss.

    No gradient reaches `target`. `reduction` is "mean", "sum" or "none".
    """
    if prediction.shape != target.shape:
        raise ValueError(f"shapes differ: {tuple(prediction.shape)} and {tuple(target.shape)}")
    # Near a cosine of 1, half precision has no digits left for the loss.
    precise = torch.promote_types(prediction.dtype, torch.float32)
    predicted = functional.normalize(prediction.to(precise), dim=-1)
    projected = functional.normalize(target.detach().to(precise), dim=-1)
    losses = 2 - 2 * (predicted * projected).sum(dim=-1)
    if reduction == "none":
        return losses
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    return losses.mean() if reduction == "mean" else losses.sum()


def symmetric_byol_loss(
    predictions: Sequence[Tensor], targets: Sequence[Tensor], *, reduction: str = "mean"
) -> Tensor:
    """BYOL's loss for two views: each one's prediction against the other's target projection."""
    forward = byol_loss(predictions[0], targets[1], reduction=reduction)
    return forward + byol_loss(predictions[1], targets[0], reduction=reduction)


def contrastive_loss(first: Tensor, second: Tensor, *, temperature: float) -> Tensor:
    """Symmetric InfoNCE on cosines. Both inputs are (examples, size), and equal rows are pairs."""
    logits = functional.normalize(first) @ functional.normalize(second).T / temperature
    partners = torch.arange(len(logits), device=logits.device)
    forward = functional.cross_entropy(logits, partners)
    return (forward + functional.cross_entropy(logits.T, partners)) / 2
