"""The copy of its model that an index holds."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from byolkit.core.atomic import checksum, whole_folder
from byolkit.core.errors import UserError
from byolkit.core.manifests import read_manifest, write_manifest
from byolkit.formats.models import model_folder
from byolkit.retrieval.freshness import has_whole_model, model_fingerprint
from byolkit.retrieval.loading import Prompts, export_untrained, load_retriever
from byolkit.retrieval.model import Retriever, Settings, UntrainedRetriever

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

_TRAINING_FILES = ("training_state.pt", "checkpoint.json", "config.yaml")


def model_for(folder: Path, given: str | None, prompts: Prompts) -> str:
    """The given model; or else the index's own, the one that that came from, or the default."""
    if not given and has_whole_model(folder):
        return str(folder / "model")
    manifest = read_manifest(folder)
    name = given or manifest.get("model_name") or DEFAULT_MODEL
    final = Path(name, "model").expanduser()  # a run means its best model, unless we have this one
    if manifest and final.with_name("results.json").exists() and _has_built(final, folder, prompts):
        return str(final)
    return model_folder(name, "--model", "search")


def check_model(folder: Path, name: str, own: Settings) -> None:
    is_trained = read_manifest(folder / "model")["kind"] == "coil"
    prompts = (None, None) if is_trained else (own.query_prompt, own.passage_prompt)
    if not _has_built(model_for(folder, name, prompts), folder, prompts):
        raise UserError(
            f"{name} is not the model that built {folder}, so their vectors do not compare. "
            "Leave --model out, or index again with it in a new folder."
        )


def install_model(folder: Path, name: str, retriever: Retriever) -> None:
    """Copy it in, or mend the copy. Vectors of two models do not compare, so another is refused."""
    manifest = read_manifest(folder)
    with _files(name, retriever) as source:
        fingerprint = model_fingerprint(source)
        if manifest.get("model") != fingerprint:
            if manifest.get("complete") or any(folder.glob("shard-*")):
                raise UserError(
                    f"--index_dir: {folder} was built from another model, or with other prompts. "
                    "Leave those flags out, or choose a new folder."
                )
            write_manifest(folder, "index", model=fingerprint, model_name=name, complete=False)
        wanted = [p for p in source.rglob("*") if p.name not in _TRAINING_FILES]
        copies = {p: folder / "model" / p.relative_to(source) for p in wanted if p.is_file()}
        if not all(copy.is_file() and checksum(copy) == checksum(p) for p, copy in copies.items()):
            with whole_folder(folder / "model") as staging:
                ignored = shutil.ignore_patterns(*_TRAINING_FILES)
                shutil.copytree(source, staging, ignore=ignored, dirs_exist_ok=True)


def _has_built(name: str | Path, folder: Path, prompts: Prompts) -> bool:
    with _files(name, load_retriever(name, prompts=prompts)) as files:
        return model_fingerprint(files) == read_manifest(folder).get("model")


@contextmanager
def _files(name: str | Path, retriever: Retriever) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        if is_untrained := isinstance(retriever, UntrainedRetriever):
            export_untrained(Path(scratch), retriever)
        yield Path(scratch if is_untrained else name)
