"""What is due at a step: a line in the log, a save, an evaluation, or the end."""

import time

from byolkit.options import RunOptions
from byolkit.runs.lifetime import StopRequest
from byolkit.runs.progress import Progress


class Clock:
    """All of it follows from the step, but for a stop signal and the minutes since a save.

    Each process notices those two by itself, so all must `wish` and be `granted` the same.
    """

    def __init__(self, options: RunOptions, resumed: Progress) -> None:
        self.options = options
        self._resumed_at, self._owes_evaluation = resumed.step, resumed.evaluation_due
        self.total_steps = 0
        self.steps_per_epoch: int | None = None
        self.stop_request = StopRequest()
        self.is_stopping = self._save_is_overdue = False
        self.last_save = time.monotonic()

    def wish(self) -> list[float]:
        """1 or 0: whether this process wants to stop, and whether it wants a save."""
        minutes = self.options.save_minutes
        is_overdue = minutes > 0 and time.monotonic() - self.last_save >= 60 * minutes
        return [float(self.stop_request.signal > 0), float(is_overdue)]

    def granted(self, stopping: float, overdue: float) -> None:
        """The means of all processes' wishes. One is enough."""
        self.is_stopping, self._save_is_overdue = stopping > 0, overdue > 0

    def logs_at(self, step: int) -> bool:
        return step == 1 or self._is_due(step, self.options.logging_steps)

    def saves_at(self, step: int) -> bool:
        is_due = self._is_due(step, self.options.save_steps)
        return is_due or self._save_is_overdue or self.is_stopping

    def evaluates_at(self, step: int) -> bool:
        """A checkpoint is written before its step's evaluation, and notes that it owes one."""
        if step == self._resumed_at:
            return self._owes_evaluation or step == self.total_steps
        return step == 0 or self._is_due(step, self.options.eval_steps)

    def _is_due(self, step: int, every: int | None) -> bool:
        every = every or self.steps_per_epoch
        return step == self.total_steps or (every is not None and step % every == 0)
