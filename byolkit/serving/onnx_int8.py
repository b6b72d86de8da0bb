"""Eight bits for ONNX, such that an input's result does not depend on the rest of its batch."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize


def use_eight_bits(network: nn.Module) -> None:
    """For good, and only for export. Convolutions shrink, and still compute in floats."""
    for name, layer in list(network.named_modules()):
        if type(layer) in (nn.Linear, nn.Embedding):
            network.set_submodule(name, (_Linear if type(layer) is nn.Linear else _Table)(layer))
        elif isinstance(layer, nn.Conv2d):
            parametrize.register_parametrization(layer, "weight", _Kernel(layer), unsafe=True)


class _Rounded(nn.Module):
    """Each row or output channel has a step of its own."""

    def __init__(self, layer: nn.Module, levels: int = 127) -> None:
        super().__init__()
        self.weight = weight = layer.get_parameter("weight").detach()  # some models look at it
        largest = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
        self.steps = largest.clamp(min=1e-12) / levels
        self.rounded = (weight / self.steps).round().to(torch.int8)


class _Kernel(_Rounded):
    def forward(self, original: Tensor) -> Tensor:
        return self.rounded.float() * self.steps


class _Table(_Rounded):
    def forward(self, ids: Tensor) -> Tensor:
        look_up = nn.functional.embedding
        return look_up(ids, self.rounded).float() * look_up(ids, self.steps)


class _Linear(_Rounded):
    """Each token has a step of its own. onnxruntime's quantizer has one for a whole batch."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer, 63)  # without VNNI, sums of 8-bit products overflow
        self.bias, self.rounded = layer.bias, self.rounded.T.contiguous()
        self.steps = self.steps.flatten()

    def forward(self, inputs: Tensor) -> Tensor:
        steps = inputs.abs().amax(-1, keepdim=True).clamp(min=1e-12)
        step, zero = torch.tensor(1 / 127), torch.tensor(128, dtype=torch.uint8)
        node, shape = torch.onnx.ops.symbolic, (*inputs.shape[:-1], len(self.steps))
        rounded = node(
            "QuantizeLinear", (inputs / steps, step, zero), dtype=torch.uint8, shape=inputs.shape
        )
        sums = node("MatMulInteger", (rounded, self.rounded, zero), dtype=torch.int32, shape=shape)
        outputs = sums.float() * (self.steps / 127) * steps
        return outputs if self.bias is None else outputs + self.bias
