"""Each step's numbers, and their means for the log."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, SupportsFloat

from byolkit.core.console import warn
from byolkit.core.errors import UserError
from byolkit.core.runs.checkpoints import Progress
from byolkit.core.runs.processes import Processes

MAX_SKIPPED_IN_A_ROW = 25  # fp16's loss scale needs up to 16 halvings to come down
MUST_BE_FINITE = ("loss", "grad_norm")  # any other number is only logged


class _Measurement(NamedTuple):
    name: str
    value: SupportsFloat  # a tensor is still on its device
    is_part: bool  # parts are added up over the step, and other values are averaged


class Meter:
    """What must outlast a resume is kept in `progress`."""

    def __init__(self, progress: Progress, processes: Processes) -> None:
        self._progress = progress
        self._processes = processes
        self._pending: list[_Measurement] = []

    def record(self, name: str, value: SupportsFloat, *, is_part: bool) -> None:
        self._pending.append(_Measurement(name, value, is_part))

    def all_reduce(self, extras: Sequence[float]) -> tuple[dict[str, float], list[float]]:
        """The step's numbers and `extras`, averaged over the processes in one transfer."""
        pending = self._pending
        self._pending = []
        means = self._processes.mean([*(item.value for item in pending), *map(float, extras)])
        calls = Counter(item.name for item in pending)
        values = dict.fromkeys(calls, 0.0)
        for item, mean in zip(pending, means, strict=False):
            values[item.name] += mean if item.is_part else mean / calls[item.name]
        return values, means[len(pending) :]

    def count_step(self, values: Mapping[str, float], total_steps: int) -> bool:
        """False if the loss or the gradient is not finite, so that the step is skipped."""
        progress = self._progress
        not_finite = [name for name in MUST_BE_FINITE if not math.isfinite(values.get(name, 0))]
        if not not_finite:
            self.add_to_means(values)
            progress.loss_sum += values.get("loss", 0.0)
            progress.skipped_in_a_row = 0
            return True
        progress.skipped_steps += 1
        progress.skipped_in_a_row += 1
        # fp16 finds its loss scale by overflowing now and then.
        is_ordinary = self._processes.scales_loss and not_finite == ["grad_norm"]
        if progress.skipped_in_a_row == 1 and not is_ordinary:
            warn(f"step {progress.step} is skipped: {', '.join(not_finite)} not finite.")
        if progress.skipped_in_a_row >= min(MAX_SKIPPED_IN_A_ROW, total_steps):
            raise UserError(
                f"{progress.skipped_in_a_row} steps in a row had a loss or gradient that is not "
                "finite; the saved checkpoints are sound. If you use fp16, resume in bf16 or "
                "fp32. Otherwise start again with a lower --learning_rate or a longer warm-up."
            )
        return False

    def add_to_means(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            total, count = self._progress.unlogged.get(name, (0.0, 0))
            self._progress.unlogged[name] = [total + value, count + 1]

    def take_means(self) -> dict[str, float]:
        """What a logged step shows: the means since the last one, and the speeds."""
        progress = self._progress
        means = {name: total / count for name, (total, count) in progress.unlogged.items()}
        progress.unlogged = {}
        seconds = means["step_seconds"]
        if "tokens" in means:
            means["tokens_per_second"] = means.pop("tokens") * self._processes.count / seconds
        means["examples_per_second"] = progress.global_batch / seconds
        if progress.skipped_steps:
            means["skipped_steps"] = progress.skipped_steps
        return means

    def results(self) -> dict[str, float]:
        skipped = self._progress.skipped_steps
        updates = self._progress.step - skipped
        mean = self._progress.loss_sum / updates if updates else math.nan
        return {"train_loss": mean, "skipped_steps": skipped}
