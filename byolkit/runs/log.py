"""Where a run's numbers go: metrics.jsonl, the trackers and the console."""

import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from byolkit.base.atomic import disk_errors, write_whole
from byolkit.base.console import format_number, say
from byolkit.runs.trackers import Tracker


def strict_json(values: Mapping[str, Any], indent: int | None = None) -> str:
    """JSON has no NaN, so it becomes null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }
    return json.dumps(finite, indent=indent) + "\n"


def is_evaluation(record: Mapping[str, Any]) -> bool:
    return any(name.startswith("eval_") for name in record)


class RunLog:
    """Kept by the main process."""

    def __init__(
        self, folder: Path, steps_done: int, total_steps: int, trackers: Sequence[Tracker]
    ) -> None:
        self._path = folder / "metrics.jsonl"
        self._total_steps = total_steps
        self._trackers = trackers
        self._cut_back(steps_done)
        # On stdout, because the launcher makes stderr a pipe. A file gets lines alone.
        self._bar = tqdm(
            total=total_steps,
            initial=steps_done,
            unit="step",
            file=sys.stdout,
            disable=not sys.stdout.isatty(),
            dynamic_ncols=True,
            leave=False,
        )

    def _cut_back(self, steps_done: int) -> None:
        """Keep what the checkpoint has seen. Its own step's evaluation comes after it."""
        kept = []
        if self._path.exists():
            for line in self._path.read_text(encoding="utf-8", errors="replace").splitlines():
                try:
                    record = json.loads(line)
                except ValueError:  # the line that a kill cut short
                    continue
                if record["step"] + is_evaluation(record) <= steps_done:
                    kept.append(f"{line}\n")
        write_whole(self._path, "".join(kept))

    def advance(self) -> None:
        self._bar.update()

    def step(self, step: int, values: Mapping[str, float]) -> None:
        self._record(step, values)
        losses = [name for name in values if name.endswith("loss")]
        shown = [f"{name} {format_number(values[name])}" for name in losses]
        seconds = values["step_seconds"]
        left = tqdm.format_interval(seconds * (self._total_steps - step))
        say(
            f"step {step}/{self._total_steps}  {'  '.join(shown) or 'skipped'}  "
            f"rate {values.get('learning_rate', 0):.2g}  {seconds:.2f} s/step  {left} left"
        )

    def evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self._record(step, metrics)
        shown = [f"{name[5:]} {format_number(value)}" for name, value in metrics.items()]
        say(f"evaluation at step {step}  {'  '.join(shown)}")

    def image(self, step: int, name: str, pixels: Any) -> None:
        for tracker in self._trackers:
            tracker.image(step, name, pixels)

    def sync(self, checkpoint: Path) -> None:
        """Before a checkpoint, so that a power cut cannot leave the log behind it."""
        with disk_errors(self._path), self._path.open("a") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        self._bar.close()
        for tracker in self._trackers:
            tracker.close()
        self._trackers = []

    def _record(self, step: int, values: Mapping[str, float]) -> None:
        with disk_errors(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(strict_json({"step": step, **values}))
        for tracker in self._trackers:
            tracker.scalars(step, values)
