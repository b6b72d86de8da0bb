"""Queries with their positives and hard negatives, and held-out ones with BM25's candidates."""

import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from byolkit.core.console import warn
from byolkit.core.data.cache import Batches, CachedTable, cache_folder, cached_table, digest
from byolkit.core.data.examples import ExampleList, Examples, hold_out
from byolkit.core.errors import UserError
from byolkit.jobs.coil.bm25 import BM25
from byolkit.jobs.coil.judgments import Judgments, Query
from byolkit.jobs.coil.layouts import demo_groups
from byolkit.jobs.coil.options import RetrievalDataOptions
from byolkit.metrics.ranking import Scores, ranked, ranking_metrics
from byolkit.readers import python_reference
from byolkit.readers.trec import read_run
from byolkit.retrieval.collection import Collection, hash_data_files
from byolkit.retrieval.model import Retriever
from byolkit.retrieval.texts import is_the_query
from byolkit.tokens.tokenizing import TextTokenizer, bounded_batches

_DEMO = f"a demo on {python_reference.DESCRIPTION} (give --train_file to use your own pairs)"

_INTEGERS = pa.list_(pa.int64())
_TRAINING_SCHEMA = pa.schema(  # of batches.TrainingQuery
    dict.fromkeys(("tokens", "positives", "positive_keys", "negatives"), _INTEGERS)
)
_EVALUATION_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "tokens": _INTEGERS,
        "grades": pa.string(),  # JSON
        "rows": _INTEGERS,  # BM25's best passages
        "bm25": pa.list_(pa.float64()),  # their scores
    }
)


class HeldOut(NamedTuple):
    """Queries to evaluate on. Each has BM25's best passages, whether or not a positive is there."""

    queries: dict[str, list[int]]  # token ids
    candidates: dict[str, list[int]]  # rows of the collection
    qrels: Scores
    new_qrels: Scores  # of the queries whose relevant passages are no training query's positives
    bm25_metrics: dict[str, float]
    fingerprint: str


class TrainingData(NamedTuple):
    collection: Collection
    train: Examples[object]  # of batches.TrainingQuery
    held_out: HeldOut
    summary: dict[str, str]  # for the lines that a run starts with


def load_training_data(options: RetrievalDataOptions, retriever: Retriever) -> TrainingData:
    """Tokenize the data and mine its negatives, or load both from the cache."""
    judgments = Judgments(options, retriever.tokenizer)
    name = options.corpus_file or options.train_file or options.eval_file or _DEMO
    files = options.files.items()
    hashes = {flag: hash_data_files(file, f"--{flag}") for flag, file in files if file}
    negatives_hash = hashes.pop("negatives_file", None)
    text_column = options.text_column_key
    content = digest(hashes or demo_groups(), options.query_column, text_column)
    corpus_content = digest(hashes.get("corpus_file", content), options.id_column, text_column)
    collection = Collection(
        name, corpus_content, judgments.passages, retriever.preprocess, options.cache_dir
    )
    tokenizer = retriever.preprocess.queries
    miner = _Miner(options, judgments, collection, tokenizer, name)
    sizes = options.max_train_samples, options.max_eval_samples
    key = content, collection.fingerprint, tokenizer.fingerprint, sizes

    folder = cache_folder(options.cache_dir, "candidates", *key, [options.eval_depth])
    candidates = cached_table(folder, _EVALUATION_SCHEMA, miner.evaluation_rows)
    evaluation = f"{len(candidates):,} queries; each reranks BM25's best {options.eval_depth}"
    if not options.do_train:
        held_out = _held_out(candidates, collection, train=None)
        return TrainingData(
            collection, ExampleList([None], ""), held_out, {"evaluation": evaluation}
        )

    mining = negatives_hash, options.negative_depth, options.train_group_size > 1
    folder = cache_folder(options.cache_dir, "queries", *key, mining)
    train = cached_table(folder, _TRAINING_SCHEMA, miner.training_rows)
    train.fingerprint = digest(train.fingerprint, collection.fingerprint)  # it holds only rows
    held_out = _held_out(candidates, collection, train)
    summary = {
        "data": _describe(name, collection, train),
        "evaluation": f"{evaluation}; {len(held_out.new_qrels):,} ask for new passages",
    }
    return TrainingData(collection, train, held_out, summary)


class _Miner:
    """Makes the rows of both tables. It reads nothing unless the cache lacks one of them."""

    def __init__(
        self,
        options: RetrievalDataOptions,
        judgments: Judgments,
        collection: Collection,
        tokenizer: TextTokenizer,
        name: str,
    ) -> None:
        self._options = options
        self._judgments = judgments
        self._collection = collection
        self._tokenizer = tokenizer
        self._name = name

    def training_rows(self, counts: dict[str, int]) -> Batches:
        options = self._options
        queries, _ = self._split
        if options.negatives_file:
            _add_negatives_from_run(queries, options.negatives_file, options.negative_depth)
        ids = (passage for query in queries for passage in (*query.grades, *query.negatives))
        row_of = self._collection.rows_of(ids)
        counts["mined"] = 0
        for batch in self._tokenized(queries):
            rows = []
            for query, tokens in batch:
                positives = _positive_rows(query, row_of)
                negatives = [row_of[passage] for passage in query.negatives if passage in row_of]
                if not negatives and options.train_group_size > 1:
                    found = self._search(query, options.negative_depth + len(positives))
                    negatives = [row for row, score in found.items() if score > 0]
                    counts["mined"] += 1
                positive_keys = self._collection.column("key", positives)
                keys = zip(negatives, self._collection.column("key", negatives), strict=True)
                negatives = [row for row, key in keys if key not in positive_keys]
                rows.append((tokens, positives, positive_keys, negatives))
            yield rows

    def evaluation_rows(self, counts: dict[str, int]) -> Batches:
        _, queries = self._split
        for batch in self._tokenized(queries):
            rows = []
            for query, tokens in batch:
                found = self._search(query, self._options.eval_depth)
                grades = json.dumps(query.grades)
                rows.append((query.id, tokens, grades, list(found), list(found.values())))
            yield rows

    @cached_property
    def _split(self) -> tuple[list[Query], list[Query]]:
        """The queries to train on, and those to evaluate on."""
        options = self._options
        training, evaluation = self._judgments.queries()
        training = self._answerable(training)
        if evaluation is not None and not self._answerable(evaluation):
            raise UserError(f"{options.eval_file} holds no queries with an answer. Check the file.")
        if options.do_train and not training:
            raise UserError(f"{self._name} has no queries with an answer. Check the files.")
        return hold_out(
            training,
            evaluation,
            max_train=options.max_train_samples,
            max_eval=options.max_eval_samples,
        )

    @cached_property
    def _bm25(self) -> BM25:
        return BM25(self._collection.scan("text"))

    def _search(self, query: Query, depth: int) -> dict[int, float]:
        """BM25's best rows with their scores, without the query itself."""
        rows, scores = self._bm25.search(query.text, depth)
        found = dict(zip(rows, scores, strict=True))
        ids = self._collection.column("id", rows)
        if query.id in ids and query.grades.get(query.id, 0) < 1:
            row = rows[ids.index(query.id)]
            if is_the_query(self._collection.column("text", [row])[0], query.text):
                del found[row]
        return found

    def _tokenized(self, queries: list[Query]) -> Iterator[Iterator[tuple[Query, list[int]]]]:
        for batch in bounded_batches(queries, lambda query: len(query.text)):
            yield zip(batch, self._tokenizer([query.text for query in batch]), strict=True)

    def _answerable(self, queries: list[Query]) -> list[Query]:
        row_of = self._collection.rows_of(passage for query in queries for passage in query.grades)
        kept = [query for query in queries if _positive_rows(query, row_of)]
        if queries and not kept:
            example = next(iter(queries[0].grades | queries[0].negatives))
            raise UserError(
                f"no relevant passage, such as {example[:40]!r}, is in {self._name}. "
                "Check that the corpus and the judgments belong together."
            )
        if len(kept) < len(queries):
            warn(f"{len(queries) - len(kept):,} queries have no relevant passage in {self._name}.")
        return kept


def _positive_rows(query: Query, row_of: Mapping[str, int]) -> list[int]:
    return [row_of[name] for name, grade in query.grades.items() if grade >= 1 and name in row_of]


def _add_negatives_from_run(queries: list[Query], pattern: str, depth: int) -> None:
    run = read_run(pattern, "--negatives_file")
    if not any(query.id in run for query in queries):
        raise UserError(
            f"--negatives_file: {pattern} ranks none of the training queries. Search them first."
        )
    for query in queries:
        others = [name for name in ranked(run.get(query.id, {})) if query.grades.get(name, 0) < 1]
        query.negatives |= dict.fromkeys(others[:depth])


def _held_out(table: CachedTable, collection: Collection, train: CachedTable | None) -> HeldOut:
    rows = table.take(range(len(table)))
    qrels = {row["id"]: json.loads(row["grades"]) for row in rows}
    bm25_run = {
        row["id"]: dict(zip(collection.column("id", row["rows"]), row["bm25"], strict=True))
        for row in rows
    }
    new_qrels = {}
    if train is not None:
        positive_rows = train.arrow["positives"].combine_chunks().flatten().unique().to_pylist()
        trained_on = set(collection.column("id", positive_rows))
        new_qrels = {
            query: grades
            for query, grades in qrels.items()
            if trained_on.isdisjoint(passage for passage, grade in grades.items() if grade >= 1)
        }
    bm25_metrics = ranking_metrics(bm25_run, qrels)
    return HeldOut(
        queries={row["id"]: row["tokens"] for row in rows},
        candidates={row["id"]: row["rows"] for row in rows},
        qrels=qrels,
        new_qrels=new_qrels,
        bm25_metrics={f"bm25_{name}": value for name, value in bm25_metrics.items()},
        fingerprint=table.fingerprint,
    )


def _describe(name: str, collection: Collection, train: CachedTable) -> str:
    description = f"{name}: {len(collection):,} passages"
    if cut := collection.table.counts["cut"]:
        description += f" ({cut:,} cut to --max_passage_length)"
    description += f", {len(train):,} queries"
    if mined := train.counts["mined"]:
        description += f"; BM25 negatives for {mined:,}"
    return description
