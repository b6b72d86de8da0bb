"""Whether a run may go on from a checkpoint with the options and data that it has now."""

import os
from pathlib import Path
from typing import Any

from byolkit.errors import UserError
from byolkit.options import RunOptions
from byolkit.options.config_file import read_config
from byolkit.options.fields import specs_of
from byolkit.runs.progress import Progress

_CURE = "Change that back to resume, or choose a new --output_dir to start afresh."


def check_options(checkpoint: Path, options: RunOptions) -> None:
    """Options that the checkpoint does not know are new to the script, and pass."""
    specs = specs_of(type(options))
    saved = read_config(checkpoint / "config.yaml", specs, strict=False)
    changes = [
        f"--{name} was {_shown(before)} and is now {_shown(getattr(options, name))}"
        for name, before in saved.items()
        if not specs[name].may_change and _plain(before) != _plain(getattr(options, name))
    ]
    if changes:
        raise UserError(f"cannot resume from {checkpoint}: {'; '.join(changes)}. {_CURE}")


def check_data(checkpoint: Path, saved: Progress, now: Progress, total_steps: int) -> None:
    if saved.global_batch != now.global_batch:
        raise UserError(
            f"cannot resume from {checkpoint}: the global batch (processes x "
            f"--per_device_train_batch_size x --gradient_accumulation_steps) was "
            f"{saved.global_batch} and is now {now.global_batch}. {_CURE}"
        )
    for name in sorted(saved.data.keys() | now.data.keys()):
        if saved.data.get(name) != now.data.get(name):
            raise UserError(
                f"cannot resume from {checkpoint}: the {name} data is not what it was. {_CURE}"
            )
    if saved.step > total_steps:
        raise UserError(
            f"{checkpoint} is past the last step, {total_steps}. Raise --max_steps or "
            "--num_train_epochs, or choose a new --output_dir."
        )


def _plain(value: Any) -> Any:
    if isinstance(value, str | Path):
        return os.path.normpath(value)  # `models/a` and `./models/a/` are one folder
    return tuple(value) if isinstance(value, list) else value


def _shown(value: Any) -> str:
    if value in (None, ()):
        return "unset"
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
