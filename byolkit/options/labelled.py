"""Where the labelled examples are."""

from dataclasses import dataclass
from typing import Literal

from byolkit.base.errors import UserError
from byolkit.options.data_groups import DatasetOptions
from byolkit.options.fields import option


@dataclass(frozen=True)
class LabelledDataOptions(DatasetOptions):
    """Labelled examples."""

    task: Literal["text-classification", "token-classification", "question-answering"] = option(
        None, "What to learn. Default: tokens for a .conll file, and else texts."
    )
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
        "The text, words or question, by name or number. Default: the one that fits.",
        may_change=True,
    )
    pair_column: str | None = option(None, "The second text or the context.", may_change=True)
    label_column: str | None = option(None, "The label, tags or answers.", may_change=True)
    label_names: tuple[str, ...] = option((), "What the labels 0, 1, 2 and so on stand for.")
    exact_labels: bool = option(
        False, "Take labels as written: keep US beside us, and a,b as one class.", may_change=True
    )
    regression: bool | None = option(None, "Default: if the labels have fractions.")
    max_seq_length: int = option(None, "Tokens in a sequence.", at_least=16)
    cut_texts: bool = option(None, "Read only the first sequence of a long text to classify.")
    doc_stride: int = option(
        128, "Tokens that a context's windows share; half at most.", at_least=0
    )
    max_answer_length: int = option(30, "In tokens.", at_least=1, may_change=True)

    @property
    def has_data(self) -> bool:
        return bool(self.train_file or self.dataset_name or self.eval_file or self.predict_file)

    def check(self) -> None:
        super().check()
        self._check_sources("train_file", "eval_file")
        self._check_sources("train_file", "predict_file")
        if not self.has_data and self.task not in (None, "text-classification"):
            raise UserError(f"the demo classifies texts, so --task {self.task} needs --train_file.")
