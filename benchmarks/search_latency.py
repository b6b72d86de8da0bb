"""Scoring one query against 100,000 made-up passages: stop words beside rare words.

    python benchmarks/search_latency.py

Passages have 60 tokens drawn by Zipf's law, so the commonest tokens' lists are very long. The
figures are the index's alone, without encoding the query.
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from byolkit.console import format_table
from byolkit.retrieval.model import Encoded, Terms
from byolkit.retrieval.shards import Shard, write_shard

VOCABULARY, SHARDS, PASSAGES, LENGTH = 30_000, 5, 20_000, 60
QUERIES = {"8 stop words": np.arange(8), "8 rare words": np.arange(8) * 1000 + 5000}
MODELS = {"uniCOIL": (1, 0), "tokens only": (32, 0), "full": (32, 768)}


def made_up(ids: NDArray[np.int64], token_dim: int, cls_dim: int) -> Encoded:
    texts, length = ids.shape
    terms = Terms(ids.flatten(), np.repeat(np.arange(texts), length), texts)
    return Encoded(terms, torch.rand(ids.size, token_dim), torch.rand(texts, cls_dim))


def milliseconds(shards: list[Shard], query: Encoded) -> float:
    timings = []
    for _ in range(9):
        began = time.perf_counter()
        for shard in shards:
            shard.scores(query).topk(1000)
        timings.append(time.perf_counter() - began)
    return 1000 * statistics.median(timings)


if __name__ == "__main__":
    rng, frequencies = np.random.default_rng(0), 1 / np.arange(1, VOCABULARY + 1)
    rows = [["ms for a query", *QUERIES]]
    for name, sizes in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folders = [Path(scratch, str(number)) for number in range(SHARDS)]
            for folder in folders:
                tokens = rng.choice(
                    VOCABULARY, (PASSAGES, LENGTH), p=frequencies / frequencies.sum()
                )
                write_shard(folder, [made_up(tokens, *sizes)], VOCABULARY)
            opened = [Shard(folder) for folder in folders]
            queries = (made_up(ids[None], *sizes) for ids in QUERIES.values())
            rows.append([name, *(f"{milliseconds(opened, query):.0f}" for query in queries)])
    print(format_table(rows))
