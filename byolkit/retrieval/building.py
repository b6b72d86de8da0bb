"""Building an index and bringing it up to date, on any number of processes.

Shards never change. An update writes new ones beside them, and then replaces the stamp, which
names those that count. So a kill leaves the old index or the new one, and costs one shard at most.
"""

import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch
from tqdm import tqdm

from byolkit.base.atomic import checksum, disk_errors, recover, remove_folder, whole_file
from byolkit.base.console import format_bytes, say, warn
from byolkit.base.errors import UserError
from byolkit.base.lock import FolderLock
from byolkit.base.paths import find_data_files
from byolkit.data.cache import digest
from byolkit.data.tokenizing import bounded_batches
from byolkit.encoders.inference import for_inference
from byolkit.formats.stamps import read_stamp, write_stamp
from byolkit.pt.collectives import TorchProcesses
from byolkit.readers.columns import Column
from byolkit.retrieval.contents import Contents
from byolkit.retrieval.index_model import install_model, model_for
from byolkit.retrieval.loading import Prompts, load_retriever
from byolkit.retrieval.model import Encoded, Retriever
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.planning import PENDING, Entry, Lookup, Plan, Planner
from byolkit.retrieval.scoring import join
from byolkit.retrieval.shards import CHECKSUMS, mapped_table, write_shard
from byolkit.retrieval.texts import PASSAGE, passage_columns, read_corpus
from byolkit.runs.processes import Processes

Entries = Callable[[Contents | None, Retriever], Iterable[Entry]]  # given the old contents

_MANY_UNKNOWN = 0.05


class _Command(Protocol):
    index_dir: str
    batch_size: int
    shard_size: int | None


def build_index(options: _Command, accelerator: Any) -> None:
    """The `index` command: `options` names a `docs_dir` or a `corpus_file`, and maybe a `model`."""
    named, folder = vars(options), Path(options.index_dir).expanduser()
    prompts = named.get("query_prompt"), named.get("passage_prompt")
    update = Update(
        folder, named["model"], prompts, accelerator.device, TorchProcesses(accelerator)
    )
    update.batch_size, update.shard_size = options.batch_size, options.shard_size
    update.int8 = named.get("int8", False)
    with accelerator.autocast():
        if named.get("docs_dir"):
            update.follow_folder(named["docs_dir"])
        else:
            update.follow_corpus(named["corpus_file"], passage_columns(options))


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
    retriever: Retriever | None = None  # the index's own, if it is at hand

    def follow_corpus(self, pattern: str, columns: Sequence[Column] = PASSAGE) -> None:
        files = find_data_files(pattern, "--corpus_file")
        self.run(
            lambda *_: (Passage.from_fields(*row) for row in read_corpus(files, columns)), pattern
        )

    def follow_folder(self, docs_dir: str) -> None:
        from byolkit.retrieval.documents import Splitter, find_documents

        def entries(old: Contents | None, retriever: Retriever) -> Iterator[Entry]:
            known = {}  # the rows of each file, which need not be split again
            if old and read_stamp(self.folder).get("follows_files"):
                sources, firsts = np.unique(old.keys("source"), return_index=True)
                order = firsts.argsort()
                parts = np.split(np.arange(len(old)), firsts[order][1:])
                known = dict(zip(sources[order].tolist(), parts, strict=True))
            splitter = Splitter(retriever.preprocess.passages)
            for file, name, source in find_documents(Path(docs_dir).expanduser(), self.folder):
                yield from (
                    [known[source]] if source in known else splitter.passages(file, name, source)
                )

        self.run(entries, docs_dir, follows_files=True)

    def run(self, entries: Entries, source: str | None, *, follows_files: bool = False) -> None:
        """Make the index hold `entries`. `source` is the path that they are all of, if any."""
        folder, processes = self.folder, self.processes
        stamp = read_stamp(folder)
        if stamp.get("kind") != "index" and (folder.is_file() or any(folder.glob("[!.]*"))):
            raise UserError(
                f"--index_dir: {folder} holds other files. Choose a new or empty folder."
            )
        name = model_for(folder, self.model)
        retriever = self.retriever or load_retriever(name, prompts=self.prompts)

        def prepare() -> Plan:
            cleanup.callback(FolderLock(folder).release)
            cleanup.callback((folder / PENDING).unlink, missing_ok=True)
            with disk_errors(folder):
                recover(folder)
            if name != str(folder / "model") or any(p is not None for p in self.prompts):
                install_model(folder, name, retriever)
            planner = Planner(folder)
            plan = planner.plan(
                entries(planner.old, retriever), source or "the passages", self.shard_size
            )
            if source:
                self._refuse_a_mistaken_source(plan, planner.old, source)
            return plan

        with ExitStack() as cleanup:
            plan = processes.on_main(prepare)
            counts = f"{plan.to_encode:,} to encode, {plan.dropped:,} gone"
            say(f"{source or folder}: {len(plan.slots):,} passages; {counts}")
            self._write_shards(plan, retriever)
            facts = {"source": _resolved(source) if source else stamp.get("source")}
            processes.on_main(lambda: _commit(folder, plan, **facts, follows_files=follows_files))

    def _refuse_a_mistaken_source(self, plan: Plan, old: Contents | None, source: str) -> None:
        if not len(plan.slots):
            raise UserError(f"{source} holds no passages. Check the path.")
        is_elsewhere = read_stamp(self.folder).get("source") != _resolved(source)
        if old and plan.dropped == len(old) and is_elsewhere:
            raise UserError(
                f"--index_dir: {self.folder} was built from another corpus, and none of its "
                "passages would stay. Choose a new folder, or delete this one."
            )

    def _write_shards(self, plan: Plan, retriever: Retriever) -> None:
        own, cut = list(plan.new.items())[self.processes.rank :: self.processes.count], 0
        if own:
            for_inference(retriever.to(self.device).encoder, int8=self.int8)
            pending = mapped_table(self.folder / PENDING)
            old = Contents.open(self.folder) if plan.has_old else Contents([])
            find, pieces = Lookup(old.keys("key")), retriever.preprocess.pieces
        quiet = self.processes.rank > 0 or len(own) < 2 or None
        for name, rows in tqdm(own, unit="shard", file=sys.stdout, disable=quiet):
            table = pending.slice(rows.start, len(rows))
            encoded, long = self._encoded(table, old, find(table["key"].to_numpy()), retriever)
            texts = table["text"].to_pylist() if retriever.settings.bm25_weight else []
            write_shard(self.folder / name, table, encoded, pieces.count(texts))
            cut += long
            if len(own) > 1 and not sys.stdout.isatty():
                say(f"{name} is written")
        if cut := sum(self.processes.gather(cut)):
            seen = "; BM25 sees them whole" * bool(retriever.settings.bm25_weight)
            length = retriever.settings.max_passage_length
            say(f"{cut:,} passages were cut to the encoder's {length} tokens{seen}.")
        if own and pieces.unknown > _MANY_UNKNOWN * pieces.seen:
            warn(
                f"the model does not know {pieces.unknown / pieces.seen:.0%} of these tokens. "
                "Index them in a new folder with a --model of their language, such as "
                "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2."
            )

    def _encoded(
        self, table: pa.Table, old: Contents, old_rows: np.ndarray, retriever: Retriever
    ) -> tuple[Encoded, int]:
        """The table's vectors, from `old` where it has the text; and how many texts were cut."""
        parts, places, known = [], [], np.flatnonzero(old_rows >= 0)
        slots = old.slots[old_rows[known]]
        firsts = known[np.unique(slots, return_index=True)[1]]  # a repeated text is encoded anew
        for shard, first in zip(old.shards, old.firsts, strict=False):
            local = old.slots[old_rows[firsts]] - first
            if (inside := (local >= 0) & (local < len(shard))).any():
                parts.append(shard.encoded(np.isin(np.arange(len(shard)), local[inside])))
                places.append(firsts[inside])
        new, tokenize = np.setdiff1d(np.arange(len(table)), firsts), retriever.preprocess.passages
        texts = table["text"].take(new).to_pylist()
        ids = [s for some in bounded_batches(texts, len) for s in tokenize(some)]
        full = [text for text, s in zip(texts, ids, strict=True) if len(s) == tokenize.max_length]
        cut = sum(
            len(w) > tokenize.room
            for some in bounded_batches(full, len)
            for w in tokenize.words(some)
        )
        by_length = np.argsort(list(map(len, ids)), kind="stable")
        for start in range(0, len(ids), self.batch_size):
            batch = by_length[start : start + self.batch_size]
            terms, tokens, pooled = retriever.encode_ids((), [ids[n] for n in batch])[1]
            parts.append(Encoded(terms, tokens.cpu(), pooled.cpu()))
            places.append(new[batch])
        (terms, tokens, pooled), place = join(parts), np.concatenate(places)
        return Encoded(
            replace(terms, owners=place[terms.owners]), tokens, pooled[place.argsort()]
        ), cut


def _resolved(source: str) -> str:
    return digest(str(Path(source).expanduser().resolve()))


def _commit(folder: Path, plan: Plan, **facts: Any) -> None:
    names, stamp = [*plan.kept, *plan.new], read_stamp(folder)
    if not all((folder / name).is_dir() for name in names):
        raise UserError(f"other machines' shards are not in {folder}. All must share that folder.")
    order = f"order-{zlib.crc32(plan.slots.tobytes()):08x}-{len(plan.slots)}.npy"
    with whole_file(folder / order) as staging, staging.open("wb") as file:
        np.save(file, plan.slots.astype(np.uint32))
    facts |= {name: stamp[name] for name in ("model", "model_name") if name in stamp}
    facts |= {"order": order, "order_checksum": checksum(folder / order), "complete": True}
    write_stamp(
        folder, "index", shards={n: checksum(folder / n / CHECKSUMS) for n in names}, **facts
    )
    for path in [*folder.glob("shard-*"), *folder.glob("order-*.npy"), folder / "passages"]:
        if path.name not in (*names, order):
            path.unlink() if path.is_file() else remove_folder(path)
    size = sum(path.stat().st_size for path in folder.rglob("[!.]*") if path.is_file())
    say(f"The index is in {folder} ({format_bytes(size)}).")
