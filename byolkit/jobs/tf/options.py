"""Where the labelled examples are, and how they are read."""

from dataclasses import dataclass
from typing import Literal

from byolkit.core.errors import UserError
from byolkit.core.options.data_groups import DatasetOptions
from byolkit.core.options.fields import adjustable, option
from byolkit.readers.options import TextColumnOptions


@dataclass(frozen=True)
class LabelledDataOptions(DatasetOptions, TextColumnOptions):
    """Labelled examples."""

    task: Literal["text-classification", "token-classification", "question-answering"] = option(
        None, "What to learn. Default: tokens for a .conll file, and otherwise texts."
    )
    train_file: str | None = adjustable(
        None, "The training examples: a table, a CoNLL file or SQuAD's JSON."
    )
    eval_file: str | None = adjustable(
        None, "The examples to evaluate on. Default: a twentieth of the training examples."
    )
    predict_file: str | None = adjustable(
        None, "Write predictions.jsonl for this file at the end, and score it if it has labels."
    )
    pair_column: str | None = adjustable(
        None, "The column with the second text of a pair, or with a question's context."
    )
    label_column: str | None = adjustable(None, "The column with the label, tags or answers.")
    label_names: tuple[str, ...] = option(
        (), "The names of the classes that the labels 0, 1, 2 and so on stand for.", verbatim=True
    )
    exact_labels: bool = adjustable(
        False, "Take labels as they are written: keep US beside us, and a,b as one class."
    )
    regression: bool | None = option(
        None, "Predict a number instead of a class. Default: true if the labels have fractions."
    )
    max_seq_length: int = option(
        None, "The most tokens in a sequence. A longer example is split into windows.", at_least=16
    )
    cut_texts: bool = option(
        None, "Classify a long text by its first window alone. Default: use all windows."
    )
    doc_stride: int = option(
        128, "The tokens by which a context's windows overlap, half a window at most.", at_least=0
    )
    max_answer_length: int = adjustable(30, "The most tokens in a predicted answer.", at_least=1)

    sources = "train_file", "eval_file", "predict_file"

    def check(self) -> None:
        super().check()
        if not self.has_data and self.task not in (None, "text-classification"):
            raise UserError(f"the demo classifies texts, so --task {self.task} needs --train_file.")
        if self.task == "token-classification" and len(self.text_column) > 1:
            raise UserError("--text_column: tagged words cannot be joined. Name one column.")
