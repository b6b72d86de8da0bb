"""Typed options: dataclasses, filled from defaults, then `--config FILE.yaml`, then flags."""

from byolkit.options.data_groups import (
    ImageDataOptions,
    LabelledDataOptions,
    RetrievalDataOptions,
    TextDataOptions,
    check_files,
)
from byolkit.options.fields import option
from byolkit.options.groups import AdamOptions, RunOptions, TorchOptions
from byolkit.options.parsing import parse_command, parse_options

__all__ = [
    "AdamOptions",
    "ImageDataOptions",
    "LabelledDataOptions",
    "RetrievalDataOptions",
    "RunOptions",
    "TextDataOptions",
    "TorchOptions",
    "check_files",
    "option",
    "parse_command",
    "parse_options",
]
