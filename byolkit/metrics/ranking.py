"""Ranking metrics, equal to trec_eval's."""

import math
from collections.abc import Mapping

import numpy as np

Scores = Mapping[str, Mapping[str, float]]  # query id: passage id: score or grade

_RECALL_DEPTHS = (10, 100, 1000)


def ranked(scores: Mapping[str, float]) -> list[str]:
    """Best first. As in trec_eval, scores are single precision, and ties go to the later id."""
    return sorted(scores, key=lambda passage: (np.float32(scores[passage]), passage), reverse=True)


def ranking_metrics(run: Scores, qrels: Scores) -> dict[str, float]:
    """Means over the run's judged queries. A grade of 1 or more is relevant.

    Recall is given at 10, and at 100 and 1,000 if the run is that deep.
    """
    deepest = max(map(len, run.values()), default=0)
    depths = [depth for depth in _RECALL_DEPTHS if depth <= max(deepest, 10)]
    per_query = []
    for query in run.keys() & qrels.keys():
        grades = [max(qrels[query].get(passage, 0), 0) for passage in ranked(run[query])]
        ideal = sorted((grade for grade in qrels[query].values() if grade > 0), reverse=True)
        hits = [rank for rank, grade in enumerate(grades, 1) if grade >= 1]
        relevant = max(1, sum(grade >= 1 for grade in ideal))
        per_query.append(
            {
                "ndcg@10": _gain(grades[:10]) / _gain(ideal[:10]) if ideal else 0.0,
                "mrr@10": 1 / hits[0] if hits and hits[0] <= 10 else 0.0,
                **{f"recall@{k}": sum(rank <= k for rank in hits) / relevant for k in depths},
            }
        )
    if not per_query:
        return {}
    return {name: math.fsum(q[name] for q in per_query) / len(per_query) for name in per_query[0]}


def _gain(grades: list[float]) -> float:
    return sum(grade / math.log2(rank + 1) for rank, grade in enumerate(grades, 1))
