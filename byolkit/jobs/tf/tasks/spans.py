"""Extractive question answering, as in SQuAD 1.1 and 2.0, with sliding windows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from tokenizers import Tokenizer

from byolkit.core.errors import UserError
from byolkit.core.paths import data_suffix
from byolkit.jobs.tf.options import LabelledDataOptions
from byolkit.jobs.tf.tasks.base import NEGLIGIBLE, Example, Logits, Prediction, Task, Window
from byolkit.metrics.answers import answer_metrics
from byolkit.readers.columns import Column
from byolkit.readers.json_values import Json, read_json_values
from byolkit.readers.records import Record
from byolkit.readers.sources import Source
from byolkit.readers.tables import JSON_SUFFIXES, Row, read_rows, row_of

_MAX_QUESTION_TOKENS = 64  # as in BERT's own script for SQuAD
_NO_ANSWER = (0.0, 0.0)  # a window without the answer points at its first token
_QUESTION = Column(("question",), "--text_column")
_CONTEXT = Column(("context", "passage"), "--pair_column", kind="any")  # unstripped, for offsets
_ANSWERS = Column(("answers", "answer"), "--label_column", kind="any", required=False)
_ID = Column(("id",), required=False)


class Answer(NamedTuple):
    text: str
    start: int  # in the context's characters


class _Candidate(NamedTuple):
    logit: float  # the start's plus the end's
    probability: float
    text: str = ""
    start: int | None = None


Question = Example[list[Answer]]  # an empty list means that there is no answer


class QuestionAnswering(Task[list[Answer]]):
    def __init__(self, options: LabelledDataOptions) -> None:
        super().__init__(options)
        self._may_abstain = False

    def read(self, source: Source, *, needs_labels: bool = True) -> Iterable[Question]:
        for place, (question, context, answers, row_id) in self._rows(source):
            if not isinstance(context, str):
                raise UserError(f"{place}: the context is not a text. Mend or remove the row.")
            label = None
            if answers is not None:
                label = [_located(answer, context, place) for answer in _answers(answers, place)]
            yield Example(place, (question, context), label, row_id)

    def _rows(self, source: Source) -> Iterator[Row]:
        columns = (
            _QUESTION.named(self.options.text_column),
            _CONTEXT.named(self.options.pair_column),
            _ANSWERS.named(self.options.label_column),
            _ID,
        )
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

    def learn_labels(self, parts: Sequence[list[Question]], known: Sequence[str]) -> None:
        """A model that has seen questions without an answer says so in its labels' names."""
        self._may_abstain = "start_or_none" in known or not all(e.label for e in parts[0])
        self.labels = ["start_or_none", "end_or_none"] if self._may_abstain else ["start", "end"]

    def windows(self, example: Question, tokenizer: Tokenizer) -> list[Window]:
        """Each window holds the question, and one of the context's overlapping parts."""
        question, context = example.inputs
        length = self.options.max_seq_length
        tokenizer.no_truncation()
        question_tokens = tokenizer.encode(question, add_special_tokens=False)
        kept = min(_MAX_QUESTION_TOKENS, length // 4)
        if len(question_tokens) > kept:
            question = question[: question_tokens.offsets[kept - 1][1]]
        room = length - len(tokenizer.encode(question, ""))
        overlap = min(self.options.doc_stride, room // 2)

        tokenizer.enable_truncation(length, stride=overlap, strategy="only_second")
        first = tokenizer.encode(question, context)
        weights = [0.0, 0.0] if example.label is None else [1.0, 1.0]
        windows = []
        for encoding in [first, *first.overflowing]:
            sides = zip(encoding.offsets, encoding.sequence_ids, strict=True)
            offsets = [span if side == 1 else None for span, side in sides]
            labels = list(_positions(offsets, example.label[0]) if example.label else _NO_ANSWER)
            windows.append(
                Window(encoding.ids, encoding.type_ids, labels, weights, offsets=offsets)
            )
        return windows

    def predict(self, example: Question, windows: list[Window], logits: list[Logits]) -> Prediction:
        """The best span of any window; or none, if every window's first token scores higher."""
        spans = [_Candidate(-np.inf, 0.0)]
        abstentions = []
        for window, padded in zip(windows, logits, strict=True):
            starts, ends = padded[:, : len(window.ids)]
            start_probabilities, end_probabilities = softmax([starts, ends], axis=1)
            probability = start_probabilities[0] * end_probabilities[0]
            abstentions.append(_Candidate(starts[0] + ends[0], probability))

            # (first token, last token): both in the context, in order, and not too far apart
            in_context = np.array([span is not None for span in window.offsets])
            is_allowed = np.triu(np.outer(in_context, in_context))
            is_allowed = np.tril(is_allowed, self.options.max_answer_length - 1)
            sums = np.where(is_allowed, starts[:, None] + ends, -np.inf)
            first, last = divmod(int(sums.argmax()), len(ends))
            if (opening := window.offsets[first]) and (closing := window.offsets[last]):
                text = example.inputs[1][opening[0] : closing[1]]
                probability = start_probabilities[first] * end_probabilities[last]
                spans.append(_Candidate(sums[first, last], probability, text, opening[0]))

        best = max(spans, key=lambda span: span.logit)
        if self._may_abstain and min(abstentions).logit > best.logit:
            best = min(abstentions)
        score = float(best.probability)
        return {"id": example.id, "answer": best.text, "start": best.start, "score": score}

    def metrics(self, examples: list[Question], predictions: list[Prediction]) -> dict[str, float]:
        true = [[answer.text for answer in example.label or ()] for example in examples]
        return answer_metrics([prediction["answer"] for prediction in predictions], true)

    def constant_answer(
        self, examples: list[Question], predictions: list[Prediction]
    ) -> str | None:
        answered = sum(bool(prediction["answer"]) for prediction in predictions)
        answerable = sum(bool(example.label) for example in examples)
        return "no answer" if answered <= NEGLIGIBLE * answerable else None


def _questions(value: object, place: str) -> Iterator[Record]:
    """Flat records from SQuAD's articles and paragraphs, or from rows that are flat already."""
    if not isinstance(value, dict):
        raise UserError(f"{place}: not a JSON object. Write SQuAD's layout, or one question a row.")
    for key in ("data", "paragraphs", "qas"):
        if isinstance(value.get(key), list):
            inherited = {"context": value["context"]} if "context" in value else {}
            for item in value[key]:
                yield from ({**inherited, **record} for record in _questions(item, place))
            return
    yield value


def _answers(cell: Json, place: str) -> list[Answer]:
    """From a bare text, from SQuAD's list of objects, or from `datasets`' object of lists."""
    try:
        if isinstance(cell, str):
            given = [(cell, 0)]
        elif isinstance(cell, dict):
            given = list(zip(cell["text"], cell["answer_start"], strict=True))
        else:
            given = [(answer["text"], answer.get("answer_start", 0)) for answer in cell]
        return [Answer(text.strip(), int(start)) for text, start in given if text.strip()]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise UserError(
            f"{place}: each answer needs a text and an answer_start. Mend the row."
        ) from None


def _located(answer: Answer, context: str, place: str) -> Answer:
    """A start that is missing or off, as after a change of line endings, becomes the nearest."""
    text, start = answer
    nearby = {context.find(text, start), context.rfind(text, 0, start + len(text))} - {-1}
    if not nearby:
        raise UserError(f"{place}: the answer {text[:40]!r} is not in the context. Mend the row.")
    return Answer(text, min(sorted(nearby), key=lambda found: abs(found - start)))


def _positions(offsets: Sequence[tuple[int, int] | None], answer: Answer) -> tuple[float, float]:
    """The answer's first and last token, if the window holds the whole answer."""
    stop = answer.start + len(answer.text)
    spans = {position: span for position, span in enumerate(offsets) if span is not None}
    touching = [p for p, (first, last) in spans.items() if first < stop and last > answer.start]
    if not touching or spans[min(spans)][0] > answer.start or spans[max(spans)][1] < stop:
        return _NO_ANSWER
    return touching[0], touching[-1]
