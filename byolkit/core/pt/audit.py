"""Noticing state that an edited script has left out of its TrainingState.

It compares the script's variables before and after one step. That finds modules, tensors,
optimizers and schedulers. It cannot see a Python counter; `byolkit check-resume` can.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_CURE = "A resume would not restore it. Give it to TrainingState."


class StateAudit:
    """Make it before a step, and ask for its `findings` after that step."""

    def __init__(self, variables: Mapping[str, object], parts: Sequence[object]) -> None:
        self._parts = parts
        objects = [inner for part in parts for _, inner in _with_attributes("", part)]
        saved = {id(item) for item in objects}
        for module in (item for item in objects if isinstance(item, nn.Module)):
            saved |= {id(value) for value in module.state_dict(keep_vars=True).values()}

        self._unsaved_steppers: dict[int, str] = {}
        self._unsaved_tensors: dict[int, tuple[str, Tensor, float]] = {}
        for variable, value in variables.items():
            is_scripts_own = type(value).__module__ == "__main__"
            is_opened = is_scripts_own and not isinstance(value, nn.Module)
            for name, item in (
                _with_attributes(variable, value) if is_opened else [(variable, value)]
            ):
                if isinstance(item, Optimizer | LRScheduler) and id(item) not in saved:
                    self._unsaved_steppers.setdefault(id(item), name)
                for tensor in _tensors_of(item):
                    if id(tensor) not in saved and id(tensor) not in self._unsaved_tensors:
                        self._unsaved_tensors[id(tensor)] = name, tensor, _checksum(tensor)

    def findings(self) -> Iterator[str]:
        """One sentence for each thing that is amiss."""
        changed = [
            name
            for name, tensor, before in self._unsaved_tensors.values()
            if _checksum(tensor) != before
        ]
        for name in dict.fromkeys([*self._unsaved_steppers.values(), *changed]):
            yield f"`{name}` changes in training, and is not in the checkpoints. {_CURE}"
        if untrained := self._weights_without_optimizer():
            yield (
                f"{untrained[0]} gets gradients, but is in no optimizer, so it is not trained. "
                "Add its module before the optimizer is built."
            )

    def _weights_without_optimizer(self) -> list[str]:
        optimizers = [part for part in self._parts if isinstance(part, Optimizer)]
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        trained = {id(weight) for group in groups for weight in group["params"]}
        modules = [part for part in self._parts if isinstance(part, nn.Module)]
        return [
            name
            for module in modules
            for name, weight in module.named_parameters()
            if weight.grad is not None and id(weight) not in trained and not self._unsaved_steppers
        ]


def _with_attributes(name: str, value: object) -> Iterator[tuple[str, object]]:
    """The object, and its attributes: a method's class, or Accelerate's wrapper, holds others."""
    yield name, value
    for attribute, item in getattr(value, "__dict__", {}).items():
        yield f"{name}.{attribute}", item


def _tensors_of(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, nn.Module):
        yield from itertools.chain(value.parameters(), value.buffers())


def _checksum(tensor: Tensor) -> float:
    if tensor.is_quantized or tensor.is_meta or tensor.layout != torch.strided:
        return 0.0
    return torch.nan_to_num(tensor.detach().sum(dtype=torch.float32)).item()
