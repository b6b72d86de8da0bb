"""Checkpoint folders: written whole, and verified before they are trusted."""

import dataclasses
import json
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

from byolkit.base.atomic import checksum, whole_folder
from byolkit.formats.models import MANIFEST
from byolkit.formats.stamps import FORMAT_VERSION, DamagedError, read_versioned
from byolkit.runs.progress import Progress

Writer = Callable[[Path], object]  # fills the folder that it is given


def write_checkpoint(
    path: Path, progress: Progress, config: str, writers: Iterable[Writer]
) -> None:
    with whole_folder(path) as staging:
        for write in writers:
            write(staging)
        (staging / "config.yaml").write_text(config, encoding="utf-8")
        files = sorted(file for file in staging.rglob("*") if file.is_file())
        counters = dataclasses.asdict(progress)
        manifest = {
            "format_version": FORMAT_VERSION,
            "progress": counters,
            "progress_crc32": _checksum_of_counters(counters),
            "files": {file.relative_to(staging).as_posix(): checksum(file) for file in files},
        }
        (staging / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")


def read_progress(path: Path) -> Progress:
    """Verify the checkpoint and return its counters. DamagedError says what is wrong with it."""
    manifest = read_versioned(path / MANIFEST)
    if manifest.get("progress_crc32") != _checksum_of_counters(manifest.get("progress")):
        raise DamagedError(f"{path / MANIFEST} is damaged. Use an earlier checkpoint.")
    for name, expected in manifest.get("files", {MANIFEST: None}).items():
        if not (path / name).is_file() or checksum(path / name) != expected:
            raise DamagedError(
                f"{path / name} is missing, cut short or changed. Use an earlier checkpoint."
            )
    return Progress(**manifest["progress"])


def _checksum_of_counters(counters: object) -> int:
    return zlib.crc32(json.dumps(counters, sort_keys=True).encode())
