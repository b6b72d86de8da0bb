"""Eight-bit arithmetic on a CPU, for networks that take no gradient."""

import warnings

import torch
from torch import Tensor, nn

from byolkit.core.console import warn
from byolkit.encoders.matmul import plain_linear_layers

# On x86 without VNNI, a sum of two full 8-bit products overflows. The weights give up a bit, since
# they have fewer outliers than the inputs.
WEIGHT_LEVELS = 63
SMALLEST_STEP = 1e-12  # for a row of zeros


def for_inference(model: nn.Module, *, int8: bool) -> bool:
    """With `int8`, swap the model's Linear layers for good. Returns whether it now has 8 bits."""
    if any(isinstance(module, _Int8Linear) for module in model.modules()):
        return True
    if not int8:
        return False
    layers = plain_linear_layers(model)
    engines = torch.backends.quantized
    if engines.engine == "none" and "qnnpack" in engines.supported_engines:
        engines.engine = "qnnpack"  # on a Mac's CPU, torch has it and does not choose it
    if not layers or not next(model.parameters()).is_cpu or engines.engine == "none":
        warn("--int8 speeds up transformers on an x86 or ARM CPU, and changes nothing here.")
        return False
    for name, layer in layers.items():
        model.set_submodule(name, _Int8Linear(layer))
    return True


class _Int8Linear(nn.Module):
    """Each output's weights have a scale of their own, and so has each token.

    With one scale for a whole batch, the large values of a few tokens would blur all the others,
    and a text's vector would depend on the other texts.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach()
        self.weight = weight  # some models look at its type
        self.bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()
        steps = (weight.abs().amax(1).clamp(min=SMALLEST_STEP) / WEIGHT_LEVELS).double()
        zero_points = torch.zeros_like(steps, dtype=torch.int64)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch plans a move
            rounded = torch.quantize_per_channel(weight, steps, zero_points, 0, torch.qint8)
        self._packed = torch.ops.quantized.linear_prepack(rounded, None)
        self._limits = torch.zeros(layer.in_features)
        self._limits[0] = -1
        self._limits[-1] = 1

    def forward(self, inputs: Tensor) -> Tensor:
        tokens = inputs.float().flatten(0, -2)
        scales = torch.maximum(tokens.amax(1, keepdim=True), -tokens.amin(1, keepdim=True))
        scales.clamp_(min=SMALLEST_STEP)
        # torch rounds over the range of the whole batch. One more row fixes that at -1 to 1.
        scaled = tokens.new_empty(len(tokens) + 1, tokens.shape[1])
        torch.div(tokens, scales, out=scaled[:-1])
        scaled[-1] = self._limits
        outputs = torch.ops.quantized.linear_dynamic(scaled, self._packed)[:-1]
        torch.addcmul(self.bias, outputs, scales, out=outputs)
        return outputs.view(*inputs.shape[:-1], -1)
