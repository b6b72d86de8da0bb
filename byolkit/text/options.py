"""Options of any script that trains on texts: where they are, and the encoder that reads them."""

from dataclasses import dataclass
from typing import Literal

from byolkit.core.errors import UserError
from byolkit.core.options.data_groups import CacheOptions, DatasetOptions
from byolkit.core.options.fields import adjustable, option
from byolkit.core.options.groups import RunOptions, ScoringOptions
from byolkit.readers.options import TextColumnOptions


@dataclass(frozen=True)
class TextDataOptions(TextColumnOptions, DatasetOptions, CacheOptions, ScoringOptions):
    """The texts."""

    train_file: str | None = adjustable(
        None, "The texts to train on: a file, folder or pattern of txt, tables, JSON or parquet."
    )
    eval_file: str | None = adjustable(
        None, "The texts to evaluate on. Default: up to 2,000 training texts are held out."
    )
    pair_column: str | None = adjustable(
        None, "A column that holds each text's second view, such as a paraphrase."
    )
    label_column: str | None = adjustable(
        None, "The column of --labels_file that holds the labels, by name or number."
    )
    streaming: bool = option(
        False, "Read the texts during training, without a cache. It needs --max_steps."
    )

    sources = ("train_file", "eval_file")

    def check(self) -> None:
        super().check()
        if self.streaming and not self.has_data:
            raise UserError("--streaming needs --dataset_name or --train_file.")
        if self.streaming and self.do_train and not self.max_steps:
            raise UserError("a stream has no length, so --streaming needs --max_steps.")


@dataclass(frozen=True)
class EncoderOptions(RunOptions):
    """The encoder."""

    model_name_or_path: str = option(
        None, "The base model: an encoder on the Hub or in a folder, or a byolkit run."
    )
    default_model: str = adjustable(
        "roberta-base",
        "The base model if none is named. A multilingual one replaces it for other languages.",
    )
    config_name: str | None = option(
        None, "Train from random weights, in the shape that this config.json gives."
    )
    tokenizer_name: str | None = option(None, "Use this tokenizer in place of the base model's.")
    max_seq_length: int = option(
        None,
        "The most tokens that the encoder reads at once. Default: a sentence encoder's own limit, "
        "or else 128.",
        at_least=3,
    )
    pooling: Literal["mean", "first"] | None = option(
        None, "How token states become one embedding. Default: the model's own, or else mean."
    )
    prompt: str = option(None, "Put this before each text. Default: the one that the model needs.")
    dropout: float | None = option(
        None, "The dropout probability. Default: the model's own.", at_least=0, below=1
    )
    quick_dropout: bool = option(
        True, "On a CPU, use byolkit's quicker dropout and attention. With false, torch's stay."
    )
    gradient_checkpointing: bool = adjustable(
        False, "Compute activations again in the backward pass, which trades time for memory."
    )
    pad_to_max_length: bool = adjustable(
        False, "Pad every text to the full length. That is slow, but TPUs need fixed shapes."
    )
