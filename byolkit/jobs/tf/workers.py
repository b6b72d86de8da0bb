"""Several TensorFlow processes: finding each other, and exchanging small values."""

import atexit
import json
import os
import pickle
import shutil
import socket
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import SupportsFloat, TypeVar

import keras
import numpy as np
import tensorflow as tf

from byolkit.core.atomic import write_whole
from byolkit.core.console import counted
from byolkit.core.errors import UserError
from byolkit.core.runs.hardware import describe_precision, faster_precision
from byolkit.core.runs.processes import Processes

T = TypeVar("T")

_SECONDS_TO_MEET = 120
_PRECISIONS = {"mixed_float16": "fp16", "mixed_bfloat16": "bf16"}


def configure_cluster() -> None:
    """`accelerate launch` starts several copies and sets no TF_CONFIG, so build one for them."""
    count = int(os.environ.get("WORLD_SIZE", "1"))
    rank = int(os.environ.get("RANK", "0"))
    if count == 1 or "TF_CONFIG" in os.environ:
        return
    if count != int(os.environ.get("LOCAL_WORLD_SIZE", count)):
        raise UserError("on several machines, start each with `python` and its own TF_CONFIG.")
    # The launcher's process id and port name a folder in which each copy leaves a free port.
    name = f"byolkit-{os.getuid()}-{os.getppid()}-{os.environ.get('MASTER_PORT')}"
    files = [Path(tempfile.gettempdir(), name, str(number)) for number in range(count)]
    deadline = time.monotonic() + _SECONDS_TO_MEET
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        write_whole(files[rank], str(reserved.getsockname()[1]))
        while not all(file.exists() for file in files):
            if time.monotonic() > deadline:
                raise UserError(f"only some of the {count} processes started. See their output.")
            time.sleep(0.05)
    workers = [f"127.0.0.1:{file.read_text()}" for file in files]
    task = {"type": "worker", "index": rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    atexit.register(shutil.rmtree, files[0].parent, ignore_errors=True)


class StrategyProcesses(Processes):
    """A strategy's workers. Each runs `local_replicas` of its replicas."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.local_replicas = len(strategy.extended.worker_devices)
        self.count = strategy.num_replicas_in_sync // self.local_replicas
        self.scales_loss = keras.config.dtype_policy().name == "mixed_float16"
        if self.count > 1:
            cluster = strategy.cluster_resolver
            follows_chief = cluster.task_type != "chief" and "chief" in cluster.cluster_spec().jobs
            self.rank = cluster.task_id + 1 if follows_chief else cluster.task_id
            os.environ["RANK"] = str(self.rank)  # so that only the first one prints
        words = tf.TensorSpec([None], tf.int32)
        self._joined = tf.function(self._join, input_signature=[words], autograph=False)

    def describe(self) -> dict[str, str]:
        kind = tf.DeviceSpec.from_string(self.strategy.extended.worker_devices[0]).device_type
        threads = tf.config.threading.get_intra_op_parallelism_threads()
        precision = _PRECISIONS.get(keras.config.dtype_policy().name, "fp32")
        gpus = tf.config.get_visible_devices("GPU")
        details = tf.config.experimental.get_device_details(gpus[0]) if gpus else {}
        faster = faster_precision(kind, details.get("compute_capability"))
        processes = "1 process" if self.count == 1 else f"{self.count} processes"
        replicas = f"{self.strategy.num_replicas_in_sync} x {kind}"
        return {
            "devices": f"{replicas} in {processes}, {counted(threads, 'thread')} each",
            "precision": describe_precision(precision, faster),
        }

    def gather(self, value: T) -> list[T]:
        """TensorFlow gathers only tensors, so each value travels pickled, as int32 words."""
        if self.count == 1:
            return [value]
        message = pickle.dumps(value)
        words = np.frombuffer(message + bytes(-len(message) % 4), np.int32)
        rest = self._joined(np.insert(words, 0, len(words))).numpy()
        values = []
        while len(rest):  # each worker's size, and then its words
            words, rest = np.split(rest[1:], rest[:1])
            values.append(pickle.loads(words.tobytes()))  # from this run's own workers
        return values

    def mean(self, values: Sequence[SupportsFloat]) -> list[float]:
        local = tf.stack([tf.cast(value, tf.float32) for value in values]).numpy()
        return np.mean(self.gather(local), axis=0).tolist()

    def _join(self, words: tf.Tensor) -> tf.Tensor:
        """All workers' words in a row. Only a worker's first replica sends them."""

        def on_replica() -> tf.Tensor:
            context = tf.distribute.get_replica_context()
            is_first = tf.equal(context.replica_id_in_sync_group % self.local_replicas, 0)
            return context.all_gather(words[: tf.where(is_first, tf.size(words), 0)], axis=0)

        return self.strategy.experimental_local_results(self.strategy.run(on_replica))[0]
