"""An index's passages at one moment: its shards, and which of their slots count in what order."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from byolkit.base.atomic import checksum
from byolkit.formats import index as first_format
from byolkit.formats.stamps import DamagedError, read_stamp
from byolkit.retrieval.model import Encoded
from byolkit.retrieval.passages import Passage, Where, passing
from byolkit.retrieval.shards import CHECKSUMS, Shard
from byolkit.retrieval.word_pieces import Statistics

Rows = NDArray[np.int64]

_HALF_PRECISION = 1e-3  # of |query| |passage|: the most that a product in fp16 can be off
_LIGHT_SHARE = 0.02  # of a query's weights


class Contents:
    """A row is a passage's place in the corpus, and a slot its place among all the shards'."""

    def __init__(self, shards: Sequence[Shard], slots: Rows | None = None) -> None:
        """`slots` has each row's. Without it, every slot is a row."""
        self.shards = shards
        self.firsts = np.cumsum([0, *map(len, shards)])
        self.slots = np.arange(self.firsts[-1]) if slots is None else slots
        rows = np.full(self.firsts[-1], -1, np.int32)  # where a passage was dropped
        rows[self.slots] = np.arange(len(self.slots))
        self.rows = np.split(rows, self.firsts[1:-1])[: len(shards)]
        self._statistics: Statistics | None = None

    @classmethod
    def open(cls, folder: Path) -> "Contents":
        """Once open, it outlives any update. An update in the meantime makes it start again."""
        stamp = read_stamp(folder)
        try:
            if stamp["format_version"] == 1:
                return cls(first_format.open_shards(folder, stamp["shards"]))
            shards = [Shard.open(folder / name) for name in stamp["shards"]]
            slots = np.load(folder / stamp["order"])
            if all(checksum(folder / name) == own for name, own in _checked(stamp).items()):
                return cls(shards, slots)
        except (OSError, ValueError, KeyError, EOFError, RuntimeError):
            pass
        if read_stamp(folder) != stamp:
            return cls.open(folder)
        raise DamagedError(
            f"a part of {folder} is missing or cut short. Run the index command again, which "
            "mends it."
        )

    def __len__(self) -> int:
        return len(self.slots)

    def column(self, name: str, rows: Sequence[int]) -> list[Any]:
        cells = self._cells(name)
        return [cells[slot].as_py() for slot in self.slots[list(rows)].tolist()]

    def scan(self, name: str) -> Iterator[Any]:
        for start in range(0, len(self), 1000):
            yield from self.column(name, range(start, min(start + 1000, len(self))))

    def keys(self, name: str) -> Rows:
        """A column of hashes, row by row."""
        return self._cells(name).to_numpy()[self.slots] if self.shards else self.slots

    def passage(self, row: int) -> Passage:
        *fields, metadata = (self.column(name, [row])[0] for name in Passage._fields[:5])
        return Passage(*fields, json.loads(metadata))  # type: ignore[call-arg]

    def statistics(self, vocabulary: int) -> Statistics:
        """Of the rows alone, so that BM25 is what a fresh build gives."""
        if self._statistics is None:
            frequencies, length = np.zeros(vocabulary, np.int64), 0
            for shard, rows in zip(self.shards, self.rows, strict=True):
                frequencies[shard.words.ids] += np.ediff1d(shard.words.starts).astype(np.int64)
                if (rows < 0).any():
                    np.subtract.at(frequencies, shard.words.entries(rows < 0)[1], 1)
                length += int(shard.lengths[rows >= 0].sum())
            self._statistics = Statistics(frequencies, len(self), length / max(len(self), 1))
        return self._statistics

    def allowed(
        self, path: str | None = None, where: Where | None = None
    ) -> list[NDArray[np.bool_]]:
        """For each shard, the slots that may be hits."""
        if path is None and not where:
            return self._alive
        tables = (shard.table for shard in self.shards)
        return [a & passing(t, path, where or {}) for a, t in zip(self._alive, tables, strict=True)]

    def best(
        self, queries: Encoded, top_k: int, allowed: Sequence[NDArray[np.bool_]]
    ) -> Iterator[tuple[list[float], list[int]]]:
        """Each query's best scores, falling, and their rows. A tie goes to the earlier row."""
        count, is_dense = queries.terms.texts, queries.pooled.shape[1] > 0
        # One query is compared in fp16, which reads half the memory, and its best again in fp32.
        is_rough = count == 1 and any(shard.pooled.dtype == np.float16 for shard in self.shards)
        longest = max((shard.longest for shard in self.shards), default=0)
        margin = 2 * _HALF_PRECISION * float(queries.pooled.norm()) * longest * is_rough
        common = None
        if is_rough and queries.terms.words is not None:
            # Common words weigh little and have the longest lists, so they too wait for the best.
            common, rare = queries.terms.words.split_off_lightest(_LIGHT_SHARE)
            queries = queries._replace(terms=replace(queries.terms, words=rare))
            margin += float(common.values.sum())
        leading = torch.full((count, min(top_k, len(self) + 1)), -torch.inf)
        found = [(np.zeros(0, np.int64), np.zeros(0, np.float32), np.zeros(0, np.int32))]
        for shard, rows, chosen in zip(self.shards, self.rows, allowed, strict=True):
            pooled = torch.from_numpy(shard.pooled)
            if is_rough:
                scores = torch.mv(pooled, queries.pooled[0].half()).float()[None]
                rough = scores[0].clone()
            else:
                scores = queries.pooled @ pooled.float().T
            self._add_matches(scores, shard, queries)
            if not chosen.all():
                scores[:, torch.from_numpy(~chosen)] = -torch.inf
            if count == 1 and scores.numpy().max() < float(leading[0, -1]) - margin:
                continue
            own = scores.topk(min(top_k, len(shard)), sorted=False).values
            leading = torch.cat([leading, own], 1).topk(leading.shape[1]).values
            # Without the pooled half, a score of 0 is a passage that nothing matched.
            floor = (leading[:, -1:] - margin).clamp(min=-3e38 if is_dense else 1e-30)
            owners, slots = np.divmod(np.flatnonzero(scores.numpy() >= floor.numpy()), len(shard))
            exact = scores[owners, slots]
            if is_rough:
                exact += pooled[slots].float() @ queries.pooled[0] - rough[slots]
            if common is not None and self._statistics:
                exact += shard.bm25_of(slots, common, self._statistics)
            found.append((owners, exact.numpy(), rows[slots]))
        owners, values, rows = map(np.concatenate, zip(*found, strict=True))
        order = np.lexsort((rows, -values, owners))
        for part in np.split(order, owners[order].searchsorted(np.arange(1, count))):
            yield values[part[:top_k]].tolist(), rows[part[:top_k]].tolist()

    def _add_matches(self, scores: Tensor, shard: Shard, queries: Encoded) -> None:
        if queries.terms.words is not None:
            assert self._statistics is not None  # which gave the queries their weights
            shard.add_bm25(scores, queries.terms.words, self._statistics)
        if len(queries.terms.ids):
            shard.add_tokens(scores, queries)

    @cached_property
    def _alive(self) -> list[NDArray[np.bool_]]:
        return [rows >= 0 for rows in self.rows]

    def _cells(self, name: str) -> pa.ChunkedArray:
        return pa.chunked_array([c for shard in self.shards for c in shard.table[name].chunks])


def _checked(stamp: dict[str, Any]) -> dict[str, str]:
    """The small files that tie the stamp to just these shards."""
    sums = {f"{name}/{CHECKSUMS}": own for name, own in stamp["shards"].items()}
    return sums | {stamp["order"]: stamp["order_checksum"]}
