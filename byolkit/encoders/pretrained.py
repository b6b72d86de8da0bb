"""Hugging Face models and tokenizers: loaded in fp32, with plain errors, and never remote code."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from byolkit.core.console import warn
from byolkit.core.errors import UserError, first_line
from byolkit.encoders.matmul import use_quick_matmul
from byolkit.formats.manifests import read_manifest
from byolkit.hub.files import has_cached_tokenizer, is_static, model_json, sentence_config
from byolkit.tokens.languages import model_that_reads
from byolkit.tokens.tokenizing import TextTokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast
    from transformers.models.auto.auto_factory import _BaseAutoModelClass as AutoClass

_T5_FAMILY = ("t5", "mt5", "umt5")
_USUAL_POSITIONS = 512  # for a model with relative positions, whose config names no limit
# Those that a sentence encoder may pass to its tokenizer, since an export keeps their effect.
_TOKENIZER_ARGUMENTS = {
    "add_prefix_space",
    "do_lower_case",
    "model_max_length",
    "padding_side",
    "strip_accents",
    "tokenize_chinese_chars",
    "use_fast",
}


@contextmanager
def quietly() -> Iterator[None]:
    """While transformers loads or saves: its reports would bury ours on what is missing."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        logging.set_verbosity_error()
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def loading(name: str | Path, flag: str) -> Iterator[None]:
    """Turn any error in the block into a UserError about the model that was given to `flag`."""
    is_path = str(name).count("/") > 1 or str(name).startswith((".", "/"))
    if Path(name).is_dir():
        read_manifest(Path(name))  # refuses a newer format
    elif is_path and not Path(name).exists():
        raise UserError(f"{flag}: there is no folder {name}. Check the path.")
    try:
        with quietly():
            yield
    except UserError:
        raise
    except Exception as error:  # transformers, the Hub and safetensors share no class
        if is_static(name):
            raise UserError(
                f"{flag}: {name} is a static model, which only embed.py, explore.py, classify.py "
                "and export.py take. Name a transformer, such as its teacher."
            ) from None
        cause = first_line(error).partition(". ")[0]
        raise UserError(
            f"{flag}: cannot load {name} ({cause}). Give the name of an encoder on "
            "huggingface.co, such as roberta-base, or a folder with a model and its tokenizer."
        ) from None


def load_tokenizer(name: str | Path, flag: str) -> "PreTrainedTokenizerFast":
    """The model's fast tokenizer, with any settings that it has as a sentence encoder."""
    from huggingface_hub import is_offline_mode
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    with loading(name, flag):
        arguments = sentence_config(name)["tokenizer_args"]
        arguments.pop("trust_remote_code", None)
        if unknown := arguments.keys() - _TOKENIZER_ARGUMENTS:
            raise ValueError(f"its sentence_bert_config.json sets the tokenizer's {min(unknown)}")
        # Otherwise transformers lists the Hub's files, and tries for a minute if the Hub is down.
        is_cached = has_cached_tokenizer(name)
        tokenizer = AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, local_files_only=is_cached, **arguments
        )
        if "local_files_only" in tokenizer.init_kwargs:  # it is saved, and so enters fingerprints
            tokenizer.init_kwargs["local_files_only"] = is_offline_mode()
        if not isinstance(tokenizer, PreTrainedTokenizerFast):
            raise ValueError("its tokenizer has no tokenizer.json")
        # For a folder without tokenizer files, transformers makes one up from the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("it has no tokenizer files")
    return tokenizer


def load_weights(auto_class: "type[AutoClass]", name: str | Path, flag: str) -> "PreTrainedModel":
    """The model in training mode. `auto_class` is transformers' AutoModel, or one like it."""
    model, missing = load_with_report(auto_class, name, flag)
    if missing:
        warn(f"{name} lacks {len(missing)} weights, such as {missing[0]}. They start at random.")
    return model


def load_with_report(
    auto_class: "type[AutoClass]", name: str | Path, flag: str
) -> tuple["PreTrainedModel", list[str]]:
    """The model, and the names of the weights that its files lack. Of a T5, its encoder alone."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModel, AutoModelForTextEncoding

    if Path(name).is_file():
        raise UserError(f"{flag}: {name} is a file. Name the model's folder.")
    with loading(name, flag):
        if (
            auto_class is AutoModel
            and model_json(name, "config.json").get("model_type") in _T5_FAMILY
        ):
            auto_class = AutoModelForTextEncoding
        model, report = auto_class.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        # Models like BART, which can be masked LMs, make up their decoder's inputs themselves.
        is_masked_lm = type(model.config) in MODEL_FOR_MASKED_LM_MAPPING
        if auto_class is AutoModel and model.config.is_encoder_decoder and not is_masked_lm:
            raise ValueError(f"{model.config.model_type} has a decoder too")
    for parameter in model.parameters():
        # Off the memory-mapped file, which rotation may remove, and aligned like fresh weights.
        parameter.data = parameter.data.clone()
    use_quick_matmul(model)
    return model.train(), sorted(key for key in report["missing_keys"] if "pooler" not in key)


def choose_model(usual: str, texts: Sequence[str]) -> str:
    """Where the user names no model: `usual`, or a multilingual one if the texts need that."""
    if not texts:
        return usual
    tokenizer = load_tokenizer(usual, "the default model").backend_tokenizer
    return model_that_reads(tokenizer, texts, usual)


def weights_digest(model: nn.Module) -> str:
    """A hash of the weights' values, in order. Stored fingerprints hold it."""
    content = hashlib.sha256()
    for weight in model.state_dict().values():
        content.update(weight.cpu().contiguous().numpy())
    return content.hexdigest()[:24]


def first_position(encoder: nn.Module) -> int:
    """The position id of a text's first token. Models like RoBERTa count on from the padding id."""
    padding = getattr(getattr(encoder, "embeddings", None), "padding_idx", None)
    return 0 if padding is None else padding + 1


def max_positions(encoder: nn.Module) -> int:
    """The most tokens that it can take in one text."""
    positions = getattr(encoder.config, "max_position_embeddings", _USUAL_POSITIONS)
    return positions - first_position(encoder)


def text_tokenizer(
    tokenizer: "PreTrainedTokenizerFast",
    encoder: "PreTrainedModel",
    max_length: int,
    flag: str = "--max_seq_length",
) -> TextTokenizer:
    """The fast tokenizer, once it is clear that the model can take what it gives."""
    if max_length > max_positions(encoder):
        raise UserError(
            f"{flag} is {max_length}, but the model has {max_positions(encoder)} positions. "
            "Lower it."
        )
    if len(tokenizer) > encoder.config.vocab_size:
        raise UserError(
            f"the tokenizer has {len(tokenizer):,} tokens and the model only "
            f"{encoder.config.vocab_size:,}. Use the tokenizer that belongs to the model."
        )
    return TextTokenizer(tokenizer.backend_tokenizer, max_length, flag)


def enable_gradient_checkpointing(model: "PreTrainedModel") -> None:
    """Recompute activations in the backward pass, for less memory and more time."""
    if not model.supports_gradient_checkpointing:
        raise UserError(f"{type(model).__name__} has no --gradient_checkpointing. Leave it out.")
    # transformers is renaming this, and both names are within our bounds.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})


def compile_layers(*models: nn.Module | None) -> None:
    """Compile the repeated layers in place: once for all of them, and for any packed shape."""
    modules = (module for model in models if model is not None for module in model.modules())
    for module in modules:
        if isinstance(module, nn.ModuleList):
            for layer in module:
                layer.compile(dynamic=True)
