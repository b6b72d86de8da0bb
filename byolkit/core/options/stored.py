"""Which checkpoint a command means to evaluate or resume, and the options that come with it."""

from pathlib import Path
from typing import Any

from byolkit.checkpoints import list_checkpoints
from byolkit.core.errors import UserError
from byolkit.core.manifests import MANIFEST
from byolkit.core.options.config_file import read_config
from byolkit.core.options.fields import specs_of
from byolkit.formats.models import CHECKPOINT_MANIFEST, named_checkpoint

_MODEL_OPTIONS = ("model_name_or_path", "init_from")
_TRAINING_SOURCES = ("train_file", "train_dir", "dataset_name")


def options_for_evaluating(options: Any) -> dict[str, Any]:
    """If a checkpoint is meant, and not a plain model, `resume_from_checkpoint` is among them."""
    specs = specs_of(type(options))
    model_option = next((name for name in _MODEL_OPTIONS if name in specs), None)
    model = getattr(options, model_option) if model_option else None
    in_run_folder = list_checkpoints(Path(options.output_dir)) if options.output_dir else []
    if options.resume_from_checkpoint:
        checkpoint, is_named = named_checkpoint(options.resume_from_checkpoint), True
    elif model and (Path(model) / CHECKPOINT_MANIFEST).exists():
        checkpoint, is_named = Path(model), True
    elif in_run_folder:
        checkpoint, is_named = in_run_folder[-1], False
    elif options.output_dir and Path(options.output_dir, "model", MANIFEST).exists():
        checkpoint, is_named = Path(options.output_dir), False
    else:
        return {}
    saved = read_config(checkpoint / "config.yaml", specs, strict=False)
    # A run's own command with `--do_train false` added means that run. Another model means itself.
    if (
        not is_named
        and model_option
        and model not in (specs[model_option].default, saved.get(model_option))
    ):
        return {}
    if not (is_named or in_run_folder):
        raise UserError(
            f"--output_dir: the checkpoints of {checkpoint} are gone, so name {checkpoint}/model "
            + (f"as --{model_option}." if model_option else "as classify.py's --model.")
        )
    sources = (*_TRAINING_SOURCES, "eval_file", "predict_file", "labels_file")
    if any(getattr(options, name, None) for name in sources):
        saved = {name: value for name, value in saved.items() if name not in _TRAINING_SOURCES}
    return saved | {"resume_from_checkpoint": str(checkpoint)}


def options_for_resuming(options: Any) -> dict[str, Any]:
    """The options of the run that this command would resume; nothing for a new run."""
    for named in filter(None, (options.resume_from_checkpoint, options.output_dir)):
        folder = Path(named)
        has_trained = list_checkpoints(folder) or (folder / "results.json").exists()
        if (has_trained or named == options.resume_from_checkpoint) and (
            folder / "config.yaml"
        ).is_file():
            return read_config(folder / "config.yaml", specs_of(type(options)), strict=False)
    return {}
