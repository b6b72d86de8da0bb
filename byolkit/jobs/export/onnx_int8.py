"""Layers with 8-bit weights, which are only there to be exported to ONNX."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding
from torch.nn.utils import parametrize

from byolkit.encoders.matmul import plain_linear_layers
from byolkit.encoders.quantization import SMALLEST_STEP, WEIGHT_LEVELS, round_weights

_LEVELS = 127  # on each side of zero


def use_eight_bits(network: nn.Module) -> None:
    """Such that no result depends on its batch. Convolutions shrink, and compute in floats."""
    for name, linear in plain_linear_layers(network).items():
        network.set_submodule(name, _Linear(linear))
    for name, layer in list(network.named_modules()):
        if type(layer) is nn.Embedding:
            network.set_submodule(name, _Embedding(layer.weight))
        elif isinstance(layer, nn.Conv2d):
            kernel = _Kernel(layer.weight)
            parametrize.register_parametrization(layer, "weight", kernel, unsafe=True)


class _Rounded(nn.Module):
    """Each row or output channel has a step of its own."""

    def __init__(self, weight: Tensor, levels: int = _LEVELS) -> None:
        super().__init__()
        self.weight = weight.detach()  # some models look at its type
        self.rounded, self.steps = round_weights(weight, levels)


class _Kernel(_Rounded):
    def forward(self, original: Tensor) -> Tensor:
        return self.rounded.float() * self.steps


class _Embedding(_Rounded):
    def forward(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.rounded).float() * embedding(ids, self.steps)


class _Linear(_Rounded):
    """Each token has a step of its own. onnxruntime's quantizer has one for a whole batch."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.weight, WEIGHT_LEVELS)
        self.bias = layer.bias
        self.rounded = self.rounded.T.contiguous()
        self.steps = self.steps.flatten()

    def forward(self, inputs: Tensor) -> Tensor:
        largest = inputs.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_STEP)
        step = torch.tensor(1 / _LEVELS)
        zero_point = torch.tensor(_LEVELS + 1, dtype=torch.uint8)
        rounded = torch.onnx.ops.symbolic(
            "QuantizeLinear",
            (inputs / largest, step, zero_point),
            dtype=torch.uint8,
            shape=inputs.shape,
        )
        sums = torch.onnx.ops.symbolic(
            "MatMulInteger",
            (rounded, self.rounded, zero_point),
            dtype=torch.int32,
            shape=(*inputs.shape[:-1], len(self.steps)),
        )
        outputs = sums.float() * (self.steps / _LEVELS) * largest
        return outputs if self.bias is None else outputs + self.bias
