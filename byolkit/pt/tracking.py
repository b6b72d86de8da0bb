"""Accelerate's further trackers, and the profiler."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.tracking import filter_trackers

from byolkit.base.atomic import write_whole
from byolkit.base.errors import UserError, first_line
from byolkit.runs import Run, trackers


def open_trackers(accelerator: Accelerator, run: Run) -> list[trackers.Tracker]:
    opened = trackers.open_trackers(run.folder, run.step, run.options)
    if others := [name for name in run.options.report_to if name not in trackers.TRACKERS]:
        opened.append(_AccelerateTrackers(accelerator, run, others))
    return opened


@contextmanager
def record_trace(folder: Path) -> Iterator[None]:
    """A timeline for Perfetto or chrome://tracing, and a table of the costliest operations."""
    with torch.profiler.profile() as profile:
        yield
    profile.export_chrome_trace(str(folder / "trace.json"))
    cost = "self_device_time_total" if torch.cuda.is_initialized() else "self_cpu_time_total"
    write_whole(folder / "operations.txt", profile.key_averages().table(cost, row_limit=40))


class _AccelerateTrackers(trackers.Tracker):
    def __init__(self, accelerator: Accelerator, run: Run, names: list[str]) -> None:
        self._accelerator = accelerator
        try:
            accelerator.project_configuration.set_directories(str(run.folder))
            accelerator.log_with = filter_trackers(list(names), str(run.folder))
            accelerator.init_trackers("byolkit", dataclasses.asdict(run.options))
        except Exception as error:  # each tracker has its own, for a missing login above all
            raise UserError(
                f"--report_to: {' or '.join(names)} did not start ({first_line(error)}). "
                "Log in to it, or leave it out."
            ) from None

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._accelerator.log(dict(values), step=step)

    def close(self) -> None:
        for tracker in self._accelerator.trackers:
            tracker.finish()
