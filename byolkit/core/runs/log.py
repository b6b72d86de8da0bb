"""Where a run's numbers go: metrics.jsonl, the trackers, the console and --profile."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from byolkit.core.atomic import disk_errors, unused_path, write_whole
from byolkit.core.console import format_number, say
from byolkit.core.runs.trackers import TensorBoard, Wandb

T = TypeVar("T")

Tracer = Callable[[Path], AbstractContextManager[None]]  # traces its block into a folder

_WARM_UP_STEPS, _TRACED_STEPS = 2, 3  # of --profile


def strict_json(values: Mapping[str, Any], indent: int | None = None) -> str:
    """JSON has no NaN, so it becomes null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }
    return json.dumps(finite, indent=indent) + "\n"


class RunLog:
    """Kept by the main process."""

    def __init__(
        self, folder: Path, steps_done: int, total_steps: int, values: Mapping[str, Any]
    ) -> None:
        """`values` are the run's options."""
        self._path, self._total_steps = folder / "metrics.jsonl", total_steps
        wanted = values["report_to"]
        self.board = TensorBoard(folder, steps_done, values) if "tensorboard" in wanted else None
        self._wandb = Wandb(folder, steps_done, values) if "wandb" in wanted else None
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
                is_evaluation = any(name.startswith("eval_") for name in record)
                if record["step"] + is_evaluation <= steps_done:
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

    def sync(self, checkpoint: Path) -> None:
        """Before a checkpoint, so that a power cut cannot leave the log behind it."""
        with disk_errors(self._path), self._path.open("a") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        self._bar.close()
        if self._wandb:
            self._wandb.close()

    def _record(self, step: int, values: Mapping[str, float]) -> None:
        with disk_errors(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(strict_json({"step": step, **values}))
        for tracker in filter(None, [self.board, self._wandb]):
            tracker.scalars(step, values)


def traced(steps: Iterable[T], remaining: int, tracer: Tracer, run_folder: Path) -> Iterator[T]:
    """Passes `steps` on. The trace covers whatever the loop does with them."""
    rest = iter(steps)
    yield from islice(rest, min(_WARM_UP_STEPS, remaining - 1))
    folder = unused_path(run_folder, "profile-{}")
    with disk_errors(folder):
        folder.mkdir()
    with tracer(folder):
        yield from islice(rest, _TRACED_STEPS)
    say(f"The profile is in {folder}")
    yield from rest
