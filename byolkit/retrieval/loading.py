"""A retriever to train, from any encoder; or a trained one, from its folder."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModel

from byolkit.errors import UserError
from byolkit.pt.dropout import set_dropout
from byolkit.pt.evaluator import evaluation_mode
from byolkit.pt.pretrained import load_tokenizer, load_weights, stored_pooling
from byolkit.retrieval.export import HEADS_FILE, PROBE_TEXTS, check_score
from byolkit.retrieval.model import Retriever, Settings
from byolkit.stamps import read_stamp

_FLAG = "--model_name_or_path"
_COSINE_SCALE = 20.0  # the temperature that sentence encoders are trained with
_TYPICAL_MATCH = 0.75  # what one matching token adds at the start, beside that


def start_retriever(options: Any, checkpoint: Path | None) -> Retriever:
    """From the checkpoint, or from `--model_name_or_path`: a trained retriever or any encoder."""
    name = str(checkpoint or options.model_name_or_path)
    stamp = read_stamp(Path(name))
    wanted = {field.name: getattr(options, field.name) for field in dataclasses.fields(Settings)}
    wanted["pooling"] = options.pooling or stamp.get("settings", {}).get("pooling")
    wanted["pooling"] = wanted["pooling"] or stored_pooling(name) or "first"
    retriever = _assemble(name, Settings(**wanted), _FLAG)
    if stamp.get("kind") == "coil":
        _load_heads(retriever, name, _FLAG)
    elif options.head_init == "encoder":
        _start_heads_from_the_encoder(retriever)
    set_dropout(retriever, options.dropout)
    return retriever


def load_retriever(name: str | Path, flag: str = "--model") -> Retriever:
    """A trained retriever whose score is COIL's own, so that an index can reproduce it."""
    stamp = read_stamp(Path(name))
    if stamp.get("kind") != "coil":
        raise UserError(
            f"{flag}: {name} is not a trained retriever. Give the model/, best/ or a checkpoint of "
            "a train_coil.py run."
        )
    retriever = _assemble(str(name), Settings(**stamp["settings"]), flag)
    _load_heads(retriever, name, flag)
    check_score(retriever, stamp["probe_scores"], f"{flag}: {name}")
    return retriever.eval()


def _assemble(name: str, settings: Settings, flag: str) -> Retriever:
    tokenizer = load_tokenizer(name, flag)
    if tokenizer.pad_token_id is None:
        raise UserError(f"{flag}: {name} has no padding token. Choose an encoder, such as a BERT.")
    encoder = load_weights(AutoModel, name, flag)
    if isinstance(getattr(getattr(encoder, "pooler", None), "dense", None), nn.Linear):
        encoder.pooler = None  # it would never reach the loss
    return Retriever(encoder, tokenizer, settings)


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
        _scaled_rotation(head, torch.cat(states), _TYPICAL_MATCH * (0.1 if relu else 1))
        if relu:  # start every weight above zero, where it has a gradient
            last = head[1] if isinstance(head[1], nn.LayerNorm) else head[0]
            last.bias.fill_(math.sqrt(_TYPICAL_MATCH / len(last.bias)))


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
