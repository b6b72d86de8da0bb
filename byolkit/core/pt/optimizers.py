"""Optimizers whose rate the loop sets, and that never decay biases and norms."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from byolkit.core.options import AdamOptions
from byolkit.core.pt.collectives import world_size
from byolkit.evaluator import evaluation_mode


def parameter_groups(
    model: nn.Module,
    learning_rate: float,
    weight_decay: float,
    module_rates: Mapping[Any, float] | None = None,
) -> list[dict[str, Any]]:
    """Groups by rate and by decay. Biases and norms, which have one dimension, get no decay.

    `own_rates` gives submodules another peak rate, which follows the same schedule.
    """
    rates = {
        id(p): rate for module, rate in (module_rates or {}).items() for p in module.parameters()
    }
    groups: dict[tuple[float, bool], list[Tensor]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad or getattr(parameter, "is_unused", False):
            key = rates.get(id(parameter), learning_rate), parameter.ndim > 1
            groups.setdefault(key, []).append(parameter)
    return [
        {
            "params": parameters,
            "lr": rate,
            "rate_factor": rate / learning_rate,
            "weight_decay": weight_decay if is_weight else 0.0,
            "is_weight": is_weight,
        }
        for (rate, is_weight), parameters in groups.items()
    ]


def freeze_unused(pretrained: nn.Module, trial: Callable[[], Tensor]) -> None:
    """DDP fails on weights that get no gradient, such as a pooler's, so find them by a trial.

    They stay in the optimizer's groups, so that a checkpoint fits any number of processes.
    """
    weights = [weight for weight in pretrained.parameters() if weight.requires_grad]
    if world_size() > 1:
        with evaluation_mode(pretrained):
            gradients = torch.autograd.grad(trial().sum(), weights, allow_unused=True)
        for weight, gradient in zip(weights, gradients, strict=True):
            if gradient is None:
                vars(weight.requires_grad_(False))["is_unused"] = True


def adamw(
    model: nn.Module, options: AdamOptions, *, module_rates: Mapping[Any, float] | None = None
) -> torch.optim.AdamW:
    """Fused AdamW. Move the model to its device first."""
    return torch.optim.AdamW(
        parameter_groups(model, options.learning_rate, options.weight_decay, module_rates),
        betas=(options.adam_beta1, options.adam_beta2),
        eps=options.adam_epsilon,
        fused=next(model.parameters()).device.type in ("cpu", "cuda", "mps", "xpu"),
    )


class LARS(torch.optim.Optimizer):
    """SGD with momentum whose step for each weight tensor is scaled to that tensor's norm.

    As in BYOL, groups that `parameter_groups` does not mark as weights are not adapted.
    (You, Gitman and Ginsburg 2017, arXiv 1708.03888.)
    """

    def __init__(self, groups: list[dict[str, Any]], *, momentum: float, trust: float) -> None:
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
                sizes, lengths = (torch.stack(torch._foreach_norm(t)) for t in (weights, updates))
                ratios = torch.where(
                    (sizes > 0) & (lengths > 0), group["trust"] * sizes / lengths, 1
                )
                torch._foreach_mul_(updates, ratios.unbind())
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            velocities = [self.state[weight]["momentum_buffer"] for weight in weights]
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, updates)
            torch._foreach_add_(weights, velocities, alpha=-group["lr"])


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get("rate_factor", 1.0)


def clip_gradients(accelerator: Accelerator, model: nn.Module, max_norm: float) -> Tensor:
    """Unscale, clip unless `max_norm` is 0, and return the norm that the gradient had."""
    return accelerator.clip_grad_norm_(list(model.parameters()), max_norm or math.inf)
