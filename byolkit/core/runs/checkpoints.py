"""Checkpoint folders: written whole, and verified before they are trusted."""

import json
import zlib
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from byolkit.core.atomic import checksum, whole_folder
from byolkit.core.errors import UserError
from byolkit.core.manifests import (
    CHECKPOINT_MANIFEST,
    FORMAT_VERSION,
    DamagedError,
    read_manifest_file,
    refuse_newer,
)

Writer = Callable[[Path], object]  # fills the folder that it is given

_EDITABLE_SUFFIXES = (".md", ".json", ".yaml")


@dataclass
class Progress:
    """Every counter that a run keeps. The data position and the schedules follow from `step`."""

    step: int = 0
    global_batch: int = 0
    data: dict[str, str] = field(default_factory=dict)  # fingerprints
    evaluation_due: bool = True  # a step is saved first and evaluated after
    first_evaluation: dict[str, float] = field(default_factory=dict)
    best: dict[str, list[float]] = field(default_factory=dict)  # metric: value and step
    unlogged: dict[str, list[float]] = field(default_factory=dict)  # name: sum and count
    loss_sum: float = 0.0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0


def write_checkpoint(
    path: Path, progress: Progress, config: str, writers: Iterable[Writer]
) -> None:
    with whole_folder(path) as staging:
        for write in writers:
            write(staging)
        (staging / "config.yaml").write_text(config, encoding="utf-8")
        counters = asdict(progress)
        manifest = {
            "format_version": FORMAT_VERSION,
            "progress": counters,
            "progress_crc32": _checksum_of_counters(counters),
            "files": {name: checksum(staging / name) for name in sorted(files_in(staging))},
        }
        (staging / CHECKPOINT_MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")


def read_progress(path: Path) -> Progress:
    """Verify the checkpoint and return its counters. DamagedError says what is wrong with it."""
    manifest = read_manifest_file(path / CHECKPOINT_MANIFEST)
    refuse_newer(path, manifest, FORMAT_VERSION)
    counters_crc = _checksum_of_counters(manifest.get("progress"))
    if manifest.get("progress_crc32") != counters_crc or "files" not in manifest:
        raise DamagedError(f"{path / CHECKPOINT_MANIFEST} is damaged. Use an earlier checkpoint.")
    for name, expected in manifest["files"].items():
        if name.endswith(".md"):  # a resume does not read the model card, so it may be edited
            continue
        if not (path / name).is_file() or checksum(path / name) != expected:
            raise DamagedError(
                f"{path / name} is missing, cut short or changed. Use an earlier checkpoint."
            )
    return Progress(**manifest["progress"])


def is_only_ours(path: Path) -> bool:
    """False for somebody else's checkpoint, and for one into which the user has written."""
    try:
        written = read_manifest_file(path / CHECKPOINT_MANIFEST).get("files", {})
    except UserError:
        return False
    has_additions = bool(files_in(path) - {CHECKPOINT_MANIFEST, *written})
    return not has_additions and editable_checksums(path).items() <= written.items()


def editable_checksums(folder: Path) -> dict[str, str]:
    """The checksums of what a person may edit. Reading the weights too would slow every save."""
    names = sorted(files_in(folder) - {CHECKPOINT_MANIFEST})
    return {name: checksum(folder / name) for name in names if name.endswith(_EDITABLE_SUFFIXES)}


def files_in(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def _checksum_of_counters(counters: object) -> int:
    return zlib.crc32(json.dumps(counters, sort_keys=True).encode())
