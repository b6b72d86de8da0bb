"""A retriever to train, from any encoder or from a trained retriever."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from byolkit.core.manifests import read_manifest
from byolkit.core.pt.optimizers import freeze_unused
from byolkit.evaluator import evaluation_mode
from byolkit.formats.models import model_folder
from byolkit.hub.files import model_json
from byolkit.retrieval.loading import PROBE_TEXTS, encoder_and_tokenizer, load_heads, own_prompts
from byolkit.retrieval.model import Retriever, Settings
from byolkit.tokens.languages import check_reads

_FLAG = "--model_name_or_path"
_COSINE_SCALE = 20.0  # the temperature that sentence encoders are trained with
_TYPICAL_MATCH = 0.75  # what one matching token adds at the start, beside that
_MATCH_BESIDE_BM25 = 0.02  # which already counts matches


class Start:
    """`facts` are what the model brings along: prompts and pooling, or if trained all settings."""

    def __init__(self, name: str | Path, texts: Sequence[str] = ()) -> None:
        """A model that cannot read `texts` is refused."""
        self._name = name = model_folder(str(name), _FLAG, "train")
        self._parts, manifest = encoder_and_tokenizer(name, _FLAG), read_manifest(Path(name))
        check_reads(self._parts[1].backend_tokenizer, texts, name, _FLAG)
        own, self._is_trained = manifest.get("settings", {}), manifest.get("kind") == "coil"
        pooling = model_json(name, "1_Pooling/config.json")
        is_first = pooling.get("pooling_mode_cls_token") or pooling.get("pooling_mode") == "cls"
        queries, passages = own_prompts(name, own)
        self.facts: dict[str, Any] = {"query_prompt": queries, "passage_prompt": passages}
        self.facts["pooling"] = own.get("pooling", "first" if is_first or not pooling else "mean")
        if self._is_trained:
            self.facts = dataclasses.asdict(Settings(**own))

    def retriever(self, model_class: type[Retriever], values: Mapping[str, Any]) -> Retriever:
        """`values` holds `head_init` and the fields of `Settings`, among any others."""
        settings = {field.name: values[field.name] for field in dataclasses.fields(Settings)}
        retriever = model_class(*self._parts, Settings(**settings))
        if self._is_trained:
            load_heads(retriever, self._name, _FLAG)
        elif values["head_init"] == "encoder":
            _start_heads_from_the_encoder(retriever)
        freeze_unused(retriever.encoder, lambda: retriever.encoder(torch.full((1, 2), 5))[0])
        return retriever


@torch.no_grad()
def _start_heads_from_the_encoder(retriever: Retriever) -> None:
    """Heads that are rotations, which keep the dot products that the encoder already gives.

    The pooled half starts as 20 x the encoder's own cosine; exactly so with `cls_layer_norm` and a
    `cls_dim` above the hidden size. A matching token starts as a small bonus.
    """
    ids = retriever.preprocess.passages(PROBE_TEXTS)
    with evaluation_mode(retriever):
        states = [retriever.encoder(torch.tensor([text]))[0][0] for text in ids]
    pooled = [s[0] if retriever.settings.pooling == "first" else s.mean(0) for s in states]
    if "cls" in retriever.heads:
        _scaled_rotation(retriever.heads["cls"], torch.stack(pooled), _COSINE_SCALE)
    if "token" in retriever.heads:
        head: Any = retriever.heads["token"]
        relu = retriever.settings.token_relu
        match = _MATCH_BESIDE_BM25 if retriever.settings.bm25_weight else _TYPICAL_MATCH
        _scaled_rotation(head, torch.cat(states), match * (0.1 if relu else 1))
        if relu:  # start every weight above zero, where it has a gradient
            last = head[1] if isinstance(head[1], nn.LayerNorm) else head[0]
            last.bias.fill_(math.sqrt(match / len(last.bias)))


def _scaled_rotation(head: Any, typical: Tensor, squared_length: float) -> None:
    linear, norm = head[0], head[1]
    outputs, inputs = linear.weight.shape
    if outputs > inputs:  # outputs that sum to 0 pass LayerNorm's centring unchanged
        columns = torch.randn(outputs, inputs)
        linear.weight.copy_(torch.linalg.qr(columns - columns.mean(0)).Q)
    else:
        nn.init.orthogonal_(linear.weight)
    linear.bias.zero_()
    if isinstance(norm, nn.LayerNorm):
        norm.weight.fill_(math.sqrt(squared_length / outputs))
    else:
        linear.weight *= (squared_length / linear(typical).square().sum(1).mean()).sqrt()
