"""Whether a run may go on from a checkpoint with the options and data that it has now."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from byolkit.base.errors import UserError
from byolkit.base.paths import find_files
from byolkit.data.cache import hash_files
from byolkit.formats.stamps import read_stamp
from byolkit.options import RunOptions
from byolkit.options.config_file import read_config
from byolkit.options.fields import specs_of
from byolkit.runs.progress import Progress

_CURE = "Change that back to resume, or choose a new --output_dir to start afresh."

# These may change on a resume, where the checkpoint's counters and fingerprints speak for them.
_THE_WORK = (
    *("max_steps", "num_train_epochs", "per_device_train_batch_size", "train_file", "train_dir"),
    *("eval_file", "eval_dir", "labels_file", "dataset_name", "corpus_file", "qrels_file"),
    *("text_column", "pair_column", "label_column", "gradient_accumulation_steps"),
)


def check_options(checkpoint: Path, options: RunOptions) -> None:
    """Options that the checkpoint does not know are new to the script, and pass."""
    if changes := _changes(checkpoint, options, ()):
        raise UserError(f"cannot resume from {checkpoint}: {changes}. {_CURE}")


def asked_files(options: RunOptions) -> dict[str, str]:
    """A hash of each file that is only scored or predicted."""
    patterns = {name: getattr(options, name, None) for name in ("predict_file", "sts_file")}
    return {n: hash_files(find_files(p, f"--{n}")) for n, p in patterns.items() if p}


def check_finished(
    folder: Path, options: RunOptions, data: Mapping[str, str], *, resumable: bool
) -> None:
    """A finished run does no more work, so it must not seem to have done what is newly asked."""
    asked = asked_files(options)
    changes = _changes(folder, options, [*asked] if resumable else [*asked, *_THE_WORK])
    if not changes and (
        name := _other_data(read_stamp(folder / "model").get("inputs", {}), {**data, **asked})
    ):
        changes = f"the {name} data is not what it was"
    if changes:
        raise UserError(
            f"the run in {folder} has finished, and {changes}. To score or predict with its model, "
            f"give --do_train false and {folder / 'model'} as the model. To train anew, choose a "
            "new --output_dir."
        )


def _other_data(saved: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """The first kind of data that differs. Earlier releases noted fewer kinds."""
    return next((name for name in now if saved.get(name, now[name]) != now[name]), None)


def _changes(folder: Path, options: RunOptions, also_fixed: Collection[str]) -> str:
    specs = specs_of(type(options))
    saved = read_config(folder / "config.yaml", specs, strict=False)
    return "; ".join(
        f"--{name} was {_shown(before)} and is now {_shown(getattr(options, name))}"
        for name, before in saved.items()
        if (name in also_fixed or not specs[name].may_change)
        and _plain(before) != _plain(getattr(options, name))
    )


def check_data(checkpoint: Path, saved: Progress, now: Progress, total_steps: int) -> None:
    if saved.global_batch != now.global_batch:
        raise UserError(
            f"cannot resume from {checkpoint}: the global batch (processes x "
            f"--per_device_train_batch_size x --gradient_accumulation_steps) was "
            f"{saved.global_batch} and is now {now.global_batch}. {_CURE}"
        )
    if name := _other_data(saved.data, now.data):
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
