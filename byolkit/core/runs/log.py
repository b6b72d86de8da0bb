"""Where a run's numbers go: metrics.jsonl, the trackers, the console and --profile."""

import json
import math
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from byolkit.core.atomic import disk_errors, unused_path, write_whole
from byolkit.core.console import format_number, say
from byolkit.core.runs.trackers import TensorBoard, Wandb

T = TypeVar("T")

Tracer = Callable[[Path], AbstractContextManager[None]]  # traces its block into a folder

METRICS = "metrics.jsonl"

_WARM_UP_STEPS = 2  # before the trace of --profile
_TRACED_STEPS = 3
_NOT_ON_THE_CONSOLE = (
    "grad_norm",
    "step_seconds",
    "data_seconds",
    "examples_per_second",
    "tokens_per_second",
    "skipped_steps",
)


def strict_json(values: Mapping[str, object], indent: int | None = None) -> str:
    """JSON has no NaN, so it becomes null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }
    return json.dumps(finite, indent=indent) + "\n"


class RunLog:
    """Kept by the main process."""

    def __init__(
        self,
        folder: Path,
        steps_done: int,
        total_steps: int,
        trackers: Collection[str],
        options: Mapping[str, object],
    ) -> None:
        self._path = folder / METRICS
        self._total_steps = total_steps
        self.board = TensorBoard(folder, steps_done, options) if "tensorboard" in trackers else None
        self._wandb = Wandb(folder, steps_done, options) if "wandb" in trackers else None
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
                is_evaluation = "step_seconds" not in record
                if record["step"] < steps_done or (
                    record["step"] == steps_done and not is_evaluation
                ):
                    kept.append(f"{line}\n")
        write_whole(self._path, "".join(kept))

    def advance(self) -> None:
        self._bar.update()

    def step(self, step: int, settings: Mapping[str, float], means: Mapping[str, float]) -> None:
        """`settings` are the step's own, such as its rate. `means` are of what was measured."""
        self._record(step, {**settings, **means})
        measured = [
            f"{name} {format_number(value)}"
            for name, value in means.items()
            if name not in _NOT_ON_THE_CONSOLE
        ]
        fields = [f"step {step}/{self._total_steps}", *(measured or ["skipped"])]
        if "learning_rate" in settings:
            fields.append(f"rate {settings['learning_rate']:.2g}")
        seconds = means["step_seconds"]
        left = tqdm.format_interval(seconds * (self._total_steps - step))
        say("  ".join([*fields, f"{seconds:.2f} s/step", f"{left} left"]))

    def evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self._record(step, metrics)
        fields = [f"{name.removeprefix('eval_')} {format_number(v)}" for name, v in metrics.items()]
        say("  ".join([f"evaluation at step {step}", *fields]))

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
    """Yield `steps`, and trace whatever the loop does with a few of them."""
    rest = iter(steps)
    yield from islice(rest, min(_WARM_UP_STEPS, remaining - 1))
    folder = unused_path(run_folder, "profile-{}")
    with disk_errors(folder):
        folder.mkdir()
    with tracer(folder):
        yield from islice(rest, _TRACED_STEPS)
    say(f"The profile is in {folder}")
    yield from rest
