"""Where the texts are, and the encoder that reads them."""

from dataclasses import dataclass
from typing import Literal

from byolkit.core.errors import UserError
from byolkit.core.options.data_groups import CacheOptions, DatasetOptions, check_files
from byolkit.core.options.fields import adjustable, option
from byolkit.core.options.groups import ScoringOptions


@dataclass(frozen=True)
class TextDataOptions(DatasetOptions, CacheOptions, ScoringOptions):
    """Texts."""

    train_file: str | None = adjustable(
        None, "A file, folder or glob: txt, a table, JSON or parquet."
    )
    eval_file: str | None = adjustable(
        None, "The same for evaluation. Default: hold out 2,000 examples at most."
    )
    text_column: str | None = adjustable(
        None, "The texts' column, by name or number. Default: the likeliest."
    )
    pair_column: str | None = adjustable(
        None, "A column with each text's second view, such as a paraphrase."
    )
    label_column: str | None = adjustable(None, "In --labels_file. Likewise.")
    streaming: bool = option(False, "Read as you train, without a cache. Needs --max_steps.")

    sources = "train_file", "eval_file"

    def check(self) -> None:
        super().check()
        if self.streaming and not self.has_data:
            raise UserError("--streaming needs --dataset_name or --train_file.")
        if self.streaming and self.do_train and not self.max_steps:
            raise UserError("a stream has no length, so --streaming needs --max_steps.")


@dataclass(frozen=True)
class TextOptions(TextDataOptions):
    """The encoder."""

    model_name_or_path: str = option(None, "An encoder on the Hub or in a folder, or a run.")
    default_model: str = adjustable(
        "roberta-base", "The start if none is named, unless it cannot read the texts."
    )
    config_name: str | None = option(None, "A config.json: start from random weights of its shape.")
    tokenizer_name: str | None = option(None, "Default: the tokenizer of --model_name_or_path.")
    max_seq_length: int = option(
        None, "Longer texts are split. Default: a sentence encoder's own, else 128.", at_least=3
    )
    pooling: Literal["mean", "first"] | None = option(None, "Default: the model's own, else mean.")
    prompt: str = option(None, "Put before each text. Default: the model's own.")
    dropout: float | None = option(None, "Default: the model's own.", at_least=0, below=1)
    quick_dropout: bool = option(True, "On a CPU, swap in our own. false keeps torch's.")
    gradient_checkpointing: bool = adjustable(False, "Less memory, more time.")
    pad_to_max_length: bool = adjustable(False, "Fixed shapes, as TPUs need. Slow.")
    sts_file: str | None = adjustable(
        None, "Sentence pairs with similarity scores, for eval_sts_spearman."
    )

    def check(self) -> None:
        super().check()
        check_files(self, "sts_file")
