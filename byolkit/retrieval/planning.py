"""An update's first pass: what the shards already hold, and what is left to write."""

import itertools
import math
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
    is_intact,
    mapped_table,
    shard_name,
)
from byolkit.retrieval.contents import Contents, Indices
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.shards import open_shards
from byolkit.tokens.tokenizing import bounded_batches

PENDING = ".pending.byolkit-partial"  # the passages that have no shard yet

Entry = Passage | Indices  # a passage, or rows of the old contents that stay

# Even a small collection gets several shards, so that all processes work and a kill costs little.
_USUAL_SHARD_COUNT = 16
_MIN_SHARD_PASSAGES = 256
_MAX_SHARD_PASSAGES = 20_000  # which a process holds in memory
_SMALL_SHARD = 0.25  # of the usual size
_MAX_SMALL_SHARDS = 8  # every edit adds one; beyond so many they are merged


@dataclass
class Plan:
    """The shards of the new index. Slots count through `existing`, and on through PENDING."""

    existing: list[str]  # all shards on disk
    kept: list[str]
    new: dict[str, Indices]  # the shards to write, and their slots
    order: Indices  # each passage's place among the kept shards and then the new ones


class Lookup:
    """Finds many hashes at once in an array of hashes."""

    def __init__(self, keys: Indices) -> None:
        # A last entry of -1 answers for a key that is above all others.
        self._order = np.append(keys.argsort(kind="stable"), -1)
        self._sorted = np.append(keys, -1)[self._order]

    def __call__(self, keys: Sequence[int] | Indices) -> Indices:
        """The first place of each key, or -1."""
        places = self._sorted[:-1].searchsorted(keys)
        return np.where(self._sorted[places] == keys, self._order[places], -1)


class Planner:
    """For the process that holds the folder's lock. It removes damaged shards, and no others.

    `old` is the index as it was committed. `on_disk` has every slot of every shard, including
    those that a killed update wrote.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        manifest = index_manifest(folder)
        for path in folder.glob("shard-*"):
            if not is_intact(path):
                remove_folder(path)
        # A shard of format 1 has no table of its own, and so cannot stay.
        reusable = sorted(path.parent.name for path in folder.glob(f"shard-*/{PASSAGES}"))
        committed = list(manifest["shards"])
        try:
            self.old = Contents.open(folder, manifest)
        except DamagedError:
            warn(f"{folder} is damaged. Passages that `Index.add` put in a lost part are gone.")
            committed = [name for name in committed if name in reusable]
            self.old = Contents(open_shards(folder, committed)).only_added(manifest["deleted"])
        # The committed shards come first, so that their slots are the same in both.
        self._names = list(dict.fromkeys([*committed, *reusable]))
        self._may_stay = np.array([name in reusable for name in self._names], bool)
        self.on_disk = Contents(open_shards(folder, self._names))

    def gather(self, entries: Iterable[Entry]) -> Contents:
        """The passages that the index will hold, as yet without the new ones' vectors."""
        pending = self._folder / PENDING
        with disk_errors(pending), pa.ipc.new_stream(str(pending), SCHEMA) as writer:
            slots = np.concatenate([np.zeros(0, np.int64), *self._slots(entries, writer)])
        return Contents(self.on_disk.shards, slots, mapped_table(pending))

    def plan(self, slots: Indices, shard_size: int | None) -> Plan:
        """A shard is written anew, from its own vectors, once half empty or one of many small."""
        even_size = math.ceil(len(slots) / _USUAL_SHARD_COUNT)
        size = shard_size or min(_MAX_SHARD_PASSAGES, max(_MIN_SHARD_PASSAGES, even_size))
        capacities = np.diff(self.on_disk.first_slots)
        used = np.diff(np.sort(slots).searchsorted(self.on_disk.first_slots))
        stays = (used > capacities / 2) & self._may_stay
        is_small = stays & (used < _SMALL_SHARD * size)
        if is_small.sum() > _MAX_SMALL_SHARDS:
            stays &= ~is_small
        kept_slots = np.flatnonzero(np.repeat(stays, capacities))
        moving = slots[~np.isin(slots, kept_slots)]
        names = map(shard_name, itertools.count())
        free_names = (name for name in names if not (self._folder / name).exists())
        return Plan(
            existing=self._names,
            kept=list(itertools.compress(self._names, stays)),
            new={next(free_names): moving[at : at + size] for at in range(0, len(moving), size)},
            order=Lookup(np.concatenate([kept_slots, moving]))(slots),
        )

    def _slots(
        self, entries: Iterable[Entry], writer: pa.ipc.RecordBatchStreamWriter
    ) -> Iterator[Indices]:
        """Each entry's slots. A passage that no shard holds yet is written to `writer`."""
        find = Lookup(self.on_disk.hashes("record"))
        next_slot = len(self.on_disk)
        for are_passages, run in itertools.groupby(entries, lambda e: isinstance(e, Passage)):
            if not are_passages:
                yield from (self.old.slots[np.asarray(rows)] for rows in run)
                continue
            passages = (entry for entry in run if isinstance(entry, Passage))
            for batch in bounded_batches(passages, lambda passage: len(passage.text)):
                table = pa.Table.from_pylist([passage.stored() for passage in batch], SCHEMA)
                slots = find(table["record"].to_numpy())
                is_new = slots < 0
                writer.write_table(table.filter(is_new))
                slots[is_new] = next_slot + np.arange(is_new.sum())
                next_slot += is_new.sum()
                yield slots
