"""The tokenizer beside an ONNX file. It prepares texts as byolkit does, without byolkit."""

import json
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer, normalizers, processors

from byolkit.core.console import say
from byolkit.embedding.embedders import StaticEmbedder, TextEmbedder


def write_static_tokenizer(folder: Path, embedder: StaticEmbedder) -> None:
    """It adds no special tokens, and never cuts."""
    tokenizer = Tokenizer.from_str(embedder.encoder.tokenizer.to_str())
    tokenizer.post_processor = None
    tokenizer.no_truncation()
    _strip_texts(tokenizer)
    _write(folder, tokenizer, pad_id=0, max_length=None)


def write_transformer_tokenizer(folder: Path, embedder: TextEmbedder, texts: Sequence[str]) -> str:
    """Returns the prompt that the user must still put before each text, which is mostly none.

    The tokenizer adds the prompt itself, if that gives the right ids for all `texts`.
    """
    encoder = embedder.encoder
    tokenizer = encoder.modules.plain_tokenizer(encoder.tokenizer)
    _strip_texts(tokenizer)
    prompt = encoder.modules.prompt
    if prompt:
        framing = Tokenizer.from_str(tokenizer.to_str())
        _frame_texts(framing, encoder.tokenize.prefix, encoder.tokenize.suffix)
        if all(framing.encode(text).ids == tokenizer.encode(prompt + text).ids for text in texts):
            tokenizer = framing
            prompt = ""
        else:  # a byte-level vocabulary joins the prompt's last space to the first word
            say(f"Put {prompt!r} before each text that you tokenize.")
    max_length = None if embedder.usage.whole_texts else encoder.modules.max_seq_length
    if max_length:
        tokenizer.enable_truncation(max_length)
    _write(folder, tokenizer, encoder.tokenizer.pad_token_id, max_length)
    return prompt


def _strip_texts(tokenizer: Tokenizer) -> None:
    """byolkit's readers do, and some vocabularies have tokens for white space."""
    others = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Strip(), *others])


def _frame_texts(tokenizer: Tokenizer, prefix: list[int], suffix: list[int]) -> None:
    """Put these ids around each text, in place of the usual special tokens."""
    names = {token_id: f"token{token_id}" for token_id in [*prefix, *suffix]}
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*map(names.get, prefix), "$A", *map(names.get, suffix)],
        special_tokens=[
            {"id": name, "ids": [token_id], "tokens": [tokenizer.id_to_token(token_id)]}
            for token_id, name in names.items()
        ],
    )


def _write(folder: Path, tokenizer: Tokenizer, pad_id: int, max_length: int | None) -> None:
    pad_token = tokenizer.id_to_token(pad_id)
    tokenizer.enable_padding(pad_id=pad_id, pad_token=pad_token)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config: dict[str, object] = {
        # The plain class, since transformers' others build a normalizer of their own.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": pad_token,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if max_length:
        config["model_max_length"] = max_length
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
