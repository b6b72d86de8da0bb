"""Padded batches for a strategy's replicas.

A batch is a dict of arrays whose first axis is this process's replicas. So one graph serves every
batch size and length, and each replica picks its slice inside it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from byolkit.core.data.examples import ExampleList
from byolkit.core.data.order import DataOrder
from byolkit.core.data.randomness import Purpose, mix
from byolkit.core.options import RunOptions
from byolkit.jobs.tf.tasks import Split
from byolkit.jobs.tf.tasks.base import Window

Batch = dict[str, Any]

INPUTS, _TARGETS = ("input_ids", "attention_mask", "token_type_ids"), ("labels", "weights")
_WINDOW_SPECS = dict.fromkeys(INPUTS, tf.TensorSpec([None] * 3, tf.int32))
_WINDOW_SPECS |= dict.fromkeys(_TARGETS, tf.TensorSpec([None] * 3, tf.float32))
_STEP_SPECS = {
    "seed": tf.TensorSpec([None, 2], tf.int64),
    "share": tf.TensorSpec([None], tf.float32),
}


@dataclass
class Padding:
    """From each replica's windows to a batch. The length is the longest one's, unless compiled."""

    pad_id: int
    limit: int
    is_coarse: bool = False  # powers of two: XLA compiles again for each new length
    is_fixed: bool = False  # always the limit, for a TPU

    def __call__(self, replicas: Sequence[Sequence[Window]]) -> Batch:
        windows = [window for own in replicas for window in own]
        length = self.limit if self.is_fixed else max(len(window.ids) for window in windows)
        if self.is_coarse:
            length = min(self.limit, max(32, 1 << (length - 1).bit_length()))
        labels_every_token = all(len(w.labels) == len(w.ids) for w in windows)
        choices = length if labels_every_token else len(windows[0].labels)

        def padded(rows: list[Any], width: int, dtype: str, fill: int = 0) -> Any:
            array = keras.utils.pad_sequences(rows, width, dtype, "post", value=fill)
            return array.reshape(len(replicas), -1, width)

        return {
            "input_ids": padded([w.ids for w in windows], length, "int32", self.pad_id),
            "attention_mask": padded([[1] * len(w.ids) for w in windows], length, "int32"),
            "token_type_ids": padded([w.type_ids for w in windows], length, "int32"),
            "labels": padded([w.labels for w in windows], choices, "float32"),
            "weights": padded([w.weights for w in windows], choices, "float32"),
        }


def _on_replicas(strategy: Any, function: Callable[[Batch], Any], specs: Mapping[str, Any]) -> Any:
    def on_own_part(batch: Batch) -> Any:
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        local = replica % len(strategy.extended.worker_devices)
        return function({name: value[local] for name, value in batch.items()})

    def on_all(batch: Batch) -> Any:
        return strategy.experimental_local_results(strategy.run(on_own_part, (batch,)))

    return tf.function(on_all, input_signature=[dict(specs)], autograph=False)


class StepLoader:
    """The training data, a step at a time, in batches of like length.

    Besides the tokens, a batch has `labels` and `weights` for each choice, a dropout `seed`, and
    its `share` of the step. The weights of a whole step, over all replicas, add up to 1.
    """

    def __init__(
        self, split: Split, pad: Padding, options: RunOptions, processes: Any, *, by_length: bool
    ) -> None:
        self._windows, self._pad, self._strategy = split.windows, pad, processes.strategy
        first = processes.rank * processes.local_replicas
        self._replicas = np.arange(first, first + processes.local_replicas)
        lengths = np.array([len(window.ids) for window in split.windows]) if by_length else None
        examples = ExampleList(split.windows, split.fingerprint)
        count = self._strategy.num_replicas_in_sync
        self.order = DataOrder(examples, options, processes.rank, count, lengths=lengths)

    def on_replicas(self, function: Callable[[Batch], Any]) -> Any:
        """A tf.function that runs `function` on each replica's part, and gives their results."""
        return _on_replicas(self._strategy, function, _WINDOW_SPECS | _STEP_SPECS)

    def after(self, steps_done: int) -> Iterator[tuple[int, float, list[Batch]]]:
        accumulation, replicas, _ = self.order.layout
        share, places = 1 / (accumulation * replicas), self._replicas[:, None]
        for step, epoch, indices in self.order.global_batches(steps_done):
            total = sum(sum(self._windows[index].weights) for index in indices)
            batches = []
            for number, rows in enumerate(np.reshape(indices, self.order.layout)):
                batch = self._pad([[self._windows[i] for i in rows[r]] for r in self._replicas])
                batch["weights"] /= max(total, 1)
                seeds = mix(Purpose.DROPOUT, self.order.seed, step, number, places, [0, 1])
                batch["seed"] = (seeds >> np.uint64(34)).astype(np.int64)
                batch["share"] = np.full(len(self._replicas), share, np.float32)
                batches.append(batch)
            yield step, epoch, batches


class Predictor:
    """Runs `forward(batch) -> (logits, losses)` over a split, on all replicas and workers."""

    def __init__(
        self, forward: Callable[..., Any], pad: Padding, size: int, processes: Any
    ) -> None:
        self._pad, self._size, self._processes = pad, size, processes
        self._forward = _on_replicas(processes.strategy, forward, _WINDOW_SPECS)

    def __call__(self, split: Split) -> tuple[list[NDArray[np.float32]], float]:
        """Each window's logits, in order, and the mean loss over the labelled choices."""
        windows, processes = split.windows, self._processes
        by_length = sorted(range(len(windows)), key=lambda index: len(windows[index].ids))
        at_once = self._size * processes.local_replicas
        logits: dict[int, NDArray[np.float32]] = {}
        loss_sum = 0.0
        for start in range(processes.rank * at_once, len(windows), processes.count * at_once):
            chosen = by_length[start : start + at_once]
            rows = np.resize(chosen, (processes.local_replicas, self._size))  # repeats fill it up
            batch = self._pad([[windows[index] for index in row] for row in rows])
            outputs = zip(*self._forward(batch), strict=True)
            values, losses = (np.concatenate(parts)[: len(chosen)] for parts in outputs)
            logits |= dict(zip(chosen, values, strict=True))
            loss_sum += float((losses * np.concatenate(batch["weights"])[: len(chosen)]).sum())
        shards = processes.gather((logits, loss_sum))
        logits = {index: value for own, _ in shards for index, value in own.items()}
        weight = sum(sum(window.weights) for window in windows)
        return [logits[i] for i in range(len(windows))], sum(s for _, s in shards) / max(weight, 1)
