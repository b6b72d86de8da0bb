"""Noticing state that an edited script has left out of its TrainingState.

It compares the script's variables before and after one step, and those of the script's own objects.
That finds modules, tensors, optimizers and schedulers. It does not look at Python's numbers and
lists, which only `byolkit check-resume` covers.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Variables = Mapping[str, object]
TensorName = tuple[str, str]  # of its variable, and within that


class StateAudit:
    """Make it before a step, and ask for its `findings` after that step."""

    def __init__(self, variables: Variables, parts: Sequence[object]) -> None:
        self._parts = parts
        saved = self._saved_ids()
        self._before = {
            name: None if id(tensor) in saved else _checksum(tensor)
            for name, tensor in _named_tensors(variables)
        }

    def findings(self, variables: Variables) -> Iterator[str]:
        """One warning for each thing that is amiss."""
        saved = self._saved_ids()
        steppers = {
            id(value): name
            for name, value in _named_objects(variables)
            if isinstance(value, Optimizer | LRScheduler) and id(value) not in saved
        }
        changed: dict[int, str] = {}
        for name, tensor in _named_tensors(variables):
            is_unsaved = name in self._before and id(tensor) not in saved
            if is_unsaved and _checksum(tensor) != self._before[name]:
                changed.setdefault(id(tensor), name[0])
        for variable in dict.fromkeys([*steppers.values(), *changed.values()]):
            yield (
                f"`{variable}` changes in training, and a resume would not restore all of it. Give "
                "it to TrainingState. Inside a module, a tensor must be a parameter or a buffer."
            )
        untrained = self._weights_without_optimizer()
        if untrained and not steppers:
            yield (
                f"{untrained[0]} gets gradients, but is in no optimizer, so it is not trained. "
                "Add its module before the optimizer is built."
            )

    def _saved_ids(self) -> set[int]:
        """Any part but a module, such as Accelerate's optimizer, is trusted with its attributes."""
        saved = set()
        for part in self._parts:
            if isinstance(part, nn.Module):
                saved |= set(map(id, part.state_dict(keep_vars=True).values()))
            else:
                saved |= {id(part), *map(id, getattr(part, "__dict__", {}).values())}
        return saved

    def _weights_without_optimizer(self) -> list[str]:
        optimizers = [part for part in self._parts if isinstance(part, Optimizer)]
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        trained = {id(weight) for group in groups for weight in group["params"]}
        modules = [part for part in self._parts if isinstance(part, nn.Module)]
        return [
            name
            for module in modules
            for name, weight in module.named_parameters()
            if weight.grad is not None and id(weight) not in trained
        ]


def _named_objects(variables: Variables) -> Iterator[tuple[str, object]]:
    for name, value in variables.items():
        yield name, value
        if type(value).__module__ == "__main__" and not isinstance(value, nn.Module):
            for attribute, item in getattr(value, "__dict__", {}).items():
                yield f"{name}.{attribute}", item


def _named_tensors(variables: Variables) -> Iterator[tuple[TensorName, Tensor]]:
    for name, value in _named_objects(variables):
        if isinstance(value, Tensor):
            yield (name, ""), value
        elif isinstance(value, nn.Module):
            for path, module in value.named_modules():
                members = {**vars(module), **module._parameters, **module._buffers}
                for key, member in members.items():
                    if isinstance(member, Tensor):
                        yield (name, f"{path}.{key}"), member


def _checksum(tensor: Tensor) -> float:
    if tensor.is_quantized or tensor.is_meta or tensor.layout != torch.strided:
        return 0.0
    return torch.nan_to_num(tensor.detach().sum(dtype=torch.float32)).item()
