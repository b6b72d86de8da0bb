"""Evaluation during training: held-out queries rerank BM25's best passages."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator

from byolkit.core.options import TorchOptions
from byolkit.encoders.packed import encode, pool
from byolkit.evaluator import evaluation_mode
from byolkit.jobs.coil.training_data import TrainingData
from byolkit.metrics.embeddings import collapse_metrics, describe_collapse
from byolkit.metrics.ranking import Scores, ranking_metrics
from byolkit.retrieval.loading import Score
from byolkit.retrieval.model import Retriever
from byolkit.retrieval.reranking import Reranker, are_finite

_SAMPLED_PASSAGES = 32  # whose vectors show a collapse; they cost one small batch
_NO_SPREAD = 1e-3  # vectors that are this close are the same but for rounding
_CURE = (
    "Train again into a new --output_dir, with a lower --learning_rate and --head_learning_rate."
)


class Evaluation(NamedTuple):
    metrics: dict[str, float]  # each name begins with eval_
    failure: str  # why the model is useless, or empty


class HeldOutEvaluator:
    """`score` is the training script's."""

    def __init__(
        self,
        data: TrainingData,
        retriever: Retriever,
        score: Score,
        options: TorchOptions,
        accelerator: Accelerator,
    ) -> None:
        self._held_out = data.held_out
        self._retriever = retriever
        self._score = score
        self._reranker = Reranker(
            data.held_out.queries,
            data.held_out.candidates,
            data.collection,
            retriever,
            accelerator,
            batch_size=options.per_device_eval_batch_size,
            workers=options.dataloader_num_workers,
        )
        rows = np.linspace(0, len(data.collection) - 1, _SAMPLED_PASSAGES).astype(int).tolist()
        # Cut to a query's length, to be quick. Texts that are then the same would show no spread.
        sample = retriever.preprocess.queries(data.collection.column("text", rows))
        self._sample = list(dict.fromkeys(map(tuple, sample)))

    def evaluate(self, baseline: Mapping[str, float]) -> Evaluation:
        """All processes call it. `baseline` has the metrics of step 0, if there are any yet."""
        held_out = self._held_out
        scores = self._reranker.scores(self._score)
        metrics = ranking_metrics(scores, held_out.qrels) | held_out.bm25_metrics
        if held_out.new_qrels:  # learning the training passages by heart cannot raise this one
            metrics["new_ndcg@10"] = ranking_metrics(scores, held_out.new_qrels)["ndcg@10"]
        metrics |= collapse_metrics(self._sample_vectors())
        named = {f"eval_{name}": value for name, value in metrics.items()}
        return Evaluation(named, describe_failure(scores, named, baseline))

    @torch.no_grad()
    def _sample_vectors(self) -> np.ndarray:
        """The pooled vectors; for a model without that half, the mean of the token states."""
        retriever = self._retriever
        if retriever.settings.cls_dim > 1:
            return retriever.encode_ids(queries=self._sample)[0].pooled.numpy()
        texts = retriever.preprocess(self._sample, []).to(retriever.encoder.device).texts
        with evaluation_mode(retriever):
            return pool(encode(retriever.encoder, texts), texts, "mean").cpu().numpy()


def describe_failure(
    scores: Scores, metrics: Mapping[str, float], baseline: Mapping[str, float]
) -> str:
    """Why the retriever is useless, or an empty string.

    Ranking metrics cannot tell: with BM25 in its score, a collapsed retriever ranks as BM25 does.
    """
    if not are_finite(scores):
        return f"the retriever's scores are infinite or NaN. {_CURE}"
    rankings = [set(of_query.values()) for of_query in scores.values() if len(of_query) > 1]
    if rankings and all(len(distinct) == 1 for distinct in rankings):
        return f"the retriever gives all passages the same score, for every query. {_CURE}"
    if collapse := describe_collapse(metrics, baseline):
        return collapse
    if metrics.get("eval_spread", 1.0) < _NO_SPREAD:
        return f"the retriever has collapsed: all passages get the same vector. {_CURE}"
    return ""
