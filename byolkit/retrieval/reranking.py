"""Scoring given pairs of a query and a passage. It needs no labels."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from accelerate import Accelerator
from torch import Tensor

from byolkit.core.data.cache import digest
from byolkit.core.data.examples import ExampleList
from byolkit.core.data.randomness import Seeds
from byolkit.core.errors import UserError
from byolkit.core.pt import evaluation_loader, full_precision
from byolkit.evaluator import Evaluator
from byolkit.metrics.ranking import Scores
from byolkit.retrieval.collection import Collection, hash_data_files
from byolkit.retrieval.inputs import Inputs, Preprocessor
from byolkit.retrieval.loading import Score
from byolkit.retrieval.model import Retriever
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.scoring import coil_score
from byolkit.retrieval.splitting import Splitter
from byolkit.retrieval.texts import is_the_query, read_corpus
from byolkit.tokens.tokenizing import bounded_batches

ByQuery = Mapping[str, Sequence[int]]
_Pair = tuple[int, str]  # a passage's row, and a query's id


class Reranker:
    """Scores each query's candidates, on all processes.

    `queries` has each query's token ids, and `candidates` its rows of the collection.
    """

    def __init__(
        self,
        queries: ByQuery,
        candidates: ByQuery,
        collection: Collection,
        retriever: Retriever,
        accelerator: Accelerator,
        *,
        batch_size: int,
        workers: int = 0,
    ) -> None:
        self._retriever = retriever
        self._accelerator = accelerator
        # By passage, so that one which several queries have is encoded once in its batch.
        self._pairs = sorted((row, query) for query, rows in candidates.items() for row in rows)
        self._passage_ids = collection.column("id", [row for row, _ in self._pairs])
        self._loader = evaluation_loader(
            ExampleList(self._pairs, ""),
            partial(_pair_batch, queries, collection, retriever.preprocess),
            accelerator,
            batch_size=batch_size,
            workers=workers,
        )

    def scores(self, score: Score = coil_score) -> Scores:
        """A passage that is in pieces gets the score of its best one."""
        evaluator = Evaluator(self._loader, accelerator=self._accelerator)
        values = evaluator.outputs(self._retriever, partial(_predict, score=score))["scores"]
        pairs = zip(self._pairs, self._passage_ids, values.tolist(), strict=True)
        scores: dict[str, dict[str, float]] = {}
        for (_, query), piece, value in pairs:
            of_query = scores.setdefault(query, {})
            passage = piece.split()[0]
            of_query[passage] = max(value, of_query.get(passage, -math.inf))
        return scores


def collection_of_pieces(
    corpus_file: str,
    id_column: str | None,
    text_column: Sequence[str],
    retriever: Retriever,
    cache_dir: str | None,
) -> Collection:
    """The corpus as an index splits it. A long passage's later pieces have the ids `ID 1` etc."""
    splitter = Splitter(retriever.preprocess.passages)

    def pieces() -> Iterator[Passage]:
        passages = read_corpus(corpus_file, id_column, text_column)
        for batch in bounded_batches(passages, lambda passage: len(passage.text)):
            for passage, (first, *others) in zip(batch, splitter.pieces(batch), strict=True):
                yield Passage(passage.id, first)
                for number, text in enumerate(others, 1):
                    yield Passage(f"{passage.id} {number}", text)

    files = hash_data_files(corpus_file, "--corpus_file")
    content = digest(files, id_column, text_column, "pieces")
    return Collection(corpus_file, content, pieces, retriever.preprocess, cache_dir)


def rerank(
    run: Mapping[str, Sequence[str]],
    query_texts: Mapping[str, str],
    collection: Collection,
    retriever: Retriever,
    accelerator: Accelerator,
    *,
    batch_size: int,
) -> Scores:
    """The scores that an index would give to each query's passages."""
    passage_ids = {passage for passages in run.values() for passage in passages}
    rows = defaultdict(list)
    for piece, row in collection.rows_of(passage_ids).items():
        rows[piece.split()[0]].append(row)
    _check_known(run.keys() - query_texts.keys(), "--queries_file")
    _check_known(passage_ids - rows.keys(), "--corpus_file")

    candidates = {}
    for query, passages in run.items():
        namesake = " ".join(collection.column("text", rows.get(query, ())))
        finds_itself = is_the_query(namesake, query_texts[query])
        others = [passage for passage in passages if not (passage == query and finds_itself)]
        candidates[query] = [row for passage in others or passages for row in rows[passage]]
    tokens = retriever.preprocess.queries([query_texts[query] for query in run])
    queries = dict(zip(run, tokens, strict=True))
    reranker = Reranker(
        queries, candidates, collection, retriever, accelerator, batch_size=batch_size
    )
    with accelerator.autocast():
        scores = reranker.scores()
    if not are_finite(scores):
        raise UserError(
            "--model: some scores are infinite or NaN, so no run was written. If this was in "
            "fp16, launch with --mixed_precision bf16 or no."
        )
    return {query: scores[query] for query in run}


def are_finite(scores: Scores) -> bool:
    return all(math.isfinite(value) for of_query in scores.values() for value in of_query.values())


def _check_known(missing: set[str], flag: str) -> None:
    if missing:
        raise UserError(
            f"--run_file names {len(missing):,} ids that are not in {flag}, such as "
            f"{min(missing)}. Check that the files belong together."
        )


def _pair_batch(
    queries: ByQuery,
    collection: Collection,
    preprocess: Preprocessor,
    pairs: list[_Pair],
    seeds: Seeds,
) -> tuple[Inputs, Tensor]:
    """The distinct queries and passages, and each pair's cell in the matrix of their scores."""
    rows = list(dict.fromkeys(row for row, _ in pairs))
    names = list(dict.fromkeys(name for _, name in pairs))
    inputs = preprocess(
        [queries[name] for name in names],
        collection.column("tokens", rows),
        collection.bm25_inputs(rows),
    )
    cells = [names.index(name) * len(rows) + rows.index(row) for row, name in pairs]
    return inputs, torch.tensor(cells)


def _predict(retriever: Retriever, batch: tuple[Inputs, Tensor], score: Score) -> dict[str, Tensor]:
    inputs, cells = batch
    queries, passages = inputs.split(*retriever(inputs))
    with full_precision(cells.device):  # scores near 20 have steps of 0.125 in bf16
        return {"scores": score(queries, passages).flatten()[cells]}
