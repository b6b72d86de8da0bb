"""Typed options: dataclasses, filled from defaults, then `--config FILE.yaml`, then flags."""

from byolkit.base.errors import UserError
from byolkit.options.data_groups import check_files
from byolkit.options.embedding import EmbeddingOptions
from byolkit.options.fields import adjustable, fill, option, refuse_changed
from byolkit.options.groups import AdamOptions, OptionGroup, ProofOptions, RunOptions, TorchOptions
from byolkit.options.labelled import LabelledDataOptions
from byolkit.options.parsing import parse_command, parse_options
from byolkit.options.pictures import ImageDataOptions
from byolkit.options.queries import RetrievalDataOptions
from byolkit.options.texts import TextDataOptions, TextOptions
