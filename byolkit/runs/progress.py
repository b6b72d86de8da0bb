"""A run's counters, which every checkpoint stores."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from byolkit.console import warn
from byolkit.errors import UserError

MAX_SKIPPED_IN_A_ROW = 25  # fp16's loss scale needs up to 16 halvings to come down


@dataclass
class Progress:
    """Every counter that a run keeps. The data position and the schedules follow from `step`."""

    step: int = 0
    global_batch: int = 0
    data: dict[str, str] = field(default_factory=dict)  # fingerprints
    evaluation_due: bool = True  # a step is saved first and evaluated after
    first_evaluation: dict[str, float] = field(default_factory=dict)
    best: dict[str, list[float]] = field(default_factory=dict)  # metric: value and step
    unlogged: dict[str, list[float]] = field(default_factory=dict)  # name: sum and count
    loss_sum: float = 0.0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0

    @property
    def train_loss(self) -> float:
        updates = self.step - self.skipped_steps
        return self.loss_sum / updates if updates else math.nan

    def count_step(self, values: Mapping[str, float], total_steps: int) -> bool:
        """Take in a step's numbers. False if one is not finite, so that the step is skipped."""
        not_finite = [name for name, value in values.items() if not math.isfinite(value)]
        if not not_finite:
            self.add_to_means(values)
            self.loss_sum += values.get("loss", 0.0)
            self.skipped_in_a_row = 0
            return True
        self.skipped_steps += 1
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row == 1:
            warn(f"step {self.step} is skipped: {', '.join(not_finite)} not finite.")
        if self.skipped_in_a_row >= min(MAX_SKIPPED_IN_A_ROW, total_steps):
            raise UserError(
                f"{self.skipped_in_a_row} steps in a row had a loss or gradient that is not "
                "finite; the saved checkpoints are sound. If you use fp16, resume in bf16 or "
                "fp32. Otherwise start again with a lower --learning_rate or a longer warm-up."
            )
        return False

    def add_to_means(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            total, count = self.unlogged.get(name, (0.0, 0))
            self.unlogged[name] = [total + value, count + 1]

    def take_means(self, processes: int) -> dict[str, float]:
        """What a logged step shows: the means since the last one, and the speeds."""
        means = {name: total / count for name, (total, count) in self.unlogged.items()}
        self.unlogged = {}
        if "tokens" in means:
            means["tokens_per_second"] = means.pop("tokens") * processes / means["step_seconds"]
        means["examples_per_second"] = self.global_batch / means["step_seconds"]
        if self.skipped_steps:
            means["skipped_steps"] = self.skipped_steps
        return means
