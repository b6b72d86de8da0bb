"""TensorBoard, Accelerate's other trackers, and the profiler."""

import dataclasses
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, filter_trackers, get_available_trackers

from byolkit.atomic import write_whole
from byolkit.errors import UserError, first_line, suggestion
from byolkit.metrics.monitor import parse_monitored
from byolkit.runs import Run
from byolkit.runs.log import Tracker, flat_options, project_name, wandb_settings


def check_trackers(names: Sequence[str]) -> None:
    installed = {str(tracker) for tracker in get_available_trackers()}
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            hint = suggestion(name, LOGGER_TYPE_TO_CLASS)
            known = ", ".join(LOGGER_TYPE_TO_CLASS)
            raise UserError(f"--report_to: unknown tracker {name!r}.{hint} There are {known}.")
        if name not in installed:
            raise UserError(f"--report_to: {name} is not installed. Run: pip install {name}")


def open_trackers(accelerator: Accelerator, run: Run) -> list[Tracker]:
    names = run.options.report_to
    trackers: list[Tracker] = [_TensorBoard(run)] if "tensorboard" in names else []
    if others := [name for name in names if name != "tensorboard"]:
        trackers.append(_AccelerateTrackers(accelerator, run, others))
    return trackers


@contextmanager
def record_trace(folder: Path) -> Iterator[None]:
    """A timeline for Perfetto or chrome://tracing, and a table of the costliest operations."""
    with torch.profiler.profile() as profile:
        yield
    profile.export_chrome_trace(str(folder / "trace.json"))
    cost = "self_device_time_total" if torch.cuda.is_initialized() else "self_cpu_time_total"
    write_whole(folder / "operations.txt", profile.key_averages().table(cost, row_limit=40))


class _TensorBoard:
    """Accelerate's own tracker can neither drop the steps after a checkpoint nor keep HParams in
    the run's own event file."""

    def __init__(self, run: Run) -> None:
        # TensorBoard's switch for not importing TensorFlow, which would take seconds and the GPU.
        sys.modules.setdefault("tensorboard.compat.notf", types.ModuleType("notf"))
        from torch.utils.tensorboard import SummaryWriter
        from torch.utils.tensorboard.summary import hparams

        first_to_redo = run.step + 1 if run.step else 0
        self._writer = SummaryWriter(run.folder / "tensorboard", purge_step=first_to_redo)
        monitored = dict.fromkeys(
            ["loss", *parse_monitored(run.options.metric_for_best_model)], 0.0
        )
        file_writer: Any = self._writer.file_writer
        for summary in hparams(flat_options(run.options), monitored):
            file_writer.add_summary(summary)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def image(self, step: int, name: str, pixels: Any) -> None:
        self._writer.add_image(name, pixels, step, dataformats="HWC")

    def close(self) -> None:
        self._writer.close()


class _AccelerateTrackers:
    def __init__(self, accelerator: Accelerator, run: Run, names: list[str]) -> None:
        self._accelerator = accelerator
        settings = {"wandb": wandb_settings(run.folder, run.step)} if "wandb" in names else {}
        try:
            accelerator.project_configuration.set_directories(str(run.folder))
            accelerator.log_with = filter_trackers(list(names), str(run.folder))
            accelerator.init_trackers(project_name(), dataclasses.asdict(run.options), settings)
        except Exception as error:  # each tracker has its own, for a missing login above all
            raise UserError(
                f"--report_to: {' or '.join(names)} did not start ({first_line(error)}). "
                "Log in to it, or leave it out."
            ) from None

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._accelerator.log(dict(values), step=step)

    def image(self, step: int, name: str, pixels: Any) -> None:
        """Pictures go to TensorBoard alone."""

    def close(self) -> None:
        for tracker in self._accelerator.trackers:
            tracker.finish()
