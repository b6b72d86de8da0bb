"""The copy of its model that an index holds."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from byolkit.core.atomic import checksum, whole_folder
from byolkit.core.errors import UserError
from byolkit.core.manifests import DamagedError
from byolkit.formats.index import index_manifest
from byolkit.formats.manifests import write_manifest
from byolkit.formats.models import model_folder
from byolkit.retrieval.freshness import has_intact_model, model_fingerprint
from byolkit.retrieval.loading import (
    GivenPrompts,
    export_untrained,
    is_trained,
    load_retriever,
    stored_settings,
    with_defaults,
)
from byolkit.retrieval.model import Retriever, UntrainedRetriever

_TRAINING_FILES = ("training_state.pt", "checkpoint.json", "config.yaml")


def model_for(folder: Path, given: str | None, prompts: GivenPrompts, default: str = "") -> str:
    """The given model; or else the index's copy, the model that that came from, or `default`."""
    if not given and has_intact_model(folder):
        return str(folder / "model")
    manifest = index_manifest(folder)
    name = given or manifest["model_name"] or default
    # A run's folder stands for its best model, unless the index was built from its final one.
    run = Path(name).expanduser()
    is_finished_run = (run / "results.json").exists()
    if manifest["model"] and is_finished_run and _has_built(str(run / "model"), folder, prompts):
        return str(run / "model")
    return model_folder(name, "--model", "search")


def load_for_index(folder: Path, name: str, prompts: GivenPrompts) -> Retriever:
    """Load the model. Once the index has vectors, prompts that are not given are the index's."""
    if _has_vectors(folder) and not is_trained(name):
        with suppress(DamagedError):
            if settings := stored_settings(folder / "model"):
                prompts = with_defaults(prompts, (settings.query_prompt, settings.passage_prompt))
    return load_retriever(name, prompts=prompts)


def check_model(folder: Path, name: str) -> None:
    """Raise UserError unless this model built the index."""
    if not _has_built(model_for(folder, name, (None, None)), folder, (None, None)):
        raise UserError(
            f"{name} is not the model that built {folder}, so their vectors do not compare. "
            "Leave --model out, or index again with it in a new folder."
        )


def install_model(folder: Path, name: str, retriever: Retriever) -> None:
    """Copy it in, or mend the copy. Vectors of two models do not compare, so another is refused."""
    with _model_files(name, retriever) as source:
        fingerprint = model_fingerprint(source)
        if index_manifest(folder)["model"] != fingerprint:
            if _has_vectors(folder):
                raise UserError(
                    f"--index_dir: {folder} was built from another model, or with other prompts. "
                    "Leave those flags out, or choose a new folder."
                )
            write_manifest(folder, "index", model=fingerprint, model_name=name, complete=False)
        if not _is_copy(folder / "model", source):
            with whole_folder(folder / "model") as staging:
                ignored = shutil.ignore_patterns(*_TRAINING_FILES)
                shutil.copytree(source, staging, ignore=ignored, dirs_exist_ok=True)


def _has_vectors(folder: Path) -> bool:
    return index_manifest(folder)["complete"] or any(folder.glob("shard-*"))


def _is_copy(copy: Path, source: Path) -> bool:
    for original in source.rglob("*"):
        if original.is_file() and original.name not in _TRAINING_FILES:
            file = copy / original.relative_to(source)
            if not file.is_file() or checksum(file) != checksum(original):
                return False
    return True


def _has_built(name: str, folder: Path, prompts: GivenPrompts) -> bool:
    with _model_files(name, load_for_index(folder, name, prompts)) as files:
        return model_fingerprint(files) == index_manifest(folder)["model"]


@contextmanager
def _model_files(name: str, retriever: Retriever) -> Iterator[Path]:
    """A folder with the model as an index stores it."""
    if isinstance(retriever, UntrainedRetriever):
        with tempfile.TemporaryDirectory() as scratch:
            export_untrained(Path(scratch), retriever)
            yield Path(scratch)
    else:
        yield Path(name)
