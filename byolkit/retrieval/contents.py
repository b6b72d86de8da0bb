"""An index's passages at one moment: its shards, and which of their slots count in what order."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from byolkit.core.errors import UserError
from byolkit.core.manifests import DamagedError
from byolkit.formats.index import SCHEMA, are_added, fits_manifest, index_manifest, text_key
from byolkit.retrieval.model import Encoded
from byolkit.retrieval.passages import Passage, Where, passing
from byolkit.retrieval.shards import Shard, open_shards
from byolkit.retrieval.word_pieces import Statistics

Masks = Sequence[NDArray[np.bool_]]  # for each shard, the pieces that may be hits
Rows = NDArray[np.int64]

_HALF_PRECISION = 1e-3  # of |query| |passage|: the most that a product in fp16 can be off


class Contents:
    """A row is a passage's place in the corpus, and a slot its place among all the shards'."""

    def __init__(
        self, shards: Sequence[Shard], slots: Rows | None = None, pending: pa.Table | None = None
    ) -> None:
        """`slots` has each row's; without it, every slot is a row. `pending` has further slots."""
        self.shards, self.firsts = shards, np.cumsum([0, *(len(s.table) for s in shards)])
        self.table = pa.concat_tables([*(s.table for s in shards), pending or SCHEMA.empty_table()])
        self.slots = np.arange(self.firsts[-1]) if slots is None else slots
        rows = np.full(len(self.table), -1, np.int32)  # where a passage was dropped
        rows[self.slots] = np.arange(len(self.slots))
        self.rows = [rows[first:][s.owners] for s, first in zip(shards, self.firsts, strict=False)]
        self._alive = [rows >= 0 for rows in self.rows]
        self._statistics: Statistics | None = None

    @classmethod
    def open(cls, folder: Path, manifest: dict[str, Any]) -> "Contents":
        """Once open, it outlives any update. An update in the meantime makes it start again."""
        with suppress(OSError, ValueError, KeyError, EOFError, RuntimeError):
            shards = open_shards(folder, manifest["shards"])
            slots = np.load(folder / manifest["order"]) if manifest["order"] else None
            if fits_manifest(folder, manifest):
                return cls(shards, slots)
        if (now := index_manifest(folder)) != manifest and now.get("model") == manifest["model"]:
            return cls.open(folder, now)
        raise DamagedError(
            f"a part of {folder} is missing or cut short. Run the index command again, which "
            "mends it."
        )

    def __len__(self) -> int:
        return len(self.slots)

    def column(self, name: str, rows: Any) -> list[Any]:
        cells = self.table[name]
        return [cells[slot].as_py() for slot in self.slots[list(rows)].tolist()]

    def scan(self, name: str) -> Iterator[Any]:
        for start in range(0, len(self), 1000):
            yield from self.column(name, range(start, min(start + 1000, len(self))))

    def keys(self, name: str) -> Rows:
        """A column of hashes, row by row."""
        return self.table[name].to_numpy()[self.slots]

    def passage(self, row: int) -> Passage:
        return Passage.from_stored(self.table.slice(int(self.slots[row]), 1).to_pylist()[0])

    def rows_of(self, ids: Sequence[str]) -> list[int]:
        """A KeyError names one that is not there."""
        rows = np.flatnonzero(np.isin(self.keys("id_key"), list(map(text_key, ids)))).tolist()
        return list(map(dict(zip(self.column("id", rows), rows, strict=True)).__getitem__, ids))

    def only_added(self, deleted: Sequence[str]) -> "Contents":
        """What no source can give again, for when the order of the slots is lost."""
        rows = np.flatnonzero(are_added(self.keys("source")))
        latest = dict(zip(self.column("id", rows), rows, strict=True))
        slots = sorted(row for name, row in latest.items() if name not in deleted)
        return Contents(self.shards, np.array(slots, int))

    def refuse_repeated_ids(self, name: str) -> None:
        _, firsts, counts = np.unique(self.keys("id_key"), return_index=True, return_counts=True)
        for twice in self.column("id", firsts[counts > 1][:1]):
            raise UserError(f"{name}: two passages have the id {twice}. Make ids unique.")

    def statistics(self, vocabulary: int) -> Statistics:
        """Of the rows' pieces alone, so that BM25 is what a fresh build gives."""
        if self._statistics is None:
            frequencies, pieces, length = np.zeros(vocabulary, np.int64), 0, 0
            for shard, alive in zip(self.shards, self._alive, strict=True):
                frequencies[shard.words.ids] += np.ediff1d(shard.words.starts).astype(np.int64)
                if not alive.all():
                    np.subtract.at(frequencies, shard.words.entries(~alive)[1], 1)
                pieces, length = pieces + int(alive.sum()), length + int(shard.lengths[alive].sum())
            self._statistics = Statistics(frequencies, pieces, length / max(pieces, 1))
        return self._statistics

    def pieces(self, vocabulary: int) -> Iterator[tuple[int, dict[int, float], Any]]:
        """For export: each one's row, its sparse weights and its pooled vector."""
        for shard, rows in zip(self.shards, self.rows, strict=True):
            weights = shard.sparse_weights(self.statistics(vocabulary))
            found = zip(rows.tolist(), weights, shard.pooled, strict=True)
            yield from (piece for piece in found if piece[0] >= 0)

    def allowed(self, paths: Sequence[str] | None = None, where: Where | None = None) -> Masks:
        if paths is None and not where:
            return self._alive
        fitting = (passing(shard.table, paths, where or {})[shard.owners] for shard in self.shards)
        return list(map(np.logical_and, self._alive, fitting))

    def best(
        self, queries: Encoded, top_k: int, allowed: Masks, *, one_per_file: bool = False
    ) -> list[dict[int, float]]:
        """Each query's best rows with their scores, falling. A passage has its best piece's."""
        has_pieces = any(len(shard.owners) > len(shard.table) for shard in self.shards)
        depth, found = top_k * (4 if has_pieces or one_per_file else 1), list[dict[int, float]]()
        while len(found) < queries.terms.texts:
            for scores, rows in list(self._best_pieces(queries, depth, allowed))[len(found) :]:
                paths = self.column("path", rows) if one_per_file else rows
                firsts: dict[Any, tuple[int, float]] = {}
                for path, row, score in zip(paths, rows, scores, strict=True):
                    firsts.setdefault(path or row, (row, score))
                if len(firsts) < top_k and len(rows) == depth:
                    break
                found.append(dict(list(firsts.values())[:top_k]))
            depth *= 8
        return found

    def _best_pieces(
        self, queries: Encoded, top_k: int, allowed: Masks
    ) -> Iterator[tuple[list[float], list[int]]]:
        """Scores and rows. A tie goes to the earlier row."""
        count, is_dense = queries.terms.texts, queries.pooled.shape[1] > 0
        # One query is compared in fp16, which reads half the memory, and its best again in fp32.
        is_rough = count == 1 and any(shard.pooled.dtype == np.float16 for shard in self.shards)
        longest = max((shard.longest for shard in self.shards), default=0)
        margin = 2 * _HALF_PRECISION * float(queries.pooled.norm()) * longest * is_rough
        leading = torch.full((count, min(top_k, sum(map(len, self.rows)) + 1)), -torch.inf)
        found = [(np.zeros(0, np.int64), np.zeros(0, np.float32), np.zeros(0, np.int32))]
        for shard, rows, chosen in zip(self.shards, self.rows, allowed, strict=True):
            pooled = torch.from_numpy(shard.pooled)
            if is_rough:
                scores = torch.mv(pooled, queries.pooled[0].half()).float()[None]
                rough = scores[0].clone()
            else:
                scores = queries.pooled @ pooled.float().T
            if queries.terms.words is not None and self._statistics:  # which gave the weights
                shard.add_bm25(scores, queries.terms.words, self._statistics)
            if len(queries.terms.ids):
                shard.add_tokens(scores, queries)
            if not chosen.all():
                scores[:, torch.from_numpy(~chosen)] = -torch.inf
            if count == 1 and scores.numpy().max() < float(leading[0, -1]) - margin:
                continue
            own = scores.topk(min(top_k, len(rows)), sorted=False).values
            leading = torch.cat([leading, own], 1).topk(leading.shape[1]).values
            # Without the pooled half, a score of 0 is a passage that nothing matched.
            floor = (leading[:, -1:] - margin).clamp(min=-3e38 if is_dense else 1e-30)
            owners, slots = np.divmod(np.flatnonzero(scores.numpy() >= floor.numpy()), len(rows))
            exact = scores[owners, slots]
            if is_rough:
                exact += pooled[slots].float() @ queries.pooled[0] - rough[slots]
            found.append((owners, exact.numpy(), rows[slots]))
        owners, values, rows = map(np.concatenate, zip(*found, strict=True))
        order = np.lexsort((rows, -values, owners))
        for part in np.split(order, owners[order].searchsorted(np.arange(1, count))):
            yield values[part[:top_k]].tolist(), rows[part[:top_k]].tolist()
