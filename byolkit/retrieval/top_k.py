"""Exact search: each query's best passages among all the shards of an index."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from byolkit.retrieval.contents import Contents
from byolkit.retrieval.inputs import Encoded
from byolkit.retrieval.word_pieces import Statistics

Masks = Sequence[NDArray[np.bool_]]  # for each shard, the pieces that may be hits

_FP16_ERROR = 1e-3  # times |query| |passage|: the most that a dot product in fp16 can be off
# Several of the best pieces may be of one passage or file. So more are fetched, and more again.
_FIRST_DEPTH = 4
_DEPTH_GROWTH = 8


def best_passages(
    contents: Contents,
    queries: Encoded,
    top_k: int,
    allowed: Masks,
    statistics: Statistics | None = None,
    *,
    one_per_file: bool = False,
) -> list[dict[int, float]]:
    """For each query, its best rows with their scores, falling.

    A passage has the score of its best piece. `statistics` are those that weighted the queries'
    words, if the score has BM25.
    """
    has_long_passages = any(len(shard.owners) > len(shard.table) for shard in contents.shards)
    depth = top_k * _FIRST_DEPTH if has_long_passages or one_per_file else top_k
    answers: list[dict[int, float]] = []
    while len(answers) < queries.terms.texts:
        found = list(_best_pieces(contents, queries, depth, allowed, statistics))
        for scores, rows in found[len(answers) :]:
            groups = contents.column("path", rows) if one_per_file else rows
            best_of_group: dict[object, tuple[int, float]] = {}
            for group, row, score in zip(groups, rows, scores, strict=True):
                best_of_group.setdefault(group or row, (row, score))
            if len(best_of_group) < top_k and len(rows) == depth:
                break
            answers.append(dict(list(best_of_group.values())[:top_k]))
        depth *= _DEPTH_GROWTH
    return answers


def _best_pieces(
    contents: Contents, queries: Encoded, top_k: int, allowed: Masks, statistics: Statistics | None
) -> Iterator[tuple[list[float], list[int]]]:
    """For each query, the scores and rows of its best pieces. A tie goes to the earlier row."""
    count = queries.terms.texts
    # One query is compared in fp16, which reads half the memory. All pieces within the margin of
    # the best ones are then compared again in fp32.
    in_fp16 = count == 1 and any(shard.pooled.dtype == np.float16 for shard in contents.shards)
    margin = 0.0
    if in_fp16:
        largest_norm = max(shard.largest_norm for shard in contents.shards)
        margin = 2 * _FP16_ERROR * float(queries.pooled.norm()) * largest_norm
    # Without the pooled half, a score of 0 means that nothing matched, which is no hit.
    lowest_hit = torch.finfo().min if queries.pooled.shape[1] else torch.finfo().tiny
    depth = min(top_k, sum(map(len, contents.piece_rows)) + 1)
    leading = torch.full((count, depth), -torch.inf)  # the best scores so far, falling
    candidates = [(np.zeros(0, np.int64), np.zeros(0, np.float32), np.zeros(0, np.int32))]

    for shard, rows, is_allowed in zip(contents.shards, contents.piece_rows, allowed, strict=True):
        pooled = torch.from_numpy(shard.pooled)
        if in_fp16:
            approximate = torch.mv(pooled, queries.pooled[0].half()).float()
            scores = approximate[None].clone()
        else:
            scores = queries.pooled @ pooled.float().T  # (queries, pieces)
        if queries.terms.words is not None and statistics:
            shard.add_bm25(scores, queries.terms.words, statistics)
        if len(queries.terms.ids):
            shard.add_tokens(scores, queries)
        if not is_allowed.all():
            scores[:, torch.from_numpy(~is_allowed)] = -torch.inf
        if count == 1 and scores.numpy().max() < float(leading[0, -1]) - margin:
            continue
        shard_best = scores.topk(min(top_k, len(rows)), sorted=False).values
        leading = torch.cat([leading, shard_best], 1).topk(depth).values
        floor = (leading[:, -1:] - margin).clamp(min=lowest_hit)
        owners, pieces = np.divmod(np.flatnonzero(scores.numpy() >= floor.numpy()), len(rows))
        exact = scores[owners, pieces]
        if in_fp16:
            exact += pooled[pieces].float() @ queries.pooled[0] - approximate[pieces]
        candidates.append((owners, exact.numpy(), rows[pieces]))

    owners, values, rows = map(np.concatenate, zip(*candidates, strict=True))
    order = np.lexsort((rows, -values, owners))
    for of_one_query in np.split(order, owners[order].searchsorted(np.arange(1, count))):
        best = of_one_query[:top_k]
        yield values[best].tolist(), rows[best].tolist()
