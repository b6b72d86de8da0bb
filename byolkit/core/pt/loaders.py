"""Batches on the device, for training and for evaluation.

A script's `make_batch(examples, seeds)` turns examples into tensors. It gets one seed for each
example, and must draw from nothing else: then no worker, resume or process count changes a view.
These loaders are already sharded, so never give one to `accelerator.prepare`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

from byolkit.core.data.examples import Examples, Stream, is_on_device
from byolkit.core.data.order import DataOrder, StepPlan
from byolkit.core.data.randomness import Purpose, Seeds, mix
from byolkit.core.errors import UserError
from byolkit.core.options import TorchOptions
from byolkit.core.pt.devices import to_device
from byolkit.core.runs.lifetime import ignore_stop_signals
from byolkit.samplers import SequentialDistributedSampler

B = TypeVar("B")

MakeBatch = Callable[[Any, Seeds], B]


class MicroBatches(list[B]):
    """One process's batches for one step."""

    dropout_keys: tuple[int, ...] = ()


class StepLoader(Generic[B]):
    """The training data, a step at a time. Hand it to `run.start` and `run.steps`."""

    def __init__(
        self,
        examples: Examples | Stream,
        make_batch: MakeBatch[B],
        options: TorchOptions,
        accelerator: Accelerator,
    ) -> None:
        place = accelerator.process_index, accelerator.num_processes
        self.order = DataOrder(examples, options, *place)
        self._make_batch, self._device = make_batch, accelerator.device
        self._workers = options.dataloader_num_workers

    def after(self, steps_done: int) -> Iterator[tuple[int, float, MicroBatches[B]]]:
        loader: DataLoader[Any] = DataLoader(
            _Steps(self.order, self._make_batch),
            sampler=self.order.plans(steps_done),
            batch_size=None,
            collate_fn=keep_examples,
            **_worker_settings(self.order.examples, self._workers, self._device),
        )
        for loaded in loader:
            if isinstance(loaded, UserError):
                raise loaded
            step, epoch, on_host = loaded
            batches = MicroBatches(to_device(on_host, self._device))
            batches.dropout_keys = (Purpose.DROPOUT, self.order.seed, step, self.order.rank)
            yield step, epoch, batches


class _Steps(torch.utils.data.Dataset[Any]):
    def __init__(self, order: DataOrder, make_batch: MakeBatch[Any]) -> None:
        self._fetch = list if isinstance(order.examples, Stream) else order.examples.take
        self._make_batch = make_batch

    def __getitem__(self, plan: StepPlan) -> Any:
        try:
            pairs = zip(plan.items, plan.seeds, strict=True)
            batches = [self._make_batch(self._fetch(items), seeds) for items, seeds in pairs]
        except UserError as error:  # raised in a worker, it would come wrapped in a traceback
            return error
        return plan.step, plan.epoch, batches


def accumulate(batches: MicroBatches[B], model: nn.Module) -> Iterator[B]:
    """Each micro-batch, with dropout seeded for it. DDP exchanges gradients on the last alone."""
    for number, batch in enumerate(batches, 1):
        torch.manual_seed(int(mix(*batches.dropout_keys, number)[0]))
        is_last = number == len(batches)
        with nullcontext() if is_last else getattr(model, "no_sync", nullcontext)():
            yield batch


def evaluation_loader(
    examples: Examples,
    make_batch: MakeBatch[B],
    accelerator: Accelerator,
    *,
    batch_size: int,
    workers: int = 0,
) -> DataLoader[Any]:
    """This process's shard, for an Evaluator. An example's seed is the same in every run."""
    indices: Any = range(len(examples))
    place = accelerator.num_processes, accelerator.process_index
    return DataLoader(
        indices,
        sampler=SequentialDistributedSampler(indices, *place),
        batch_size=batch_size,
        collate_fn=partial(_evaluation_batch, examples, make_batch),
        **_worker_settings(examples, workers, accelerator.device),
    )


def _evaluation_batch(examples: Examples, make_batch: MakeBatch[B], indices: Sequence[int]) -> B:
    return make_batch(examples.take(indices), mix(Purpose.EVALUATION, indices))


def _worker_settings(
    examples: Examples | Stream, workers: int, device: torch.device
) -> dict[str, Any]:
    if is_on_device(examples):
        return {}
    return {
        "num_workers": workers,
        "worker_init_fn": ignore_stop_signals,
        "pin_memory": device.type == "cuda",
    }


def keep_examples(examples: Any, seeds: Any = None) -> Any:
    return examples
