"""Eight-bit arithmetic on a CPU, for networks that take no gradient."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from byolkit.core.console import warn
from byolkit.encoders.matmul import QuickLinear


def for_inference(model: nn.Module, *, int8: bool) -> None:
    """With `int8`, swap the model's Linear layers for good. Convolutions stay as they are."""
    if not int8 or any(isinstance(module, _Int8Linear) for module in model.modules()):
        return
    # MultiheadAttention reads its subclass's weights itself, so only these exact types are swapped.
    layers: dict[str, Any] = {
        name: part for name, part in model.named_modules() if type(part) in (nn.Linear, QuickLinear)
    }
    engines = torch.backends.quantized
    if engines.engine == "none" and "qnnpack" in engines.supported_engines:
        engines.engine = "qnnpack"  # on a Mac's CPU, torch has it and does not choose it
    if not layers or not next(model.parameters()).is_cpu or engines.engine == "none":
        warn("--int8 speeds up transformers on an x86 or ARM CPU, and changes nothing here.")
        return
    for name, layer in layers.items():
        model.set_submodule(name, _Int8Linear(layer))


class _Int8Linear(nn.Module):
    """Each output's weights have a scale of their own, and so has each token.

    With one scale for a whole batch, the large values of a few tokens would blur all the others.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = weight = layer.weight.detach()  # some models look at its type
        self.bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()
        steps = (weight.abs().amax(1).clamp(min=1e-12) / 127).double()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch plans a move
            rounded = torch.quantize_per_channel(weight, steps, steps.long() * 0, 0, torch.qint8)
        self._packed = torch.ops.quantized.linear_prepack(rounded, None)
        # On x86 without VNNI, the sums of 8-bit products overflow.
        self._in_7_bits = torch.backends.quantized.engine != "qnnpack"

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.float()
        scales = torch.maximum(inputs.amax(-1, True), -inputs.amin(-1, True)).clamp_(min=1e-12)
        outputs = torch.ops.quantized.linear_dynamic(inputs / scales, self._packed, self._in_7_bits)
        return torch.addcmul(self.bias, outputs, scales, out=outputs)
