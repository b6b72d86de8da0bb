"""What a `--model` names, and what to do with one of another kind."""

import os
from contextlib import suppress
from pathlib import Path

import yaml

from byolkit.core.console import remark
from byolkit.core.errors import UserError
from byolkit.core.manifests import MANIFEST, Manifest
from byolkit.core.outcome import (
    BASE_MODEL_FOLDER,
    ENVIRONMENT,
    RESULTS,
    best_manifest,
    read_outcome,
)
from byolkit.formats.manifests import read_manifest

TASKS = ("text-classification", "token-classification", "question-answering")  # of train_tf.py

_INDEX = "an index. Ask it with: search_coil.py search --index_dir {}"
_RETRIEVER = "a retriever. Put it to work with: search_coil.py index --model {}"
_FINE_TUNED = (
    "fine-tuned, and has a head of its own. Label new rows with: train_tf.py --do_train false "
    "--model_name_or_path {} --predict_file FILE"
)
_IMAGE_MODEL = "for images, and this takes only texts. Use: embed.py --model {}"
_WITH_A_HEAD = {"coil": _RETRIEVER} | dict.fromkeys(TASKS, _FINE_TUNED)

# For each use of a model: the kinds of folder that do not suit it, and the advice for each.
_UNSUITABLE = {
    "train": {"index": _INDEX},
    "score": {"index": _INDEX},
    "embed": {"index": _INDEX},
    "search": {"index": _INDEX, "image": _IMAGE_MODEL},
    "classify": {"index": _INDEX, **_WITH_A_HEAD},
    "teach": {"index": _INDEX, "image": _IMAGE_MODEL, **_WITH_A_HEAD},
    "export": {"index": _INDEX, "coil": _RETRIEVER},
}


def model_folder(name: str, flag: str, job: str) -> str:
    """The model that `name` means: a run's folder stands for its best, and a Hub name stays.

    `flag` names the option in messages. `job` is what the model is for, such as "embed". The job
    "score" only evaluates, so it also takes a model that failed or was found worse.
    """
    path = Path(os.path.expanduser(name))
    # A model that was trained with its own folder as --output_dir lies beside its run.
    is_plain_model = (path / "config.json").exists() and not (path / "model" / MANIFEST).exists()
    if (path / ENVIRONMENT).is_file() and not is_plain_model:
        path, description = _model_of_run(path, flag, only_scores=job == "score")
        remark(f"{flag}: taking {path}, {description}.")
    manifest = read_manifest(path)
    if advice := _UNSUITABLE[job].get(manifest.get("kind", "")):
        raise UserError(f"{flag}: {name} is {advice.format(path)}")
    if manifest.get("failure") and job != "score":
        raise UserError(f"{flag}: {name} is not a usable model. {manifest['failure']}")
    return str(path) if path.exists() else name


def best_model(run: Path) -> tuple[Path, str]:
    """The best model that a finished run found in training, and which that is, in words."""
    folder = read_outcome(run).folder
    best = best_manifest(run)
    is_final_gone = not (run / "model").is_dir() and best.get("is_judge", False)
    if best and (folder == "best" or is_final_gone):
        which = f"step {best['step']:,}" if best.get("step") else "the base model"
        return run / "best", f"{which}, which is the run's best by {best.get('metric')}"
    return run / (folder or "model"), "the final model"


def _model_of_run(run: Path, flag: str, *, only_scores: bool) -> tuple[Path, str]:
    path, description = best_model(run)
    if not (run / RESULTS).exists():
        raise UserError(
            f"{flag}: the run in {run} has not finished. Run its command again, or name its "
            "best/ or a checkpoint."
        )
    if not path.is_dir():
        raise UserError(f"{flag}: {path} is gone. Name another model or a checkpoint of {run}.")
    if only_scores:
        return path, description
    if read_manifest(run / BASE_MODEL_FOLDER).get("beats"):
        return run / BASE_MODEL_FOLDER, f"the base model, since {path} later scored worse"
    outcome = read_outcome(run)
    if outcome.folder is None and outcome.failure:
        raise UserError(f"{flag}: the run in {run} has no usable model. {outcome.failure}")
    if outcome.folder is None:
        raise UserError(f"{flag}: {run} ended worse than its base model. Name that, or {path}.")
    if outcome.failure:
        description += ", since the final model failed"
    return path, description


def base_model_name(run: Path) -> str | None:
    """The name of the pretrained model that a run began with."""
    if not (run / ENVIRONMENT).is_file():
        return None
    with suppress(OSError, ValueError, yaml.YAMLError, AttributeError):
        stored = yaml.safe_load((run / "config.yaml").read_text(encoding="utf-8"))
        if not stored.get("config_name"):
            return stored.get("model_name_or_path") or stored.get("init_from")
    return None


def base_model_folder(run: Path) -> str | None:
    """Where that model is. One that was trained into its own folder lies beside its run."""
    name = base_model_name(run)
    if not name or Path(name).resolve() == run.resolve():
        return name
    return model_folder(name, "its base model", "score")


def stored_image_settings(folder: Path) -> Manifest:
    """The options that an image model's manifest holds; nothing for any other folder."""
    manifest = read_manifest(folder)
    if manifest.get("kind") != "image":
        return {}
    settings = {
        "small_stem": manifest["small_stem"],
        "image_size": manifest["image_size"],
        "image_fit": manifest.get("image_fit", "crop"),  # format 1 always cropped
        "image_mean": tuple(manifest["image_mean"]),
        "image_std": tuple(manifest["image_std"]),
        "pixel_range": tuple(manifest.get("pixel_range", (0.0, 0.0))),
    }
    if manifest["arch"]:
        settings["arch"] = manifest["arch"]
    return settings


def stored_task_settings(folder: Path) -> Manifest:
    """The options that a model of train_tf.py was trained with; nothing for any other folder."""
    manifest = read_manifest(folder)
    if manifest.get("kind") not in TASKS:
        return {}
    return {
        "task": manifest["kind"],
        "max_seq_length": manifest["max_seq_length"],
        "cut_texts": manifest.get("cut_texts", True),  # up to 0.2, long texts were always cut
    }
