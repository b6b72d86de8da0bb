"""Every kind of training data, brought to one form: queries with their judgments, and passages."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from byolkit.core.console import warn
from byolkit.core.errors import UserError
from byolkit.core.paths import find_data_files
from byolkit.jobs.coil.layouts import Group, demo_groups, read_groups
from byolkit.jobs.coil.options import RetrievalDataOptions
from byolkit.readers.trec import read_qrels
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.texts import ANSWER, QUESTION, AnswerIds, read_corpus, read_queries

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_LANGUAGE_SAMPLE = 10_000  # passages


@dataclass
class Query:
    id: str
    text: str
    grades: dict[str, float] = field(default_factory=dict)  # by passage id
    negatives: dict[str, None] = field(default_factory=dict)  # the given ones, as an ordered set


class Judgments:
    """The files that the options name, or else the demo's. `tokenizer` reads COIL's token ids."""

    def __init__(
        self, options: RetrievalDataOptions, tokenizer: PreTrainedTokenizerFast | None = None
    ) -> None:
        self._options = options
        self._tokenizer = tokenizer

    def queries(self) -> tuple[list[Query], list[Query] | None]:
        """Those for training, and any that are given for evaluation."""
        training_groups, evaluation_groups = self._groups()
        if self._options.corpus_file:
            return self._queries_by_id(training_groups)
        answer_ids = AnswerIds()
        training = _merged(training_groups, lambda text: answer_ids(text)[0])
        evaluation = _merged(evaluation_groups, lambda text: answer_ids(text)[0])
        return training, evaluation if self._options.eval_file else None

    def passages(self) -> Iterator[Passage]:
        """The corpus. Without one, the texts of the training files, under the ids of `queries`."""
        options = self._options
        if options.corpus_file:
            yield from read_corpus(options.corpus_file, options.id_column, options.text_column)
            return
        answer_ids = AnswerIds()
        for group in itertools.chain(*self._groups()):
            for text in group.positives + group.negatives:
                name, is_new = answer_ids(text)
                if is_new:
                    yield Passage(name, text)

    def sample_texts(self) -> list[str]:
        """Enough passages to tell which model can read them."""
        return [passage.text for passage in itertools.islice(self.passages(), _LANGUAGE_SAMPLE)]

    def _groups(self) -> tuple[Iterable[Group], Iterable[Group]]:
        """The rows of `--train_file`, and of `--eval_file`."""
        options = self._options
        if not options.has_data:
            return demo_groups(), []
        columns = QUESTION, ANSWER
        if not options.corpus_file:  # otherwise these flags are for the corpus and its queries
            columns = QUESTION.named(options.query_column), ANSWER.named(options.text_column)

        def read(pattern: str | None, flag: str) -> Iterable[Group]:
            files = find_data_files(pattern, flag) if pattern else []
            return read_groups(files, self._decode, columns)

        return read(options.train_file, "--train_file"), read(options.eval_file, "--eval_file")

    def _decode(self, ids: list[int]) -> str:
        if self._tokenizer is None:
            return ""
        if ids and max(ids) >= len(self._tokenizer):
            raise ValueError("these token ids are another tokenizer's. Train that one's model.")
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def _queries_by_id(self, groups: Iterable[Group]) -> tuple[list[Query], list[Query] | None]:
        """Beside a corpus, a `--train_file` holds ids, as MS MARCO's qidpidtriples does."""
        options = self._options
        texts = read_queries(options.queries_file or "", text_column=options.query_column)
        training = _judged(options.qrels_file, "--qrels_file")
        for row in _merged(groups, str):
            query = training.setdefault(row.text, Query(row.text, ""))
            query.grades = row.grades | query.grades
            query.negatives = row.negatives
        judged = _judged(options.eval_qrels_file, "--eval_qrels_file")
        evaluation = self._with_texts(judged, texts, options.eval_qrels_file)
        if in_both := training.keys() & {query.id for query in evaluation}:
            warn(f"{len(in_both):,} evaluation queries are trained on too, so scores are too high.")
        source = options.qrels_file or options.train_file
        return self._with_texts(training, texts, source), evaluation or None

    def _with_texts(
        self, queries: Mapping[str, Query], texts: Mapping[str, str], source: str | None
    ) -> list[Query]:
        known = [
            replace(query, text=texts[name]) for name, query in queries.items() if name in texts
        ]
        if queries and not known:
            raise UserError(
                f"no query of {source}, such as {next(iter(queries))[:40]!r}, is in "
                f"{self._options.queries_file}. Check that the files belong together."
            )
        if len(known) < len(queries):
            warn(f"{len(queries) - len(known):,} queries of {source} have no text.")
        return known


def _judged(qrels_file: str | None, flag: str) -> dict[str, Query]:
    """The file's queries by their ids, as yet without their texts."""
    qrels = read_qrels(qrels_file, flag) if qrels_file else {}
    return {name: Query(name, "", grades) for name, grades in qrels.items()}


def _merged(groups: Iterable[Group], id_of: Callable[[str], str]) -> list[Query]:
    """Rows with the same query are one query, so that each knows all of its positives."""
    queries: dict[str, Query] = {}
    for text, positives, negatives in groups:
        query = queries.setdefault(text, Query(f"q{len(queries) + 1}", text))
        query.grades |= dict.fromkeys(map(id_of, positives), 1.0)
        query.negatives |= dict.fromkeys(map(id_of, negatives))
    return list(queries.values())
