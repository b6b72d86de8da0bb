"""An index's passages at one moment: its shards, and which of their slots count, in what order.

A *row* is a passage's place in the corpus. A *slot* is its place among all the shards' tables,
where passages that were dropped still lie.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from byolkit.core.errors import UserError
from byolkit.core.manifests import DamagedError
from byolkit.formats.index import (
    SCHEMA,
    IndexManifest,
    are_added,
    fits_manifest,
    index_manifest,
    text_key,
)
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.shards import Shard, open_shards
from byolkit.retrieval.word_pieces import Statistics

Indices = NDArray[np.int64]

_SCANNED_AT_ONCE = 1000


class Piece(NamedTuple):
    """A passage, or a part of a long one, as another search engine takes it."""

    row: int
    sparse: dict[int, float]
    dense: np.ndarray


class Contents:
    """`slots` has each row's slot; without it, every slot is a row.

    `pending` holds further slots: passages that an update has yet to encode.
    """

    def __init__(
        self, shards: Sequence[Shard], slots: Indices | None = None, pending: pa.Table | None = None
    ) -> None:
        self.shards = shards
        self.first_slots = np.cumsum([0, *(len(shard.table) for shard in shards)])
        tables = [shard.table for shard in shards]
        self.table = pa.concat_tables([*tables, pending or SCHEMA.empty_table()])
        self.slots = np.arange(self.first_slots[-1]) if slots is None else slots
        row_of_slot = np.full(len(self.table), -1, np.int32)
        row_of_slot[self.slots] = np.arange(len(self.slots))
        # For each shard: the row of each piece, or -1 if its passage was dropped.
        self.piece_rows = [
            row_of_slot[first:][shard.owners]
            for shard, first in zip(shards, self.first_slots, strict=False)
        ]
        self.live_pieces = [rows >= 0 for rows in self.piece_rows]
        self._statistics: Statistics | None = None

    @classmethod
    def open(cls, folder: Path, manifest: IndexManifest) -> "Contents":
        """Once open, they outlive any update. If one commits meanwhile, this opens its result."""
        with suppress(OSError, ValueError, KeyError, EOFError, RuntimeError):
            shards = open_shards(folder, manifest["shards"])
            slots = np.load(folder / manifest["order"]) if manifest["order"] else None
            is_finite = all(np.isfinite(shard.largest_norm) for shard in shards)
            if is_finite and fits_manifest(folder, manifest):
                return cls(shards, slots)
        latest = index_manifest(folder)
        if latest != manifest and latest["model"] == manifest["model"]:
            return cls.open(folder, latest)
        raise DamagedError(
            f"a part of {folder} is missing or damaged. Run the index command again to mend it."
        )

    def __len__(self) -> int:
        return len(self.slots)

    def column(self, name: str, rows: Iterable[int]) -> list[Any]:
        """The cells of these rows, of the type that SCHEMA gives the column."""
        cells = self.table[name]
        return [cells[slot].as_py() for slot in self.slots[list(rows)].tolist()]

    def scan(self, name: str) -> Iterator[str]:
        """A whole column of strings, row by row."""
        for start in range(0, len(self), _SCANNED_AT_ONCE):
            yield from self.column(name, range(start, min(start + _SCANNED_AT_ONCE, len(self))))

    def hashes(self, name: str) -> NDArray[np.int64]:
        """A whole column of hashes, row by row."""
        return self.table[name].to_numpy()[self.slots]

    def passage(self, row: int) -> Passage:
        return Passage.from_table(self.table.slice(int(self.slots[row]), 1))[0]

    def rows_of(self, ids: Sequence[str]) -> list[int]:
        """A KeyError names an id that is not there."""
        rows = np.flatnonzero(np.isin(self.hashes("id_key"), list(map(text_key, ids)))).tolist()
        row_by_id = dict(zip(self.column("id", rows), rows, strict=True))
        return [row_by_id[name] for name in ids]

    def fields(self) -> set[str]:
        """The names of all the passages' metadata."""
        facets = self.table["facets"]
        is_live = np.isin(pc.list_parent_indices(facets).to_numpy(), self.slots)
        names = pc.split_pattern(pc.list_flatten(facets).filter(is_live), "=", max_splits=1)
        return set(pc.list_element(names, 0).unique().to_pylist())

    def only_added(self, deleted: Sequence[str]) -> "Contents":
        """The passages that no source can give again, for when the order of the slots is lost."""
        rows = np.flatnonzero(are_added(self.hashes("source")))
        latest = dict(zip(self.column("id", rows), rows, strict=True))
        slots = sorted(row for name, row in latest.items() if name not in deleted)
        return Contents(self.shards, np.array(slots, int))

    def check_unique_ids(self, source: str) -> None:
        _, firsts, counts = np.unique(self.hashes("id_key"), return_index=True, return_counts=True)
        if (counts > 1).any():
            [repeated] = self.column("id", firsts[counts > 1][:1])
            raise UserError(f"{source}: two passages have the id {repeated}. Make ids unique.")

    def statistics(self, vocabulary: int) -> Statistics:
        """BM25's statistics without the dropped passages, so that they are a fresh build's."""
        if self._statistics is None:
            frequencies = np.zeros(vocabulary, np.int64)
            pieces = 0
            length = 0
            for shard, is_live in zip(self.shards, self.live_pieces, strict=True):
                frequencies[shard.words.ids] += np.ediff1d(shard.words.starts).astype(np.int64)
                if not is_live.all():
                    np.subtract.at(frequencies, shard.words.entries(~is_live)[1], 1)
                pieces += int(is_live.sum())
                length += int(shard.lengths[is_live].sum())
            self._statistics = Statistics(frequencies, pieces, length / max(pieces, 1))
        return self._statistics

    def pieces(self, vocabulary: int) -> Iterator[Piece]:
        """Every piece, for an export. Those of one passage follow each other."""
        for shard, rows in zip(self.shards, self.piece_rows, strict=True):
            weights = shard.sparse_weights(self.statistics(vocabulary))
            pieces = map(Piece, rows.tolist(), weights, shard.pooled)
            yield from (piece for piece in pieces if piece.row >= 0)
