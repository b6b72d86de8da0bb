"""Hugging Face encoders on packed texts."""

from byolkit.encoders.dropout import set_dropout, use_quick_dropout
from byolkit.encoders.packed import PackedTexts, Packer, encode, pool
from byolkit.encoders.pretrained import (
    choose_model,
    compile_layers,
    enable_gradient_checkpointing,
    text_tokenizer,
)
from byolkit.formats.model_files import is_static

__all__ = [
    "PackedTexts",
    "Packer",
    "choose_model",
    "compile_layers",
    "enable_gradient_checkpointing",
    "encode",
    "is_static",
    "pool",
    "set_dropout",
    "text_tokenizer",
    "use_quick_dropout",
]
