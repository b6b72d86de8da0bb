"""What embeddings say about themselves, without labels."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from byolkit.core.console import warn

# Pretrained encoders start far below the ideal spread of 1, so collapse is judged against the
# run's own start, and against floors that no useful encoder falls below.
_SHARE_OF_START = 0.25
_FLOORS = {"eval_spread": 0.01, "eval_effective_rank": 2.0}
_MAX_MATCHED = 2000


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
    shares = singular_values[singular_values > 1e-9] / max(singular_values.sum(), 1e-9)
    return {
        "spread": float(np.sqrt((centred**2).sum(axis=1).mean())),
        "effective_rank": float(np.exp(-(shares * np.log(shares)).sum())),
    }


def match_accuracy(queries: ArrayLike, originals: ArrayLike) -> float:
    """How often row i of `queries` is nearest to row i of `originals`. Ties share the credit."""
    first, second = unit_length(queries)[:_MAX_MATCHED], unit_length(originals)[:_MAX_MATCHED]
    similarity = first @ second.T
    nearest = similarity >= similarity.max(axis=1, keepdims=True) - 1e-9
    return float((nearest.diagonal() / np.maximum(nearest.sum(axis=1), 1)).mean())


def warn_of_collapse(metrics: Mapping[str, float], start: Mapping[str, float]) -> None:
    """Say so in plain words if the embeddings are collapsing, given the metrics at step 0."""
    for name, floor in _FLOORS.items():
        if name not in metrics or name not in start:
            continue
        # A handful of held-out examples cannot reach a floor, however healthy the encoder.
        limit = max(start[name] * _SHARE_OF_START, floor if start[name] > 2 * floor else 0)
        if not metrics[name] > limit:
            warn(
                f"the embeddings are collapsing: different inputs now get nearly the same vector "
                f"({name} is {metrics[name]:.3g}; it was {start[name]:.3g} at the start). A low "
                "BYOL loss means nothing in this state. Start again with a lower --learning_rate, "
                "or an --ema_decay nearer to 1."
            )
            return
