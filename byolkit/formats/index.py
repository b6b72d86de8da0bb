"""Indexes of format 1: one table of passages, and shards of fp32 vectors without BM25."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from byolkit.retrieval.passages import SCHEMA
from byolkit.retrieval.shards import Lists, Shard, mapped_array, mapped_table, shard_folder


def open_shards(folder: Path, count: int) -> list[Shard]:
    rows, shards, first = mapped_table(folder / "passages/rows.arrow"), [], 0
    none = np.zeros(0, np.int32)
    no_words = Lists.inverted(none, none, none)._asdict()
    for number in range(count):
        starts, passages, vectors, pooled = (
            mapped_array(shard_folder(folder, number) / f"{name}.npy")
            for name in ("starts", "passages", "vectors", "pooled")
        )
        size, ids = len(pooled), np.arange(len(starts) - 1, dtype=np.int32)
        tokens = Lists(ids, starts, passages, vectors)._asdict()
        arrays = {"pooled": pooled, "lengths": np.zeros(size, np.int32), "longest": [0]}
        arrays |= {f"token_{name}": array for name, array in tokens.items()}
        arrays |= {f"word_{name}": array for name, array in no_words.items()}
        columns = {name: rows[name].slice(first, size) for name in ("id", "text", "key")}
        for name, value in {"path": "", "heading": "", "metadata": "{}", "facets": []}.items():
            columns[name] = pa.repeat(pa.scalar(value, SCHEMA.field(name).type), size)
        shards.append(Shard(pa.table(columns), arrays))
        first += size
    return shards
