"""What a `--model` names, and what to do with one of another kind."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from byolkit.checkpoints import list_checkpoints
from byolkit.core.console import remark
from byolkit.core.errors import UserError
from byolkit.core.manifests import MANIFEST, DamagedError, read_manifest

CHECKPOINT_MANIFEST = "checkpoint.json"
BASE_MODEL_FOLDER = (
    "untouched"  # in a run, its start, where labels that came late found that better
)
TASKS = ("text-classification", "token-classification", "question-answering")  # of train_tf.py

_INDEX = "an index. Ask it with: search_coil.py search --index_dir {}"
_RETRIEVER = "a retriever. Put it to work with: search_coil.py index --model {}"
_FINE_TUNED = (
    "fine-tuned, and has a head of its own. Label new rows with: train_tf.py --do_train false "
    "--model_name_or_path {} --predict_file FILE"
)
_PICTURES = "for images, and this takes only texts. Use: embed.py --model {}"
_OTHER_KINDS = {
    "train": {"index": _INDEX},
    "score": {"index": _INDEX},
    "embed": {"index": _INDEX},
    "search": {"index": _INDEX, "image": _PICTURES},
    "classify": {"index": _INDEX, "coil": _RETRIEVER} | dict.fromkeys(TASKS, _FINE_TUNED),
    "teach": {"index": _INDEX, "coil": _RETRIEVER, "image": _PICTURES}
    | dict.fromkeys(TASKS, _FINE_TUNED),
    "export": {"index": _INDEX, "coil": _RETRIEVER},
}


# Earlier releases let best/ follow these where they had no labels. A good encoder may score worse
# on them than its start, so such a run stands for its final model.
_NO_JUDGES = ("eval_byol_loss", "eval_mlm_loss", "eval_view_accuracy", "eval_step")


def best_manifest(run: Path) -> dict[str, Any]:
    """Empty if the run has no `best/`, or a damaged one."""
    with suppress(DamagedError):
        return read_manifest(run / "best")
    return {}


def _results(run: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads((run / "results.json").read_text(encoding="utf-8"))
    return {}


def best_model(run: Path) -> tuple[Path, str]:
    """The best model that a finished run found in training, and which that is, in words."""
    best, final = best_manifest(run), _results(run)
    metric, step = best.get("metric"), best.get("step")
    if metric and best.get("is_judge", metric not in _NO_JUDGES):
        is_tie = best["value"] == final.get(metric) and final.get("verdict") != "worse"
        if not ((is_tie or step == final.get("step")) and (run / "model").is_dir()):
            which = f"step {step:,}" if step else "the starting model"
            return run / "best", f"{which}, which is the run's best by {metric}"
    return run / "model", "the final model"


def base_model_name(run: Path) -> str | None:
    """The name of the pretrained model that a run began with."""
    if not (run / "environment.json").is_file():
        return None
    with suppress(OSError, ValueError, yaml.YAMLError, AttributeError):
        stored = yaml.safe_load((run / "config.yaml").read_text(encoding="utf-8"))
        if not stored.get("config_name"):
            return stored.get("model_name_or_path") or stored.get("init_from")
    return None


def base_model_folder(run: Path) -> str | None:
    """Where that model is. One that was trained into its own folder lies beside its run."""
    start = base_model_name(run)
    if not start or Path(start).resolve() == run.resolve():
        return start
    return model_folder(start, "its start", "score")


def model_folder(name: str, flag: str, job: str) -> str:
    """A run's folder stands for its best model. A Hub name stays as it is."""
    path = Path(os.path.expanduser(name))
    # A model that was trained with its own folder as --output_dir lies beside its run.
    is_plain_model = (path / "config.json").exists() and not (path / "model" / MANIFEST).exists()
    if (path / "environment.json").is_file() and not is_plain_model:
        has_finished = (path / "results.json").exists()
        run, (path, which) = path, best_model(path)
        if not (has_finished and path.is_dir()):
            raise UserError(
                f"{flag}: the run in {name} has not finished. Run its command again, or name its "
                "best/ or a checkpoint."
            )
        if job != "score" and read_manifest(run / BASE_MODEL_FOLDER).get("beats"):
            path, which = (
                run / BASE_MODEL_FOLDER,
                f"the starting model, since {path} later scored worse",
            )
        elif job != "score" and _results(run).get("verdict") == "worse" and not best_manifest(run):
            raise UserError(f"{flag}: {name} ended worse than its start. Name that, or {path}.")
        remark(f"{flag}: taking {path}, {which}.")
    if advice := _OTHER_KINDS[job].get(read_manifest(path).get("kind", "")):
        raise UserError(f"{flag}: {name} is {advice.format(path)}")
    return str(path) if path.exists() else name


def named_checkpoint(name: str) -> Path:
    """The checkpoint that `--resume_from_checkpoint` means: itself, or a run folder's newest."""
    path = Path(name).expanduser()
    if (path / CHECKPOINT_MANIFEST).exists():
        return path
    if checkpoints := list_checkpoints(path):
        return checkpoints[-1]
    raise UserError(
        f"--resume_from_checkpoint: {name} is not a checkpoint. Name a checkpoint-N folder, or "
        "leave the flag out to resume from the newest in --output_dir."
    )


def stored_image_settings(folder: Path) -> dict[str, Any]:
    """The options that an image model's manifest holds; nothing for any other folder."""
    manifest = {"image_fit": "crop", "pixel_range": (0.0, 0.0)} | read_manifest(
        folder
    )  # format 1's
    if manifest.get("kind") != "image":
        return {}
    settings = {name: manifest[name] for name in ("small_stem", "image_size", "image_fit")}
    settings |= {name: tuple(manifest[name]) for name in ("image_mean", "image_std", "pixel_range")}
    return settings | ({"arch": manifest["arch"]} if manifest["arch"] else {})


def stored_task_settings(folder: Path) -> dict[str, Any]:
    """The options that a model of train_tf.py was trained with; nothing for any other folder."""
    manifest = {"cut_texts": True} | read_manifest(folder)  # earlier releases always did
    if manifest.get("kind") not in TASKS:
        return {}
    return {"task": manifest["kind"]} | {
        name: manifest[name] for name in ("max_seq_length", "cut_texts")
    }
