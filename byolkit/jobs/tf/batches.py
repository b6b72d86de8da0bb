"""Padded batches for a strategy's replicas.

A batch is a dict of arrays whose first axis is this process's replicas. So one graph serves every
batch size and length, and each replica picks its slice inside it. A slice holds:

    input_ids, attention_mask, token_type_ids    (batch, length)
    labels, weights                              (batch, choices)
    seed                                         (2,), for dropout; in training only
    fraction                                     (), its part of the whole step; in training only
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from byolkit.core.data.examples import ExampleList
from byolkit.core.data.order import DataOrder
from byolkit.core.data.randomness import Purpose, mix
from byolkit.core.options import RunOptions
from byolkit.jobs.tf.data import Split
from byolkit.jobs.tf.tasks.base import Logits, Window
from byolkit.jobs.tf.workers import StrategyProcesses
from byolkit.tokens.packing import round_width

Arrays = dict[str, NDArray]  # a batch for all of this process's replicas
Batch = dict[str, tf.Tensor]  # one replica's slice

INPUTS = ("input_ids", "attention_mask", "token_type_ids")

_WINDOW_SPECS = {
    **dict.fromkeys(INPUTS, tf.TensorSpec([None, None, None], tf.int32)),
    **dict.fromkeys(("labels", "weights"), tf.TensorSpec([None, None, None], tf.float32)),
}
_STEP_SPECS = {
    "seed": tf.TensorSpec([None, 2], tf.int64),
    "fraction": tf.TensorSpec([None], tf.float32),
}
_SHORTEST_COMPILED_LENGTH = 32
_UNUSED_SEED_BITS = np.uint64(34)  # 30 of 64 remain, so that adding a layer's offset fits an int32


@dataclass
class Padding:
    """From each replica's windows to a batch. The length is the longest one's, unless compiled."""

    pad_id: int
    limit: int
    is_coarse: bool = False  # pad to powers of two, since XLA compiles again for each length
    is_fixed: bool = False  # always pad to the limit, for a TPU

    def __call__(self, replicas: Sequence[Sequence[Window]]) -> Arrays:
        windows = [window for replica in replicas for window in replica]
        length = self.limit if self.is_fixed else max(len(window.ids) for window in windows)
        if self.is_coarse:
            length = round_width(max(length, _SHORTEST_COMPILED_LENGTH), self.limit)
        labels_every_token = all(len(window.labels) == len(window.ids) for window in windows)
        choices = length if labels_every_token else len(windows[0].labels)

        def padded(
            rows: Sequence[Sequence[float]], width: int, dtype: str, fill: int = 0
        ) -> NDArray:
            array = keras.utils.pad_sequences(rows, width, dtype, "post", value=fill)
            return array.reshape(len(replicas), -1, width)

        return {
            "input_ids": padded([w.ids for w in windows], length, "int32", self.pad_id),
            "attention_mask": padded([[1] * len(w.ids) for w in windows], length, "int32"),
            "token_type_ids": padded([w.type_ids for w in windows], length, "int32"),
            "labels": padded([w.labels for w in windows], choices, "float32"),
            "weights": padded([w.weights for w in windows], choices, "float32"),
        }


class StepLoader:
    """The training data, a step at a time. The weights of a whole step add up to 1."""

    def __init__(
        self,
        split: Split,
        pad: Padding,
        options: RunOptions,
        processes: StrategyProcesses,
        *,
        by_length: bool,
    ) -> None:
        self._windows = split.windows
        self._pad = pad
        self._strategy = processes.strategy
        first = processes.rank * processes.local_replicas
        self._replicas = np.arange(first, first + processes.local_replicas)
        lengths = np.array([len(window.ids) for window in split.windows]) if by_length else None
        examples = ExampleList(split.windows, split.fingerprint)
        count = self._strategy.num_replicas_in_sync
        self.order = DataOrder(examples, options, processes.rank, count, lengths=lengths)

    def on_replicas(
        self, function: Callable[[Batch], tf.Tensor]
    ) -> tf.types.experimental.PolymorphicFunction:
        """A tf.function that runs `function` on each replica's slice, and gives their results."""
        return _on_replicas(self._strategy, function, _WINDOW_SPECS | _STEP_SPECS)

    def after(self, steps_done: int) -> Iterator[tuple[int, float, list[Arrays]]]:
        """The step, its epoch and its micro-batches, for each later step."""
        accumulation, replica_count, _ = self.order.layout
        fractions = np.full(len(self._replicas), 1 / (accumulation * replica_count), np.float32)
        for step, epoch, indices in self.order.global_batches(steps_done):
            labelled_choices = sum(sum(self._windows[index].weights) for index in indices)
            batches = []
            for number, rows in enumerate(np.reshape(indices, self.order.layout)):
                batch = self._pad([[self._windows[i] for i in rows[r]] for r in self._replicas])
                batch["weights"] /= max(labelled_choices, 1)
                batch["seed"] = self._dropout_seeds(step, number)
                batch["fraction"] = fractions
                batches.append(batch)
            yield step, epoch, batches

    def _dropout_seeds(self, step: int, micro_batch: int) -> NDArray[np.int64]:
        """(replicas, 2), as stateless random operations take them."""
        replicas = self._replicas[:, None]
        seeds = mix(Purpose.DROPOUT, self.order.seed, step, micro_batch, replicas, [0, 1])
        return (seeds >> _UNUSED_SEED_BITS).astype(np.int64)


class Predictor:
    """Runs `forward(batch) -> (logits, losses)` over a split, on all replicas and workers."""

    def __init__(
        self,
        forward: Callable[[Batch], tuple[tf.Tensor, tf.Tensor]],
        pad: Padding,
        batch_size: int,
        processes: StrategyProcesses,
    ) -> None:
        self._pad = pad
        self._batch_size = batch_size
        self._processes = processes
        self._forward = _on_replicas(processes.strategy, forward, _WINDOW_SPECS)

    def __call__(self, split: Split) -> tuple[list[Logits], float]:
        """Each window's logits, in order, and the mean loss over the labelled choices."""
        windows = split.windows
        processes = self._processes
        by_length = sorted(range(len(windows)), key=lambda index: len(windows[index].ids))
        at_once = self._batch_size * processes.local_replicas
        logits: dict[int, Logits] = {}
        loss_sum = 0.0
        for start in range(processes.rank * at_once, len(windows), processes.count * at_once):
            chosen = by_length[start : start + at_once]
            # Repeats fill up the last batch, and are cut from its results.
            rows = np.resize(chosen, (processes.local_replicas, self._batch_size))
            batch = self._pad([[windows[index] for index in row] for row in rows])
            replica_logits, replica_losses = zip(*self._forward(batch), strict=True)
            logits.update(zip(chosen, np.concatenate(replica_logits), strict=False))
            losses = np.concatenate(replica_losses) * np.concatenate(batch["weights"])
            loss_sum += float(losses[: len(chosen)].sum())

        shards = processes.gather((logits, loss_sum))
        logits = {index: value for shard, _ in shards for index, value in shard.items()}
        labelled_choices = sum(sum(window.weights) for window in windows)
        loss = sum(shard_sum for _, shard_sum in shards) / max(labelled_choices, 1)
        return [logits[index] for index in range(len(windows))], loss


def _on_replicas(
    strategy: tf.distribute.Strategy,
    function: Callable[[Batch], object],
    specs: Mapping[str, tf.TensorSpec],
) -> tf.types.experimental.PolymorphicFunction:
    def on_slice(batch: Batch) -> object:
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        local = replica % len(strategy.extended.worker_devices)
        return function({name: value[local] for name, value in batch.items()})

    def on_all(batch: Batch) -> tuple[object, ...]:
        return strategy.experimental_local_results(strategy.run(on_slice, (batch,)))

    return tf.function(on_all, input_signature=[dict(specs)], autograph=False)
