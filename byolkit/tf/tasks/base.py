"""What the three tasks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from byolkit.errors import UserError, suggestion
from byolkit.readers.columns import Column, as_number
from byolkit.readers.hub import split_rows
from byolkit.readers.tables import Row, read_rows

Logits = NDArray[np.float32]
Prediction = dict[str, Any]


@dataclass
class Example:
    place: str
    inputs: Any
    label: Any  # None if there is none
    is_blank: bool = False  # a row to predict that has no input
    id: str | None = None


@dataclass
class Window:
    """One sequence for the model. A long example has several."""

    ids: list[int]
    type_ids: list[int]
    labels: list[float]  # for each choice
    weights: list[float]  # 1 where the choice has a label
    spans: list[Any] = field(default_factory=list)  # what each token stands for, if that matters


@dataclass
class Source:
    """Files, or a split of a Hugging Face dataset."""

    name: str
    files: Sequence[Path] = ()
    split: Any = None
    needs_labels: bool = True

    def rows(self, columns: Sequence[Column], *, by_position: bool = False) -> Iterator[Row]:
        if self.split is None:
            return read_rows(self.files, columns, by_position=by_position)
        return split_rows(self.split, self.name, columns, class_names=True)


class Task(ABC):
    def __init__(self, options: Any, tokenizer: Tokenizer) -> None:
        self.options, self.tokenizer = options, tokenizer
        self.labels: list[str] = []

    @property
    def is_regression(self) -> bool:
        return False

    @property
    def leading_metric(self) -> str:
        return "f1"

    @abstractmethod
    def read(self, source: Source) -> Iterable[Example]: ...

    @abstractmethod
    def learn_labels(self, examples: Sequence[Example], known: Sequence[str]) -> None:
        """Set `labels`: a fine-tuned model's `known` ones if they cover the examples."""

    @abstractmethod
    def windows(self, example: Example) -> list[Window]: ...

    @abstractmethod
    def predict(
        self, example: Example, windows: Sequence[Window], logits: Sequence[Logits]
    ) -> Prediction: ...

    @abstractmethod
    def metrics(
        self, examples: Sequence[Example], predictions: Sequence[Prediction]
    ) -> dict[str, float]: ...

    def _choose_labels(self, found: set[str], known: Sequence[str]) -> None:
        by_number = all(label.isdecimal() and int(label) < len(known) for label in found)
        if known and (found <= set(known) or by_number or not self.options.do_train):
            self.labels = list(known)
        else:
            are_numbers = all(as_number(label) is not None for label in found)
            self.labels = sorted(found, key=float) if are_numbers else sorted(found)

    def label_number(self, label: str, place: str) -> int:
        """A whole number may stand for a fine-tuned model's class of that index."""
        if label in self.labels:
            return self.labels.index(label)
        if (
            label.isdecimal()
            and int(label) < len(self.labels)
            and as_number(self.labels[0]) is None
        ):
            return int(label)
        hint = suggestion(label, self.labels) or f" It has {', '.join(self.labels[:10])}."
        raise UserError(f"{place}: the model has no label {label!r}.{hint}")


def softmax(logits: Logits) -> NDArray[np.float64]:
    exponentials = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)
