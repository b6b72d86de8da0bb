"""Linear layers through oneDNN, on the CPUs where torch's usual library is slow.

torch multiplies fp32 matrices with MKL, which does not use AVX-512 on AMD's CPUs. oneDNN, which
torch also ships, does. On every other CPU this module changes nothing. Results differ by rounding
alone, and the weights and their names stay as they are.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from byolkit.core.runs.hardware import cpu_flags

_SMALLEST = 128  # inputs, outputs and rows: below that, planning a product costs more than it saves


def use_quick_matmul(model: nn.Module) -> None:
    """Turn the model's large Linear layers into QuickLinear, if this CPU gains by it."""
    if not _is_quicker():
        return
    for layer in plain_linear_layers(model).values():
        if min(layer.weight.shape) >= _SMALLEST:
            layer.__class__ = QuickLinear


def plain_linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """The layers that compute just `x @ weight.T + bias` and so can be replaced, by name.

    Other subclasses are left out: MultiheadAttention, for one, reads its layer's weights itself.
    """
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and type(layer) in (nn.Linear, QuickLinear)
    }


@cache
def _is_quicker() -> bool:
    return torch.backends.mkldnn.is_available() and {"AuthenticAMD", "avx512f"} <= cpu_flags()


class QuickLinear(nn.Linear):
    """It is a plain Linear in mixed precision, and whenever it is compiled, traced or exported."""

    def forward(self, inputs: Tensor) -> Tensor:
        is_recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if is_recorded or torch.is_autocast_enabled("cpu"):
            return super().forward(inputs)
        is_large = inputs.numel() >= _SMALLEST * self.in_features
        if is_large and inputs.is_cpu and inputs.dtype == torch.float32:
            return _Product.apply(inputs, self.weight, self.bias)
        return super().forward(inputs)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, for_bias = context.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            _linear(gradient, weight.T) if for_inputs else None,
            _linear(rows.T, inputs.flatten(0, -2).T) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
