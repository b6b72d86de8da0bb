"""Finding `checkpoint-N` folders, and removing the old ones."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from byolkit.core.atomic import remove_folder

_NAME = re.compile(r"checkpoint-([0-9]+)")


def checkpoint_step(path: Path) -> int:
    return int(path.name.removeprefix("checkpoint-"))


def list_checkpoints(output_dir: Path) -> list[Path]:
    """The `checkpoint-N` folders in `output_dir`, the oldest step first."""
    candidates = output_dir.glob("checkpoint-*")
    found = [path for path in candidates if _NAME.fullmatch(path.name) and path.is_dir()]
    return sorted(found, key=checkpoint_step)


def rotate_checkpoints(
    output_dir: str | os.PathLike[str],
    *,
    keep: int | None,
    by: Literal["step", "mtime"] = "step",
    protect: Iterable[str | os.PathLike[str]] = (),
) -> list[Path]:
    """Remove all `checkpoint-N` folders but the newest `keep`, and return those removed.

    Newest is by N, or by modification time. A `keep` of 0 or None keeps all. Folders in `protect`
    (paths, or names inside `output_dir`) stay as well. Call it on one process only.
    """
    if by not in ("step", "mtime"):
        raise ValueError(f"by must be 'step' or 'mtime', not {by!r}")
    if keep is not None and keep < 0:
        raise ValueError(f"keep must be 0 (all) or more, not {keep}")
    if not keep:
        return []
    folder = Path(output_dir)
    checkpoints = list_checkpoints(folder)
    if by == "mtime":
        checkpoints.sort(key=lambda path: path.stat().st_mtime_ns)
    spared = [protect] if isinstance(protect, str | os.PathLike) else list(protect)
    protected = {(base / path).resolve() for path in spared for base in (folder, Path())}
    removed = [path for path in checkpoints[:-keep] if path.resolve() not in protected]
    for path in removed:
        remove_folder(path)
    return removed
