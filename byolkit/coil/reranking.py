"""Scoring given pairs of a query and a passage. It needs no labels."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from torch import Tensor

from byolkit.base.errors import UserError
from byolkit.coil.collection import Collection, collection_from_files
from byolkit.data.examples import Listed
from byolkit.evaluator import Evaluator, full_precision
from byolkit.metrics.ranking import ranked
from byolkit.pt.collectives import TorchProcesses
from byolkit.pt.loaders import EvaluationSettings, evaluation_loader
from byolkit.retrieval.export import Score
from byolkit.retrieval.model import Inputs, Preprocessor, Retriever
from byolkit.retrieval.scoring import coil_score
from byolkit.retrieval.texts import is_the_query, passage_columns, read_queries

Scores = dict[str, dict[str, float]]  # query id: passage id: score


class _Settings(Protocol):
    corpus_file: str
    queries_file: str
    run_file: str
    top_k: int
    cache_dir: str | None
    per_device_eval_batch_size: int


class Reranker:
    """Scores each query's candidates, which are rows of the collection, on all processes."""

    def __init__(
        self,
        queries: Mapping[str, Sequence[int]],
        candidates: Mapping[str, Sequence[int]],
        collection: Collection,
        retriever: Retriever,
        options: EvaluationSettings,
        accelerator: Accelerator,
    ) -> None:
        # By passage, so that one which several queries share is encoded once in its batch.
        self._pairs = sorted((row, query) for query, rows in candidates.items() for row in rows)
        self._ids = collection.column("id", [row for row, _ in self._pairs])
        self._retriever, self._accelerator = retriever, accelerator
        make_batch = partial(_pair_batch, queries, collection, retriever.preprocess)
        self._loader = evaluation_loader(Listed(self._pairs, ""), make_batch, options, accelerator)

    def scores(self, score: Score = coil_score) -> Scores:
        evaluator = Evaluator(self._loader, accelerator=self._accelerator)
        return self._by_query(evaluator.outputs(self._retriever, partial(_predict, score=score)))

    def evaluate(
        self, score: Score, compute_metrics: Callable[[Scores], Mapping[str, float]]
    ) -> dict[str, float]:
        """`compute_metrics` gets {query id: {passage id: score}}."""
        evaluator = Evaluator(
            self._loader,
            compute_metrics=lambda outputs: compute_metrics(self._by_query(outputs)),
            accelerator=self._accelerator,
        )
        return evaluator.evaluate(self._retriever, partial(_predict, score=score))

    def _by_query(self, outputs: Mapping[str, Tensor]) -> Scores:
        scores: Scores = {}
        for (_, query), passage, value in zip(
            self._pairs, self._ids, outputs["scores"].tolist(), strict=True
        ):
            scores.setdefault(query, {})[passage] = value
        return scores


def rerank_run(
    run: Scores, retriever: Retriever, options: _Settings, accelerator: Accelerator
) -> Scores:
    """New scores for the best `options.top_k` passages of each query of `run`."""
    texts = read_queries(options.queries_file)

    def prepared() -> Collection:
        tokenizer, columns = retriever.preprocess.passages, passage_columns(options)
        found = collection_from_files(options.corpus_file, tokenizer, options.cache_dir, columns)
        found.whole_texts([], retriever.preprocess)
        return found

    collection = TorchProcesses(accelerator).main_first(prepared)
    best = {query: ranked(scores)[: options.top_k] for query, scores in run.items()}
    wanted = {passage for passages in best.values() for passage in passages}
    rows = collection.rows_of(wanted)
    for missing, source in (
        (run.keys() - texts, options.queries_file),
        (wanted - rows.keys(), options.corpus_file),
    ):
        if missing:
            raise UserError(
                f"{options.run_file} names {len(missing):,} ids that are not in {source}, such as "
                f"{min(missing)}. Check that the files belong together."
            )
    queries = dict(
        zip(run, retriever.preprocess.queries([texts[query] for query in run]), strict=True)
    )
    candidates = {
        query: [rows[passage] for passage in passages] for query, passages in best.items()
    }
    for query in candidates.keys() & rows.keys():
        [passage] = collection.column("text", [rows[query]])
        if is_the_query(passage, texts[query]):
            candidates[query] = [r for r in candidates[query] if r != rows[query]] or [rows[query]]
    scores = Reranker(queries, candidates, collection, retriever, options, accelerator).scores()
    return {query: scores[query] for query in run}


def _pair_batch(
    queries: Mapping[str, Sequence[int]],
    collection: Collection,
    preprocess: Preprocessor,
    pairs: list[tuple[int, str]],
    seeds: Any,
) -> tuple[Inputs, Tensor]:
    rows, names = (list(dict.fromkeys(side)) for side in zip(*pairs, strict=True))
    passages, whole = collection.column("tokens", rows), collection.whole_texts(rows, preprocess)
    inputs = preprocess([queries[name] for name in names], passages, whole)
    return inputs, torch.tensor(
        [names.index(name) * len(rows) + rows.index(row) for row, name in pairs]
    )


def _predict(retriever: Retriever, batch: tuple[Inputs, Tensor], score: Score) -> dict[str, Tensor]:
    inputs, cells = batch
    queries, passages = inputs.split(*retriever(inputs))
    with full_precision(cells.device):  # scores near 20 have steps of 0.125 in bf16
        return {"scores": score(queries, passages).flatten()[cells]}
