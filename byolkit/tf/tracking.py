"""A step's graph for TensorBoard, and the profiler."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf

from byolkit.runs import Run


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
