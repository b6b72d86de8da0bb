"""An update's first pass: what the shards already hold, and what is left to write."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from byolkit.core.atomic import disk_errors, remove_folder
from byolkit.core.console import warn
from byolkit.core.manifests import DamagedError
from byolkit.formats.index import (
    PASSAGES,
    SCHEMA,
    index_manifest,
    is_whole,
    mapped_table,
    shard_name,
)
from byolkit.retrieval.contents import Contents, Rows
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.shards import open_shards
from byolkit.tokens.tokenizing import bounded_batches

PENDING = ".pending.byolkit-partial"

Entry = Passage | Rows  # a passage, or rows of the old contents that stay

_MAX_SHARD_PASSAGES = 20_000
_MAX_SMALL_SHARDS = 8


@dataclass
class Plan:
    """Its slots count through the shards of `stock`, and on through the pending file."""

    stock: list[str]
    kept: list[str]
    new: dict[str, Rows]  # shards to write, and their slots
    order: Rows  # each passage's place among the kept shards and then the new ones


class Lookup:
    def __init__(self, keys: Rows) -> None:
        self._order = np.append(keys.argsort(kind="stable"), -1)
        self._sorted = np.append(keys, -1)[self._order]

    def __call__(self, keys: Sequence[int] | Rows) -> Rows:
        """The first place of each key, or -1."""
        places = self._sorted[:-1].searchsorted(keys)
        return np.where(self._sorted[places] == keys, self._order[places], -1)


class Planner:
    """For the process that holds the folder's lock. It removes damaged shards, and no others."""

    def __init__(self, folder: Path) -> None:
        self._folder, manifest = folder, index_manifest(folder)
        for path in folder.glob("shard-*"):
            if not is_whole(path):
                remove_folder(path)
        whole = sorted(path.parent.name for path in folder.glob(f"shard-*/{PASSAGES}"))
        named = list(manifest["shards"])
        try:
            self.old = Contents.open(folder, manifest)
        except DamagedError:
            warn(f"{folder} is damaged. Passages that `Index.add` put in a lost part are gone.")
            named = [name for name in named if name in whole]
            self.old = Contents(open_shards(folder, named)).only_added(manifest["deleted"])
        # What a killed update wrote comes after the old contents, whose slots so stay the same.
        self._names = list(dict.fromkeys([*named, *whole]))
        self._may_stay = [name in whole for name in self._names]
        self.stock = Contents(open_shards(folder, self._names))

    def gather(self, entries: Iterable[Entry]) -> Contents:
        """The passages that the index will hold, as yet without the new ones' vectors."""
        pending = self._folder / PENDING
        with disk_errors(pending), pa.ipc.new_stream(str(pending), SCHEMA) as writer:
            slots = np.concatenate([np.zeros(0, np.int64), *self._slots(entries, writer)])
        return Contents(self.stock.shards, slots, mapped_table(pending))

    def plan(self, slots: Rows, shard_size: int | None) -> Plan:
        """A shard is written anew, from its own vectors, once half empty or one of many small."""
        # Even a small collection gets several, so that all processes work and a kill costs little.
        size = shard_size or min(_MAX_SHARD_PASSAGES, max(256, -(-len(slots) // 16)))
        sizes = np.diff(self.stock.firsts)
        used = np.diff(np.sort(slots).searchsorted(self.stock.firsts))
        stays = (2 * used > sizes) & np.array(self._may_stay, bool)
        if (are_small := stays & (4 * used < size)).sum() > _MAX_SMALL_SHARDS:
            stays &= ~are_small
        kept = np.flatnonzero(np.repeat(stays, sizes))
        loose = slots[~np.isin(slots, kept)]
        names = (n for n in map(shard_name, itertools.count()) if not (self._folder / n).exists())
        new = {next(names): loose[at : at + size] for at in range(0, len(loose), size)}
        order = Lookup(np.concatenate([kept, loose]))(slots)
        return Plan(self._names, list(itertools.compress(self._names, stays)), new, order)

    def _slots(
        self, entries: Iterable[Entry], writer: pa.ipc.RecordBatchStreamWriter
    ) -> Iterator[Rows]:
        find, free = Lookup(self.stock.keys("record")), len(self.stock)
        for are_passages, run in itertools.groupby(entries, lambda e: isinstance(e, Passage)):
            if not are_passages:
                yield from (self.old.slots[np.asarray(rows)] for rows in run)
                continue
            for batch in bounded_batches(run, lambda passage: len(passage[1])):
                rows = [Passage._make(passage).stored() for passage in batch]
                slots = find([row["record"] for row in rows])
                new = list(itertools.compress(rows, slots < 0))
                writer.write_table(pa.Table.from_pylist(new, SCHEMA))
                slots[slots < 0], free = free + np.arange(len(new)), free + len(new)
                yield slots
