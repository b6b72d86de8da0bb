"""Building an index and bringing it up to date, on any number of processes.

Shards never change. An update writes new ones beside them, and then replaces the manifest, which
names those that count. So a kill leaves the old index or the new one, and costs one shard at most.
"""

import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from tqdm import tqdm

from byolkit.core.atomic import checksum, disk_errors, recover, remove_folder, whole_file
from byolkit.core.console import format_bytes, say, warn
from byolkit.core.data.cache import digest
from byolkit.core.errors import UserError
from byolkit.core.lock import FolderLock
from byolkit.core.manifests import write_manifest
from byolkit.core.runs.processes import Processes
from byolkit.encoders.quantization import for_inference
from byolkit.formats.index import CHECKSUMS, are_added, index_manifest, mapped_table, text_key
from byolkit.retrieval import index_model
from byolkit.retrieval.contents import Contents, Rows
from byolkit.retrieval.document_files import Documents
from byolkit.retrieval.freshness import model_request
from byolkit.retrieval.loading import Prompts, load_retriever
from byolkit.retrieval.model import Encoded, Retriever
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.planning import PENDING, Entry, Lookup, Plan, Planner
from byolkit.retrieval.scoring import join
from byolkit.retrieval.shards import open_shards, write_shard
from byolkit.retrieval.splitting import Splitter
from byolkit.tokens.languages import MULTILINGUAL, check_reads, model_that_reads, unread_script

# Given the old contents. It may change the set of deleted ids.
Entries = Callable[[Contents, set[str], Retriever], Iterable[Entry]]


@dataclass
class Update:
    folder: Path
    model: str | None = None
    prompts: Prompts = (None, None)
    device: str | torch.device = "cpu"
    processes: Processes = field(default_factory=Processes)
    batch_size: int = 32
    shard_size: int | None = None
    int8: bool = False
    allow_dropping: bool = False
    retriever: Retriever | None = None  # the index's own, if it is at hand

    def follow_folder(self, docs_dir: str) -> None:
        documents = Documents(docs_dir, self.folder)
        documents.warn()

        def entries(old: Contents, _: set[str], retriever: Retriever) -> Iterator[Entry]:
            splitter, sources = Splitter(retriever.preprocess.passages), old.keys("source")
            by_source = sources.argsort(kind="stable")
            ordered = sources[by_source]
            for file, source in self._progress("files read", documents.sources.items(), delay=3):
                rows = by_source[slice(*ordered.searchsorted([source, source + 1]))]
                name = documents.name_of(file)
                yield from [rows] if len(rows) else splitter.passages(file, name, source)
            if lost := documents.unreachable:
                folders = tuple(name for name in lost if name.endswith("/"))
                stays = [path in lost or path.startswith(folders) for path in old.scan("path")]
                yield np.flatnonzero(np.array(stays, bool) & (sources > 0))

        self.follow(entries, docs_dir, documents.fingerprint)

    def follow(self, entries: Entries, source: str | None, files: str | None = None) -> None:
        """Make the index hold `entries`, but for the edits of `Index.add` and `Index.delete`."""

        def edited(old: Contents, deleted: set[str], retriever: Retriever) -> Iterator[Entry]:
            added = np.flatnonzero(are_added(old.keys("source")))
            taken = set(old.column("id", added))
            for entry in entries(old, deleted, retriever):
                if not isinstance(entry, Passage):
                    yield entry
                elif (name := entry.lasting_name()) not in deleted and name not in taken:
                    yield entry._replace(id=name) if entry.id in taken else entry
            yield added

        place = source and digest(str(Path(source).expanduser().resolve()))
        request = model_request(self.model, self.prompts) or index_manifest(self.folder).get(
            "request"
        )
        self.run(edited, source, source=place, files=files, request=request)

    def run(self, entries: Entries, name: str | None = None, **facts: Any) -> None:
        """Make the index hold `entries`. `facts` go into the manifest, and are none for an edit."""
        folder, processes = self.folder, self.processes
        is_used = folder.is_file() or any(folder.glob("[!.]*"))
        if is_used and index_manifest(folder).get("kind") != "index":
            raise UserError(f"--index_dir: {folder} holds other files. Choose a new or empty one.")
        model = index_model.model_for(folder, self.model, self.prompts)
        retriever = self.retriever or load_retriever(model, prompts=self.prompts)

        def prepare() -> Plan | None:
            cleanup.callback(FolderLock(folder).release)
            cleanup.callback((folder / PENDING).unlink, missing_ok=True)
            with disk_errors(folder):
                recover(folder)
            if model != str(folder / "model") or any(p is not None for p in self.prompts):
                index_model.install_model(folder, model, retriever)
            planner, deleted = Planner(folder), set(index_manifest(folder)["deleted"])
            new = planner.gather(entries(planner.old, deleted, retriever))
            if name and not len(new):
                raise UserError(f"{name} holds no passages. Check the path.")
            new.refuse_repeated_ids(name or "the passages")
            if "source" in facts:
                self._refuse_a_loss(planner.old, new, facts["source"])
            if not self._model_reads(new, retriever, is_first=not len(planner.stock)):
                return None
            facts["deleted"], keys = sorted(deleted), new.keys("key")
            fresh = (~np.isin(keys, planner.stock.keys("key"))).sum()
            gone = (~np.isin(planner.old.keys("key"), keys)).sum()
            say(f"{name or folder}: {len(new):,} passages; {fresh:,} to encode, {gone:,} gone")
            return planner.plan(new.slots, self.shard_size)

        with ExitStack() as cleanup:
            if plan := processes.on_main(prepare):
                self._write_shards(plan, retriever)
                processes.gather(None)
                processes.on_main(lambda: _commit(folder, plan, facts))
        if not plan:
            replace(self, model=MULTILINGUAL).run(entries, name, **facts)

    def _refuse_a_loss(self, old: Contents, new: Contents, place: str | None) -> None:
        """A passage lives on in its text; or, in the same source, in its file or under its id."""
        sources, stays = old.keys("source"), np.isin(old.keys("key"), new.keys("key"))
        if is_same := index_manifest(self.folder).get("source") == place:
            paths = pc.is_in(old.table["path"], new.table["path"].take(new.slots)).to_numpy()
            ids = np.isin(old.keys("id_key"), new.keys("id_key"))
            stays |= np.where(sources > 0, paths[old.slots], ids)
        lost = ~stays[~are_added(sources)]
        if 2 * lost.sum() > len(lost) and not self.allow_dropping:
            cause = "Is a drive not mounted?" if is_same else "It was built from another corpus."
            raise UserError(
                f"{self.folder} would lose {lost.sum():,} of its {len(old):,} passages. {cause} "
                "If you mean it, add --allow_dropping (in Python, allow_dropping=True)."
            )

    def _model_reads(self, new: Contents, retriever: Retriever, *, is_first: bool) -> bool:
        """False if it is our own choice, and so can still be changed."""
        texts = new.column("text", range(0, len(new), len(new) // 500 + 1))
        tokenizer = retriever.tokenizer.backend_tokenizer
        name = index_manifest(self.folder).get("model_name") or "the model"
        is_ours = not (self.model or self.retriever) and name == index_model.DEFAULT_MODEL
        if is_first and is_ours and model_that_reads(tokenizer, texts, name) != name:
            return False
        if is_first:
            check_reads(tokenizer, texts, name, "--model")
        if script := unread_script(tokenizer, [text for text in texts if not text.isascii()]):
            warn(f"{name} cannot read the {script} passages. A new index with {MULTILINGUAL} can.")
        return True

    def _progress(self, unit: str, items: Any = None, **settings: Any) -> Any:
        shown = f"{{n:,.0f}} of {{total:,}} {unit}, {{remaining}} left"
        pause = 0.2 if sys.stdout.isatty() else 10
        settings |= {"bar_format": shown, "mininterval": pause, "smoothing": 0}
        return tqdm(items, file=sys.stdout, disable=self.processes.rank > 0, **settings)

    def _write_shards(self, plan: Plan, retriever: Retriever) -> None:
        if not (own := list(plan.new.items())[self.processes.rank :: self.processes.count]):
            return
        for_inference(retriever.to(self.device).encoder, int8=self.int8)
        shards = open_shards(self.folder, plan.stock)
        stock = Contents(shards, pending=mapped_table(self.folder / PENDING))
        # Not those of a killed update, so that it ends with the bytes of an unbroken one.
        known = (shard.keys for shard in shards[: len(index_manifest(self.folder)["shards"])])
        find = Lookup(np.concatenate([np.zeros(0, np.int64), *known]))
        total, done = sum(map(len, plan.new.values())), 0.0
        with self._progress("passages", total=total, delay=total <= self.batch_size) as bar:
            for name, slots in own:
                table = pa.concat_tables(stock.table.slice(slot, 1) for slot in slots.tolist())
                passages = list(map(Passage.from_stored, table.combine_chunks().to_pylist()))
                pieces = Splitter(retriever.preprocess.passages).pieces(passages)
                texts = [text for some in pieces for text in some]
                keys = np.array(list(map(text_key, texts)))
                share = len(slots) * total / sum(len(some) for _, some in own)
                vectors = self._encoded(texts, stock, find(keys), retriever, bar, share)
                counted = retriever.preprocess.pieces.count(
                    texts * bool(retriever.settings.bm25_weight)
                )
                owners = np.repeat(np.arange(len(slots), dtype=np.int32), list(map(len, pieces)))
                write_shard(self.folder / name, table, vectors, counted, owners=owners, keys=keys)
                bar.update(min(done := done + share, total) - bar.n)

    def _encoded(
        self,
        texts: Sequence[str],
        stock: Contents,
        known: Rows,
        retriever: Retriever,
        bar: Any,
        share: float,
    ) -> Encoded:
        """`known` has each text's place among the stock's pieces, whose vectors serve again."""
        distinct, firsts = np.unique(known, return_index=True)  # a repeated text is encoded anew
        parts, places, first = [], [firsts[distinct >= 0]], 0
        for shard in stock.shards:
            chosen = np.isin(first + np.arange(len(shard.pooled)), distinct)
            parts += [shard.encoded(chosen)] if chosen.any() else []
            first += len(chosen)
        new = np.setdiff1d(np.arange(len(texts)), places[0])
        ids = retriever.preprocess.passages([texts[n] for n in new])
        lengths = np.array(list(map(len, ids)))
        by_length = lengths.argsort(kind="stable")
        for start in range(0, len(ids), self.batch_size):
            batch = by_length[start : start + self.batch_size]
            parts.append(retriever.encode_ids((), [ids[n] for n in batch])[1])
            places.append(new[batch])
            bar.update(0.999 * share * lengths[batch].sum() / lengths.sum())
        (terms, tokens, pooled), place = join(parts), np.concatenate(places)
        return Encoded(replace(terms, owners=place[terms.owners]), tokens, pooled[place.argsort()])


def _commit(folder: Path, plan: Plan, facts: dict[str, Any]) -> None:
    names, manifest = [*plan.kept, *plan.new], index_manifest(folder)
    if not all((folder / name).is_dir() for name in names):
        raise UserError(f"other machines' shards are not in {folder}. All must share that folder.")
    order = f"order-{zlib.crc32(plan.order.tobytes()):08x}-{len(plan.order)}.npy"
    with whole_file(folder / order) as staging, staging.open("wb") as file:
        np.save(file, plan.order.astype(np.uint32))
    lasting = {
        key: manifest.get(key) for key in ("model", "model_name", "source", "files", "request")
    }
    layout = {"order": order, "order_checksum": checksum(folder / order), "complete": True}
    shards = {name: checksum(folder / name / CHECKSUMS) for name in names}
    write_manifest(folder, "index", shards=shards, **lasting | facts | layout)
    for path in [*folder.glob("shard-*"), *folder.glob("order-*.npy"), folder / "passages"]:
        if path.name not in (*names, order):
            path.unlink() if path.is_file() else remove_folder(path)
    size = sum(path.stat().st_size for path in folder.rglob("[!.]*") if path.is_file())
    say(f"The index is in {folder} ({format_bytes(size)}).")
