"""What the three tasks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from byolkit.base.errors import UserError, suggestion
from byolkit.readers.columns import as_number
from byolkit.readers.sources import Source
from byolkit.tf.settings import TaskSettings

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


class Task(ABC):
    def __init__(self, options: TaskSettings, tokenizer: Tokenizer) -> None:
        self.options, self.tokenizer = options, tokenizer
        self.labels: list[str] = []
        self.names: Sequence[str] = getattr(options, "label_names", ())

    @property
    def is_regression(self) -> bool:
        return False

    @property
    def leading_metric(self) -> str:
        return "f1"

    @abstractmethod
    def read(self, source: Source, *, needs_labels: bool = True) -> Iterable[Example]: ...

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

    def _named(self, label: str, place: str) -> str:
        """`--label_names` are the names of 0, 1, 2 and so on."""
        if not (self.names and label.isdecimal()):
            return label
        if int(label) >= len(self.names):
            raise UserError(f"{place}: --label_names has no name for {label}. Give one for each.")
        return self.names[int(label)]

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
