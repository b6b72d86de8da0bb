"""TensorBoard through tf.summary, W&B, and the profiler."""

import dataclasses
import importlib.util
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf

from byolkit.errors import UserError, first_line
from byolkit.runs import Run
from byolkit.runs.log import Tracker, flat_options, project_name, wandb_settings


def check_trackers(names: Sequence[str]) -> None:
    for name in names:
        if name not in ("tensorboard", "wandb"):
            raise UserError(
                f"--report_to: this script reports to tensorboard and wandb, not {name}."
            )
        if importlib.util.find_spec(name) is None:
            raise UserError(f"--report_to: {name} is not installed. Run: pip install {name}")


def open_trackers(run: Run) -> list[Tracker]:
    kinds: dict[str, Callable[[Run], Tracker]] = {"tensorboard": _TensorBoard, "wandb": _Wandb}
    return [kinds[name](run) for name in run.options.report_to]


def trace_graph(run: Run, function: Any) -> None:
    """Show a tf.function's graph in TensorBoard."""
    if run.processes.rank == 0:
        writer = tf.summary.create_file_writer(str(run.folder / "tensorboard" / "graph"))
        with writer.as_default():
            tf.summary.graph(function.get_concrete_function().graph)
        writer.close()


@contextmanager
def record_trace(folder: Path) -> Iterator[None]:
    """For TensorBoard's profile plugin."""
    with tf.profiler.experimental.Profile(str(folder)):
        yield


class _TensorBoard:
    def __init__(self, run: Run) -> None:
        from tensorboard.plugins.hparams import api as hparams

        self._writer = tf.summary.create_file_writer(str(run.folder / "tensorboard"))
        # This event makes TensorBoard drop what an earlier launch logged after the checkpoint.
        event = tf.compat.v1.Event(step=run.step + 1 if run.step else 0, wall_time=time.time())
        event.session_log.status = tf.compat.v1.SessionLog.START
        tf.raw_ops.ImportEvent(writer=self._writer._resource, event=event.SerializeToString())
        with self._writer.as_default():
            hparams.hparams(flat_options(run.options))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        with self._writer.as_default(step):
            for name, value in values.items():
                tf.summary.scalar(name, value)
        self._writer.flush()

    def image(self, step: int, name: str, pixels: Any) -> None:
        with self._writer.as_default(step):
            tf.summary.image(name, pixels[None])

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, run: Run) -> None:
        import wandb

        config = dataclasses.asdict(run.options)
        try:
            self._run = wandb.init(
                project=project_name(), config=config, **wandb_settings(run.folder, run.step)
            )
        except wandb.Error as error:
            raise UserError(
                f"--report_to: wandb did not start ({first_line(error)}). Log in, or leave it out."
            ) from None

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=step)

    def image(self, step: int, name: str, pixels: Any) -> None:
        """Pictures go to TensorBoard alone."""

    def close(self) -> None:
        self._run.finish()
