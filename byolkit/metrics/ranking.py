"""Ranking metrics, equal to trec_eval's."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

Scores = Mapping[str, Mapping[str, float]]  # by query id and passage id: a score, or a grade

_CUTOFF = 10
_RECALL_DEPTHS = (10, 100, 1000)


def ranked(scores: Mapping[str, float]) -> list[str]:
    """Best first. As in trec_eval, scores are single precision, and ties go to the later id."""
    return sorted(scores, key=lambda passage: (np.float32(scores[passage]), passage), reverse=True)


def ranking_metrics(run: Scores, qrels: Scores) -> dict[str, float]:
    """nDCG@10, MRR@10 and recall, averaged over the run's judged queries.

    A grade of 1 or more is relevant. Recall is given at 10, and at 100 and 1,000 if the run is
    that deep. The result is empty if no query is judged.
    """
    deepest = max(map(len, run.values()), default=0)
    depths = [depth for depth in _RECALL_DEPTHS if depth <= max(deepest, _CUTOFF)]
    rows = [_query_metrics(run[query], qrels[query], depths) for query in run.keys() & qrels.keys()]
    if not rows:
        return {}
    return {name: math.fsum(row[name] for row in rows) / len(rows) for name in rows[0]}


def _query_metrics(
    scores: Mapping[str, float], judged: Mapping[str, float], depths: Sequence[int]
) -> dict[str, float]:
    grades = [max(judged.get(passage, 0), 0) for passage in ranked(scores)]
    ideal = sorted((grade for grade in judged.values() if grade > 0), reverse=True)
    ranks = [rank for rank, grade in enumerate(grades, 1) if grade >= 1]
    relevant = max(1, sum(grade >= 1 for grade in ideal))
    metrics = {
        "ndcg@10": _discounted_gain(grades) / _discounted_gain(ideal) if ideal else 0.0,
        "mrr@10": 1 / ranks[0] if ranks and ranks[0] <= _CUTOFF else 0.0,
    }
    for depth in depths:
        metrics[f"recall@{depth}"] = sum(rank <= depth for rank in ranks) / relevant
    return metrics


def _discounted_gain(grades: Sequence[float]) -> float:
    return sum(grade / math.log2(rank + 1) for rank, grade in enumerate(grades[:_CUTOFF], 1))
