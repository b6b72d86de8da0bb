"""Evaluation that counts every example once, on any number of processes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import find_batch_size, send_to_device
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from byolkit.core.gathering import gather_objects
from byolkit.samplers import SequentialDistributedSampler

Outputs = dict[str, Tensor]

_PADDING = -100  # where batches differ in length; transformers' metrics expect it


class Evaluator:
    """Runs `predict` over a loader and turns what it returns into metrics.

    `predict(model, batch)` returns a dict of tensors with one row for each example:

    - `loss`, and any `NAME_loss`, is averaged. If there is a `NAME_loss_weight`, such as each
      example's token count, the average is weighted by it. A batch's mean loss will do as well.
    - Anything else, such as `predictions` and `labels`, is gathered in the data's order and handed
      to `compute_metrics(outputs)`, on the CPU. Without `compute_metrics` it is not kept.

    For several processes, give the loader a SequentialDistributedSampler and do not prepare it.
    All processes call `evaluate`, and all get the same metrics.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        *,
        compute_metrics: Callable[[Outputs], Mapping[str, Any]] | None = None,
        accelerator: Accelerator | None = None,
    ) -> None:
        self.loader = loader
        self.compute_metrics = compute_metrics
        self.accelerator = accelerator
        sampler = getattr(loader, "sampler", None)
        self._shard = sampler if isinstance(sampler, SequentialDistributedSampler) else None
        self._is_sharded = self._shard is not None and self._shard.num_replicas > 1
        is_several = accelerator is not None and accelerator.num_processes > 1
        is_prepared = is_several and hasattr(loader, "base_dataloader")
        drops_some = getattr(loader, "drop_last", False)
        if is_prepared or drops_some or isinstance(sampler, DistributedSampler):
            raise ValueError(
                "this loader would count some examples twice or never. Give it a "
                "SequentialDistributedSampler and no drop_last, and do not prepare it."
            )

    def evaluate(
        self, model: nn.Module, predict: Callable[[Any, Any], Any], *, name: str | None = None
    ) -> dict[str, float]:
        """Metrics whose keys start with `eval_`, or with `eval_NAME_`."""
        outputs = self.outputs(model, predict, losses_only=self.compute_metrics is None)
        metrics = {}
        if not self._is_sharded or torch.distributed.get_rank() == 0:
            metrics = {key: _mean_loss(outputs, key) for key in outputs if _is_loss(key)}
            metrics |= self.compute_metrics(outputs) if self.compute_metrics else {}
        if self._is_sharded:  # a last digit that differs could split the processes over best/
            metrics = gather_objects(metrics)[0]
        prefix = f"eval_{name}_" if name else "eval_"
        return {prefix + key.removeprefix("eval_"): float(value) for key, value in metrics.items()}

    def outputs(
        self, model: nn.Module, predict: Callable[[Any, Any], Any], *, losses_only: bool = False
    ) -> Outputs:
        """What `predict` returns for all examples, in order, on the CPU of every process."""
        device = self.accelerator.device if self.accelerator else _device_of(model)
        autocast = self.accelerator.autocast if self.accelerator else nullcontext
        parts: list[Outputs] = []
        seen = 0
        with torch.no_grad(), evaluation_mode(model):
            for batch in self.loader:
                with autocast():
                    returned = predict(model, send_to_device(batch, device))
                part = {"loss": returned} if torch.is_tensor(returned) else dict(returned)
                rows = self._count_rows(part, batch, seen)
                real = rows if self._shard is None else min(rows, self._shard.num_real - seen)
                seen += rows
                if losses_only:
                    part = {k: v for k, v in part.items() if _is_loss(k.removesuffix("_weight"))}
                if real > 0:
                    parts.append({k: _real_rows(k, v, rows, real) for k, v in part.items()})
        if self._is_sharded:
            parts = [part for shard in gather_objects(parts) for part in shard]
        if not parts:
            raise ValueError("the loader has no examples to evaluate")
        return {key: _joined([part[key] for part in parts]) for key in parts[0]}

    def _count_rows(self, part: Outputs, batch: Any, seen: int) -> int:
        size = getattr(self.loader, "batch_size", None)
        sampler = getattr(self.loader, "sampler", None)
        if size and hasattr(sampler, "__len__"):
            return min(size, len(sampler) - seen)  # type: ignore[arg-type]
        return next((len(v) for v in part.values() if v.ndim), None) or find_batch_size(batch)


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


def _real_rows(key: str, value: Tensor, rows: int, real: int) -> Tensor:
    if value.ndim == 0 and _is_loss(key.removesuffix("_weight")):
        if real < rows:
            raise ValueError(
                f"{key} is a mean over a batch that ends in padding. Return one loss for each "
                'example (reduction="none"), so that the padding can be dropped.'
            )
        value = (value if _is_loss(key) else value / rows).expand(rows)
    if value.ndim == 0 or len(value) != rows:
        raise ValueError(f"{key} has shape {tuple(value.shape)} for a batch of {rows} examples")
    half = value.dtype in (torch.float16, torch.bfloat16)
    return value[:real].to("cpu", torch.float32 if half else value.dtype, copy=True)


def _joined(tensors: list[Tensor]) -> Tensor:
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


def _mean_loss(outputs: Outputs, key: str) -> float:
    losses = outputs[key].double()
    weights = outputs.get(f"{key}_weight", torch.ones_like(losses)).double()
    return float((losses * weights)[weights > 0].sum() / weights.sum())


def _device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))
