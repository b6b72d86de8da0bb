"""From `accelerate launch` or plain `python` to a tf.distribute strategy and a Run."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path

import keras
import tensorflow as tf

from byolkit.core.errors import MEMORY_ADVICE, UserError, first_line, plain_errors
from byolkit.core.options import RunOptions
from byolkit.core.runs import Run
from byolkit.core.runs.hardware import (
    is_cpu_requested,
    keep_freed_memory,
    threads_per_process,
    warn_of_unused_gpu,
)
from byolkit.core.runs.lifetime import end_with_launcher
from byolkit.core.runs.precision import choose_precision
from byolkit.jobs.tf.workers import StrategyProcesses, configure_cluster

_POLICIES = {"no": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}
_LOST_PEER = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)


@contextmanager
def launch(
    options: RunOptions, script: str, *, logical_cpus: int = 1, tpu: str | None = None
) -> Iterator[tuple[StrategyProcesses, Run]]:
    """Join the devices, claim the run folder, and turn the block's faults into plain messages."""
    with plain_errors():
        try:
            end_with_launcher()
            precision = choose_precision(options, has_native_bf16=False)  # fp32 unless asked
            keras.config.set_dtype_policy(_POLICIES[precision])
            _configure_devices(options.num_threads or threads_per_process(), logical_cpus)
            processes = StrategyProcesses(_strategy(tpu))
            with closing(Run(options, Path(script), processes, _profile)) as run:
                yield processes, run
        except (tf.errors.ResourceExhaustedError, MemoryError):
            raise UserError(f"out of memory. {MEMORY_ADVICE}") from None
        except _LOST_PEER as error:
            raise UserError(
                f"another worker of this run has ended ({first_line(error)}). "
                "The same command resumes from the last checkpoint."
            ) from None


def trace_graph(run: Run, function: tf.types.experimental.PolymorphicFunction) -> None:
    """Show a tf.function's graph in TensorBoard."""
    if run.processes.rank == 0:
        writer = tf.summary.create_file_writer(str(run.folder / "tensorboard" / "graph"))
        with writer.as_default():
            tf.summary.graph(function.get_concrete_function().graph)
        writer.close()


def _profile(folder: Path) -> AbstractContextManager[None]:
    return tf.profiler.experimental.Profile(str(folder))


def _configure_devices(threads: int, logical_cpus: int) -> None:
    gpus = tf.config.list_physical_devices("GPU")
    if is_cpu_requested():
        gpus = []
    elif gpus and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1:  # a process for each GPU
        gpus = [gpus[int(os.environ["LOCAL_RANK"]) % len(gpus)]]
    if not gpus:
        keep_freed_memory()
        warn_of_unused_gpu(
            "TensorFlow lacks its CUDA libraries. Run: pip install 'tensorflow[and-cuda]'"
        )
    with suppress(RuntimeError):  # in a notebook TensorFlow may have started, and keeps its own
        tf.config.set_visible_devices(gpus, "GPU")
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        if logical_cpus > 1:
            [cpu] = tf.config.list_physical_devices("CPU")
            parts = [tf.config.LogicalDeviceConfiguration()] * logical_cpus
            tf.config.set_logical_device_configuration(cpu, parts)


def _strategy(tpu: str | None) -> tf.distribute.Strategy:
    if tpu:  # only when asked, because the resolver calls the cloud's metadata server
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver.connect(tpu)
        return tf.distribute.TPUStrategy(resolver)
    configure_cluster()
    if "TF_CONFIG" in os.environ:
        return tf.distribute.MultiWorkerMirroredStrategy()
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    if len(devices) == 1:
        return tf.distribute.OneDeviceStrategy(devices[0].name)
    return tf.distribute.MirroredStrategy(devices)
