"""Which examples each step sees: a function of the seed and the step alone.

Every step has exactly one global batch. An epoch's short last batch is filled from that epoch's
start, so all processes always run the same number of equal micro-batches, and the global batch is
the same however it is divided among processes and micro-batches.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from byolkit.core.data.examples import Examples, Stream
from byolkit.core.data.randomness import Purpose, Seeds, mix, permute
from byolkit.core.errors import UserError
from byolkit.core.options import RunOptions

SHUFFLE_BUFFER = 10_000
_BATCHES_SORTED_TOGETHER = 50

Example = TypeVar("Example")
Items = list[Any]  # indices, or a stream's examples themselves


@dataclass
class StepPlan:
    """One process's part of one step."""

    step: int
    epoch: float  # passes over the data once this step is done
    items: list[Items]  # for each micro-batch
    seeds: list[Seeds]  # one for each item, for its masks or crops


class DataOrder:
    """The examples of every step, for the process with this `rank`."""

    def __init__(
        self,
        examples: Examples[object] | Stream[Example],
        options: RunOptions,
        rank: int,
        num_processes: int,
        *,
        lengths: NDArray[np.int64] | None = None,
    ) -> None:
        """With the examples' `lengths`, each batch holds examples of like length."""
        self._lengths = lengths
        self.examples: Examples | Stream = examples
        self.seed = options.seed
        self.rank = rank
        self.layout = (
            options.gradient_accumulation_steps,
            num_processes,
            options.per_device_train_batch_size,
        )
        self.global_batch = math.prod(self.layout)
        self.steps_per_epoch: int | None = None
        if isinstance(examples, Stream):
            self.total_steps = options.max_steps or 0
        else:
            rounding = math.floor if options.dataloader_drop_last else math.ceil
            self.steps_per_epoch = max(1, rounding(len(examples) / self.global_batch))
            by_epochs = math.ceil(round(options.num_train_epochs * self.steps_per_epoch, 6))
            self.total_steps = options.max_steps or max(1, by_epochs)

    def global_batches(self, steps_done: int) -> Iterator[tuple[int, float, Items]]:
        """For each later step: the step, its epoch, and the items of all processes."""
        if isinstance(self.examples, Stream):
            batches = self._stream_batches(self.examples, steps_done)
        else:
            batches = self._indexed_batches(len(self.examples), steps_done)
        steps = range(steps_done + 1, self.total_steps + 1)
        return ((step, *batch) for step, batch in zip(steps, batches, strict=False))

    def plans(self, steps_done: int) -> Iterator[StepPlan]:
        """This process's part of each later step."""
        slots = np.arange(self.global_batch).reshape(self.layout)[:, self.rank]
        for step, epoch, batch in self.global_batches(steps_done):
            items = [[batch[slot] for slot in micro_batch] for micro_batch in slots]
            yield StepPlan(step, epoch, items, list(mix(Purpose.EXAMPLE, self.seed, step, slots)))

    def _indexed_batches(self, size: int, steps_done: int) -> Iterator[tuple[float, list[int]]]:
        assert self.steps_per_epoch is not None
        pool_size = 1 if self._lengths is None else _BATCHES_SORTED_TOGETHER
        for done in itertools.count(steps_done):
            epoch, batch = divmod(done, self.steps_per_epoch)
            if self._lengths is not None:  # or else the batches would go from short to long
                keys = (Purpose.GROUPING, self.seed, epoch)
                batch = int(permute(batch, self.steps_per_epoch, *keys)[0])
            first = batch - batch % pool_size
            stop = min(first + pool_size, self.steps_per_epoch)
            positions = np.arange(first * self.global_batch, stop * self.global_batch) % size
            pool = permute(positions, size, Purpose.ORDER, self.seed, epoch)
            if self._lengths is not None:
                pool = pool[self._lengths[pool].argsort(kind="stable")]
            indices = pool.reshape(-1, self.global_batch)[batch - first]
            yield (done + 1) / self.steps_per_epoch, indices.tolist()

    def _stream_batches(
        self, stream: Stream[Example], steps_done: int
    ) -> Iterator[tuple[float, Items]]:
        """Each process reads the whole stream, so all meet its end at the same example."""
        endless = (
            (epoch, example)
            for epoch in itertools.count()
            for example in self._shuffled(stream, epoch)
        )
        remaining = itertools.islice(endless, steps_done * self.global_batch, None)
        while True:
            epochs, examples = zip(*itertools.islice(remaining, self.global_batch), strict=True)
            yield float(epochs[-1]), list(examples)

    def _shuffled(self, stream: Stream[Example], epoch: int) -> Iterator[Example]:
        source = stream.read()
        for block_number in itertools.count():
            block = list(itertools.islice(source, SHUFFLE_BUFFER))
            if not block:
                if block_number == 0:
                    raise UserError("the stream has no examples to train on. Check its source.")
                return
            keys = (Purpose.ORDER, self.seed, epoch, block_number)
            yield from (block[i] for i in permute(np.arange(len(block)), len(block), *keys))
