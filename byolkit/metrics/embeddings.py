"""What embeddings say about themselves, without labels."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from byolkit.core.console import warn

# Pretrained encoders begin far below the ideal spread of 1, so collapse is judged against the
# run's own baseline, and against floors that no useful encoder falls below.
_COLLAPSED_FRACTION = 0.25
_FLOORS = {"eval_spread": 0.01, "eval_effective_rank": 2.0}
_MAX_MATCHED = 2000  # every query is compared with every original


def unit_length(embeddings: ArrayLike) -> NDArray[np.float64]:
    vectors = np.asarray(embeddings, dtype=np.float64)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def collapse_metrics(embeddings: ArrayLike) -> dict[str, float]:
    """`spread` and `effective_rank` of embeddings of shape (examples, dimensions).

    Spread is the root mean square distance of the unit-length embeddings from their centre: 1
    when they fill the sphere, 0 when all are the same. Effective rank (Roy and Vetterli 2007) is
    the number of directions that they use: the exponential of the entropy of their singular values.
    """
    vectors = unit_length(embeddings)
    if len(vectors) < 2:
        return {}
    if not np.isfinite(vectors).all():
        return {"spread": float("nan"), "effective_rank": float("nan")}
    centred = vectors - vectors.mean(axis=0)
    singular_values = np.linalg.svd(centred, compute_uv=False)
    weights = singular_values[singular_values > 1e-9] / max(singular_values.sum(), 1e-9)
    return {
        "spread": float(np.sqrt((centred**2).sum(axis=1).mean())),
        "effective_rank": float(np.exp(-(weights * np.log(weights)).sum())),
    }


def match_accuracy(queries: ArrayLike, originals: ArrayLike) -> float:
    """How often row i of `queries` is nearest to row i of `originals`. Ties split the credit."""
    similarity = unit_length(queries)[:_MAX_MATCHED] @ unit_length(originals)[:_MAX_MATCHED].T
    is_nearest = similarity >= similarity.max(axis=1, keepdims=True) - 1e-9
    return float((is_nearest.diagonal() / np.maximum(is_nearest.sum(axis=1), 1)).mean())


def describe_collapse(
    metrics: Mapping[str, float], baseline: Mapping[str, float], *, only_total: bool = False
) -> str:
    """Why the embeddings are useless, or an empty string. `baseline` has the metrics of step 0.

    A rank that has only fallen is no collapse: that is what learning a few wide clusters does.
    With `only_total`, neither is a spread that has fallen far, unless it is below the floor.
    """
    for name, floor in _FLOORS.items():
        if name not in metrics or name not in baseline:
            continue
        # A handful of held-out examples cannot reach a floor, however healthy the encoder.
        limit = floor if baseline[name] > 2 * floor else 0.0
        if name == "eval_spread" and not only_total:
            limit = max(limit, _COLLAPSED_FRACTION * baseline[name])
        if limit and not metrics[name] > limit:
            return (
                "the embeddings are collapsing: different inputs now get nearly the same vector "
                f"({name} is {metrics[name]:.3g}, and was {baseline[name]:.3g} before training). "
                "Train again into a new --output_dir, with a lower --learning_rate."
            )
    return ""


def warn_of_collapse(metrics: Mapping[str, float], baseline: Mapping[str, float]) -> None:
    """Tell the user during a run that the embeddings have collapsed, or are on their way."""
    rank = "eval_effective_rank"
    if collapse := describe_collapse(metrics, baseline):
        warn(collapse)
    elif rank in metrics and metrics[rank] < _COLLAPSED_FRACTION * baseline.get(rank, 0):
        warn(
            f"the embeddings are collapsing: {rank} fell from {baseline[rank]:.3g} to "
            f"{metrics[rank]:.3g}. A low BYOL loss means nothing in that state. Try a lower "
            "--learning_rate, or an --ema_decay nearer to 1."
        )
