"""The copy of its model that an index holds."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from byolkit.base.atomic import checksum, whole_folder
from byolkit.base.errors import UserError
from byolkit.formats.models import model_folder
from byolkit.formats.stamps import DamagedError, read_stamp, write_stamp
from byolkit.retrieval.export import export_untrained, model_fingerprint
from byolkit.retrieval.model import Retriever, UntrainedRetriever

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

_TRAINING_FILES = ("training_state.pt", "checkpoint.json", "config.yaml")


def has_whole_model(folder: Path) -> bool:
    with suppress(DamagedError):
        return model_fingerprint(folder / "model") == read_stamp(folder).get("model")
    return False


def model_for(folder: Path, given: str | None) -> str:
    """The given model; or else the index's own, the one that that came from, or the default."""
    if given or has_whole_model(folder):
        return given or str(folder / "model")
    return read_stamp(folder).get("model_name", DEFAULT_MODEL)


@contextmanager
def model_files(name: str, retriever: Retriever) -> Iterator[Path]:
    if not isinstance(retriever, UntrainedRetriever):
        yield Path(model_folder(name, "--model", "search"))
        return
    with tempfile.TemporaryDirectory() as scratch:
        export_untrained(Path(scratch), retriever)
        yield Path(scratch)


def install_model(folder: Path, name: str, retriever: Retriever) -> None:
    """Copy it in, or mend the copy. Vectors of two models do not compare, so another is refused."""
    stamp = read_stamp(folder)
    with model_files(name, retriever) as source:
        fingerprint = model_fingerprint(source)
        if stamp.get("model") != fingerprint:
            if stamp.get("complete") or any(folder.glob("shard-*")):
                raise UserError(
                    f"--index_dir: {folder} was built from another model, or with other prompts. "
                    "Leave those flags out, or choose a new folder."
                )
            write_stamp(folder, "index", model=fingerprint, model_name=name, complete=False)
        wanted = [p for p in source.rglob("*") if p.name not in _TRAINING_FILES]
        copies = {p: folder / "model" / p.relative_to(source) for p in wanted if p.is_file()}
        if not all(copy.is_file() and checksum(copy) == checksum(p) for p, copy in copies.items()):
            with whole_folder(folder / "model") as staging:
                ignored = shutil.ignore_patterns(*_TRAINING_FILES)
                shutil.copytree(source, staging, ignore=ignored, dirs_exist_ok=True)
