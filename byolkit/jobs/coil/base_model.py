"""A retriever to train, from any encoder or from a trained retriever."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from byolkit.core.errors import UserError, first_line
from byolkit.encoders.packed import encode
from byolkit.encoders.sentence_modules import SentenceModules
from byolkit.evaluator import evaluation_mode
from byolkit.formats.models import model_folder
from byolkit.hub.files import sentence_config
from byolkit.retrieval.inputs import Settings
from byolkit.retrieval.loading import (
    PROBE_TEXTS,
    encoder_and_tokenizer,
    is_trained,
    load_heads,
    search_prompts,
    stored_settings,
)
from byolkit.retrieval.model import Retriever
from byolkit.tokens.languages import check_reads

_FLAG = "--model_name_or_path"
_NOT_OPTIONS = ("lower_case", "include_prompt")  # of the settings; they always come from the model

_COSINE_SCALE = 20.0  # the inverse temperature that sentence encoders are trained with
# What one matching token adds to that before training.
_TOKEN_MATCH = 0.75
_TOKEN_MATCH_BESIDE_BM25 = 0.02  # BM25 already counts the matches
_RELU_VARIATION = 0.1  # of a match comes from the encoder, and the rest from a positive bias


class BaseModel:
    """The model that training starts from. One that cannot read `texts` is refused.

    `defaults` has the options that it brings along: its prompts and its pooling, or all the
    settings of a trained retriever. `pooling` is the user's, if any.
    """

    def __init__(
        self, name: str | Path, texts: Sequence[str] = (), pooling: str | None = None
    ) -> None:
        self._name = name = model_folder(str(name), _FLAG, "train")
        self._encoder, self._tokenizer = encoder_and_tokenizer(name, _FLAG)
        check_reads(self._tokenizer.backend_tokenizer, texts, name, _FLAG)
        self._modules = _sentence_modules(name, are_needed=pooling in (None, "modules"))
        if is_trained(name) and (stored := stored_settings(name)):
            settings = dataclasses.asdict(stored)
        else:
            query_prompt, passage_prompt = search_prompts(name)
            settings = {
                "query_prompt": query_prompt,
                "passage_prompt": passage_prompt,
                "pooling": _default_pooling(self._modules),
                "lower_case": sentence_config(name).get("do_lower_case", False),
                "include_prompt": self._modules.include_prompt if self._modules else True,
            }
        self._fixed = {name: settings.pop(name) for name in _NOT_OPTIONS}
        self.defaults = settings

    def retriever(self, model_class: type[Retriever], options: Mapping[str, object]) -> Retriever:
        """`options` holds `head_init` and the fields of `Settings`, among any others."""
        values = {**options, **self._fixed}
        settings = Settings(**{f.name: values[f.name] for f in dataclasses.fields(Settings)})
        modules = None
        if settings.pooling == "modules":
            modules = self._modules or SentenceModules()
            modules.max_seq_length = modules.length_for(self._encoder, self._tokenizer)
        retriever = model_class(self._encoder, self._tokenizer, settings, modules)
        if is_trained(self._name):
            load_heads(retriever, self._name, _FLAG)
        elif options["head_init"] == "encoder":
            _initialize_heads_as_rotations(retriever)
        return retriever


def _sentence_modules(name: str, *, are_needed: bool) -> SentenceModules | None:
    try:
        with torch.random.fork_rng(devices=[]):  # a Dense module must not change the heads' seeds
            return SentenceModules.load(name)
    except ValueError as error:
        if not are_needed:
            return None
        raise UserError(
            f"{_FLAG}: the pooling of {name} cannot be kept ({first_line(error)}). To train its "
            "encoder all the same, give --pooling first or --pooling mean."
        ) from None


def _default_pooling(modules: SentenceModules | None) -> str:
    if modules is None:
        return "first"
    if "Dense" in modules.layer_kinds or modules.settings.get("truncate_dim"):
        return "modules"
    plain: dict[tuple[str, ...], str] = {("cls",): "first", ("mean",): "mean"}
    return plain.get(modules.modes, "modules")


@torch.no_grad()
def _initialize_heads_as_rotations(retriever: Retriever) -> None:
    """Rotations keep the dot products that the encoder already gives.

    The pooled half starts as 20 times the encoder's cosine; exactly so with `cls_layer_norm` and a
    `cls_dim` above the hidden size. A matching token starts as a small bonus.
    """
    settings = retriever.settings
    states, pooled = _sample_states(retriever)
    if settings.cls_dim:
        linear, norm, _ = retriever.heads["cls"].children()
        _set_to_rotation(linear, norm, pooled, _COSINE_SCALE)
    if settings.token_dim:
        linear, norm, _ = retriever.heads["token"].children()
        match = _TOKEN_MATCH_BESIDE_BM25 if settings.bm25_weight else _TOKEN_MATCH
        variation = _RELU_VARIATION if settings.token_relu else 1
        _set_to_rotation(linear, norm, states, match * variation)
        if settings.token_relu:  # every weight starts above zero, where it has a gradient
            last = norm if settings.token_layer_norm else linear
            last.get_parameter("bias").fill_(math.sqrt(match / settings.token_dim))


def _sample_states(retriever: Retriever) -> tuple[Tensor, Tensor]:
    """What the heads get for a few ordinary texts: (tokens, hidden) and (texts, pooled size)."""
    ids = retriever.preprocess.passages(PROBE_TEXTS)
    with evaluation_mode(retriever):
        states = [retriever.encoder(torch.tensor([text]))[0][0] for text in ids]
        if retriever.settings.pooling == "modules":
            inputs = retriever.preprocess([], ids)
            pooled = retriever.pool(encode(retriever.encoder, inputs.texts), inputs)
        elif retriever.settings.pooling == "first":
            pooled = torch.stack([text[0] for text in states])
        else:
            pooled = torch.stack([text.mean(0) for text in states])
    return torch.cat(states), pooled


def _set_to_rotation(
    linear: nn.Module, norm: nn.Module, sample: Tensor, squared_length: float
) -> None:
    """Make the head a rotation, scaled so that its outputs for `sample` have that mean length."""
    weight = linear.get_parameter("weight")
    outputs, inputs = weight.shape
    if outputs > inputs:  # outputs that sum to 0 pass LayerNorm's centring unchanged
        columns = torch.randn(outputs, inputs)
        weight.copy_(torch.linalg.qr(columns - columns.mean(0)).Q)
    else:
        nn.init.orthogonal_(weight)
    linear.get_parameter("bias").zero_()
    if isinstance(norm, nn.LayerNorm):
        norm.weight.fill_(math.sqrt(squared_length / outputs))
    else:
        weight.mul_((squared_length / linear(sample).square().sum(1).mean()).sqrt())
