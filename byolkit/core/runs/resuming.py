"""Whether a run may go on with the options and data that it has now."""

import os
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from byolkit.core.data.cache import hash_files
from byolkit.core.data.order import DataOrder
from byolkit.core.errors import UserError
from byolkit.core.manifests import read_manifest
from byolkit.core.options import RunOptions
from byolkit.core.options.config_file import dump_config, read_config
from byolkit.core.options.fields import specs_of
from byolkit.core.paths import find_files
from byolkit.core.runs.checkpoints import Progress

_CURE = "Change that back to resume, or choose a new --output_dir to start afresh."


class Request:
    """What this launch asks for, to store and to compare with what a stored run was asked."""

    def __init__(self, options: RunOptions) -> None:
        self._specs, self.values = specs_of(type(options)), asdict(options)

    def config(self) -> str:
        places = "output_dir", "resume_from_checkpoint"
        return dump_config({name: v for name, v in self.values.items() if name not in places})

    def scored_files(self) -> dict[str, str]:
        """A hash of each file that is only scored or predicted, which no fingerprint covers."""
        names = filter(self.values.get, ("predict_file", "sts_file"))
        return {name: hash_files(find_files(self.values[name], f"--{name}")) for name in names}

    def check_resumes(self, checkpoint: Path) -> None:
        """Options that the checkpoint does not know are new to the script, and pass."""
        if changes := self._changes(checkpoint, ()):
            raise UserError(f"cannot resume from {checkpoint}: {changes}. {_CURE}")

    def check_finished(self, folder: Path, data: Mapping[str, str], *, resumable: bool) -> None:
        """A finished run does no more work, so it must not seem to have done what is newly asked.

        Without a checkpoint, nothing tells which options leave the work as it was. So all count.
        """
        scored, stored = self.scored_files(), read_manifest(folder / "model").get("inputs", {})
        changes = self._changes(folder, scored if resumable else self.values)
        if changes := changes or _other_data(stored, {**data, **scored}):
            raise UserError(
                f"the run in {folder} has finished, and {changes}. To score or predict with its "
                f"model, give --do_train false and {folder / 'model'} as the model. To train "
                "anew, choose a new --output_dir."
            )

    def _changes(self, folder: Path, also_fixed: Collection[str]) -> str:
        specs, now = self._specs, self.values
        return "; ".join(
            f"--{name} was {_shown(before)} and is now {_shown(now[name])}"
            for name, before in read_config(folder / "config.yaml", specs, strict=False).items()
            if (name in also_fixed or not specs[name].may_change)
            and not (before is None and specs[name].is_open)  # stored before it was filled
            and _plain(before) != _plain(now[name])
        )


def check_data(checkpoint: Path, saved: Progress, order: DataOrder, data: dict[str, str]) -> None:
    if saved.global_batch != order.global_batch:
        raise UserError(
            f"cannot resume from {checkpoint}: the global batch (processes x "
            f"--per_device_train_batch_size x --gradient_accumulation_steps) was "
            f"{saved.global_batch} and is now {order.global_batch}. {_CURE}"
        )
    if change := _other_data(saved.data, data):
        has_labels = "evaluation" in change or "whole" in change
        labels = " If 0.2 began it with labels, try --exact_labels." * has_labels
        raise UserError(f"cannot resume from {checkpoint}: {change}. {_CURE}{labels}")
    if saved.step > order.total_steps:
        raise UserError(
            f"{checkpoint} is past the last step, {order.total_steps}. Raise --max_steps or "
            "--num_train_epochs, or choose a new --output_dir."
        )


def _other_data(saved: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Names the first kind of data that differs. Earlier releases noted fewer kinds."""
    differing = (name for name in now if saved.get(name, now[name]) != now[name])
    return next((f"the {name} data is not what it was" for name in differing), "")


def _plain(value: Any) -> Any:
    if isinstance(value, str | Path):
        return os.path.normpath(value)  # `models/a` and `./models/a/` are one folder
    return tuple(value) if isinstance(value, list) else value


def _shown(value: Any) -> str:
    if value in (None, ()):
        return "unset"
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
