"""Text classification: from one text or a pair to a class or a number."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import softmax
from tokenizers import Encoding, Tokenizer

from byolkit.core.console import listing
from byolkit.core.errors import UserError
from byolkit.jobs.tf.tasks.base import Example, Logits, Prediction, Task, Window, constant_class
from byolkit.metrics.classification import classification_metrics
from byolkit.metrics.correlation import pearson, spearman
from byolkit.readers import python_reference
from byolkit.readers.classes import NO_CLASS, refuse_slips, unify_labels
from byolkit.readers.columns import ID, LABEL, PAIR, TEXT, as_number, parse_number
from byolkit.readers.labels import text_column_in, unguarded
from byolkit.readers.sources import Source
from byolkit.readers.tables import Row, read_rows, sample_rows

_DEMO_TOPICS = 4
_CLASSES_OF_A_TINY_SET = 20  # beyond these, one class for every other row means a wrong column
_FLAT = 0.01  # a regression is constant if it spreads less than this fraction of its labels' spread


def demo_examples() -> list[Example[str]]:
    """Which of the Python reference's longest topics is a sentence from?"""
    topics = sorted(python_reference.reference_paragraphs().items(), key=lambda item: -len(item[1]))
    return [
        Example(topic, (sentence,), topic)
        for topic, paragraphs in topics[:_DEMO_TOPICS]
        for paragraph in paragraphs
        for sentence in python_reference.split_sentences(paragraph)
    ]


class TextClassification(Task[str]):
    leading_metric = "accuracy"

    def read(self, source: Source, *, needs_labels: bool = True) -> Iterable[Example[str]]:
        rows = list(self._rows(source, needs_labels))
        # A column named `question` is found both as the text and as its pair.
        is_single = all(row.values[0] == row.values[1] for row in rows)
        for place, (text, pair, label, row_id) in rows:
            inputs = (text,) if is_single or pair is None else (text, pair)
            if text or pair:
                name = (
                    self._named(unguarded(label), place) if label not in (None, "", "[]") else None
                )
                yield Example(place, inputs, name, row_id)
            elif not needs_labels:
                yield Example(place, inputs, None, row_id)
            elif label:
                raise UserError(f"{place}: a label without a text. Mend or remove the row.")

    def _rows(self, source: Source, needs_labels: bool) -> Iterator[Row]:
        options = self.options
        text = TEXT.named(options.text_column)
        pair = PAIR.named(options.pair_column)
        label = replace(LABEL.named(options.label_column), required=needs_labels)
        if not source.files:
            yield from source.rows((text, pair, label, ID))
        for file in source.files:
            columns = text, pair, label
            if needs_labels:  # the flag may name the columns of the file to predict
                has_corpus = bool(options.predict_file)
                columns = text_column_in(file, text, label, has_corpus=has_corpus), pair, label
            elif not sample_rows(file, columns, by_position=True):
                columns = text, pair, label.named(None)  # it need not have the labels' column
            yield from read_rows([file], (*columns, ID), by_position=True)

    def learn_labels(self, parts: Sequence[list[Example[str]]], known: Sequence[str]) -> None:
        """It also unifies the examples' labels. One such as `?` or `(none)` becomes None."""
        options = self.options
        examples = parts[0]
        if self._is_regression(examples, known):
            self.labels = list(known) if len(known) == 1 else ["score"]
            self.is_regression = True
            self.leading_metric = "spearman"
            return

        labelled = [example for part in parts for example in part]
        # An unknown label outside the training data is refused later, as one that the model lacks.
        classes = unify_labels(
            _cells(labelled), exact=options.exact_labels, known=known, checks_slips=False
        )
        for example, name in zip(labelled, classes, strict=True):
            example.label = None if name in ("", NO_CLASS) else name
        if options.do_train and not options.exact_labels:
            refuse_slips(_cells(examples), known, [example.inputs[0] for example in examples])

        found = {example.label for example in examples if example.label}
        # Fewer numbers than the model has classes are another task's.
        is_new = options.do_train and len(found) < len(known) and not found <= set(known)
        self._choose_labels(found, known if len(known) > 1 and not is_new else ())
        most = max(_CLASSES_OF_A_TINY_SET, len(examples) / 2)
        if len(self.labels) < 2 or (len(self.labels) > most and self.labels != list(known)):
            raise UserError(
                f"{len(examples):,} examples have {len(self.labels):,} different labels "
                f"({listing(self.labels, 3)}). Check --label_column, or give --regression for "
                "numbers."
            )

    def _is_regression(self, examples: list[Example[str]], known: Sequence[str]) -> bool:
        if self.options.regression is not None:
            return self.options.regression
        if known and not self.options.do_train:
            return len(known) == 1
        labels = [example.label or "" for example in examples]
        numbers = [as_number(label) for label in labels]
        has_codes = any(re.match(r"0\d", label) for label in labels)  # such as 003.1
        return None not in numbers and not has_codes and any(n % 1 for n in numbers if n)

    def windows(self, example: Example[str], tokenizer: Tokenizer) -> list[Window]:
        """Each window of a long text learns the text's label.

        In a pair, each part of either text is paired with the beginning of the other.
        """
        tokenizer.enable_truncation(self.options.max_seq_length)
        text, *pair = example.inputs
        first = tokenizer.encode(text, pair[0] if pair else None)
        encodings = [first]
        if not self.options.cut_texts:
            encodings += [more for more in first.overflowing if _starts(more) & _starts(first)]
        label = self._number(example) if example.label else 0.0
        weight = 1.0 if example.label else 0.0
        return [
            Window(encoding.ids, encoding.type_ids, [label], [weight]) for encoding in encodings
        ]

    def predict(
        self, example: Example[str], windows: list[Window], logits: list[Logits]
    ) -> Prediction:
        """From the mean logits of the windows."""
        prediction: Prediction = {} if example.id is None else {"id": example.id}
        if not any(example.inputs):
            return {**prediction, "label": None, "score": None}
        mean = np.mean(logits, axis=0)[0]
        if self.is_regression:
            return {**prediction, "score": float(mean[0])}
        scores = dict(zip(self.labels, softmax(mean).tolist(), strict=True))
        label = self.labels[mean.argmax()]
        return {**prediction, "label": label, "score": scores[label], "scores": scores}

    def metrics(
        self, examples: list[Example[str]], predictions: list[Prediction]
    ) -> dict[str, float]:
        if self.is_regression:
            scores, true = self._scores(examples, predictions)
            return {"pearson": pearson(scores, true), "spearman": spearman(scores, true)}
        return classification_metrics(*self._classes(examples, predictions), self.labels)

    def constant_answer(
        self, examples: list[Example[str]], predictions: list[Prediction]
    ) -> str | None:
        if not self.is_regression:
            return constant_class(*self._classes(examples, predictions))
        scores, true = self._scores(examples, predictions)
        return f"about {np.mean(scores):.3g}" if np.std(scores) <= _FLAT * np.std(true) else None

    def _scores(
        self, examples: list[Example[str]], predictions: list[Prediction]
    ) -> tuple[list[float], list[float]]:
        """The predicted and the true numbers of the labelled examples."""
        pairs = [pair for pair in zip(examples, predictions, strict=True) if pair[0].label]
        scores = [prediction["score"] or 0.0 for _, prediction in pairs]
        return scores, [self._number(example) for example, _ in pairs]

    def _classes(
        self, examples: list[Example[str]], predictions: list[Prediction]
    ) -> tuple[list[str], list[str]]:
        """The predicted and the true classes of the labelled examples."""
        pairs = [pair for pair in zip(examples, predictions, strict=True) if pair[0].label]
        classes = [prediction["label"] or "" for _, prediction in pairs]
        return classes, [self.labels[int(self._number(example))] for example, _ in pairs]

    def _number(self, example: Example[str]) -> float:
        convert = parse_number if self.is_regression else self.label_number
        return convert(example.label or "", example.place)


def _cells(examples: list[Example[str]]) -> list[tuple[str, str]]:
    return [(example.place, example.label or "") for example in examples]


def _starts(window: Encoding) -> set[tuple[int, tuple[int, int] | None]]:
    """For the text and its pair, where the window begins in it; None if there is no such text."""
    first_offsets = dict(zip(window.sequence_ids[::-1], window.offsets[::-1], strict=True))
    return {(side, first_offsets.get(side)) for side in (0, 1)}
