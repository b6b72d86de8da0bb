"""Every training layout, brought to one form: a collection, and queries with their judgments."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from byolkit.base.console import warn
from byolkit.base.errors import UserError
from byolkit.base.paths import find_data_files
from byolkit.coil.train_files import Group, demo_groups, read_groups
from byolkit.options import RetrievalDataOptions
from byolkit.readers.trec import read_qrels
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.texts import ANSWER, QUESTION, AnswerIds, read_corpus, read_queries


@dataclass
class Query:
    id: str
    text: str
    grades: dict[str, float] = field(default_factory=dict)  # by passage id
    negatives: dict[str, None] = field(default_factory=dict)  # given ones, as an ordered set


def read_judged(
    options: RetrievalDataOptions, tokenizer: Any
) -> tuple[list[Query], list[Query] | None]:
    """The queries for training, and any that are given for evaluation."""
    training, evaluation = _groups(options, tokenizer)
    if options.corpus_file:
        return _by_id(options, training)
    answer_ids = AnswerIds()
    first, second = (_merged(g, lambda text: answer_ids(text)[0]) for g in (training, evaluation))
    return first, second if options.eval_file else None


def own_passages(options: RetrievalDataOptions, tokenizer: Any) -> Iterator[Passage]:
    """Without a corpus, the training files' texts are one, under the ids of `read_judged`."""
    answer_ids = AnswerIds()
    for groups in _groups(options, tokenizer):
        for text in (text for _, positives, negatives in groups for text in positives + negatives):
            passage, is_new = answer_ids(text)
            yield from [Passage(passage, text)] if is_new else []


def sample_texts(options: RetrievalDataOptions) -> list[str]:
    """The first passages, to tell which model can read them."""
    passages = own_passages(options, None)
    if options.corpus_file:
        passages = read_corpus(options.corpus_file, options.id_column, options.text_column)
    return [passage.text for passage in itertools.islice(passages, 10_000)]


def _groups(options: RetrievalDataOptions, tokenizer: Any) -> list[Iterable[Group]]:
    def decode(ids: list[int]) -> str:
        if tokenizer and ids and max(ids) >= len(tokenizer):
            raise ValueError("these token ids are another tokenizer's. Train that one's model.")
        return tokenizer.decode(ids, skip_special_tokens=True) if tokenizer else ""

    if not options.has_data:
        return [demo_groups(), []]
    pair = [QUESTION.named(options.query_column), ANSWER.named(options.text_column)]
    pair = [QUESTION, ANSWER] if options.corpus_file else pair  # then the flags are the corpus's
    named = {"--train_file": options.train_file, "--eval_file": options.eval_file}
    files = (find_data_files(pattern, flag) if pattern else [] for flag, pattern in named.items())
    return [read_groups(paths, decode, pair) for paths in files]


def _merged(groups: Iterable[Group], id_of: Callable[[str], str]) -> list[Query]:
    """Rows with the same query are one query, so that each knows all of its positives."""
    queries: dict[str, Query] = {}
    for text, positives, negatives in groups:
        query = queries.setdefault(text, Query(f"q{len(queries) + 1}", text))
        query.grades |= dict.fromkeys(map(id_of, positives), 1.0)
        query.negatives |= dict.fromkeys(map(id_of, negatives))
    return list(queries.values())


def _by_id(
    options: RetrievalDataOptions, groups: Iterable[Group]
) -> tuple[list[Query], list[Query] | None]:
    """Beside a corpus, a `--train_file` holds ids, as MS MARCO's qidpidtriples does."""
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
            warn(f"{len(queries) - len(known):,} queries of {source} are not in --queries_file.")
        return known

    training = {query.id: query for query in judged("qrels_file")}
    for row in _merged(groups, str):
        query = training.setdefault(row.text, Query(row.text, ""))
        query.grades, query.negatives = row.grades | query.grades, row.negatives
    evaluation = with_texts(judged("eval_qrels_file"), options.eval_qrels_file) or None
    if shared := training.keys() & {query.id for query in evaluation or ()}:
        warn(f"{len(shared):,} evaluation queries are trained on too, so the metrics will flatter.")
    return with_texts(list(training.values()), options.qrels_file or options.train_file), evaluation
