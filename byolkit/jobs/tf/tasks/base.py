"""What the three tasks have in common."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from byolkit.core.console import listing
from byolkit.core.errors import UserError, suggestion
from byolkit.jobs.tf.options import LabelledDataOptions
from byolkit.readers.columns import as_number
from byolkit.readers.sources import Source

Label = TypeVar("Label")
Logits = NDArray[np.floating]  # of one window: (choices, classes)

# A model counts as constant if it departs from its usual answer less than this often, as a
# fraction of the cases in which it should.
NEGLIGIBLE = 0.05


@dataclass
class Example(Generic[Label]):
    place: str  # the file and the line, for messages
    inputs: tuple[str, ...]  # one or two texts, or words; all empty in a blank row to predict
    label: Label | None
    id: object = None


@dataclass
class Window:
    """One sequence for the model. A long example has several.

    The model makes one *choice* for a text, one for each token in tagging, and two for a
    question: its answer's start and end.
    """

    ids: list[int]
    type_ids: list[int]
    labels: list[float]  # for each choice, the class's number, or the value to regress on
    weights: list[float]  # for each choice, 1 if it has a label and else 0
    words: Sequence[int | None] = ()  # in tagging, the word that each token begins
    offsets: Sequence[tuple[int, int] | None] = ()  # for answers, each token's span in the context


class Prediction(TypedDict, total=False):
    """A line of predictions.jsonl. Each task fills some of the keys."""

    id: object
    label: str | None
    score: float | None
    scores: dict[str, float] | list[float]  # of each class, or of each word's tag
    tokens: list[str]
    labels: list[str]
    answer: str
    start: int | None


class Task(ABC, Generic[Label]):
    """Call `read` and then `learn_labels`, before anything else."""

    is_regression = False
    leading_metric = "f1"  # the one that `best/` follows

    def __init__(self, options: LabelledDataOptions) -> None:
        self.options = options
        self.labels: list[str] = []  # the names of the model's outputs

    @abstractmethod
    def read(self, source: Source, *, needs_labels: bool = True) -> Iterable[Example[Label]]:
        """The examples. Unless it `needs_labels`, a blank row is one too, to keep its place."""

    @abstractmethod
    def learn_labels(self, parts: Sequence[list[Example[Label]]], known: Sequence[str]) -> None:
        """Set `labels` from the first part. A fine-tuned model's `known` ones stay if they fit."""

    @abstractmethod
    def windows(self, example: Example[Label], tokenizer: Tokenizer) -> list[Window]:
        """The example as sequences of at most `--max_seq_length` tokens."""

    @abstractmethod
    def predict(
        self, example: Example[Label], windows: list[Window], logits: list[Logits]
    ) -> Prediction:
        """The example's prediction, from the logits of each of its windows."""

    @abstractmethod
    def metrics(
        self, examples: list[Example[Label]], predictions: list[Prediction]
    ) -> dict[str, float]:
        """Every example has a label, unless it is blank."""

    @abstractmethod
    def constant_answer(
        self, examples: list[Example[Label]], predictions: list[Prediction]
    ) -> str | None:
        """What the model says of nearly all these examples, whatever their labels. Else None."""

    def label_number(self, label: str, place: str) -> int:
        number = _find(label, self.labels)
        if number is None:
            hint = suggestion(label, self.labels) or f" It has {listing(self.labels)}."
            raise UserError(f"{place}: the model has no label {label!r}.{hint}")
        return number

    def _named(self, label: str, place: str) -> str:
        """The label under its name from `--label_names`, which are those of 0, 1, 2 and so on."""
        names = self.options.label_names
        index = _as_index(label)
        if not names or index is None:
            return label
        if index >= len(names):
            raise UserError(f"{place}: --label_names has no name for {label}. Give one for each.")
        return names[index]

    def _choose_labels(self, found: set[str], known: Sequence[str]) -> None:
        are_known = all(_find(label, known) is not None for label in found)
        if known and (are_known or not self.options.do_train):
            self.labels = list(known)
        elif None in map(as_number, found):
            self.labels = sorted(found)
        else:
            self.labels = sorted(found, key=lambda label: (as_number(label), label))


def constant_class(predicted: Sequence[object], true: Sequence[object]) -> str | None:
    """The class, in quotes, that is predicted so often that the others are as good as ignored."""
    [(usual, count)] = Counter(predicted).most_common(1)
    should_differ = sum(label != usual for label in true)
    return repr(usual) if len(predicted) - count <= NEGLIGIBLE * should_differ else None


def _find(label: str, labels: Sequence[str]) -> int | None:
    """A whole number may stand for a fine-tuned model's named class of that index."""
    if label in labels:
        return labels.index(label)
    index = _as_index(label)
    return index if index in range(len(labels)) and as_number(labels[0]) is None else None


def _as_index(label: str) -> int | None:
    number = as_number(label)
    return int(number) if number is not None and number >= 0 and number.is_integer() else None
