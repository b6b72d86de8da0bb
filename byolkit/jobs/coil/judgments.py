"""Every training layout, brought to one form: queries with their judgments, and passages."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from byolkit.core.console import listing, warn
from byolkit.core.errors import UserError
from byolkit.core.paths import data_suffix, find_data_files
from byolkit.jobs.coil.options import RetrievalDataOptions
from byolkit.readers import python_reference
from byolkit.readers.columns import Column, as_number
from byolkit.readers.json_values import read_json_values
from byolkit.readers.tables import JSON_SUFFIXES, read_rows, sample_rows
from byolkit.readers.trec import read_qrels
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.texts import (
    ANSWER,
    QUESTION,
    AnswerIds,
    read_corpus,
    read_queries,
    with_title,
)

_NEGATIVE = Column(("negative", "neg", "hard_negative"))
_NAMES: list[tuple[str, ...]] = [("negatives", "hard_negatives")]
_NAMES += [tuple(f"{name}_{n}" for name in _NEGATIVE.usual) for n in range(101)]
_NEGATIVES = [Column(names, kind="any", required=False) for names in (_NEGATIVE.usual, *_NAMES)]
_LABEL = Column(("label", "relevant", "relevance"), required=False)
_NO = ("0", "-1", "false", "no")

Decode = Callable[[list[int]], str]
Group = tuple[str, list[str], list[str]]  # a query, and the texts that do and do not answer it


@dataclass
class Query:
    id: str
    text: str
    grades: dict[str, float] = field(default_factory=dict)  # by passage id
    negatives: dict[str, None] = field(default_factory=dict)  # given ones, as an ordered set


class Judged:
    """The files that the options name, or else the demo's. `tokenizer` reads COIL's token ids."""

    def __init__(self, options: RetrievalDataOptions, tokenizer: Any = None) -> None:
        self._options, self._tokenizer = options, tokenizer

    def queries(self) -> tuple[list[Query], list[Query] | None]:
        """Those for training, and any that are given for evaluation."""
        groups, answer_ids = self._groups(), AnswerIds()
        if self._options.corpus_file:
            return self._by_id(groups[0])
        training, evaluation = (_merged(own, lambda text: answer_ids(text)[0]) for own in groups)
        return training, evaluation if self._options.eval_file else None

    def passages(self) -> Iterator[Passage]:
        """Without a corpus, the training files' texts are one, under the ids of `queries`."""
        options, answer_ids = self._options, AnswerIds()
        if options.corpus_file:
            yield from read_corpus(options.corpus_file, options.id_column, options.text_column)
            return
        for _, positives, negatives in itertools.chain(*self._groups()):
            for text in positives + negatives:
                passage, is_new = answer_ids(text)
                if is_new:
                    yield Passage(passage, text)

    def first_texts(self) -> list[str]:
        """Enough passages to tell which model can read them."""
        return [passage.text for passage in itertools.islice(self.passages(), 10_000)]

    def _groups(self) -> list[Iterable[Group]]:
        options, pair = self._options, [QUESTION, ANSWER]
        if not options.has_data:
            return [demo_groups(), []]
        if not options.corpus_file:  # or the flags are the corpus's
            pair = [QUESTION.named(options.query_column), ANSWER.named(options.text_column)]
        named = {"--train_file": options.train_file, "--eval_file": options.eval_file}
        files = (find_data_files(name, flag) if name else [] for flag, name in named.items())
        return [read_groups(paths, self._decode, pair) for paths in files]

    def _decode(self, ids: list[int]) -> str:
        if self._tokenizer and ids and max(ids) >= len(self._tokenizer):
            raise ValueError("these token ids are another tokenizer's. Train that one's model.")
        return self._tokenizer.decode(ids, skip_special_tokens=True) if self._tokenizer else ""

    def _by_id(self, groups: Iterable[Group]) -> tuple[list[Query], list[Query] | None]:
        """Beside a corpus, a `--train_file` holds ids, as MS MARCO's qidpidtriples does."""
        options = self._options
        texts = read_queries(options.queries_file or "")

        def judged(name: str) -> list[Query]:
            qrels = read_qrels(file, f"--{name}") if (file := options.files[name]) else {}
            return [Query(query, "", grades) for query, grades in qrels.items()]

        def with_texts(queries: list[Query], source: str | None) -> list[Query]:
            known = [replace(query, text=texts[query.id]) for query in queries if query.id in texts]
            if queries and not known:
                raise UserError(
                    f"no query of {source}, such as {queries[0].id[:40]!r}, is in "
                    f"{options.queries_file}. Check that the files belong together."
                )
            if len(known) < len(queries):
                warn(f"{len(queries) - len(known):,} queries of {source} have no text.")
            return known

        training = {query.id: query for query in judged("qrels_file")}
        for row in _merged(groups, str):
            query = training.setdefault(row.text, Query(row.text, ""))
            query.grades, query.negatives = row.grades | query.grades, row.negatives
        evaluation = with_texts(judged("eval_qrels_file"), options.eval_qrels_file) or None
        if shared := training.keys() & {query.id for query in evaluation or ()}:
            warn(f"{len(shared):,} evaluation queries are trained on too, so scores flatter.")
        source = options.qrels_file or options.train_file
        return with_texts(list(training.values()), source), evaluation


def _merged(groups: Iterable[Group], id_of: Callable[[str], str]) -> list[Query]:
    """Rows with the same query are one query, so that each knows all of its positives."""
    queries: dict[str, Query] = {}
    for text, positives, negatives in groups:
        query = queries.setdefault(text, Query(f"q{len(queries) + 1}", text))
        query.grades |= dict.fromkeys(map(id_of, positives), 1.0)
        query.negatives |= dict.fromkeys(map(id_of, negatives))
    return list(queries.values())


def read_groups(
    files: Sequence[Path], decode: Decode, pair: Sequence[Column] = (QUESTION, ANSWER)
) -> Iterator[Group]:
    """`decode` turns the token ids of COIL's layout back into text."""
    for path in files:
        has_lists = data_suffix(path) in JSON_SUFFIXES and _has_lists(path)
        for query, positives, negatives in (
            _json_groups(path, decode) if has_lists else _table_groups(path, pair)
        ):
            if query and (any(positives) or not positives):
                yield query, list(filter(None, positives)), list(filter(None, negatives))


def demo_groups() -> list[Group]:
    """A paragraph's first sentence is a query, and the rest of the paragraph its answer."""
    groups: list[Group] = []
    for paragraphs in python_reference.reference_paragraphs().values():
        for paragraph in paragraphs:
            first, *rest = python_reference.split_sentences(paragraph)
            if len(first.split()) >= 6 and len(" ".join(rest).split()) >= 12:
                groups.append((first, [" ".join(rest)], []))
    return groups


def _table_groups(path: Path, pair: Sequence[Column]) -> Iterator[Group]:
    """A label judges the passage if all labels are 0 or 1. Otherwise it is a category."""
    is_named = sample_rows(path, pair)
    is_triples = not is_named and sample_rows(path, [*pair, _NEGATIVE], by_position=True)
    named = _present(path, pair, _NEGATIVES) if is_named else []
    columns = [*pair, _LABEL, *([_NEGATIVE] if is_triples else named)]
    rows = partial(read_rows, [path], columns, by_position=True)
    has_labels = is_named and _present(path, pair, [_LABEL])
    labels = {_spelled(row.values[2]) for row in rows(quiet=True)} - {""} if has_labels else set()
    if (is_category := not labels <= {*_NO, "1", "true", "yes"}) and "0" in labels:
        warn(
            f"{path}: its labels ({listing(sorted(labels))}) are not just 0 and 1, so every row "
            "counts as a positive. If 0 means not relevant, write 1 for all that are."
        )
    for place, (query, answer, label, *rest) in rows():
        cells = (cell if isinstance(cell, list) else [cell] for cell in rest if cell is not None)
        negatives = [_NEGATIVE.convert(text, place) for cell in cells for text in cell]
        is_wrong = not is_category and _spelled(label) in _NO
        yield (query, [], [answer, *negatives]) if is_wrong else (query, [answer], negatives)


def _present(path: Path, pair: Sequence[Column], optional: Sequence[Column]) -> list[Column]:
    rows = sample_rows(path, [*pair, *optional])
    return [c for n, c in enumerate(optional, 2) if any(row.values[n] is not None for row in rows)]


def _spelled(label: str | None) -> str:
    return (label or "").lower() if (number := as_number(label)) is None else f"{number:g}"


def _has_lists(path: Path) -> bool:
    _, first = next(read_json_values(path), (0, None))
    names = ("positive_passages", "pos", "positives")
    return isinstance(first, dict) and any(isinstance(first.get(name), list) for name in names)


def _json_groups(path: Path, decode: Decode) -> Iterable[Group]:
    def text(value: Any) -> str:
        if isinstance(value, dict):
            body = next(value[key] for key in ("text", "passage", "query") if key in value)
            return with_title(value.get("title"), text(body))
        return decode(value) if isinstance(value, list) else QUESTION.convert(value, place)

    def texts(row: dict[str, Any], *names: str) -> list[str]:
        return [text(value) for name in names for value in row.get(name) or ()]

    for line, row in read_json_values(path):
        place = f"{path}, line {line}"
        try:
            query = text(row["qry"] if "qry" in row else row["query"])
            positives = texts(row, "positive_passages", "pos", "positives")
            negatives = texts(row, "negative_passages", "neg", "negatives")
        except (KeyError, TypeError, AttributeError, OverflowError, StopIteration):
            raise UserError(
                f"{place}: expected Tevatron's query, positive_passages and negative_passages, or "
                "COIL's qry, pos and neg. Mend or remove the line."
            ) from None
        except ValueError as error:
            raise UserError(f"{place}: {error}") from None
        yield query, positives, negatives
