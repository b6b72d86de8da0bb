"""What the three tasks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from byolkit.core.errors import UserError, suggestion
from byolkit.jobs.tf.options import LabelledDataOptions
from byolkit.readers.columns import as_number
from byolkit.readers.sources import Source

Logits = NDArray[np.floating[Any]]
Prediction = dict[str, Any]


@dataclass
class Example:
    place: str
    inputs: Any  # texts or words; none of them, in a blank row to predict
    label: Any  # None if there is none
    id: Any = None


@dataclass
class Window:
    """One sequence for the model. A long example has several."""

    ids: list[int]
    type_ids: list[int]
    labels: list[float]  # for each choice
    weights: list[float]  # 1 where the choice has a label
    spans: list[Any] = field(default_factory=list)  # what each token stands for, if that matters


class Task(ABC):
    is_regression = False
    leading_metric = "f1"

    def __init__(self, options: LabelledDataOptions) -> None:
        self.options = options
        self.labels: list[str] = []

    @abstractmethod
    def read(self, source: Source, *, needs_labels: bool = True) -> Iterable[Example]: ...

    @abstractmethod
    def learn_labels(self, parts: Sequence[list[Example]], known: Sequence[str]) -> None:
        """Set `labels`, from the first part: a fine-tuned model's `known` ones if they cover it."""

    @abstractmethod
    def windows(self, example: Example, tokenizer: Tokenizer) -> list[Window]: ...

    @abstractmethod
    def predict(self, example: Example, windows: list[Window], logits: list[Logits]) -> Prediction:
        """`logits` are (choices, classes) for each window."""

    @abstractmethod
    def metrics(self, examples: list[Example], predictions: list[Prediction]) -> dict[str, float]:
        """Every example has a label, unless it is blank."""

    def _named(self, label: str, place: str) -> str:
        """`--label_names` are the names of 0, 1, 2 and so on."""
        names, index = self.options.label_names, _as_index(label)
        if names and index is not None and index >= len(names):
            raise UserError(f"{place}: --label_names has no name for {label}. Give one for each.")
        return names[index] if names and index is not None else label

    def _choose_labels(self, found: set[str], known: Sequence[str]) -> None:
        if known and (not self.options.do_train or None not in (_find(n, known) for n in found)):
            self.labels = list(known)
        else:
            are_numbers = None not in map(as_number, found)
            self.labels = sorted(found, key=lambda label: (are_numbers and as_number(label), label))

    def label_number(self, label: str, place: str) -> int:
        if (number := _find(label, self.labels)) is None:
            hint = suggestion(label, self.labels) or f" It has {', '.join(self.labels[:10])}."
            raise UserError(f"{place}: the model has no label {label!r}.{hint}")
        return number


def _find(label: str, labels: Sequence[str]) -> int | None:
    """A whole number may stand for a fine-tuned model's named class of that index."""
    if label in labels:
        return labels.index(label)
    index = _as_index(label)
    return index if index in range(len(labels)) and as_number(labels[0]) is None else None


def _as_index(label: str) -> int | None:
    number = as_number(label)
    return int(number) if number is not None and number >= 0 and number.is_integer() else None
