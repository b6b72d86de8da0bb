"""Which files make up a model and an export, and uploading them to the Hugging Face Hub."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from byolkit.core.atomic import disk_errors
from byolkit.core.console import listing, say
from byolkit.core.errors import UserError, refusing
from byolkit.core.manifests import MANIFEST
from byolkit.formats.manifests import read_manifest, write_manifest
from byolkit.formats.models import TASKS
from byolkit.formats.trained_rows import TRAINED_ROWS_FILE
from byolkit.hub.cards import migrate_card

# Files are known by name, so that a user's own are neither published nor deleted.
_TOKENIZER = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "s*piece*.model",
]
_SAVED_MODEL = [
    "saved_model.pb",
    "fingerprint.pb",
    "variables/variables.*",
    *(f"assets.extra/{name}" for name in ("labels.json", *_TOKENIZER)),
]
_SHARED = [
    MANIFEST,
    "preprocessor_config.json",
    *_TOKENIZER,
    *(f"saved_model/{version}{name}" for version in ("", "1/") for name in _SAVED_MODEL),
]
_EXPORT = [*_SHARED, "model.onnx", "model.onnx.data"]
_MODEL = [
    *_SHARED,
    "README.md",
    "config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
    "?_Dense/config.json",
    "?_Dense/model.safetensors",
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "heads.safetensors",
]
# These are ours too, and stay behind without a word.
_PRIVATE = [
    TRAINED_ROWS_FILE,
    "training_state.pt",
    "checkpoint.json",
    "config.yaml",
    "variables.*",
    ".*",
]
_PATH_KEYS = ("name_or_path", "_file", "cache_dir")  # how transformers' keys for paths end
_LABEL_KEYS = ("id2label", "label2id")  # a base model's classes outlive its head in the config


@contextmanager
def replacing_export(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill. Its files then replace an earlier export's, and no others."""
    with disk_errors(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        beside = folder if folder.is_mount() else folder.parent
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=beside) as staging:
            yield Path(staging)
            written = _files(Path(staging), ["*"])
            write_manifest(Path(staging), **read_manifest(Path(staging)), files=written)
            # The old files go first, so a kill leaves no mixture. The manifest stays, so that the
            # same command can then mend the folder.
            for name in set(_exported(folder)) - {MANIFEST}:
                (folder / name).unlink()
            for name in written:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                Path(staging, name).replace(folder / name)


def push_to_hub(model: Path, export: Path | None, name: str, *, public: bool) -> None:
    """The model with its card, and any export under `deploy/`.

    Not under `onnx/`, where other libraries expect a graph that gives token states.
    """
    from huggingface_hub import HfApi

    if not (kind := read_manifest(model).get("kind")):
        raise UserError(f"--push_to_hub uploads a run's model/ or best/, and {model} is neither.")
    files = {file: model / file for file in _files(model, _MODEL)}
    if others := set(_files(model, ["*"])) - files.keys() - set(_files(model, _PRIVATE)):
        say(f"These are no part of the model, and are not uploaded: {listing(sorted(others))}")
    if export:
        files |= {f"deploy/{file}": export / file for file in _exported(export)}
    private_keys = _PATH_KEYS if kind in TASKS else _PATH_KEYS + _LABEL_KEYS
    with tempfile.TemporaryDirectory() as scratch:
        for file, source in files.items():
            _copy_without(private_keys, source, Path(scratch, file))
        if "README.md" in files:
            migrate_card(Path(scratch, "README.md"), kind)
        cure = "Check the name, and log in with: hf auth login"
        with refusing(f"--push_to_hub: cannot upload to {name}", cure):
            api = HfApi()
            address = api.create_repo(name, private=not public, exist_ok=True)
            # Only now is the owner known, if the name has none.
            is_private = api.repo_info(address.repo_id).private
            if is_private or public:
                api.upload_folder(
                    repo_id=address.repo_id,
                    folder_path=scratch,
                    delete_patterns=_last_upload(api.list_repo_files(address.repo_id)),
                    commit_message="Upload from byolkit",
                )
    if not (is_private or public):
        raise UserError(
            f"{address.repo_id} exists, and is public. Add --public, or choose another name."
        )
    say(f"The model is at {address}, where it is {'private' if is_private else 'public'}.")


def _last_upload(uploaded: Sequence[str]) -> list[str]:
    """Patterns for what we put into a repository. Earlier releases' exports lie under `onnx/`."""
    has_model = any(name.endswith(("config.json", ".safetensors")) for name in uploaded)
    if has_model and MANIFEST not in uploaded:
        raise UserError("--push_to_hub: that repository holds another model. Choose another name.")
    folders = {"": _MODEL, "deploy/": _EXPORT, "onnx/": _EXPORT}
    return [top + name for top in folders if top + MANIFEST in uploaded for name in folders[top]]


def _exported(folder: Path) -> list[str]:
    """Earlier releases did not list what they wrote, so there every usual name counts."""
    written = read_manifest(folder).get("files")
    return [name for name in _files(folder, _EXPORT) if written is None or name in written]


def _files(folder: Path, patterns: Sequence[str]) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(name for name in names if any(fnmatchcase(name, each) for each in patterns))


def _copy_without(keys: tuple[str, ...], source: Path, copy: Path) -> None:
    """Copy a file. A config loses its strings and tables under keys that end in one of `keys`."""

    def cleaned(config: dict[str, object]) -> dict[str, object]:
        return {
            key: value
            for key, value in config.items()
            if not (key.endswith(keys) and isinstance(value, str | dict))
        }

    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, copy)
    if copy.name.endswith("config.json"):
        config = json.loads(copy.read_bytes(), object_hook=cleaned)
        copy.write_text(json.dumps(config, indent=2) + "\n")
