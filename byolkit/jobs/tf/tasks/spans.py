"""Extractive question answering, as in SQuAD 1.1 and 2.0, with sliding windows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import softmax
from tokenizers import Tokenizer

from byolkit.core.errors import UserError
from byolkit.core.paths import data_suffix
from byolkit.jobs.tf.tasks.base import Example, Logits, Prediction, Task, Window
from byolkit.metrics.answers import answer_metrics
from byolkit.readers.columns import Column
from byolkit.readers.json_values import read_json_values
from byolkit.readers.sources import Source
from byolkit.readers.tables import JSON_SUFFIXES, Row, read_rows, row_of

_MAX_QUESTION_TOKENS = 64
_QUESTION = Column(("question",), "--text_column")
_CONTEXT = Column(("context", "passage"), "--pair_column", kind="any")  # unstripped, for offsets
_ANSWERS = Column(("answers", "answer"), "--label_column", kind="any", required=False)


class QuestionAnswering(Task):
    """An example's label is a list of (text, start); an empty one means that there is no answer."""

    _may_abstain = False

    def read(self, source: Source, *, needs_labels: bool = True) -> Iterable[Example]:
        for place, (question, context, answers, name) in self._rows(source):
            if not isinstance(context, str):
                raise UserError(f"{place}: the context is not a text. Mend or remove the row.")
            label = None if answers is None else _located(answers, context, place)
            yield Example(place, (question, context), label, name)

    def _rows(self, source: Source) -> Iterator[Row]:
        options = self.options
        texts = _QUESTION.named(options.text_column), _CONTEXT.named(options.pair_column)
        columns = *texts, _ANSWERS.named(options.label_column), Column(("id",), required=False)
        if source.split is not None:
            yield from source.rows(columns)
        for path in source.files:
            if data_suffix(path) not in JSON_SUFFIXES:
                yield from read_rows([path], columns)
                continue
            for line, value in read_json_values(path):
                place = f"{path}, line {line}"
                for number, record in enumerate(_questions(value, place), 1):
                    yield row_of(record, columns, f"{place}, question {record.get('id', number)}")

    def learn_labels(self, parts: Sequence[list[Example]], known: Sequence[str]) -> None:
        """A model that has seen questions without an answer says so in its labels' names."""
        self._may_abstain = "start_or_none" in known or not all(e.label for e in parts[0])
        self.labels = ["start_or_none", "end_or_none"] if self._may_abstain else ["start", "end"]

    def windows(self, example: Example, tokenizer: Tokenizer) -> list[Window]:
        (question, context), length = example.inputs, self.options.max_seq_length
        tokenizer.no_truncation()
        asked = tokenizer.encode(question, add_special_tokens=False)
        kept = min(_MAX_QUESTION_TOKENS, length // 4)
        if len(asked) > kept:
            question = question[: asked.offsets[kept - 1][1]]
        room = length - len(tokenizer.encode(question, ""))
        overlap = min(self.options.doc_stride, room // 2)
        tokenizer.enable_truncation(length, stride=overlap, strategy="only_second")
        first = tokenizer.encode(question, context)
        windows = []
        for encoding in [first, *first.overflowing]:
            sides = zip(encoding.offsets, encoding.sequence_ids, strict=True)
            spans = [span if sequence == 1 else None for span, sequence in sides]
            weight = float(example.label is not None)
            positions = _positions(spans, *example.label[0]) if example.label else [0.0, 0.0]
            windows.append(Window(encoding.ids, encoding.type_ids, positions, [weight] * 2, spans))
        return windows

    def predict(self, example: Example, windows: list[Window], logits: list[Logits]) -> Prediction:
        """The best span of any window; or none, if every window's first token scores higher."""
        context = example.inputs[1]
        best, nothing = (-np.inf, "", None, 0.0), (np.inf, 0.0)
        for window, own in zip(windows, logits, strict=True):
            starts, ends = own[:, : len(window.ids)]
            shares = softmax([starts, ends], axis=1)
            nothing = min(nothing, (starts[0] + ends[0], shares[0, 0] * shares[1, 0]))
            inside = np.array([span is not None for span in window.spans])
            allowed = np.tril(np.triu(np.outer(inside, inside)), self.options.max_answer_length - 1)
            sums = np.where(allowed, starts[:, None] + ends, -np.inf)
            first, last = np.unravel_index(sums.argmax(), sums.shape)
            if sums[first, last] > best[0]:
                start, stop = window.spans[first][0], window.spans[last][1]
                share = shares[0, first] * shares[1, last]
                best = sums[first, last], context[start:stop], start, share
        if self._may_abstain and nothing[0] > best[0]:
            best = nothing[0], "", None, nothing[1]
        return {"id": example.id, "answer": best[1], "start": best[2], "score": float(best[3])}

    def metrics(self, examples: list[Example], predictions: list[Prediction]) -> dict[str, float]:
        true = [[text for text, _ in example.label] for example in examples]
        return answer_metrics([prediction["answer"] for prediction in predictions], true)


def _questions(value: Any, place: str) -> Iterator[dict[str, Any]]:
    """Flat records from SQuAD's articles and paragraphs, or from rows that are flat already."""
    if not isinstance(value, dict):
        raise UserError(f"{place}: not a JSON object. Write SQuAD's layout, or one question a row.")
    for key in ("data", "paragraphs", "qas"):
        if isinstance(value.get(key), list):
            inherited = {"context": value["context"]} if "context" in value else {}
            for item in value[key]:
                yield from (inherited | record for record in _questions(item, place))
            return
    yield value


def _located(answers: Any, context: str, place: str) -> list[tuple[str, int]]:
    """A start that is missing or off, as after a change of line endings, becomes the nearest."""
    try:
        if isinstance(answers, str):
            given = [(answers, 0)]
        elif isinstance(answers, dict):
            given = list(zip(answers["text"], answers["answer_start"], strict=True))
        else:
            given = [(answer["text"], answer.get("answer_start", 0)) for answer in answers]
        wanted = [(text.strip(), int(start)) for text, start in given if text.strip()]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise UserError(
            f"{place}: each answer needs a text and an answer_start. Mend the row."
        ) from None
    located = []
    for text, start in wanted:
        nearby = {context.find(text, start), context.rfind(text, 0, start + len(text))} - {-1}
        if not nearby:
            raise UserError(
                f"{place}: the answer {text[:40]!r} is not in the context. Mend the row."
            )
        located.append((text, min((abs(found - start), found) for found in nearby)[1]))
    return located


def _positions(spans: Sequence[tuple[int, int] | None], text: str, start: int) -> list[float]:
    """The answer's first and last token; the window's first token if it lacks the whole answer."""
    stop = start + len(text)
    inside = [(position, span) for position, span in enumerate(spans) if span is not None]
    touching = [position for position, (first, last) in inside if first < stop and last > start]
    if not touching or inside[0][1][0] > start or inside[-1][1][1] < stop:
        return [0.0, 0.0]
    return [touching[0], touching[-1]]
