"""Which mixed precision a run uses. Values are the launcher's: "no", "bf16" or "fp16"."""

from pathlib import Path

from byolkit.core.errors import UserError
from byolkit.core.launcher import users_setting
from byolkit.core.options import RunOptions
from byolkit.core.options.stored import stored_run_folder
from byolkit.core.outcome import read_environment

_PRECISIONS = ("no", "bf16", "fp16")


def requested_precision() -> str | None:
    """The launcher's --mixed_precision or ACCELERATE_MIXED_PRECISION, if the user gave one."""
    requested = users_setting("ACCELERATE_MIXED_PRECISION", "mixed_precision")
    if requested is None:
        return None
    if requested.lower() not in _PRECISIONS:
        raise UserError(
            f"these scripts have no --mixed_precision {requested}. Choose bf16, fp16 or no."
        )
    return requested.lower()


def choose_precision(options: RunOptions, *, has_native_bf16: bool) -> str:
    """What the user asked for, else what the stored run used, else bf16 to train on it natively."""
    if requested := requested_precision():
        return requested
    if stored := stored_run_folder(options):
        return _stored_precision(stored)
    return "bf16" if has_native_bf16 and options.do_train else "no"


def _stored_precision(folder: Path) -> str:
    """`folder` is a run or one of its checkpoints. A checkpoint without its run counts as fp32."""
    for run in (folder, folder.parent):
        described = read_environment(run).get("precision")
        if isinstance(described, str):
            name = described[:4]
            return name if name in _PRECISIONS else "no"
    return "no"
