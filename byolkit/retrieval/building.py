"""Building an index: shard by shard, on any number of processes, and resumable."""

import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from tqdm import tqdm

from byolkit.atomic import checksum, disk_errors, recover, whole_folder
from byolkit.console import format_bytes, say
from byolkit.data.cache import digest, hash_files
from byolkit.errors import UserError
from byolkit.pt.collectives import TorchProcesses
from byolkit.retrieval.collection import Collection, collection_from_files
from byolkit.retrieval.export import HEADS_FILE
from byolkit.retrieval.loading import load_retriever
from byolkit.retrieval.shards import is_whole, shard_folder, write_shard
from byolkit.runs.lock import FolderLock
from byolkit.stamps import read_stamp, write_stamp

_MAX_SHARD_PASSAGES = 20_000
_TRAINING_FILES = ("training_state.pt", "checkpoint.json", "config.yaml")


def model_fingerprint(folder: Path) -> str:
    weights = [*sorted(folder.glob("model*.safetensors")), folder / HEADS_FILE]
    if not all(path.is_file() for path in weights):
        raise UserError(f"--model: {folder} is not a trained retriever. Check the path.")
    return digest(hash_files(weights), read_stamp(folder).get("settings"))


def build_index(options: Any, accelerator: Accelerator) -> None:
    """Index `options.corpus_file` with `options.model` in `options.index_dir`."""
    folder, model = Path(options.index_dir).expanduser(), Path(options.model).expanduser()
    processes = TorchProcesses(accelerator)
    retriever = load_retriever(model).to(accelerator.device)
    tokenizer = retriever.preprocess.passages
    collection = processes.main_first(
        lambda: collection_from_files(options.corpus_file, tokenizer, options.cache_dir)
    )
    with ExitStack() as locks:
        plan, missing = processes.on_main(
            lambda: _plan(folder, model, collection, options.shard_size, locks)
        )
        say(
            f"{options.corpus_file}: {collection.describe()}; "
            f"{len(missing)} of {plan['shards']} shards to build"
        )
        own = missing[processes.rank :: processes.count]
        for number in tqdm(own, unit="shard", file=sys.stdout, disable=processes.rank > 0 or None):
            rows = range(len(collection))[number * plan["shard_size"] :][: plan["shard_size"]]
            batches = (
                rows[start : start + options.batch_size]
                for start in range(0, len(rows), options.batch_size)
            )
            with accelerator.autocast():
                encoded = (
                    retriever.encode_ids((), collection.column("tokens", b))[1] for b in batches
                )
                write_shard(shard_folder(folder, number), encoded, len(retriever.tokenizer))
            if not sys.stdout.isatty():
                say(f"shard {number + 1} of {plan['shards']} is written")
        processes.gather(None)  # waits for all
        processes.on_main(lambda: _finish(folder, plan))


def _plan(
    folder: Path, model: Path, collection: Collection, shard_size: int | None, locks: ExitStack
) -> tuple[dict[str, Any], list[int]]:
    """Claim the folder. Returns the index's stamp, and the shards that it still lacks."""
    stamp = read_stamp(folder)
    if stamp.get("kind") != "index" and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise UserError(f"--index_dir: {folder} holds other files. Choose a new or empty folder.")
    locks.callback(FolderLock(folder).release)
    with disk_errors(folder):
        recover(folder)
    identity = {"model": model_fingerprint(model), "corpus": collection.fingerprint}
    for name, fingerprint in identity.items():
        if stamp.get(name, fingerprint) != fingerprint:
            raise UserError(
                f"--index_dir: {folder} was built from another {name}. Choose a new folder."
            )
    if not stamp:
        # Even a small collection gets several, so all processes work and a kill costs little.
        size = shard_size or min(_MAX_SHARD_PASSAGES, max(256, -(-len(collection) // 16)))
        stamp = {
            "kind": "index",
            **identity,
            "shard_size": size,
            "shards": -(-len(collection) // size),
        }
        write_stamp(folder, **stamp, complete=False)
    for name, source in {"model": model, "passages": collection.table.folder}.items():
        files = [p for p in source.iterdir() if p.is_file() and p.name not in _TRAINING_FILES]
        copies = {path: folder / name / path.name for path in files}
        if not all(copy.is_file() and checksum(copy) == checksum(p) for p, copy in copies.items()):
            with whole_folder(folder / name) as staging:
                for path in files:
                    shutil.copyfile(path, staging / path.name)
    return stamp, [n for n in range(stamp["shards"]) if not is_whole(shard_folder(folder, n))]


def _finish(folder: Path, plan: dict[str, Any]) -> None:
    if not all(shard_folder(folder, number).is_dir() for number in range(plan["shards"])):
        raise UserError(f"other machines' shards are not in {folder}. All must share that folder.")
    if not plan.get("complete"):
        plan["complete"] = True
        write_stamp(folder, **plan)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    say(f"The index is in {folder} ({format_bytes(size)}).")
