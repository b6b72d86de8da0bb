"""Evaluation that counts every example once, on any number of processes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, nullcontext
from typing import Any, SupportsFloat, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import find_batch_size, send_to_device
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from byolkit.core.gathering import gather_objects
from byolkit.samplers import SequentialDistributedSampler

Model = TypeVar("Model", bound=nn.Module)
Outputs = dict[str, Tensor]
Predict = Callable[[Model, Any], Tensor | Mapping[str, Tensor]]  # of the model and any batch

_PADDING = -100  # where batches differ in length; transformers' metrics expect it
_NEVER_AVERAGED = ("predictions", "labels")


class Evaluator:
    """Runs `predict` over a loader and turns what it returns into metrics.

    `predict(model, batch)` returns a dict of tensors with one row for each example:

    - `loss`, and any `NAME_loss`, is averaged. If there is a `NAME_loss_weight`, such as each
      example's token count, the average is weighted by it. A batch's mean loss will do as well.
    - All outputs, such as `predictions` and `labels`, are gathered in the data's order and handed
      to `compute_metrics(outputs)`, on the CPU.
    - Any other output with one number for each example is averaged like a loss, unless
      `compute_metrics` reads it.

    For several processes, give the loader a SequentialDistributedSampler and do not prepare it.
    All processes call `evaluate`, and all get the same metrics.
    """

    def __init__(
        self,
        loader: Iterable[object],
        *,
        compute_metrics: Callable[[Outputs], Mapping[str, SupportsFloat]] | None = None,
        accelerator: Accelerator | None = None,
    ) -> None:
        self.loader = loader
        self.compute_metrics = compute_metrics
        self.accelerator = accelerator
        sampler = getattr(loader, "sampler", None)
        self._shard = sampler if isinstance(sampler, SequentialDistributedSampler) else None
        self._is_sharded = self._shard is not None and self._shard.num_replicas > 1
        is_distributed = accelerator is not None and accelerator.num_processes > 1
        is_prepared = is_distributed and hasattr(loader, "base_dataloader")
        drops_some = getattr(loader, "drop_last", False)
        if is_prepared or drops_some or isinstance(sampler, DistributedSampler):
            raise ValueError(
                "this loader would count some examples twice or never. Give it a "
                "SequentialDistributedSampler and no drop_last, and do not prepare it."
            )

    def evaluate(
        self, model: Model, predict: Predict[Model], *, name: str | None = None
    ) -> dict[str, float]:
        """Metrics whose keys start with `eval_`, or with `eval_NAME_`."""
        outputs = self.outputs(model, predict, numbers_only=self.compute_metrics is None)
        metrics = {}
        if not self._is_sharded or torch.distributed.get_rank() == 0:
            metrics = self._metrics(outputs)
        if self._is_sharded:  # a last digit that differs could split the processes over best/
            metrics = gather_objects(metrics)[0]
        prefix = f"eval_{name}_" if name else "eval_"
        return {prefix + key.removeprefix("eval_"): value for key, value in metrics.items()}

    def outputs(
        self, model: Model, predict: Predict[Model], *, numbers_only: bool = False
    ) -> Outputs:
        """What `predict` returns for all examples, in order, on the CPU of every process.

        With `numbers_only`, outputs that have more than one number for each example are not kept.
        """
        device = self.accelerator.device if self.accelerator else _device_of(model)
        autocast = self.accelerator.autocast if self.accelerator else nullcontext
        parts: list[Outputs] = []
        seen = 0
        with torch.no_grad(), evaluation_mode(model):
            for batch in self.loader:
                with autocast():
                    returned = predict(model, send_to_device(batch, device))
                part = {"loss": returned} if isinstance(returned, Tensor) else dict(returned)
                rows = self._count_rows(part, batch, seen)
                real = rows if self._shard is None else min(rows, self._shard.num_real - seen)
                seen += rows
                if numbers_only:
                    part = {k: v for k, v in part.items() if _is_loss(k) or _is_numbers(v, rows)}
                if real > 0:
                    parts.append({k: _real_rows(k, v, rows, real) for k, v in part.items()})
        if self._is_sharded:
            parts = [part for shard in gather_objects(parts) for part in shard]
        if not parts:
            raise ValueError("the loader has no examples to evaluate")
        return {key: _joined([part[key] for part in parts]) for key in parts[0]}

    def _metrics(self, outputs: Outputs) -> dict[str, float]:
        watched = _WatchedOutputs(outputs)
        computed = self.compute_metrics(watched) if self.compute_metrics else {}
        used = {*watched.read, *_NEVER_AVERAGED, *(f"{key}_weight" for key in outputs)}
        means = {
            key: _weighted_mean(outputs, key)
            for key, values in outputs.items()
            if _is_loss(key) or (values.ndim == 1 and key not in used)
        }
        return means | {key: float(value) for key, value in computed.items()}

    def _count_rows(self, part: Outputs, batch: object, seen: int) -> int:
        size = getattr(self.loader, "batch_size", None)
        sampler = getattr(self.loader, "sampler", None)
        if size and isinstance(sampler, Sized):
            return min(size, len(sampler) - seen)
        return next((len(v) for v in part.values() if v.ndim), None) or find_batch_size(batch)


class _WatchedOutputs(Outputs):
    """Notes which outputs `compute_metrics` reads, so that no other is silently dropped."""

    def __init__(self, outputs: Outputs) -> None:
        super().__init__(outputs)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Tensor:
        self.read.add(key)
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:  # with this, `**outputs` goes through __getitem__
        return super().__iter__()

    get = Mapping.get  # type: ignore[assignment]
    items = Mapping.items  # type: ignore[assignment]
    values = Mapping.values  # type: ignore[assignment]


@contextmanager
def evaluation_mode(*models: nn.Module) -> Iterator[None]:
    """Eval mode for the block. Each submodule then gets its own mode back."""
    modes = [(module, module.training) for model in models for module in model.modules()]
    for model in models:
        model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _is_loss(key: str) -> bool:
    return key == "loss" or key.endswith("_loss")


def _is_numbers(value: object, rows: int) -> bool:
    return isinstance(value, Tensor) and value.shape in ((), (rows,))


def _real_rows(key: str, value: Tensor, rows: int, real: int) -> Tensor:
    """The first `real` of a batch's `rows`, which leaves the sampler's padding out."""
    if value.ndim == 0:  # the batch's mean, or its total weight
        if real < rows:
            raise ValueError(
                f"{key} is a mean over a batch that ends in padding. Return one loss for each "
                'example (reduction="none"), so that the padding can be dropped.'
            )
        value = (value / rows if key.endswith("_weight") else value).expand(rows)
    if len(value) != rows:
        raise ValueError(f"{key} has shape {tuple(value.shape)} for a batch of {rows} examples")
    half = value.dtype in (torch.float16, torch.bfloat16)
    return value[:real].to("cpu", torch.float32 if half else value.dtype, copy=True)


def _joined(tensors: list[Tensor]) -> Tensor:
    """Concatenate the batches, after padding them to one shape."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    if all(list(tensor.shape[1:]) == shape for tensor in tensors):
        return torch.cat(tensors)
    padded = []
    for tensor in tensors:
        filler = 0 if tensor.dtype == torch.bool else _PADDING
        frame = tensor.new_full((len(tensor), *shape), filler)
        frame[tuple(map(slice, tensor.shape))] = tensor
        padded.append(frame)
    return torch.cat(padded)


def _weighted_mean(outputs: Outputs, key: str) -> float:
    values = outputs[key].double()
    weights = outputs.get(f"{key}_weight", torch.ones_like(values)).double()
    return float((values * weights)[weights > 0].sum() / weights.sum())


def _device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))
