"""Which checkpoint a command means to evaluate or resume, and the options that come with it."""

from pathlib import Path
from typing import ClassVar, Protocol

from byolkit.checkpoints import list_checkpoints
from byolkit.core.errors import UserError
from byolkit.core.manifests import CHECKPOINT_MANIFEST, MANIFEST
from byolkit.core.options.config_file import read_config
from byolkit.core.options.fields import OptionValues, specs_of
from byolkit.core.outcome import RESULTS


class _RunOptions(Protocol):
    """What this module reads of `RunOptions`, which imports it."""

    model_option: ClassVar[str]

    @property
    def output_dir(self) -> str | None: ...

    @property
    def resume_from_checkpoint(self) -> str | None: ...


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


def stored_run_folder(options: _RunOptions) -> Path | None:
    """The run or checkpoint that this command would resume; None for a new run."""
    if options.resume_from_checkpoint:
        folder = Path(options.resume_from_checkpoint)
        if (folder / "config.yaml").is_file():
            return folder
    if options.output_dir:
        folder = Path(options.output_dir)
        has_trained = list_checkpoints(folder) or (folder / RESULTS).exists()
        if has_trained and (folder / "config.yaml").is_file():
            return folder
    return None


def options_for_resuming(options: _RunOptions) -> OptionValues:
    """The options of the run that this command would resume; nothing for a new run."""
    folder = stored_run_folder(options)
    return _stored_options(folder, options) if folder else {}


def options_for_evaluating(options: _RunOptions) -> OptionValues:
    """The options of the checkpoint that `--do_train false` means; nothing for a plain model."""
    model = getattr(options, options.model_option, None)
    if options.resume_from_checkpoint:
        checkpoint = named_checkpoint(options.resume_from_checkpoint)
    elif model and (Path(model) / CHECKPOINT_MANIFEST).exists():
        checkpoint = Path(model)
    elif options.output_dir and (newest := _checkpoint_of_run(options, Path(options.output_dir))):
        checkpoint = newest
    else:
        return {}
    stored = _stored_options(checkpoint, options)
    sources = getattr(options, "sources", ())  # the first is trained on
    if any(getattr(options, name, None) for name in (*sources, "dataset_name", "labels_file")):
        for name in (*sources[:1], "dataset_name"):
            stored.pop(name, None)
    return stored | {"resume_from_checkpoint": str(checkpoint)}


def _stored_options(folder: Path, options: _RunOptions) -> OptionValues:
    try:
        return read_config(folder / "config.yaml", type(options), strict=False)
    except UserError as error:
        raise UserError(
            f"{error} If another script began that run, use that script, or a new --output_dir."
        ) from None


def _checkpoint_of_run(options: _RunOptions, run: Path) -> Path | None:
    """A run's own command with `--do_train false` means that run. Another model means itself."""
    checkpoints = list_checkpoints(run)
    if not checkpoints and not (run / "model" / MANIFEST).exists():
        return None
    name = options.model_option
    spec = specs_of(type(options)).get(name)
    if spec:
        stored = _stored_options(checkpoints[-1] if checkpoints else run, options)
        if getattr(options, name) not in (spec.default, stored.get(name)):
            return None
    if not checkpoints:
        flag = f"--{name}" if spec else "another script's --model"
        raise UserError(
            f"--output_dir: the checkpoints of {run} are gone, so name {run}/model as {flag}."
        )
    return checkpoints[-1]
