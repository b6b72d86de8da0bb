"""Scoring given pairs of a query and a passage. It needs no labels."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from byolkit.core.data.cache import digest
from byolkit.core.data.examples import ExampleList
from byolkit.core.errors import UserError
from byolkit.core.pt import evaluation_loader, full_precision
from byolkit.core.pt.collectives import TorchProcesses
from byolkit.evaluator import Evaluator
from byolkit.retrieval.collection import Collection, files_content
from byolkit.retrieval.loading import Score
from byolkit.retrieval.model import Inputs, Preprocessor, Retriever
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.scoring import coil_score
from byolkit.retrieval.splitting import Splitter
from byolkit.retrieval.texts import is_the_query, read_corpus
from byolkit.tokens.tokenizing import bounded_batches

Scores = dict[str, dict[str, float]]  # query id: passage id: score
ByQuery = Mapping[str, Sequence[int]]


class Reranker:
    """Scores each query's candidates, which are rows of the collection, on all processes."""

    def __init__(
        self,
        queries: ByQuery,
        candidates: ByQuery,
        collection: Collection,
        retriever: Retriever,
        accelerator: Accelerator,
        **loading: int,
    ) -> None:
        """`loading` is the `batch_size`, and any `workers`."""
        # By passage, so that one which several queries share is encoded once in its batch.
        self._pairs = sorted((row, query) for query, rows in candidates.items() for row in rows)
        self._ids = collection.column("id", [row for row, _ in self._pairs])
        self._retriever, self._accelerator = retriever, accelerator
        make_batch = partial(_pair_batch, queries, collection, retriever.preprocess)
        self._loader = evaluation_loader(
            ExampleList(self._pairs, ""), make_batch, accelerator, **loading
        )

    def scores(self, score: Score = coil_score) -> Scores:
        evaluator, scores = Evaluator(self._loader, accelerator=self._accelerator), Scores()
        outputs = evaluator.outputs(self._retriever, partial(_predict, score=score))
        values = outputs["scores"].tolist()
        for (_, query), name, value in zip(self._pairs, self._ids, values, strict=True):
            own, passage = scores.setdefault(query, {}), name.split()[0]
            own[passage] = max(value, own.get(passage, -math.inf))  # of its pieces
        return scores


def rerank(
    run: Mapping[str, Sequence[str]],
    texts: Mapping[str, str],
    corpus: tuple[str, str | None, str | None],
    retriever: Retriever,
    accelerator: Accelerator,
    *,
    batch_size: int,
    cache_dir: str | None,
) -> Scores:
    """An index's scores for each query's passages. `corpus` is what `read_corpus` takes."""
    tokenizer = retriever.preprocess.passages

    def pieces() -> Iterator[Passage]:
        for batch in bounded_batches(read_corpus(*corpus), lambda passage: len(passage.text)):
            for (name, *_), own in zip(batch, Splitter(tokenizer).pieces(batch), strict=True):
                yield from (Passage(name + f" {n}" * (n > 0), text) for n, text in enumerate(own))

    def prepared() -> Collection:
        content = digest(files_content(corpus[0], "--corpus_file"), corpus[1:], "pieces")
        found = Collection(corpus[0], content, pieces, tokenizer, cache_dir)
        found.whole_texts([], retriever.preprocess)
        return found

    collection, rows = TorchProcesses(accelerator).main_first(prepared), defaultdict(list)
    wanted = {passage for passages in run.values() for passage in passages}
    for name, row in collection.rows_of(wanted).items():
        rows[name.split()[0]].append(row)
    for missing, source in (run.keys() - texts, "--queries_file"), (wanted - set(rows), corpus[0]):
        if missing:
            raise UserError(
                f"--run_file names {len(missing):,} ids that are not in {source}, such as "
                f"{min(missing)}. Check that the files belong together."
            )
    candidates = {}
    for query, passages in run.items():
        own = " ".join(collection.column("text", rows.get(query, ())))
        others = [p for p in passages if p != query or not is_the_query(own, texts[query])]
        candidates[query] = [row for passage in others or passages for row in rows[passage]]
    queries = dict(zip(run, retriever.preprocess.queries([texts[q] for q in run]), strict=True))
    parts = queries, candidates, collection, retriever, accelerator
    scores = Reranker(*parts, batch_size=batch_size).scores()
    return {query: scores[query] for query in run}


def _pair_batch(
    queries: ByQuery, collection: Collection, preprocess: Preprocessor, pairs: Any, seeds: Any
) -> tuple[Inputs, Tensor]:
    rows, names = (list(dict.fromkeys(side)) for side in zip(*pairs, strict=True))
    passages, whole = collection.column("tokens", rows), collection.whole_texts(rows, preprocess)
    cells = [names.index(name) * len(rows) + rows.index(row) for row, name in pairs]
    return preprocess([queries[name] for name in names], passages, whole), torch.tensor(cells)


def _predict(retriever: Retriever, batch: tuple[Inputs, Tensor], score: Score) -> dict[str, Tensor]:
    inputs, cells = batch
    queries, passages = inputs.split(*retriever(inputs))
    with full_precision(cells.device):  # scores near 20 have steps of 0.125 in bf16
        return {"scores": score(queries, passages).flatten()[cells]}
