"""Where the texts are."""

from dataclasses import dataclass

from byolkit.base.errors import UserError
from byolkit.options.data_groups import CacheOptions, DatasetOptions
from byolkit.options.fields import option


@dataclass
class TextDataOptions(DatasetOptions, CacheOptions):
    """Texts."""

    train_file: str | None = option(
        None, "A file, folder or glob: txt, jsonl, json, csv, tsv or parquet.", may_change=True
    )
    eval_file: str | None = option(
        None, "The same for evaluation. Default: hold out 2,000 examples at most.", may_change=True
    )
    text_column: str | None = option(
        None, "The texts' column, by name or by number from 1. Default: text.", may_change=True
    )
    pair_column: str | None = option(
        None, "A column with each text's second view, such as a paraphrase.", may_change=True
    )
    streaming: bool = option(False, "Read as you train, without a cache. Needs --max_steps.")
    max_seq_length: int = option(
        128, "Tokens in an example. Longer texts are split, longer pairs cut.", at_least=3
    )

    @property
    def has_data(self) -> bool:
        return bool(self.train_file or self.dataset_name or self.eval_file)

    def check(self) -> None:
        super().check()
        self._check_sources("train_file", "eval_file")
        if self.streaming and not self.has_data:
            raise UserError("--streaming needs --dataset_name or --train_file.")
        if self.streaming and self.do_train and not getattr(self, "max_steps", None):
            raise UserError("a stream has no length, so --streaming needs --max_steps.")
