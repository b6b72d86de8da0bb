"""Whether an index is intact and up to date, without the seconds that importing torch takes."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from byolkit.core.console import say
from byolkit.core.data.cache import digest, hash_files
from byolkit.core.manifests import DamagedError
from byolkit.formats.index import HEADS_FILE, fits_manifest, index_manifest, is_intact
from byolkit.formats.manifests import read_manifest
from byolkit.retrieval.document_files import Documents


def model_fingerprint(folder: Path) -> str:
    """A hash of the encoder's weights, any heads and Dense modules, and the settings."""
    weights = [
        *sorted(folder.glob("model*.safetensors")),
        folder / HEADS_FILE,
        *sorted(folder.glob("*/*.safetensors")),
    ]
    return digest(hash_files(filter(Path.is_file, weights)), read_manifest(folder).get("settings"))


def has_intact_model(index_dir: Path) -> bool:
    with suppress(DamagedError):
        return model_fingerprint(index_dir / "model") == index_manifest(index_dir)["model"]
    return False


def model_request(model: str | None, prompts: Sequence[str | None]) -> str | None:
    """A hash of these flags, or None without any. A folder counts by its files' sizes and times."""
    if not model and all(prompt is None for prompt in prompts):
        return None
    paths = sorted(Path(model).expanduser().rglob("*")) if model else []
    files = filter(Path.is_file, paths)
    states = [(str(file), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
    return digest(model, prompts, states)


def is_up_to_date(
    index_dir: str, docs_dir: str, model: str | None, prompts: Sequence[str | None]
) -> bool:
    """Whether `index` with these flags would leave the index as it is. If so, tell the user."""
    folder = Path(index_dir).expanduser()
    manifest = index_manifest(folder)
    if not manifest["files"] or model_request(model, prompts) not in (None, manifest["request"]):
        return False
    documents = Documents(docs_dir, folder)
    is_current = (
        documents.fingerprint == manifest["files"]
        and fits_manifest(folder, manifest)
        and has_intact_model(folder)
        and all(is_intact(folder / name) for name in manifest["shards"])
    )
    if is_current:
        documents.warn()
        say(f"{docs_dir}: {len(documents.sources):,} files, none changed. {folder} is up to date.")
    return is_current
