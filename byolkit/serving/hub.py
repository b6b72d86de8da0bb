"""Uploading a model to the Hugging Face Hub."""

import shutil
import tempfile
from pathlib import Path

from byolkit.base.console import say
from byolkit.base.errors import UserError, first_line
from byolkit.formats.stamps import read_stamp

_NOT_THE_MODEL = ("training_state.pt", "checkpoint.json", "config.yaml", "variables.*", ".*")
_FOR_OLDER_CARDS = {
    "text": ("sentence-transformers", "sentence-similarity"),
    "image": ("torchvision", "image-feature-extraction"),
}


def push_to_hub(model: Path, onnx: Path | None, name: str, *, public: bool) -> None:
    """The model's folder with its card, and any ONNX export under `onnx/`."""
    from huggingface_hub import HfApi, ModelCard

    kind, api = read_stamp(model).get("kind"), HfApi()
    if kind is None:
        raise UserError(f"--push_to_hub uploads a run's model/ or best/, and {model} is neither.")
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(
            model, scratch, ignore=shutil.ignore_patterns(*_NOT_THE_MODEL), dirs_exist_ok=True
        )
        if onnx:
            shutil.copytree(onnx, Path(scratch, "onnx"), dirs_exist_ok=True)
        card = ModelCard.load(Path(scratch, "README.md"))
        if not card.data.pipeline_tag:
            card.data.library_name, card.data.pipeline_tag = _FOR_OLDER_CARDS.get(
                kind, ("transformers", kind)
            )
            card.save(Path(scratch, "README.md"))
        try:
            is_open = api.repo_exists(name) and not api.repo_info(name).private
            if is_open and not public:
                raise UserError(
                    f"{name} exists, and is public. Add --public, or choose another name."
                )
            address = api.create_repo(name, private=not public, exist_ok=True)
            api.upload_folder(
                repo_id=address.repo_id, folder_path=scratch, commit_message="Upload from byolkit"
            )
        except UserError:
            raise
        except Exception as error:  # the Hub's and the connection's share no class
            raise UserError(
                f"--push_to_hub: cannot upload to {name} ({first_line(error)}). Check the name, "
                "and log in with: hf auth login"
            ) from None
    say(f"The model is at {address}" + ", where it is private." * (not public))
