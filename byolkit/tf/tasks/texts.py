"""Text classification: one text or a pair, to a class or a number."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from byolkit.base.errors import UserError
from byolkit.base.lines import read_lines
from byolkit.base.paths import data_suffix
from byolkit.data import python_reference
from byolkit.metrics.classification import classification_metrics
from byolkit.metrics.correlation import pearson, spearman
from byolkit.readers.columns import Column, as_number, parse_number
from byolkit.readers.delimited import first_few
from byolkit.readers.labels import ID, LABEL_NAMES, TEXT_NAMES, class_name, warn_of_lookalikes
from byolkit.readers.sources import Source
from byolkit.readers.tables import Row, sample_rows
from byolkit.tf.tasks.base import Example, Logits, Prediction, Task, Window, softmax

_PAIRS = (
    "sentence2",
    "#2 String",
    "hypothesis",
    "question2",
    "text2",
    "text_b",
    "text_pair",
    "question",
)
_REGRESSION = ["score"]


def demo_examples() -> list[Example]:
    """Which of the Python reference's four longest topics is a sentence from?"""
    topics = sorted(python_reference.reference_paragraphs().items(), key=lambda item: -len(item[1]))
    return [
        Example(topic, (sentence, None), topic)
        for topic, paragraphs in topics[:4]
        for paragraph in paragraphs
        for sentence in python_reference.split_sentences(paragraph)
    ]


def _has_tabs(path: Path) -> bool:
    lines = [line for _, line in first_few(read_lines(path)) if line.strip()]
    return sum("\t" in line for line in lines) > len(lines) / 2


class TextClassification(Task):
    @property
    def is_regression(self) -> bool:
        return len(self.labels) == 1

    @property
    def leading_metric(self) -> str:
        return "spearman" if self.is_regression else "accuracy"

    def read(self, source: Source, *, needs_labels: bool = True) -> Iterable[Example]:
        for place, (text, pair, label, name) in self._rows(source, needs_labels):
            label = self._named(class_name(label or ""), place)
            if label and not (text or pair) and needs_labels:
                raise UserError(f"{place}: a label without a text. Mend or remove the row.")
            if text or pair or not needs_labels:
                is_blank = not (text or pair)
                yield Example(
                    place, (text, pair), None if is_blank else label or None, is_blank, name
                )

    def _rows(self, source: Source, needs_labels: bool) -> Iterable[Row]:
        options = self.options
        text = Column(TEXT_NAMES, "--text_column", options.text_column)
        pair = Column(_PAIRS, "--pair_column", options.pair_column, required=False)
        label = Column(LABEL_NAMES, "--label_column", options.label_column, required=False)
        needed_pair, needed_label = (replace(column, required=True) for column in (pair, label))
        layouts = [
            ((text, pair, needed_label), False),
            ((text, needed_pair, needed_label), True),  # without a header, as STS-B is
            ((text, pair, needed_label), True),
            ((text, pair, replace(label, given=None)), False),  # nothing but texts to predict
        ]
        columns, by_position = layouts[0]
        if source.files:
            path = source.files[0]
            has_header = any(
                sample_rows(path, (c,), by_position=False) for c in (text, needed_label)
            )
            is_table = data_suffix(path) in (".csv", ".tsv", ".tab")
            # Without a header or tabs, the commas in a file to predict are its texts' own.
            is_plain = not (
                needs_labels or is_table or data_suffix(path) == ".parquet" or _has_tabs(path)
            )
            by_name = (has_header and is_table) or is_plain
            usable = [layout for layout in layouts if not (by_name and layout[1])]
            found = (
                layout for layout in usable if sample_rows(path, layout[0], by_position=layout[1])
            )
            columns, by_position = next(found, layouts[0])
        rows = list(source.rows([*columns, ID], by_position=by_position))
        if all(row.values[0] == row.values[1] for row in rows):  # `question` is the only text
            return [Row(place, (values[0], None, *values[2:])) for place, values in rows]
        return rows

    def learn_labels(self, examples: Sequence[Example], known: Sequence[str]) -> None:
        found = {example.label for example in examples}
        warn_of_lookalikes(filter(None, found))
        numbers = [as_number(label) for label in found]
        regression = self.options.regression
        if regression is None:
            has_fractions = None not in numbers and any(number % 1 for number in numbers if number)
            regression = len(known) == 1 if known and not self.options.do_train else has_fractions
        if regression:
            self.labels = list(known) if len(known) == 1 else _REGRESSION
            return
        # Fewer numbers than the model has classes are another task's.
        is_new = self.options.do_train and len(found) < len(known) and not found <= set(known)
        self._choose_labels(found, known if len(known) > 1 and not is_new else ())
        if len(self.labels) < 2 or (
            len(self.labels) > max(20, len(examples) / 2) and self.labels != list(known)
        ):
            raise UserError(
                f"{len(examples):,} examples have {len(self.labels):,} different labels, such as "
                f"{self.labels[0][:40]!r}. Check --label_column, or give --regression for numbers."
            )

    def windows(self, example: Example) -> list[Window]:
        self.tokenizer.enable_truncation(self.options.max_seq_length)
        encoding = self.tokenizer.encode(*example.inputs)
        label = 0.0
        if example.label is not None:
            convert = parse_number if self.is_regression else self.label_number
            label = convert(example.label, example.place)
        return [
            Window(encoding.ids, encoding.type_ids, [label], [float(example.label is not None)])
        ]

    def predict(
        self, example: Example, windows: Sequence[Window], logits: Sequence[Logits]
    ) -> Prediction:
        named = {} if example.id is None else {"id": example.id}
        if example.is_blank:
            return named | {"label": None, "score": None}
        if self.is_regression:
            return named | {"score": float(logits[0][0, 0])}
        scores = softmax(logits[0][0])
        by_label = dict(zip(self.labels, scores.tolist(), strict=True))
        return named | {
            "label": self.labels[scores.argmax()],
            "score": float(scores.max()),
            "scores": by_label,
        }

    def metrics(
        self, examples: Sequence[Example], predictions: Sequence[Prediction]
    ) -> dict[str, float]:
        pairs = (pair for pair in zip(examples, predictions, strict=True) if not pair[0].is_blank)
        examples, predictions = zip(*pairs, strict=True)
        if self.is_regression:
            scores = [prediction["score"] for prediction in predictions]
            true = [parse_number(example.label, example.place) for example in examples]
            return {"pearson": pearson(scores, true), "spearman": spearman(scores, true)}
        names = [
            self.labels[self.label_number(example.label, example.place)] for example in examples
        ]
        return classification_metrics(
            [prediction["label"] for prediction in predictions], names, self.labels
        )
