"""Padded batches for a strategy's replicas.

A batch is a dict of arrays whose first axis is this process's replicas. So one graph serves every
batch size and length, and each replica picks its slice inside it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from byolkit.data.examples import Listed
from byolkit.data.order import DataOrder
from byolkit.data.randomness import Purpose, mix
from byolkit.options import RunOptions
from byolkit.tf.settings import Shapes
from byolkit.tf.tasks import Split
from byolkit.tf.tasks.base import Window

Batch = dict[str, Any]

_WINDOW_SPECS = {
    **{
        name: tf.TensorSpec([None] * 3, tf.int32)
        for name in ("input_ids", "attention_mask", "token_type_ids")
    },
    **{name: tf.TensorSpec([None] * 3, tf.float32) for name in ("labels", "weights")},
}
_STEP_SPECS = {
    "seed": tf.TensorSpec([None, 2], tf.int64),
    "share": tf.TensorSpec([None], tf.float32),
}


class _Padding:
    def __init__(self, pad_id: int, options: Shapes) -> None:
        self._pad_id, self._limit = pad_id, options.max_seq_length
        self._is_fixed, self._is_coarse = bool(options.tpu), options.xla
        self._labels_every_token = options.task == "token-classification"

    def __call__(self, replicas: Sequence[Sequence[Window]]) -> Batch:
        length = max(len(window.ids) for windows in replicas for window in windows)
        if self._is_fixed:
            length = self._limit
        elif self._is_coarse:  # XLA compiles again for each new length, so keep them few
            length = min(self._limit, max(32, 1 << (length - 1).bit_length()))
        choices = length if self._labels_every_token else len(replicas[0][0].labels)

        def padded(
            values: Callable[[Window], Sequence[float]], width: int, fill: int, dtype: type
        ) -> Any:
            array: Any = np.full((len(replicas), len(replicas[0]), width), fill, dtype)
            for rows, windows in zip(array, replicas, strict=True):
                for row, own in zip(rows, map(values, windows), strict=True):
                    row[: len(own)] = own
            return array

        return {
            "input_ids": padded(lambda w: w.ids, length, self._pad_id, np.int32),
            "attention_mask": padded(lambda w: [1] * len(w.ids), length, 0, np.int32),
            "token_type_ids": padded(lambda w: w.type_ids, length, 0, np.int32),
            "labels": padded(lambda w: w.labels, choices, 0, np.float32),
            "weights": padded(lambda w: w.weights, choices, 0, np.float32),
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

    def __init__(self, split: Split, pad_id: int, options: Shapes, processes: Any) -> None:
        self._windows, self._strategy = split.windows, processes.strategy
        self._pad = _Padding(pad_id, options)
        first = processes.rank * processes.local_replicas
        self._replicas = np.arange(first, first + processes.local_replicas)
        lengths = np.array([len(window.ids) for window in split.windows])
        self.order = DataOrder(
            Listed(split.windows, split.fingerprint),
            cast(RunOptions, options),
            processes.rank,
            self._strategy.num_replicas_in_sync,
            lengths=lengths if options.group_by_length else None,
        )

    def on_replicas(self, function: Callable[[Batch], Any]) -> Any:
        """A tf.function that runs `function` on each replica's part, and gives their results."""
        return _on_replicas(self._strategy, function, _WINDOW_SPECS | _STEP_SPECS)

    def after(self, steps_done: int) -> Iterator[tuple[int, float, list[Batch]]]:
        accumulation, replicas, _ = self.order.layout
        for step, epoch, indices in self.order.global_batches(steps_done):
            total = sum(sum(self._windows[index].weights) for index in indices)
            batches = []
            for number, rows in enumerate(np.reshape(indices, self.order.layout)):
                batch = self._pad([[self._windows[i] for i in rows[r]] for r in self._replicas])
                batch["weights"] /= max(total, 1)
                keys = (
                    Purpose.DROPOUT,
                    self.order.seed,
                    step,
                    number,
                    self._replicas[:, None],
                    [0, 1],
                )
                batch["seed"] = (mix(*keys) >> np.uint64(34)).astype(np.int64)
                batch["share"] = np.full(
                    len(self._replicas), 1 / (accumulation * replicas), np.float32
                )
                batches.append(batch)
            yield step, epoch, batches


class Predictor:
    """Runs `forward(batch) -> (logits, losses)` over a split, on all replicas and workers."""

    def __init__(
        self, forward: Callable[[Batch], Any], pad_id: int, options: Shapes, processes: Any
    ) -> None:
        self._processes, self._size = processes, options.per_device_eval_batch_size
        self._pad = _Padding(pad_id, options)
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
