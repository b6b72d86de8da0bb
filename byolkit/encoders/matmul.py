"""Linear layers through oneDNN, where torch's usual library leaves half of the CPU unused."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from byolkit.core.runs.hardware import cpu_flags

_SMALLEST = 128  # inputs, outputs and rows: below that, planning a product costs more than it saves


def use_quick_matmul(model: nn.Module) -> None:
    """MKL does not use AVX-512 on AMD's CPUs. Results change by rounding alone."""
    for layer in model.modules():
        if type(layer) is nn.Linear and min(layer.weight.shape) >= _SMALLEST and _is_quicker():
            layer.__class__ = QuickLinear


@cache
def _is_quicker() -> bool:
    return torch.backends.mkldnn.is_available() and {"AuthenticAMD", "avx512f"} <= cpu_flags()


class QuickLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        is_plain = not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
        is_plain = is_plain and inputs.is_cpu and inputs.dtype == torch.float32
        if not is_plain or inputs.numel() < _SMALLEST * self.in_features:
            return super().forward(inputs)
        return _Product.apply(inputs, self.weight, self.bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needs = context.saved_tensors, context.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            _linear(gradient, weight.T) if needs[0] else None,
            _linear(rows.T, inputs.flatten(0, -2).T) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
