"""Where the labelled examples are."""

from dataclasses import dataclass

from byolkit.options.data_groups import DatasetOptions
from byolkit.options.fields import option


@dataclass
class LabelledDataOptions(DatasetOptions):
    """Labelled examples."""

    train_file: str | None = option(None, "A table, a CoNLL file or SQuAD's JSON.", may_change=True)
    eval_file: str | None = option(
        None, "The same for evaluation. Default: hold some out.", may_change=True
    )
    predict_file: str | None = option(
        None,
        "Write predictions.jsonl for it at the end, and score it if it has labels.",
        may_change=True,
    )
    text_column: str | None = option(
        None,
        "The text, words or question, by name or number. Default: a usual name.",
        may_change=True,
    )
    pair_column: str | None = option(None, "The second text or the context.", may_change=True)
    label_column: str | None = option(None, "The label, tags or answers.", may_change=True)
    label_names: tuple[str, ...] = option((), "What the labels 0, 1, 2 and so on stand for.")

    @property
    def has_data(self) -> bool:
        return bool(self.train_file or self.dataset_name or self.eval_file or self.predict_file)

    def check(self) -> None:
        super().check()
        self._check_sources("train_file", "eval_file")
        self._check_sources("train_file", "predict_file")
