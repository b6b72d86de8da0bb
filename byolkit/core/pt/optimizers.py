"""Optimizers whose rate the loop sets, and that never decay biases and norms."""

import math
from collections.abc import Mapping
from typing import TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from byolkit.core.console import warn
from byolkit.core.options import AdamOptions
from byolkit.core.pt.state import StateDict

Module = TypeVar("Module", bound=nn.Module)


def parameter_groups(
    model: nn.Module,
    learning_rate: float,
    weight_decay: float,
    module_rates: Mapping[Module, float] | None = None,
) -> list[StateDict]:
    """Groups by rate and by decay. Biases and norms, which have one dimension, get no decay.

    `module_rates` gives submodules another peak rate, which follows the same schedule.
    """
    rates: dict[int, float] = {}
    for module, rate in (module_rates or {}).items():
        rates |= {id(parameter): rate for parameter in module.parameters()}
    groups: dict[tuple[float, bool], list[Tensor]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            key = rates.get(id(parameter), learning_rate), parameter.ndim > 1
            groups.setdefault(key, []).append(parameter)
    return [
        {
            "params": parameters,
            "lr": rate,
            "weight_decay": weight_decay if is_weight else 0.0,
            "is_weight": is_weight,
        }
        for (rate, is_weight), parameters in groups.items()
    ]


def adamw(
    model: nn.Module, options: AdamOptions, *, module_rates: Mapping[Module, float] | None = None
) -> torch.optim.AdamW:
    """Fused AdamW. Move the model to its device first."""
    return torch.optim.AdamW(
        parameter_groups(model, options.learning_rate, options.weight_decay, module_rates),
        lr=options.learning_rate,
        betas=(options.adam_beta1, options.adam_beta2),
        eps=options.adam_epsilon,
        fused=next(model.parameters()).device.type in ("cpu", "cuda", "mps", "xpu"),
    )


class LARS(torch.optim.Optimizer):
    """SGD with momentum whose step for each weight tensor is scaled to that tensor's norm.

    As in BYOL, groups that `parameter_groups` does not mark as weights are not adapted.
    (You, Gitman and Ginsburg 2017, arXiv 1708.03888.) BYOL divides by the norm of the decayed
    gradient. timm's Lars divides by a sum of two norms, and so takes other steps.
    """

    def __init__(self, groups: list[StateDict], *, momentum: float, trust: float) -> None:
        super().__init__(groups, {"momentum": momentum, "trust": trust})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            gradients = [weight.grad for weight in weights]
            updates = torch._foreach_add(gradients, weights, alpha=group["weight_decay"])
            if group["is_weight"]:
                weight_norms = torch.stack(torch._foreach_norm(weights))
                update_norms = torch.stack(torch._foreach_norm(updates))
                is_adapted = (weight_norms > 0) & (update_norms > 0)
                ratios = torch.where(is_adapted, group["trust"] * weight_norms / update_norms, 1)
                torch._foreach_mul_(updates, ratios.unbind())
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            velocities = [self.state[weight]["momentum_buffer"] for weight in weights]
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, updates)
            torch._foreach_add_(weights, velocities, alpha=-group["lr"])


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float, base_rate: float) -> None:
    """Give each group `rate`, times the ratio of the rate that it was built with to `base_rate`.

    `base_rate` is `--learning_rate`. So a group with a rate of its own follows the same schedule.
    """
    first_group = optimizer.param_groups[0]
    if "initial_lr" in first_group and "rate_factor" not in first_group:
        warn("set_learning_rate overrides the script's scheduler. Remove one of the two.")
    for group in optimizer.param_groups:
        group.setdefault("rate_factor", group["lr"] / base_rate)
        group["lr"] = rate * group["rate_factor"]


def clip_gradients(accelerator: Accelerator, model: nn.Module, max_norm: float) -> Tensor:
    """Unscale, clip unless `max_norm` is 0, and return the norm that the gradient had."""
    return accelerator.clip_grad_norm_(list(model.parameters()), max_norm or math.inf)
