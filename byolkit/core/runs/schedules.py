"""Schedules are plain functions of the step, which counts from 1. They have no state to save."""

import math
from collections.abc import Callable

from byolkit.core.options import RunOptions

Schedule = Callable[[int], float]


def learning_rate_schedule(
    options: RunOptions, total_steps: int, *, peak: float | None = None, end: float = 0.0
) -> Schedule:
    """A linear warm-up, then a fall from `peak` (`--learning_rate` if unset) towards `end`.

    Neither the first step nor the last is wasted on a rate of zero.
    """
    top = options.learning_rate if peak is None else peak
    warmup = options.warmup_steps
    if warmup is None:
        warmup = math.ceil(round(options.warmup_ratio * total_steps, 6))
    warmup = min(warmup, total_steps)

    def learning_rate(step: int) -> float:
        if step <= warmup:
            return top * step / warmup
        progress = (step - 1 - warmup) / (total_steps - warmup)
        if options.lr_scheduler_type == "linear":
            return end + (top - end) * (1 - progress)
        if options.lr_scheduler_type == "cosine":
            return end + (top - end) * _half_cosine(progress)
        return top

    return learning_rate


def ema_schedule(base: float, total_steps: int, kind: str = "cosine") -> Schedule:
    """The target's decay: `base` throughout, or rising from it to 1 along a cosine."""
    if kind == "constant":
        return lambda step: base
    if kind == "cosine":
        return lambda step: 1 - (1 - base) * _half_cosine((step - 1) / total_steps)
    raise ValueError(f"an EMA schedule is constant or cosine, not {kind!r}")


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
