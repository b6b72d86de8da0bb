"""Everything that training changes, as a checkpoint stores it."""

from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from byolkit.core.console import warn
from byolkit.core.errors import MISFIT_ADVICE, NOT_FINITE, UserError, refusing
from byolkit.ema import unwrapped

STATE_FILE = "training_state.pt"


class TrainingState:
    """Named modules and optimizers, and the loss scaler. Anything with a `state_dict` may join.

    `exported` is the part of them that a checkpoint holds anyway, in the format of `model/`. It is
    not stored twice, so the script builds it from `run.checkpoint`.
    """

    def __init__(self, accelerator: Accelerator, *, exported: nn.Module, **parts: Any) -> None:
        self._scaler = accelerator.scaler
        self._exported = exported
        self._parts = {
            name: unwrapped(part) if isinstance(part, nn.Module) else part
            for name, part in parts.items()
            if part is not None
        }
        self._modules = [part for part in self._parts.values() if isinstance(part, nn.Module)]
        everything = nn.ModuleList(self._modules).modules()
        self._norms = [module for module in everything if isinstance(module, _NormBase)]
        self._was_loaded = False
        self._marked: list[Tensor] = []

    def size_in_bytes(self) -> int:
        """About what a checkpoint takes, the optimizer's moments included."""
        size = sum(weight.nbytes for module in self._modules for weight in module.parameters())
        for part in self._parts.values():
            for group in getattr(part, "param_groups", ()):
                size += sum(weight.nbytes for weight in group["params"]) * (1 + ("betas" in group))
        return size

    def snapshot(self) -> None:
        """Before a step: remember the running statistics, which a forward changes."""
        if not self._marked:
            self._marked = [torch.empty_like(buffer) for buffer in self._statistics()]
        if self._marked:
            torch._foreach_copy_(self._marked, self._statistics())

    def roll_back(self) -> None:
        """For a skipped step: put those statistics back, and let fp16's loss scale come down."""
        if self._marked:
            torch._foreach_copy_(self._statistics(), self._marked)
        if self._scaler is not None:
            self._scaler.update()

    def save(self, folder: Path) -> None:
        if not self._was_loaded:
            warn("the script did not call state.load, so a resume would forget the optimizer.")
            self._was_loaded = True
        state = {}
        for name, part in self._parts.items():
            is_module = isinstance(part, nn.Module)
            state[name] = self._own_entries(part) if is_module else part.state_dict()
        if self._scaler is not None:
            state["scaler"] = self._scaler.state_dict()
        if not _all_finite([state, self._exported.state_dict()]):
            raise UserError(NOT_FINITE)
        with (folder / STATE_FILE).open("wb") as file:
            torch.save(state, file)

    def load(self, folder: Path | None) -> None:
        """Go on from a checkpoint. With None there is nothing to do."""
        self._was_loaded = True
        if folder is None:
            return
        state = torch.load(folder / STATE_FILE, map_location="cpu", weights_only=True)
        for name, part in self._parts.items():
            fault = f"{folder} does not fit this script's {name}"
            with refusing(fault, MISFIT_ADVICE, KeyError, ValueError, RuntimeError):
                self._load_part(part, state[name])
        if self._scaler is not None and state.get("scaler"):  # the precision may have changed
            self._scaler.load_state_dict(state["scaler"])

    def _load_part(self, part: Any, saved: dict[str, Any]) -> None:
        if isinstance(part, nn.Module):
            if missing := self._own_entries(part).keys() - saved.keys():
                raise ValueError(f"it lacks {min(missing)}")
            # Entries left over were frozen, or else the optimizer does not fit.
            part.load_state_dict(saved, strict=False)
        elif hasattr(part, "param_groups"):
            # Settings such as `fused` belong to this launch and its device, not to the last.
            groups = part.state_dict()["param_groups"]
            if [g["params"] for g in groups] != [g["params"] for g in saved["param_groups"]]:
                raise ValueError("it trains other weights")
            part.load_state_dict({"state": saved["state"], "param_groups": groups})
        else:
            part.load_state_dict(saved)

    def _own_entries(self, module: nn.Module) -> dict[str, Tensor]:
        exported = {id(value) for value in self._exported.state_dict(keep_vars=True).values()}
        entries = module.state_dict(keep_vars=True).items()
        return {name: value.detach() for name, value in entries if id(value) not in exported}

    def _statistics(self) -> list[Tensor]:
        return [buffer for norm in self._norms for buffer in running_statistics(norm)]


def running_statistics(model: nn.Module) -> list[Tensor]:
    """The buffers that a forward changes."""
    norms = (module for module in model.modules() if isinstance(module, _NormBase))
    return [buffer for norm in norms for buffer in norm.buffers(recurse=False)]


def _all_finite(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_all_finite, value.values() if isinstance(value, dict) else value))
    if torch.is_tensor(value) and value.is_floating_point() and value.numel():
        return bool(torch.stack(value.aminmax()).isfinite().all())
    return True
