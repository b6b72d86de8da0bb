"""Typed options: dataclasses, filled from defaults, then `--config FILE.yaml`, then flags."""

from byolkit.options.data_groups import (
    ImageDataOptions,
    LabelledDataOptions,
    RetrievalDataOptions,
    TextDataOptions,
    check_files,
)
from byolkit.options.fields import option
from byolkit.options.groups import AdamOptions, OptionGroup, RunOptions, TorchOptions
from byolkit.options.parsing import parse_command, parse_options
from byolkit.options.text_methods import method_fallbacks

__all__ = [
    "AdamOptions",
    "ImageDataOptions",
    "LabelledDataOptions",
    "OptionGroup",
    "RetrievalDataOptions",
    "RunOptions",
    "TextDataOptions",
    "TorchOptions",
    "check_files",
    "method_fallbacks",
    "option",
    "parse_command",
    "parse_options",
]
