"""Hugging Face encoders on packed texts: the names that scripts use."""

from byolkit.encoders.dropout import set_dropout, use_quick_dropout
from byolkit.encoders.packed import PackedTexts, Packer, encode, pool
from byolkit.encoders.pretrained import choose_model, compile_layers, enable_gradient_checkpointing
