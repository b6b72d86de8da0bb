"""Queries with their positives and hard negatives, and held-out ones with BM25's candidates."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import pyarrow as pa

from byolkit.core.console import warn
from byolkit.core.data.cache import Batches, CachedTable, cache_folder, cached_table, digest
from byolkit.core.data.examples import ExampleList, Examples, hold_out
from byolkit.core.errors import UserError
from byolkit.jobs.coil.bm25 import BM25
from byolkit.jobs.coil.judgments import Judged, Query, demo_groups
from byolkit.jobs.coil.options import RetrievalDataOptions
from byolkit.metrics.ranking import ranked, ranking_metrics
from byolkit.readers import python_reference
from byolkit.readers.trec import read_run
from byolkit.retrieval.collection import Collection, files_content
from byolkit.retrieval.model import Retriever
from byolkit.retrieval.texts import is_the_query
from byolkit.tokens.tokenizing import bounded_batches

_DEMO = f"a demo on {python_reference.DESCRIPTION} (give --train_file to use your own pairs)"
_ROWS = pa.list_(pa.int64())
_TRAINING = pa.schema(dict.fromkeys(("tokens", "positives", "positive_keys", "negatives"), _ROWS))
_JUDGED = {"id": pa.string(), "tokens": _ROWS, "grades": pa.string(), "rows": _ROWS}
_EVALUATION = pa.schema(_JUDGED | {"bm25": pa.list_(pa.float64())})


@dataclass
class HeldOut:
    """Queries to evaluate on. Each has BM25's best passages, whether or not a positive is there."""

    queries: dict[str, list[int]]  # token ids
    candidates: dict[str, list[int]]  # rows of the collection
    qrels: dict[str, dict[str, float]]
    bm25_metrics: dict[str, float]
    fingerprint: str
    new_qrels: dict[str, dict[str, float]] = field(default_factory=dict)  # no passage is trained on


class TrainingData(NamedTuple):
    collection: Collection
    train: Examples
    evaluation: HeldOut
    summary: dict[str, str]


def load_training_data(options: RetrievalDataOptions, retriever: Retriever) -> TrainingData:
    """Mined once and cached. With no data named, the demo's."""
    judged, files = Judged(options, retriever.tokenizer), options.files
    hashes = {flag: files_content(file, f"--{flag}") for flag, file in files.items() if file}
    run = hashes.pop("negatives_file", None)
    content = digest(hashes or demo_groups(), options.query_column, options.text_column)
    own = digest(hashes.get("corpus_file", content), options.id_column, options.text_column)
    name = options.corpus_file or options.train_file or options.eval_file or _DEMO
    passages = judged.passages, retriever.preprocess.passages
    collection = Collection(name, own, *passages, options.cache_dir)
    collection.whole_texts([], retriever.preprocess)  # before loader workers would each count
    tokenize = retriever.preprocess.queries
    sizes = options.max_train_samples, options.max_eval_samples
    bm25 = cache(lambda: BM25(collection.scan("text")))

    def search(query: Query, depth: int) -> tuple[list[int], list[float]]:
        rows, scores = bm25().search(query.text, depth)
        names = collection.column("id", rows)
        if query.id in names and query.grades.get(query.id, 0) < 1:
            place = names.index(query.id)
            if is_the_query(collection.column("text", [rows[place]])[0], query.text):
                del rows[place], scores[place]
        return rows, scores

    @cache
    def split() -> tuple[list[Query], list[Query]]:
        training, evaluation = judged.queries()
        training = _answerable(training, collection, name)
        if evaluation is not None and not _answerable(evaluation, collection, name):
            raise UserError(f"{options.eval_file} holds no queries with an answer. Check the file.")
        if options.do_train and not training:
            raise UserError(f"{name} has no queries with an answer to train on. Check the files.")
        return hold_out(training, evaluation, max_train=sizes[0], max_eval=sizes[1])

    def training_rows(counts: dict[str, int]) -> Batches:
        queries, counts["mined"] = split()[0], 0
        if options.negatives_file:
            _add_negatives_from_run(queries, options.negatives_file, options.negative_depth)
        rows = collection.rows_of(p for query in queries for p in (*query.grades, *query.negatives))

        def row_of(query: Query, tokens: list[int]) -> tuple[Any, ...]:
            positives = _positive_rows(query, rows)
            negatives = [rows[passage] for passage in query.negatives if passage in rows]
            if not negatives and options.train_group_size > 1:
                found, scores = search(query, options.negative_depth + len(positives))
                negatives = [row for row, score in zip(found, scores, strict=True) if score > 0]
                counts["mined"] += 1
            keys = collection.column("key", positives)
            pairs = zip(negatives, collection.column("key", negatives), strict=True)
            return tokens, positives, keys, [row for row, key in pairs if key not in keys]

        return each(queries, row_of)

    def evaluation_row(query: Query, tokens: list[int]) -> tuple[Any, ...]:
        return query.id, tokens, json.dumps(query.grades), *search(query, options.eval_depth)

    def each(queries: list[Query], row_of: Callable[..., tuple[Any, ...]]) -> Batches:
        for batch in bounded_batches(queries, lambda query: len(query.text)):
            yield list(map(row_of, batch, tokenize([query.text for query in batch])))

    def table(kind: str, schema: pa.Schema, rows: Any, *settings: Any) -> CachedTable:
        key = content, collection.fingerprint, tokenize.fingerprint, sizes, settings
        return cached_table(cache_folder(options.cache_dir, kind, *key), schema, rows)

    depth = options.eval_depth
    candidates = table("candidates", _EVALUATION, lambda _: each(split()[1], evaluation_row), depth)
    held_out = _held_out(candidates, collection)
    about = f"{len(held_out.queries):,} queries; each reranks BM25's best {depth}"
    if not options.do_train:
        return TrainingData(collection, ExampleList([None], ""), held_out, {"evaluation": about})
    mining = run, options.negative_depth, options.train_group_size > 1
    train = table("queries", _TRAINING, training_rows, *mining)
    train.fingerprint = digest(train.fingerprint, collection.fingerprint)
    taught = train.arrow["positives"].combine_chunks().flatten().unique().to_pylist()
    seen = set(collection.column("id", taught))
    held_out.new_qrels = {
        query: grades
        for query, grades in held_out.qrels.items()
        if seen.isdisjoint(passage for passage, grade in grades.items() if grade >= 1)
    }
    about += f"; {len(held_out.new_qrels):,} ask for new passages"
    mined = f"; BM25 negatives for {train.counts['mined']:,}" if train.counts["mined"] else ""
    cut = f" ({n:,} cut to --max_passage_length)" if (n := collection.table.counts["cut"]) else ""
    data = f"{name}: {len(collection):,} passages{cut}, {len(train):,} queries{mined}"
    return TrainingData(collection, train, held_out, {"data": data, "evaluation": about})


def _positive_rows(query: Query, rows: Mapping[str, int]) -> list[int]:
    return [rows[name] for name, grade in query.grades.items() if grade >= 1 and name in rows]


def _answerable(queries: list[Query], collection: Collection, name: str) -> list[Query]:
    rows = collection.rows_of(passage for query in queries for passage in query.grades)
    kept = [query for query in queries if _positive_rows(query, rows)]
    if queries and not kept:
        example = next(iter(queries[0].grades | queries[0].negatives))
        raise UserError(
            f"no relevant passage, such as {example[:40]!r}, is in {name}. "
            "Check that the corpus and the judgments belong together."
        )
    if len(kept) < len(queries):
        warn(f"{len(queries) - len(kept):,} queries have no relevant passage in {name}.")
    return kept


def _add_negatives_from_run(queries: list[Query], pattern: str, depth: int) -> None:
    run = read_run(pattern, "--negatives_file")
    if not any(query.id in run for query in queries):
        raise UserError(
            f"--negatives_file: {pattern} ranks none of the training queries. Search them first."
        )
    for query in queries:
        others = [p for p in ranked(run.get(query.id, {})) if query.grades.get(p, 0) < 1]
        query.negatives |= dict.fromkeys(others[:depth])


def _held_out(table: CachedTable, collection: Collection) -> HeldOut:
    rows = table.take(range(len(table)))
    qrels = {row["id"]: json.loads(row["grades"]) for row in rows}
    bm25 = {
        r["id"]: dict(zip(collection.column("id", r["rows"]), r["bm25"], strict=True)) for r in rows
    }
    metrics = {f"bm25_{name}": value for name, value in ranking_metrics(bm25, qrels).items()}
    queries, candidates = ({row["id"]: row[name] for row in rows} for name in ("tokens", "rows"))
    return HeldOut(queries, candidates, qrels, metrics, table.fingerprint)
