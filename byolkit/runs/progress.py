"""A run's counters, which every checkpoint stores."""

from dataclasses import dataclass, field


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
