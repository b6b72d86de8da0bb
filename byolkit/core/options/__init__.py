"""Typed options: dataclasses, filled from defaults, then `--config FILE.yaml`, then flags."""

from byolkit.core.errors import UserError
from byolkit.core.options.config_file import WrittenConfig
from byolkit.core.options.data_groups import check_files
from byolkit.core.options.fields import adjustable, fill, option, refuse_changed
from byolkit.core.options.groups import (
    AdamOptions,
    LoaderOptions,
    OptionGroup,
    RunOptions,
    ScoringOptions,
    TorchOptions,
)
from byolkit.core.options.parsing import parse_command, parse_options
from byolkit.core.outputs import check_outputs
