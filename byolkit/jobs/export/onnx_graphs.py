"""What an ONNX file computes, as torch modules that are only there to be exported."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.nn.utils import parametrize

from byolkit.embedding.classifier import Classifier
from byolkit.embedding.embedders import Embedder, ImageEmbedder, TextEmbedder


class Graph(nn.Module):
    """The vectors of embed.py, and any scores of classify.py."""

    def __init__(self, embedder: Embedder, classifier: Classifier | None, is_unit: bool) -> None:
        super().__init__()
        self.network, self.classifier, self._is_unit = embedder.network, classifier, is_unit
        self.pooler: Any = None
        if isinstance(embedder, ImageEmbedder):
            own = embedder.encoder.settings
            self.network = embedder.encoder.backbone.to(memory_format=torch.contiguous_format)
            statistics = torch.tensor([own["image_mean"], own["image_std"]])
            self.mean, self.std = statistics[..., None, None]
        elif isinstance(embedder, TextEmbedder):
            self.pooler, self._tokenize = embedder.encoder.pooler, embedder.encoder.tokenize
            self._reads_whole = classifier is not None and embedder.reads_whole

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        if len(inputs) == 1:
            vectors = whole = self.network((inputs[0] - self.mean) / self.std)
        elif self.pooler is None:  # a static model
            vectors = whole = self.network(*inputs)
        elif self._reads_whole:
            vectors, whole = self._in_windows(*inputs)
        else:
            vectors = whole = self._embed(*inputs)
        outputs = [normalize(vectors) if self._is_unit else vectors]
        if self.classifier:  # a text without a token to go by gets no label
            outputs.append(self.classifier(whole) * (whole.abs().sum(1, keepdim=True) > 0))
        return outputs

    def _embed(self, ids: Tensor, mask: Tensor) -> Tensor:
        states = self.network(input_ids=ids, attention_mask=mask)[0]
        return self.pooler.finished(self.pooler.padded(states, mask.sum(1)))

    def _in_windows(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Each text's first window's vector, and the sum over all its windows, weighted by words.

        A window is the text's own prefix and suffix around the next `room` of its words.
        """
        room, before = self._tokenize.room, len(self._tokenize.prefix)
        frame = self._tokenize.max_length - room
        words, starts = mask.sum(1, keepdim=True) - frame, torch.arange(0, ids.shape[1], room)
        texts, windows = ((starts < words) | (starts == 0)).nonzero().unbind(1)
        torch._check(texts.shape[0] > 1)  # for the tracer, which treats one row apart
        start, words = starts[windows, None], words[texts]
        size = (words - start).clamp(0, room)
        places = torch.arange(torch.sym_min(ids.shape[1], room + frame))[None]
        shift = torch.where(places < before + size, start * (places >= before), words - size)
        sources = (places + shift).clamp(0, ids.shape[1] - 1)
        vectors = self._embed(ids[texts[:, None], sources], (places < frame + size).long())
        owns = torch.arange(ids.shape[0])[:, None] == texts
        return (owns & (windows == 0)).float() @ vectors, owns.float() @ (size * normalize(vectors))


def use_eight_bits(network: nn.Module) -> None:
    """Such that no result depends on its batch. Convolutions shrink, and compute in floats."""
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

    def __init__(self, layer: Any) -> None:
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
