"""Text classification: one text or a pair, to a class or a number."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import softmax
from tokenizers import Encoding, Tokenizer

from byolkit.core.errors import UserError
from byolkit.jobs.tf.tasks.base import Example, Logits, Prediction, Task, Window
from byolkit.metrics.classification import classification_metrics
from byolkit.metrics.correlation import pearson, spearman
from byolkit.readers import python_reference
from byolkit.readers.columns import ID, LABEL, PAIR, TEXT, as_number, parse_number
from byolkit.readers.labels import unguarded, unify_labels
from byolkit.readers.sources import Source
from byolkit.readers.tables import sample_rows


def demo_examples() -> list[Example]:
    """Which of the Python reference's four longest topics is a sentence from?"""
    topics = sorted(python_reference.reference_paragraphs().items(), key=lambda item: -len(item[1]))
    return [
        Example(topic, (sentence, None), topic)
        for topic, paragraphs in topics[:4]
        for paragraph in paragraphs
        for sentence in python_reference.split_sentences(paragraph)
    ]


class TextClassification(Task):
    leading_metric = "accuracy"

    def read(self, source: Source, *, needs_labels: bool = True) -> Iterable[Example]:
        options = self.options
        texts = TEXT.named(options.text_column), PAIR.named(options.pair_column)
        label = replace(LABEL.named(options.label_column), required=needs_labels)
        if not (
            needs_labels
            or all(sample_rows(f, (*texts, label), by_position=True) for f in source.files)
        ):
            label = label.named(None)  # a file to predict need not have the flag's column
        rows = list(source.rows((*texts, label, ID), by_position=True))
        is_single = all(row.values[0] == row.values[1] for row in rows)  # `question` fits both
        for place, (text, pair, own, name) in rows:
            if own and not (text or pair) and needs_labels:
                raise UserError(f"{place}: a label without a text. Mend or remove the row.")
            if text or pair or not needs_labels:
                own = self._named(unguarded(own), place) if own and (text or pair) else None
                yield Example(place, (text, None if is_single else pair), own, name)

    def learn_labels(self, parts: Sequence[list[Example]], known: Sequence[str]) -> None:
        options, examples = self.options, parts[0]
        numbers = [None if re.match(r"0\d", e.label) else as_number(e.label) for e in examples]
        has_fractions = None not in numbers and any(n % 1 for n in numbers if n)  # 003.1 is a code
        guess = len(known) == 1 if known and not options.do_train else has_fractions
        if guess if options.regression is None else options.regression:
            self.labels = list(known) if len(known) == 1 else ["score"]
            self.is_regression, self.leading_metric = True, "spearman"
            return
        labelled = [example for part in parts for example in part if example.label]
        cells = [(example.place, example.label) for example in labelled]
        classes = unify_labels(cells, exact=options.exact_labels, known=known)
        for example, name in zip(labelled, classes, strict=True):
            example.label = name
        found = {example.label for example in examples}
        # Fewer numbers than the model has classes are another task's.
        is_new = options.do_train and len(found) < len(known) and not found <= set(known)
        self._choose_labels(found, known if len(known) > 1 and not is_new else ())
        are_too_many = len(self.labels) > max(20, len(examples) / 2) and self.labels != list(known)
        if len(self.labels) < 2 or are_too_many:
            raise UserError(
                f"{len(examples):,} examples have {len(self.labels):,} different labels, such as "
                f"{self.labels[0][:40]!r}. Check --label_column, or give --regression for numbers."
            )

    def windows(self, example: Example, tokenizer: Tokenizer) -> list[Window]:
        """Each window of a long text learns the text's label.

        In a pair, each part of either text stands beside the other's opening.
        """
        tokenizer.enable_truncation(self.options.max_seq_length)
        first = tokenizer.encode(*example.inputs)
        rest = [] if self.options.cut_texts else first.overflowing
        rest = [own for own in rest if _openings(own) & _openings(first)]
        label, weight = self._number(example) if example.label else 0.0, float(bool(example.label))
        return [Window(own.ids, own.type_ids, [label], [weight]) for own in (first, *rest)]

    def predict(self, example: Example, windows: list[Window], logits: list[Logits]) -> Prediction:
        named = {} if example.id is None else {"id": example.id}
        if not any(example.inputs):
            return named | {"label": None, "score": None}
        mean = np.mean(logits, axis=0)[0]
        if self.is_regression:
            return named | {"score": float(mean[0])}
        scores = dict(zip(self.labels, softmax(mean).tolist(), strict=True))
        label = self.labels[mean.argmax()]
        return named | {"label": label, "score": scores[label], "scores": scores}

    def metrics(self, examples: list[Example], predictions: list[Prediction]) -> dict[str, float]:
        true = [self._number(example) for example in examples if example.label]
        made = [own for example, own in zip(examples, predictions, strict=True) if example.label]
        if self.is_regression:
            scores = [prediction["score"] for prediction in made]
            return {"pearson": pearson(scores, true), "spearman": spearman(scores, true)}
        names = [self.labels[int(number)] for number in true]
        return classification_metrics([own["label"] for own in made], names, self.labels)

    def _number(self, example: Example) -> float:
        convert = parse_number if self.is_regression else self.label_number
        return convert(example.label, example.place)


def _openings(window: Encoding) -> set[tuple[int, tuple[int, int] | None]]:
    """For the text and its pair, where the window begins in it; None if there is no such text."""
    firsts = dict(zip(window.sequence_ids[::-1], window.offsets[::-1], strict=True))
    return {(side, firsts.get(side)) for side in (0, 1)}
