"""Typed options: dataclasses, filled from defaults, then `--config FILE.yaml`, then flags."""

from byolkit.console.errors import UserError
from byolkit.options.data_groups import (
    EmbeddingOptions,
    ImageDataOptions,
    LabelledDataOptions,
    RetrievalDataOptions,
    TextDataOptions,
    check_files,
)
from byolkit.options.fields import option
from byolkit.options.groups import AdamOptions, OptionGroup, ProofOptions, RunOptions, TorchOptions
from byolkit.options.parsing import parse_command, parse_options

__all__ = [
    "AdamOptions",
    "EmbeddingOptions",
    "ImageDataOptions",
    "LabelledDataOptions",
    "OptionGroup",
    "ProofOptions",
    "RetrievalDataOptions",
    "RunOptions",
    "TextDataOptions",
    "TorchOptions",
    "UserError",
    "check_files",
    "option",
    "parse_command",
    "parse_options",
]
