"""Every training layout, brought to one form: a collection, and queries with their judgments."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from byolkit.console import warn
from byolkit.data import python_reference
from byolkit.data.cache import digest
from byolkit.errors import UserError
from byolkit.readers.files import find_data_files
from byolkit.readers.trec import read_qrels
from byolkit.retrieval.collection import (
    Collection,
    build_collection,
    collection_from_files,
    files_content,
)
from byolkit.retrieval.model import Retriever
from byolkit.retrieval.texts import AnswerIds, read_queries
from byolkit.retrieval.train_files import Group, demo_groups, read_groups


@dataclass
class Query:
    id: str
    text: str
    grades: dict[str, float] = field(default_factory=dict)  # by passage id
    negatives: dict[str, None] = field(default_factory=dict)  # given ones, as an ordered set


@dataclass
class Judged:
    name: str
    content: str  # a hash of all that the queries are read from
    collection: Collection
    read: Callable[[], tuple[list[Query], list[Query] | None]]  # for training, and for evaluation


def find_judged(options: Any, retriever: Retriever) -> Judged:
    tokenizer, cache_dir = retriever.preprocess.passages, options.cache_dir
    names = ("train_file", "eval_file", "queries_file", "qrels_file", "eval_qrels_file")
    files = {
        n: find_data_files(getattr(options, n), f"--{n}") for n in names if getattr(options, n)
    }
    content = digest({name: files_content(paths) for name, paths in files.items()})

    def groups_of(name: str) -> Iterable[Group]:
        return read_groups(files.get(name, []), lambda ids: _decode(retriever.tokenizer, ids))

    if options.corpus_file:
        collection = collection_from_files(options.corpus_file, tokenizer, cache_dir)
        return Judged(options.corpus_file, content, collection, lambda: _by_id(options, groups_of))
    name = options.train_file or options.eval_file
    sources = [lambda: groups_of("train_file"), lambda: groups_of("eval_file")]
    if not name:
        name = f"a demo on {python_reference.DESCRIPTION} (give --train_file to use your own pairs)"
        demo = demo_groups()
        content, sources[0] = digest([vars(group) for group in demo]), lambda: demo

    def passages() -> Iterator[tuple[str, str]]:
        answer_ids = AnswerIds()
        for group in (group for source in sources for group in source()):
            for text in group.positives + group.negatives:
                passage, is_new = answer_ids(text)
                yield from [(passage, text)] if is_new else []

    def read() -> tuple[list[Query], list[Query] | None]:
        answer_ids = AnswerIds()
        training, evaluation = (_merged(source(), lambda t: answer_ids(t)[0]) for source in sources)
        return training, evaluation if options.eval_file else None

    return Judged(
        name, content, build_collection(name, content, passages, tokenizer, cache_dir), read
    )


def _decode(tokenizer: Any, ids: list[int]) -> str:
    if ids and max(ids) >= len(tokenizer):
        raise ValueError("these token ids are another tokenizer's. Train the model that made them.")
    return tokenizer.decode(ids, skip_special_tokens=True)


def _merged(groups: Iterable[Group], id_of: Callable[[str], str]) -> list[Query]:
    """Rows with the same query are one query, so that each knows all of its positives."""
    queries: dict[str, Query] = {}
    for group in groups:
        query = queries.setdefault(group.query, Query(f"q{len(queries) + 1}", group.query))
        query.grades |= dict.fromkeys(map(id_of, group.positives), 1.0)
        query.negatives |= dict.fromkeys(map(id_of, group.negatives))
    return list(queries.values())


def _by_id(
    options: Any, groups_of: Callable[[str], Iterable[Group]]
) -> tuple[list[Query], list[Query] | None]:
    """Beside a corpus, a `--train_file` holds ids, as MS MARCO's qidpidtriples does."""
    texts = read_queries(options.queries_file)

    def judged(name: str) -> list[Query]:
        qrels = read_qrels(getattr(options, name), f"--{name}") if getattr(options, name) else {}
        return [Query(query, "", grades) for query, grades in qrels.items()]

    def with_texts(queries: list[Query], source: str) -> list[Query]:
        known = [Query(q.id, texts[q.id], q.grades, q.negatives) for q in queries if q.id in texts]
        if queries and not known:
            raise UserError(
                f"no query of {source}, such as {queries[0].id[:40]!r}, is in "
                f"{options.queries_file}. Check that the files belong together."
            )
        if len(known) < len(queries):
            warn(f"{len(queries) - len(known):,} queries of {source} are not in --queries_file.")
        return known

    training = {query.id: query for query in judged("qrels_file")}
    for row in _merged(groups_of("train_file"), str):
        query = training.setdefault(row.text, Query(row.text, ""))
        query.grades, query.negatives = row.grades | query.grades, row.negatives
    evaluation = with_texts(judged("eval_qrels_file"), options.eval_qrels_file) or None
    if shared := training.keys() & {query.id for query in evaluation or ()}:
        warn(f"{len(shared):,} evaluation queries are trained on too, so the metrics will flatter.")
    return with_texts(list(training.values()), options.qrels_file or options.train_file), evaluation
