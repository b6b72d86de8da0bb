"""A retriever to train, from any encoder; or one to search with."""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from byolkit.base.errors import UserError
from byolkit.encoders.dropout import set_dropout, use_quick_dropout
from byolkit.encoders.plain_bert import PlainBert, PlainTokenizer
from byolkit.encoders.pretrained import (
    load_tokenizer,
    load_weights,
    loading,
    model_json,
    stored_pooling,
)
from byolkit.encoders.sentence_modules import SentenceModules
from byolkit.evaluator import evaluation_mode
from byolkit.formats.models import model_folder
from byolkit.formats.stamps import read_stamp
from byolkit.pt.optimizers import freeze_unused
from byolkit.retrieval.export import HEADS_FILE, PROBE_TEXTS, check_score
from byolkit.retrieval.model import Retriever, Settings, UntrainedRetriever

Prompts = Sequence[str | None]  # for queries and passages; None is the model's own

_FLAG = "--model_name_or_path"
_COSINE_SCALE = 20.0  # the temperature that sentence encoders are trained with
_TYPICAL_MATCH = 0.75  # what one matching token adds at the start, beside that
_MATCH_BESIDE_BM25 = 0.02  # which already counts matches


class _Start(Protocol):
    """And the fields of `Settings`."""

    model_name_or_path: str
    dropout: float | None

    @property
    def head_init(self) -> str: ...

    def settle(self, **defaults: Any) -> None: ...


def start_retriever(
    options: _Start, checkpoint: Path | None, model_class: type[Retriever] | None = None
) -> Retriever:
    """From the checkpoint, or from `--model_name_or_path`: a trained retriever or any encoder.

    A script that brings no `model_class` gets its dropout set here, and made quick.
    """
    name = str(checkpoint or options.model_name_or_path)
    stamp, parts = read_stamp(Path(name)), _encoder_and_tokenizer(name, _FLAG)
    own = stamp.get("settings", {})
    if model_class is not None:
        queries, passages = _own_prompts(name, own)
        options.settle(query_prompt=queries, passage_prompt=passages)
        if stamp.get("kind") == "coil":
            options.settle(bm25_weight=own.get("bm25_weight", 0.0))
    names = [field.name for field in dataclasses.fields(Settings)]
    wanted = {name: getattr(options, name) for name in names if hasattr(options, name)}
    wanted["pooling"] = wanted["pooling"] or own.get("pooling") or stored_pooling(name) or "first"
    retriever = (model_class or Retriever)(*parts, Settings(**wanted))
    if stamp.get("kind") == "coil":
        _load_heads(retriever, name, _FLAG)
    elif options.head_init == "encoder":
        _start_heads_from_the_encoder(retriever)
    freeze_unused(retriever.encoder, lambda: retriever.encoder(torch.full((1, 2), 5))[0])
    if model_class is None:
        use_quick_dropout(retriever.encoder)
        set_dropout(retriever, options.dropout)
    return retriever


def load_retriever(
    name: str | Path, flag: str = "--model", prompts: Prompts = (None, None)
) -> Retriever:
    """A trained retriever whose score an index can reproduce, or any sentence encoder."""
    name = model_folder(str(name), flag, "search")
    return _retriever(name, flag, prompts, *_encoder_and_tokenizer(name, flag))


def load_for_queries(folder: Path) -> Retriever | None:
    """An index's model without transformers, which takes seconds to import. None if it must be."""
    with suppress(UserError, ValueError, KeyError):
        return _retriever(str(folder), "", (None, None), PlainBert(folder), PlainTokenizer(folder))
    return None


def _retriever(name: str, flag: str, prompts: Prompts, encoder: Any, tokenizer: Any) -> Retriever:
    stamp = read_stamp(Path(name))
    own = _own_prompts(name, stamp.get("settings", {}))
    chosen = tuple(usual if p is None else p for p, usual in zip(prompts, own, strict=True))
    if stamp.get("kind") != "coil":
        with loading(name, flag) if flag else nullcontext():
            modules = SentenceModules.load(name) or SentenceModules(max_seq_length=512)
            retriever: Retriever = UntrainedRetriever(encoder, tokenizer, modules, chosen)
    elif chosen != own:
        raise UserError(f"{flag}: {name} keeps the prompts that it was trained with. Give none.")
    else:
        retriever = Retriever(encoder, tokenizer, Settings(**stamp["settings"]))
        _load_heads(retriever, name, flag)
    if "probe_scores" in stamp and chosen == own:
        check_score(retriever, stamp["probe_scores"], f"{flag}: {name}")
    return retriever.eval()


def _own_prompts(name: str, settings: dict[str, Any]) -> tuple[str, str]:
    if settings:
        return settings.get("query_prompt", ""), settings.get("passage_prompt", "")
    stored = model_json(name, "config_sentence_transformers.json")
    prompts = stored.get("prompts") or {}
    usual = prompts.get(stored.get("default_prompt_name"), "")
    passages = filter(None, map(prompts.get, ("document", "passage", "corpus")))
    return prompts.get("query") or usual, next(passages, usual)


def _encoder_and_tokenizer(name: str, flag: str) -> tuple[Any, Any]:
    from transformers import AutoModel

    tokenizer = load_tokenizer(name, flag)
    if tokenizer.pad_token_id is None:
        raise UserError(f"{flag}: {name} has no padding token. Choose an encoder, such as a BERT.")
    encoder = load_weights(AutoModel, name, flag)
    if isinstance(getattr(getattr(encoder, "pooler", None), "dense", None), nn.Linear):
        encoder.pooler = None  # it would never reach the loss
    return encoder, tokenizer


def _load_heads(retriever: Retriever, name: str | Path, flag: str) -> None:
    try:
        weights = load_file(Path(name) / HEADS_FILE)
    except (OSError, SafetensorError):
        raise UserError(
            f"{flag}: {Path(name) / HEADS_FILE} is missing or damaged, and without its heads the "
            "retriever would score at random. Copy the whole folder again."
        ) from None
    try:
        retriever.heads.load_state_dict(weights)
    except RuntimeError:
        stored = read_stamp(Path(name))["settings"]
        shape = ("token_dim", "cls_dim", "token_layer_norm", "cls_layer_norm")
        flags = " ".join(f"--{key} {str(stored[key]).lower()}" for key in shape)
        raise UserError(
            f"{flag}: the heads of {name} do not fit these options. It has {flags}."
        ) from None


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
