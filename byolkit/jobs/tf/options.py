"""Where the labelled examples are."""

from dataclasses import dataclass
from typing import Literal

from byolkit.core.errors import UserError
from byolkit.core.options.data_groups import DatasetOptions
from byolkit.core.options.fields import adjustable, option


@dataclass(frozen=True)
class LabelledDataOptions(DatasetOptions):
    """Labelled examples."""

    task: Literal["text-classification", "token-classification", "question-answering"] = option(
        None, "What to learn. Default: tokens for a .conll file, and else texts."
    )
    train_file: str | None = adjustable(None, "A table, a CoNLL file or SQuAD's JSON.")
    eval_file: str | None = adjustable(None, "The same for evaluation. Default: hold some out.")
    predict_file: str | None = adjustable(
        None, "Write predictions.jsonl for it at the end, and score it if it has labels."
    )
    text_column: str | None = adjustable(
        None, "The text, words or question, by name or number. Default: the one that fits."
    )
    pair_column: str | None = adjustable(None, "The second text or the context.")
    label_column: str | None = adjustable(None, "The label, tags or answers.")
    label_names: tuple[str, ...] = option(
        (), "What the labels 0, 1, 2 and so on stand for.", verbatim=True
    )
    exact_labels: bool = adjustable(
        False, "Take labels as written: keep US beside us, and a,b as one class."
    )
    regression: bool | None = option(None, "Default: if the labels have fractions.")
    max_seq_length: int = option(None, "Tokens in a sequence.", at_least=16)
    cut_texts: bool = option(None, "Read only the first sequence of a long text to classify.")
    doc_stride: int = option(
        128, "Tokens that a context's windows share; half at most.", at_least=0
    )
    max_answer_length: int = adjustable(30, "In tokens.", at_least=1)

    sources = "train_file", "eval_file", "predict_file"

    def check(self) -> None:
        super().check()
        if not self.has_data and self.task not in (None, "text-classification"):
            raise UserError(f"the demo classifies texts, so --task {self.task} needs --train_file.")
