"""An update's first pass: what the shards already hold, and what is left to encode."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from byolkit.base.atomic import disk_errors, remove_folder
from byolkit.base.errors import UserError
from byolkit.data.tokenizing import bounded_batches
from byolkit.formats.stamps import DamagedError, read_stamp
from byolkit.retrieval.contents import Contents, Rows
from byolkit.retrieval.passages import SCHEMA, Passage
from byolkit.retrieval.shards import Shard, is_whole, mapped_table, shard_folder

PENDING = ".pending.byolkit-partial"

Entry = Passage | Rows  # a passage, or rows of the old contents that stay

_MAX_SHARD_PASSAGES = 20_000
_MAX_SMALL_SHARDS = 8


@dataclass
class Plan:
    kept: list[str]  # shards
    new: dict[str, range]  # shards to write, and their rows of the pending file
    slots: Rows  # of each passage, among the kept shards and then the new ones
    has_old: bool  # whether the old contents are whole, so that their vectors can serve again
    to_encode: int
    dropped: int


class Lookup:
    def __init__(self, keys: Rows) -> None:
        self._order = keys.argsort(kind="stable")
        self._sorted = np.append(keys[self._order], -1)

    def __call__(self, keys: Sequence[int] | Rows) -> Rows:
        """The first place of each key, or -1."""
        places = self._sorted[:-1].searchsorted(keys)
        return np.where(self._sorted[places] == keys, np.append(self._order, -1)[places], -1)


class Planner:
    """For the process that holds the folder's lock. It removes damaged shards, and no others."""

    def __init__(self, folder: Path) -> None:
        self._folder, stamp = folder, read_stamp(folder)
        self.old: Contents | None = None
        for path in sorted(folder.glob("shard-*")):
            if not is_whole(path):
                remove_folder(path)
        if stamp["complete"]:
            with suppress(DamagedError):
                self.old = Contents.open(folder)
        self._has_old_slots = self.old is not None and stamp["format_version"] > 1
        # What a killed update wrote comes after the old contents, whose slots so stay the same.
        written = sorted(path.parent.name for path in folder.glob("shard-*/passages.arrow"))
        self._names = list(
            dict.fromkeys([*(stamp["shards"] if self._has_old_slots else ()), *written])
        )
        self._stock = Contents([Shard.open(folder / name) for name in self._names])

    def plan(self, entries: Iterable[Entry], name: str, shard_size: int | None) -> Plan:
        stock, pending = self._stock, self._folder / PENDING
        with disk_errors(pending), pa.ipc.new_stream(str(pending), SCHEMA) as writer:
            slots = np.concatenate([np.zeros(0, np.int64), *self._slots(entries, writer)])
            # Even a small collection gets several, so all processes work and a kill costs little.
            size = shard_size or min(_MAX_SHARD_PASSAGES, max(256, -(-len(slots) // 16)))
            is_used = np.zeros(max(len(stock), slots.max(initial=0) + 1), bool)
            is_used[slots] = True
            used = np.split(is_used, stock.firsts[1:])[:-1]
            stays = _staying(used, size)
            for shard, chosen, does_stay in zip(stock.shards, used, stays, strict=True):
                if not does_stay:
                    writer.write_table(shard.table.filter(chosen))
        table, sizes = mapped_table(pending), list(map(len, stock.shards))
        is_kept = np.repeat(np.array(stays, bool), sizes)
        moved = np.flatnonzero(is_used[: len(stock)] & ~is_kept)
        arrived = len(stock) + np.arange(len(table) - len(moved))
        old_slots = np.concatenate([np.flatnonzero(is_kept), arrived, moved])  # in their new order
        places = Lookup(old_slots)(slots)
        ids = np.concatenate([stock.keys("id_key")[is_kept], table["id_key"].to_numpy()])[places]
        self._refuse_repeated_ids(ids, table, name)

        unused = (shard_folder(self._folder, number) for number in itertools.count())
        names = (path.name for path in unused if not path.exists())
        new = {next(names): range(len(table))[at : at + size] for at in range(0, len(table), size)}
        known = self.old.keys("key") if self.old is not None else places[:0]
        keys = np.concatenate([stock.keys("key")[is_kept], table["key"].to_numpy()])[places]
        to_encode = int((~np.isin(table["key"].to_numpy(), known)).sum())
        kept = list(itertools.compress(self._names, stays))
        return Plan(
            kept, new, places, self.old is not None, to_encode, int((~np.isin(known, keys)).sum())
        )

    def _slots(
        self, entries: Iterable[Entry], writer: pa.ipc.RecordBatchStreamWriter
    ) -> Iterator[Rows]:
        """In the stock; or, for a passage that it lacks, counted on through the pending file."""
        find, free = Lookup(self._stock.keys("record")), len(self._stock)
        for are_passages, run in itertools.groupby(self._resolved(entries), _is_passage):
            if not are_passages:
                yield from run  # type: ignore[misc]
                continue
            for batch in bounded_batches(run, lambda passage: len(passage[1])):
                rows = [Passage._make(passage).stored() for passage in batch]
                slots = find([row["record"] for row in rows])
                new = list(itertools.compress(rows, slots < 0))
                writer.write_table(pa.Table.from_pylist(new, SCHEMA))
                slots[slots < 0], free = free + np.arange(len(new)), free + len(new)
                yield slots

    def _resolved(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            if isinstance(entry, Passage):
                yield entry
            elif self.old is None:
                raise DamagedError(f"{self._folder} is damaged. Run its index command again.")
            else:
                yield from (
                    [self.old.slots[entry]] if self._has_old_slots else map(self.old.passage, entry)
                )

    def _refuse_repeated_ids(self, ids: Rows, pending: pa.Table, name: str) -> None:
        distinct, counts = np.unique(ids, return_counts=True)
        for key in distinct[counts > 1][:1]:
            tables = [pending, *(shard.table for shard in self._stock.shards)]
            named = pa.concat_tables(table.select(["id", "id_key"]) for table in tables)
            twice = named["id"][int((named["id_key"].to_numpy() == key).argmax())]
            raise UserError(f"{name}: two passages have the id {twice}. Make ids unique.")


def _is_passage(entry: Entry) -> bool:
    return isinstance(entry, Passage)


def _staying(used: Sequence[np.ndarray], size: int) -> list[bool]:
    """A shard is written anew, from its own vectors, once it is half empty or one of many small."""
    stays = [bool(2 * chosen.sum() > len(chosen)) for chosen in used]
    small = [
        does_stay and 4 * chosen.sum() < size for chosen, does_stay in zip(used, stays, strict=True)
    ]
    if sum(small) <= _MAX_SMALL_SHARDS:
        return stays
    return [does_stay and not is_small for does_stay, is_small in zip(stays, small, strict=True)]
