"""Building an index and bringing it up to date, on any number of processes.

Shards never change. An update writes new ones beside them, and then replaces the manifest, which
names those that count. So a kill leaves the old index or the new one, and costs one shard at most.
"""

import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import torch
from tqdm import tqdm

from byolkit.core.atomic import checksum, disk_errors, recover, remove_folder, whole_file
from byolkit.core.console import format_bytes, say, warn
from byolkit.core.data.cache import digest
from byolkit.core.errors import UserError
from byolkit.core.lock import FolderLock
from byolkit.core.runs.processes import Processes
from byolkit.encoders.quantization import for_inference
from byolkit.formats.index import CHECKSUMS, are_added, index_manifest
from byolkit.formats.manifests import write_manifest
from byolkit.retrieval import index_model
from byolkit.retrieval.contents import Contents, Indices
from byolkit.retrieval.document_files import Documents
from byolkit.retrieval.encoding import ShardWriter, progress_bar
from byolkit.retrieval.freshness import model_request
from byolkit.retrieval.loading import GivenPrompts
from byolkit.retrieval.model import Retriever
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.planning import PENDING, Entry, Plan, Planner
from byolkit.retrieval.splitting import Splitter, UnreadableDocument
from byolkit.tokens.default_models import MULTILINGUAL, SENTENCE_ENCODER
from byolkit.tokens.languages import check_reads, model_that_reads, unread_script

# What the new index shall hold, given the old contents, the deleted ids, and the model. It may
# change the set of deleted ids.
Entries = Callable[[Contents, set[str], Retriever], Iterable[Entry]]

_LANGUAGE_SAMPLE = 500  # passages
_QUIET_SECONDS = 3  # reading the documents shows its progress only after so long


@dataclass
class _Origin:
    """Where an update's passages come from. IndexManifest explains the fields."""

    source: str | None
    files: str | None
    request: str | None


@dataclass
class Update:
    """One update of the index in `folder`. search_coil.py's options explain the fields."""

    folder: Path
    model: str | None = None
    prompts: GivenPrompts = (None, None)
    device: str | torch.device = "cpu"
    processes: Processes = field(default_factory=Processes)
    batch_size: int = 32
    shard_size: int | None = None
    int8: bool = False
    allow_dropping: bool = False
    retriever: Retriever | None = None  # the index's model, if it is already loaded

    def follow_folder(self, docs_dir: str) -> None:
        """Make the index hold the documents of a folder, reading only those that changed."""
        documents = Documents(docs_dir, self.folder)
        documents.warn()
        origin = self._origin(docs_dir, documents.fingerprint)

        def entries(old: Contents, _: set[str], retriever: Retriever) -> Iterator[Entry]:
            failed = yield from self._read_documents(documents, old, retriever)
            stale = _rows_of_files(old, [*failed, *documents.unreachable])
            if len(stale):
                warn(
                    f"{len(stale):,} passages of the skipped files stay as they were last read. "
                    "To drop them, remove those files."
                )
            if failed or len(stale):
                origin.files = None  # so that the next update tries again
            yield stale

        self.run(_keeping_edits(entries), docs_dir, origin)

    def follow(self, passages: Callable[[], Iterable[Passage]], source: str | None = None) -> None:
        """Make the index hold `passages()`, which may be called twice. `source` is their file."""
        self.run(_keeping_edits(lambda *_: passages()), source, self._origin(source))

    def run(self, entries: Entries, name: str | None = None, origin: _Origin | None = None) -> None:
        """Make the index hold `entries`. `name` is for messages, and an edit has no `origin`."""
        folder = self.folder
        is_in_use = folder.is_file() or any(folder.glob("[!.]*"))
        if is_in_use and index_manifest(folder)["kind"] != "index":
            raise UserError(f"--index_dir: {folder} holds other files. Choose a new or empty one.")
        model = index_model.model_for(folder, self.model, self.prompts, SENTENCE_ENCODER)
        retriever = self.retriever or index_model.load_for_index(folder, model, self.prompts)
        deleted: set[str] = set()

        def prepare() -> Plan | None:
            cleanup.callback(FolderLock(folder).release)
            cleanup.callback((folder / PENDING).unlink, missing_ok=True)
            with disk_errors(folder):
                recover(folder)
            if model != str(folder / "model") or self.prompts != (None, None):
                index_model.install_model(folder, model, retriever)
            planner = Planner(folder)
            deleted.update(index_manifest(folder)["deleted"])
            new = planner.gather(entries(planner.old, deleted, retriever))
            if name and not len(new):
                raise UserError(f"{name} holds no passages. Check the path.")
            new.check_unique_ids(name or "the passages")
            if origin:
                self._check_loss(planner.old, new, origin.source)
            if not self._model_suits(new, retriever, is_first_build=not len(planner.on_disk)):
                return None
            keys = new.hashes("key")
            to_encode = (~np.isin(keys, planner.on_disk.hashes("key"))).sum()
            gone = (~np.isin(planner.old.hashes("key"), keys)).sum()
            say(f"{name or folder}: {len(new):,} passages; {to_encode:,} to encode, {gone:,} gone")
            return planner.plan(new.slots, self.shard_size)

        with ExitStack() as cleanup:
            if plan := self.processes.on_main(prepare):
                self._write_shards(plan, retriever)
                self.processes.on_main(lambda: _commit(folder, plan, deleted, origin))
                return
        replace(self, model=MULTILINGUAL).run(entries, name, origin)

    def _origin(self, source: str | None, files: str | None = None) -> _Origin:
        request = model_request(self.model, self.prompts) or index_manifest(self.folder)["request"]
        return _Origin(source and digest(str(Path(source).expanduser().resolve())), files, request)

    def _read_documents(
        self, documents: Documents, old: Contents, retriever: Retriever
    ) -> Generator[Entry, None, list[str]]:
        """Yield each file's old rows or new passages. Return the files that could not be read."""
        splitter = Splitter(retriever.preprocess.passages)
        sources = old.hashes("source")
        by_source = sources.argsort(kind="stable")
        sorted_sources = sources[by_source]
        failed = []
        total = len(documents.sources)
        with progress_bar("files read", total, delay=_QUIET_SECONDS, is_shown=True) as bar:
            for file, source in documents.sources.items():
                name = documents.name_of(file)
                first, stop = sorted_sources.searchsorted([source, source + 1])
                try:
                    if first < stop:
                        yield by_source[first:stop]
                    else:
                        yield from splitter.passages(file, name, source)
                except UnreadableDocument as error:
                    warn(f"skipped {name}: {error}.")
                    failed.append(name)
                bar.update()
        return failed

    def _check_loss(self, old: Contents, new: Contents, source: str | None) -> None:
        """Refuse to drop most of the index.

        A passage is not lost if its text stays; or, within one source, if its file or its id does.
        """
        sources = old.hashes("source")
        stays = np.isin(old.hashes("key"), new.hashes("key"))
        is_same_source = index_manifest(self.folder)["source"] == source
        if is_same_source:
            file_stays = pc.is_in(old.table["path"], new.table["path"].take(new.slots)).to_numpy()
            id_stays = np.isin(old.hashes("id_key"), new.hashes("id_key"))
            stays |= np.where(sources > 0, file_stays[old.slots], id_stays)
        is_lost = ~stays[~are_added(sources)]
        if is_lost.sum() > len(is_lost) / 2 and not self.allow_dropping:
            cause = "It was built from another corpus."
            if is_same_source:
                cause = "Is a drive not mounted?"
            raise UserError(
                f"{self.folder} would lose {is_lost.sum():,} of its {len(old):,} passages. {cause} "
                "If you mean it, add --allow_dropping (in Python, allow_dropping=True)."
            )

    def _model_suits(self, new: Contents, retriever: Retriever, *, is_first_build: bool) -> bool:
        """False if we chose the model, and these passages need the multilingual one."""
        texts = new.column("text", range(0, len(new), len(new) // _LANGUAGE_SAMPLE + 1))
        tokenizer = retriever.tokenizer.backend_tokenizer
        name = index_manifest(self.folder)["model_name"] or "the model"
        is_our_choice = not (self.model or self.retriever) and name == SENTENCE_ENCODER
        if is_first_build and is_our_choice and model_that_reads(tokenizer, texts, name) != name:
            return False
        if is_first_build:
            check_reads(tokenizer, texts, name, "--model")
        if script := unread_script(tokenizer, [text for text in texts if not text.isascii()]):
            warn(f"{name} cannot read the {script} passages. A new index with {MULTILINGUAL} can.")
        return True

    def _write_shards(self, plan: Plan, retriever: Retriever) -> None:
        """Each process writes every n-th shard. All wait, and all fail if one does."""
        fault = None
        try:
            names = list(plan.new)[self.processes.rank :: self.processes.count]
            if names:
                self._write_these_shards(names, plan, retriever)
        except UserError as error:
            fault = error
        if faults := list(filter(None, self.processes.gather(fault))):
            raise faults[0]

    def _write_these_shards(self, names: list[str], plan: Plan, retriever: Retriever) -> None:
        for_inference(retriever.to(self.device).encoder, int8=self.int8)
        writer = ShardWriter(self.folder, plan, retriever, self.batch_size)
        # The main process shows its own progress, scaled to the passages of all.
        total = sum(map(len, plan.new.values()))
        scale = total / sum(len(plan.new[name]) for name in names)
        delay = 1 if total <= self.batch_size else 0
        done = 0.0
        with progress_bar("passages", total, delay=delay, is_shown=self.processes.rank == 0) as bar:
            for name in names:
                size = scale * len(plan.new[name])
                writer.write(name, plan.new[name], partial(_advance, bar, size))
                done += size
                bar.update(min(done, total) - bar.n)


def _advance(bar: tqdm, size: float, fraction: float) -> None:
    remaining = (bar.total or 0) - bar.n
    bar.update(min(size * fraction, remaining))  # rounding must not pass the total


def _keeping_edits(entries: Entries) -> Entries:
    """The source's entries, less what `Index.delete` removed and with what `Index.add` added."""

    def edited(old: Contents, deleted: set[str], retriever: Retriever) -> Iterator[Entry]:
        added_rows = np.flatnonzero(are_added(old.hashes("source")))
        added_ids = set(old.column("id", added_rows))
        for entry in entries(old, deleted, retriever):
            if not isinstance(entry, Passage):
                yield entry
            elif (name := entry.stable_id()) not in deleted and name not in added_ids:
                # A numbered row gives way if an added passage has its number as an id.
                yield entry._replace(id=name) if entry.id in added_ids else entry
        yield added_rows

    return edited


def _rows_of_files(contents: Contents, names: list[str]) -> Indices:
    """The passages that came from these documents. A name that ends in / is a folder."""
    if not names:
        return np.zeros(0, np.int64)
    files = set(names)
    folders = tuple(name for name in names if name.endswith("/"))
    is_named = [path in files or path.startswith(folders) for path in contents.scan("path")]
    return np.flatnonzero(np.array(is_named, bool) & (contents.hashes("source") > 0))


def _commit(folder: Path, plan: Plan, deleted: set[str], origin: _Origin | None) -> None:
    """Replace the manifest, and then remove what it no longer names."""
    names = [*plan.kept, *plan.new]
    if not all((folder / name).is_dir() for name in names):
        raise UserError(f"other machines' shards are not in {folder}. All must share that folder.")
    order = f"order-{zlib.crc32(plan.order.tobytes()):08x}-{len(plan.order)}.npy"
    with whole_file(folder / order) as staging, staging.open("wb") as file:
        np.save(file, plan.order.astype(np.uint32))
    old = index_manifest(folder)
    write_manifest(
        folder,
        "index",
        shards={name: checksum(folder / name / CHECKSUMS) for name in names},
        model=old["model"],
        model_name=old["model_name"],
        **asdict(origin or _Origin(old["source"], old["files"], old["request"])),
        deleted=sorted(deleted),
        order=order,
        order_checksum=checksum(folder / order),
        complete=True,
    )
    for path in folder.glob("order-*.npy"):
        if path.name != order:
            path.unlink()
    for path in [*folder.glob("shard-*"), folder / "passages"]:  # the last is format 1's table
        if path.name not in names:
            remove_folder(path)
    size = sum(path.stat().st_size for path in folder.rglob("[!.]*") if path.is_file())
    say(f"The index is in {folder} ({format_bytes(size)}).")
