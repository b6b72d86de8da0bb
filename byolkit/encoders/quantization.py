"""Eight-bit arithmetic on a CPU, for networks that take no gradient."""

import warnings

import torch
from torch import Tensor, nn

from byolkit.core.console import warn
from byolkit.encoders.matmul import plain_linear_layers

ROUNDING_VERSION = 2  # in cache keys: raise it whenever int8 would give other vectors
# On x86 without VNNI, a sum of two full 8-bit products overflows. The weights give up a bit, since
# they have fewer outliers than the inputs.
WEIGHT_LEVELS = 63
SMALLEST_STEP = 1e-12  # for a row of zeros


def for_inference(model: nn.Module, *, int8: bool) -> bool:
    """With `int8`, swap the model's Linear layers for good. Returns whether it now has 8 bits."""
    if is_int8(model):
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
    product = _OneDnnProduct if engines.engine == "x86" else _PortableProduct
    for name, layer in layers.items():
        model.set_submodule(name, _Int8Linear(layer, product))
    return True


def is_int8(model: nn.Module) -> bool:
    return any(isinstance(module, _Int8Linear) for module in model.modules())


def round_weights(weight: Tensor, levels: int = WEIGHT_LEVELS) -> tuple[Tensor, Tensor]:
    """Integers from `-levels` to `levels`, and for each row the step that they are counted in."""
    largest = weight.detach().abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
    steps = largest.clamp(min=SMALLEST_STEP) / levels
    return (weight.detach() / steps).round().to(torch.int8), steps


class _OneDnnProduct:
    """Bytes (tokens, inputs) times rounded weights, to floats (tokens, outputs). For x86."""

    def __init__(self, rounded: Tensor, steps: Tensor) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(rounded, None)
        self._steps = steps
        self._zero_points = torch.zeros(len(steps), dtype=torch.int64)

    def __call__(self, codes: Tensor) -> Tensor:
        return torch.ops.onednn.qlinear_pointwise.default(
            qx=codes,
            x_scale=1.0,
            x_zero_point=0,
            qw=self._packed,
            w_scale=self._steps,
            w_zero_point=self._zero_points,
            bias=None,
            output_scale=1.0,
            output_zero_point=0,
            output_dtype=torch.float32,
            post_op_name="none",
            post_op_args=[],
            post_op_algorithm="",
        )


class _PortableProduct:
    """The same on any of torch's quantized engines, and slower."""

    def __init__(self, rounded: Tensor, steps: Tensor) -> None:
        zero_points = torch.zeros(len(steps), dtype=torch.int64)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch plans a move
            weight = torch.quantize_per_channel(
                rounded * steps[:, None], steps.double(), zero_points, 0, torch.qint8
            )
        self._packed = torch.ops.quantized.linear_prepack(weight, None)

    def __call__(self, codes: Tensor) -> Tensor:
        # torch rounds the batch again, to 256 levels between its extremes. Those are 0 and 255, so
        # the codes stay as they are.
        return torch.ops.quantized.linear_dynamic(codes.float(), self._packed)


class _Int8Linear(nn.Module):
    """Each output's weights have a scale of their own, and so has each token.

    With one scale for a whole batch, the large values of a few tokens would blur all the others,
    and a text's vector would depend on the other texts.
    """

    def __init__(self, layer: nn.Linear, product: type[_OneDnnProduct | _PortableProduct]) -> None:
        super().__init__()
        self.weight = layer.weight.detach()  # some models look at its type
        self.bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias.detach()
        rounded, steps = round_weights(self.weight)
        self._product = product(rounded, steps.flatten())
        self._weight_sums = rounded.sum(1) * steps.flatten()

    def forward(self, inputs: Tensor) -> Tensor:
        codes, steps, lowest = _round_tokens(inputs.float().flatten(0, -2))
        # (lowest + steps * codes) @ W.T = steps * (codes @ W.T) + lowest * W.sum(1)
        outputs = self._product(codes)
        torch.addcmul(self.bias, outputs, steps, out=outputs)
        outputs.addcmul_(lowest, self._weight_sums)
        return outputs.view(*inputs.shape[:-1], -1)


def _round_tokens(tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Bytes (tokens, inputs), steps and lowest values (tokens, 1): `lowest + steps * codes`.

    torch's quantizer for embedding tables does this in one pass. It appends both floats to a row.
    """
    size = tokens.shape[1]
    rows = torch.ops.quantized.embedding_bag_byte_prepack(tokens)
    floats = rows[:, size:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    return rows[:, :size], floats[:, :1], floats[:, 1:]
