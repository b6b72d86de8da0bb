"""Batches on the device, for training and for evaluation.

A script's `make_batch(examples, seeds)` turns examples into tensors. It gets one seed for each
example. If it draws from those alone, a view is the same on any number of processes and workers.
A Dataset's `__getitem__` may draw from the global generators, which are seeded with the example's
seed. These loaders are already sharded, so never give one to `accelerator.prepare`.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, Generic, TypedDict, TypeVar, cast

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, default_collate

from byolkit.core.data.examples import Examples, Part, Stream, innermost, is_on_device
from byolkit.core.data.order import DataOrder, StepPlan
from byolkit.core.data.randomness import Purpose, Seeds, mix
from byolkit.core.errors import UserError
from byolkit.core.options import LoaderOptions
from byolkit.core.pt.datasets import DatasetExamples, MapDataset
from byolkit.core.pt.devices import to_device
from byolkit.core.pt.seeding import host_generators_restored, seed_everything, seed_host
from byolkit.core.runs.lifetime import ignore_stop_signals
from byolkit.samplers import SequentialDistributedSampler

Batch = TypeVar("Batch")
T = TypeVar("T")

MakeBatch = Callable[[Any, Seeds], Batch]  # its first argument is what the examples' `take` gives


class MicroBatches(list[Batch]):
    """One process's batches for one step."""

    dropout_keys: tuple[int, ...] = ()


class StepLoader(Generic[Batch]):
    """The training data, a step at a time. Hand it to `run.start` and `run.steps`."""

    def __init__(
        self,
        examples: Examples[object] | Stream[T] | MapDataset[object],
        make_batch: MakeBatch[Batch],
        options: LoaderOptions,
        accelerator: Accelerator,
    ) -> None:
        source = examples if isinstance(examples, Stream) else _as_examples(examples)
        self.order = DataOrder(
            source, options, accelerator.process_index, accelerator.num_processes
        )
        self._make_batch = make_batch
        self._device = accelerator.device
        self._workers = options.dataloader_num_workers

    def after(self, steps_done: int) -> Iterator[tuple[int, float, MicroBatches[Batch]]]:
        """The step, its epoch and its micro-batches, for each later step."""
        loader = DataLoader(
            _Steps(self.order.examples, self._make_batch),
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


def accumulate(batches: MicroBatches[Batch], model: nn.Module) -> Iterator[Batch]:
    """Yield each micro-batch, with dropout seeded for it. Call `backward` on each in the loop.

    With several processes, the gradients are all-reduced on the last one alone.
    """
    for number, batch in enumerate(batches, 1):
        seed_everything(int(mix(*batches.dropout_keys, number)[0]))
        is_last = number == len(batches)
        with nullcontext() if is_last else getattr(model, "no_sync", nullcontext)():
            yield batch
    if isinstance(model, DistributedDataParallel):
        _finish_all_reduce(model)


def evaluation_loader(
    examples: Examples[object] | MapDataset[object],
    make_batch: MakeBatch[Batch],
    accelerator: Accelerator,
    *,
    batch_size: int,
    workers: int = 0,
) -> DataLoader[int]:
    """This process's shard, for an Evaluator. An example's seed is the same in every run."""
    source = _as_examples(examples)
    indices = _Indices(len(source))
    return DataLoader(
        indices,
        sampler=SequentialDistributedSampler(
            indices, accelerator.num_processes, accelerator.process_index
        ),
        batch_size=batch_size,
        collate_fn=_EvaluationBatches(source, make_batch),
        **_worker_settings(source, workers, accelerator.device),
    )


def collate(examples: list[T], seeds: Seeds) -> T:
    """A `make_batch` that stacks the examples, as a torch DataLoader does by default."""
    return default_collate(examples)


def keep_examples(examples: T, seeds: Seeds | None = None) -> T:
    """A `make_batch` that leaves the examples as they are."""
    return examples


def _as_examples(data: Examples[object] | MapDataset[object]) -> Examples[object]:
    if isinstance(data, Part):  # `hold_out` may have been given a Dataset
        return dataclasses.replace(data, whole=_as_examples(data.whole))
    # The class is asked, because a fingerprint may be costly. A tensor has another `take`.
    has_fingerprint = hasattr(type(data), "fingerprint") or hasattr(data, "fingerprint")
    if has_fingerprint and hasattr(data, "take"):
        return cast(Examples[object], data)
    return DatasetExamples(cast(MapDataset[object], data))


def _build_batch(
    examples: Examples[object] | Stream[T],
    make_batch: MakeBatch[Batch],
    items: Sequence[int],
    seeds: Seeds,
) -> Batch:
    """`items` are indices, or a stream's examples themselves."""
    with host_generators_restored():
        taken: object
        if isinstance(examples, Stream):
            taken = list(items)
        elif isinstance(innermost(examples), DatasetExamples):
            taken = [_seeded_example(examples, *pair) for pair in zip(items, seeds, strict=True)]
        else:
            taken = examples.take(items)
        seed_host(int(mix(Purpose.STEP, seeds[0])[0]))
        return make_batch(taken, seeds)


def _seeded_example(examples: Examples[object], index: int, seed: int) -> object:
    seed_host(int(seed))
    taken = examples.take([index])
    assert isinstance(taken, list)
    return taken[0]


class _Steps(torch.utils.data.Dataset[object], Generic[Batch]):
    """Indexed by a step's plan, so that a worker makes all the micro-batches of a step."""

    def __init__(
        self, examples: Examples[object] | Stream[T], make_batch: MakeBatch[Batch]
    ) -> None:
        self._examples = examples
        self._make_batch = make_batch

    def __getitem__(self, plan: StepPlan) -> tuple[int, float, list[Batch]] | UserError:
        try:
            batches = [
                _build_batch(self._examples, self._make_batch, items, seeds)
                for items, seeds in zip(plan.items, plan.seeds, strict=True)
            ]
        except UserError as error:  # raised in a worker, it would come wrapped in a traceback
            return error
        return plan.step, plan.epoch, batches


@dataclasses.dataclass
class _Indices(torch.utils.data.Dataset[int]):
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> int:
        return index


@dataclasses.dataclass
class _EvaluationBatches(Generic[Batch]):
    examples: Examples[object]
    make_batch: MakeBatch[Batch]

    def __call__(self, indices: list[int]) -> Batch:
        seeds = mix(Purpose.EVALUATION, indices)
        return _build_batch(self.examples, self.make_batch, indices, seeds)


class _WorkerSettings(TypedDict, total=False):
    num_workers: int
    worker_init_fn: Callable[[int], None]
    pin_memory: bool


def _worker_settings(examples: object, workers: int, device: torch.device) -> _WorkerSettings:
    if is_on_device(examples):
        return {}
    return {
        "num_workers": workers,
        "worker_init_fn": ignore_stop_signals,
        "pin_memory": device.type == "cuda",
    }


def _finish_all_reduce(model: DistributedDataParallel) -> None:
    """DDP waits for a gradient of every weight. Give it zeros for those that the step left unused.

    Its own `find_unused_parameters` would fail on a head that is called outside the forward.
    """
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    unused = [weight for weight in weights if weight.grad is None]
    if len(unused) in (0, len(weights)):  # in the second case there was no backward pass
        return
    torch.autograd.backward(unused, [torch.zeros_like(weight) for weight in unused])
    # As on one process, the optimizer must skip a weight, unless another process has used it.
    is_used = torch.stack([w.grad.any() for w in unused if w.grad is not None]).tolist()
    for weight, keeps_gradient in zip(unused, is_used, strict=True):
        if not keeps_gradient:
            weight.grad = None
