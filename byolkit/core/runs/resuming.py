"""Whether a run may go on with the options and data that it has now."""

import os
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path

from byolkit.core.data.cache import FINGERPRINT_EXTENSION, hash_files
from byolkit.core.data.order import DataOrder
from byolkit.core.errors import UserError
from byolkit.core.manifests import read_any_manifest
from byolkit.core.options import RunOptions
from byolkit.core.options.config_file import dump_config, read_config
from byolkit.core.options.fields import specs_of
from byolkit.core.paths import find_files
from byolkit.core.runs.checkpoints import Progress

_CURE = "Change that back to resume, or choose a new --output_dir to start afresh."


def stored_config(options: RunOptions) -> str:
    """The text of config.yaml. It names no folder, so that `--config` repeats the run anywhere."""
    values = asdict(options)
    del values["output_dir"], values["resume_from_checkpoint"]
    return dump_config(values)


def hash_scored_files(options: RunOptions) -> dict[str, str]:
    """A hash of each file that is only scored or predicted, which no fingerprint covers."""
    return {
        name: hash_files(find_files(pattern, f"--{name}"))
        for name in options.scored_files
        if (pattern := getattr(options, name, None))
    }


def check_options(checkpoint: Path, options: RunOptions) -> None:
    """Options that the checkpoint does not know are new to the script, and pass."""
    if changes := _changed_options(checkpoint, options, also_fixed=()):
        raise UserError(f"cannot resume from {checkpoint}: {changes}. {_CURE}")


def check_data(checkpoint: Path, saved: Progress, order: DataOrder, data: dict[str, str]) -> None:
    if saved.global_batch != order.global_batch:
        raise UserError(
            f"cannot resume from {checkpoint}: the global batch (processes x "
            f"--per_device_train_batch_size x --gradient_accumulation_steps) was "
            f"{saved.global_batch} and is now {order.global_batch}. {_CURE}"
        )
    if change := _changed_data(saved.data, data):
        message = f"cannot resume from {checkpoint}: {change}. {_CURE}"
        if "evaluation" in change or "whole" in change:  # these cover the labels
            message += " If 0.2 began it with labels, try --exact_labels."
        raise UserError(message)
    if saved.step > order.total_steps:
        raise UserError(
            f"{checkpoint} is past the last step, {order.total_steps}. Raise --max_steps or "
            "--num_train_epochs, or choose a new --output_dir."
        )


def check_finished(
    folder: Path, options: RunOptions, data: Mapping[str, str], *, resumable: bool
) -> None:
    """A finished run does no more work, so it must not seem to have done what is newly asked.

    Without a checkpoint, nothing tells which options leave the work as it was. So all count.
    """
    scored = hash_scored_files(options)
    changes = _changed_options(folder, options, scored if resumable else asdict(options))
    if not changes:
        read_then = read_any_manifest(folder / "model").get("inputs", {})
        changes = _changed_data(read_then, {**data, **scored})
    if changes:
        raise UserError(
            f"the run in {folder} has finished, and {changes}. To score or predict with its "
            f"model, give --do_train false and {folder / 'model'} as the model. To train "
            "anew, choose a new --output_dir."
        )


def _changed_options(folder: Path, options: RunOptions, also_fixed: Collection[str]) -> str:
    specs = specs_of(type(options))
    changes = []
    for name, before in read_config(folder / "config.yaml", type(options), strict=False).items():
        now = getattr(options, name)
        is_fixed = name in also_fixed or not specs[name].may_change
        was_unfilled = before is None and specs[name].is_open
        if is_fixed and not was_unfilled and _comparable(before) != _comparable(now):
            changes.append(f"--{name} was {_shown(before)} and is now {_shown(now)}")
    return "; ".join(changes)


def _changed_data(saved: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Names the first kind of data that differs. Earlier releases noted fewer kinds."""
    for name, fingerprint in now.items():
        unextended = fingerprint.partition(FINGERPRINT_EXTENSION)[0]
        if saved.get(name, fingerprint) not in (fingerprint, unextended):
            return f"the {name} data is not what it was"
    return ""


def _comparable(value: object) -> object:
    if isinstance(value, str | Path):
        return os.path.normpath(value)  # `models/a` and `./models/a/` are one folder
    return tuple(map(_comparable, value)) if isinstance(value, list | tuple) else value


def _shown(value: object) -> str:
    if value in (None, ()):
        return "unset"
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
