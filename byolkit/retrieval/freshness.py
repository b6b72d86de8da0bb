"""Whether an index is whole and up to date, without the seconds that importing torch takes."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from byolkit.core.console import say
from byolkit.core.data.cache import digest, hash_files
from byolkit.core.manifests import DamagedError, read_manifest
from byolkit.formats.index import HEADS_FILE, fits_manifest, index_manifest, is_whole
from byolkit.retrieval.document_files import Documents


def model_fingerprint(folder: Path) -> str:
    manifest, weights = read_manifest(folder), sorted(folder.glob("model*.safetensors"))
    is_trained = manifest.get("kind") != "encoder"
    weights += [folder / HEADS_FILE] if is_trained else sorted(folder.glob("*/*.safetensors"))
    return digest(hash_files(filter(Path.is_file, weights)), manifest.get("settings"))


def has_whole_model(folder: Path) -> bool:
    with suppress(DamagedError):
        return model_fingerprint(folder / "model") == read_manifest(folder).get("model")
    return False


def model_request(model: str | None, prompts: Sequence[str | None]) -> str | None:
    """Stands for these flags without loading anything: a folder by its files' sizes and times."""
    if not model and all(prompt is None for prompt in prompts):
        return None
    files = sorted(Path(model).expanduser().rglob("*")) if model else []
    states = [(str(f), f.stat().st_size, f.stat().st_ctime_ns) for f in files if f.is_file()]
    return digest(model, prompts, states)


def is_up_to_date(
    index_dir: str, docs_dir: str, model: str | None, prompts: Sequence[str | None]
) -> bool:
    """Says so if the index is whole, and `index` with these flags would leave it as it is."""
    folder = Path(index_dir).expanduser()
    manifest = index_manifest(folder)
    if not manifest.get("files") or model_request(model, prompts) not in (
        None,
        manifest["request"],
    ):
        return False
    documents = Documents(docs_dir, folder)
    if documents.fingerprint != manifest["files"] or not fits_manifest(folder, manifest):
        return False
    if not (
        has_whole_model(folder) and all(is_whole(folder / name) for name in manifest["shards"])
    ):
        return False
    documents.warn()
    say(f"{docs_dir}: {len(documents.sources):,} files, none changed. {folder} is up to date.")
    return True
