"""Everything that training changes, as a checkpoint stores it."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer

from byolkit.core.console import warn
from byolkit.core.errors import MISFIT_ADVICE, NOT_FINITE, UserError, refusing
from byolkit.core.pt.audit import StateAudit
from byolkit.core.pt.exported import locate_tensors, read_located
from byolkit.ema import unwrapped

STATE_FILE = "training_state.pt"

StateDict = dict[str, Any]  # as torch has it

# These follow the device of each launch, so a resume does not take them from the checkpoint.
_DEVICE_SETTINGS = ("fused", "foreach", "capturable")


class Stateful(Protocol):
    """A module, an optimizer, a scheduler, or anything else that can be saved as they are.

    Its state may hold tensors, numbers, strings, and lists and dicts of those.
    """

    def state_dict(self) -> Mapping[str, object]: ...

    def load_state_dict(self, state: StateDict, /) -> object: ...


class TrainingState:
    """What a resume restores: the named `parts`, and fp16's loss scale.

    Args:
        accelerator: The run's.
        exported: The module that the script exports into each checkpoint, if there is one. It is
            restored too. Those of its tensors that the export holds are not stored twice.
        **parts: Whatever else has state. A tensor is restored in place, and None is ignored.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        *,
        exported: nn.Module | None = None,
        **parts: Stateful | Tensor | None,
    ) -> None:
        self._scaler = accelerator.scaler
        self._exported = nn.Module() if exported is None else unwrapped(exported)
        self._parts = {
            name: _as_stateful(name, part) for name, part in parts.items() if part is not None
        }
        self._optimizers = [part for part in self._parts.values() if isinstance(part, Optimizer)]
        if loose := self._weights_outside_modules():
            self._parts["loose_weights"] = nn.ParameterList(loose)
        self._was_loaded = False
        self._has_saved = False
        self._saved_statistics: list[Tensor] = []
        self._norms = [m for m in self._modules().modules() if isinstance(m, _NormBase)]
        self._audit: StateAudit | None = None
        self._snapshots = 0

    def size_in_bytes(self) -> int:
        """About what a checkpoint takes, the optimizer's moments included."""
        size = sum(weight.nbytes for weight in self._modules().parameters())
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                moments = 2 if "betas" in group else 1
                size += moments * sum(weight.nbytes for weight in group["params"])
        return size

    def snapshot(self) -> None:
        """Call it before each step. It remembers BatchNorm's statistics, for `roll_back`.

        Around the first step, it also looks among the caller's variables for state that changes
        and is not among the parts, and warns of it.
        """
        self._snapshots += 1
        if self._snapshots == 1:
            parts = [self._exported, *self._parts.values()]
            self._audit = StateAudit(sys._getframe(1).f_locals, parts)
            self._saved_statistics = [torch.empty_like(buffer) for buffer in self._statistics()]
        elif self._snapshots == 2 and self._audit:
            for finding in self._audit.findings(sys._getframe(1).f_locals):
                warn(finding)
        if self._saved_statistics:
            torch._foreach_copy_(self._saved_statistics, self._statistics())

    def roll_back(self) -> None:
        """For a skipped step: put those statistics back, and let fp16's loss scale come down."""
        if self._saved_statistics:
            torch._foreach_copy_(self._statistics(), self._saved_statistics)
        if self._scaler is not None:
            self._scaler.update()

    def save(self, folder: Path) -> None:
        """Write the state into a checkpoint's folder, after the script's export."""
        if not (self._was_loaded or self._has_saved):
            warn("the script did not call state.load, so a resume would forget the optimizer.")
        state: StateDict = {name: self._state_of(part) for name, part in self._parts.items()}
        if self._scaler is not None:
            state["scaler"] = self._scaler.state_dict()
        exported = self._exported.state_dict()
        if not all(map(_is_finite, _tensors_in([state, exported]))):
            raise UserError(NOT_FINITE)
        places = locate_tensors(exported, folder)
        others = {name: value for name, value in exported.items() if name not in places}
        state["exported"] = {"places": places, "others": others}
        with (folder / STATE_FILE).open("wb") as file:
            torch.save(state, file)
        if not self._has_saved:
            _refuse_unloadable(folder / STATE_FILE)
        self._has_saved = True

    def load(self, folder: Path | None) -> None:
        """Go on from a checkpoint. With None there is nothing to do."""
        self._was_loaded = True
        if folder is None:
            return
        state = torch.load(folder / STATE_FILE, map_location="cpu", weights_only=True)
        errors = (KeyError, ValueError, RuntimeError)
        if "exported" in state:  # up to 0.3, scripts alone rebuilt it from the checkpoint
            with refusing(f"{folder} does not fit this script's model", MISFIT_ADVICE, *errors):
                located = read_located(state["exported"]["places"], folder)
                self._exported.load_state_dict(located | state["exported"]["others"], strict=False)
        for name, part in self._parts.items():
            with refusing(f"{folder} does not fit this script's {name}", MISFIT_ADVICE, *errors):
                self._load_part(part, state[name])
        if self._scaler is not None and state.get("scaler"):  # the precision may have changed
            self._scaler.load_state_dict(state["scaler"])

    def _state_of(self, part: Stateful) -> Mapping[str, object]:
        if not isinstance(part, nn.Module):
            return part.state_dict()
        exported = {id(value) for value in self._exported.state_dict(keep_vars=True).values()}
        return {
            name: value.detach() if isinstance(value, Tensor) else value
            for name, value in part.state_dict(keep_vars=True).items()
            if not (isinstance(value, Tensor) and id(value) in exported)
        }

    def _load_part(self, part: Stateful, saved: StateDict) -> None:
        if isinstance(part, nn.Module):
            if missing := self._state_of(part).keys() - saved.keys():
                raise ValueError(f"it lacks {min(missing)}")
            # Entries left over were frozen, or else the optimizer does not fit.
            part.load_state_dict(saved, strict=False)
        elif isinstance(part, Optimizer):
            _load_optimizer(part, saved)
        else:
            part.load_state_dict(saved)

    def _modules(self) -> nn.ModuleList:
        modules = [part for part in self._parts.values() if isinstance(part, nn.Module)]
        return nn.ModuleList([*modules, self._exported])

    def _weights_outside_modules(self) -> list[nn.Parameter]:
        """Such as a temperature that the script hands straight to the optimizer."""
        known = {id(weight) for weight in self._modules().parameters()}
        known |= {id(part.tensor) for part in self._parts.values() if isinstance(part, _InPlace)}
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        return [weight for group in groups for weight in group["params"] if id(weight) not in known]

    def _statistics(self) -> list[Tensor]:
        return [buffer for norm in self._norms for buffer in running_statistics(norm)]


class _InPlace:
    """A bare tensor as a part."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def state_dict(self) -> dict[str, Tensor]:
        return {"tensor": self.tensor.detach()}

    def load_state_dict(self, state: StateDict) -> None:
        self.tensor.detach().copy_(state["tensor"])


def running_statistics(model: nn.Module) -> list[Tensor]:
    """The buffers that a forward changes."""
    norms = (module for module in model.modules() if isinstance(module, _NormBase))
    return [buffer for norm in norms for buffer in norm.buffers(recurse=False)]


def _as_stateful(name: str, part: Stateful | Tensor) -> Stateful:
    if isinstance(part, Tensor):
        return _InPlace(part)
    if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
        raise UserError(
            f"TrainingState cannot restore {name}, a {type(part).__name__}. Give it a tensor, or "
            "an object with state_dict and load_state_dict."
        )
    return unwrapped(part) if isinstance(part, nn.Module) else part


def _load_optimizer(optimizer: Optimizer, saved: StateDict) -> None:
    """The groups' settings are state too, since a scheduler changes them."""
    current = optimizer.state_dict()["param_groups"]
    if [g["params"] for g in current] != [g["params"] for g in saved["param_groups"]]:
        raise ValueError("it trains other weights")
    groups = [
        now | {name: value for name, value in then.items() if name not in _DEVICE_SETTINGS}
        for now, then in zip(current, saved["param_groups"], strict=True)
    ]
    optimizer.load_state_dict(saved | {"param_groups": groups})


def _refuse_unloadable(file: Path) -> None:
    """Say it at the first save, and not when the resume is needed."""
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise UserError(
            f"a part of TrainingState holds a {min(unsafe)}, which a resume would not unpickle. "
            "Let its state_dict hold only tensors, numbers, strings, lists and dicts."
        )


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _is_finite(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() and tensor.numel()):
        return True
    return bool(torch.stack(tensor.aminmax()).isfinite().all())
