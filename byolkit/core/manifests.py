"""`byolkit.json`: what a stored folder is, and in which version of its format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from byolkit.core.atomic import write_whole
from byolkit.core.errors import UserError

MANIFEST = "byolkit.json"
CHECKPOINT_MANIFEST = "checkpoint.json"
FORMAT_VERSION = 1  # of checkpoints, and of every kind of folder that has not changed since

Manifest = dict[str, Any]  # parsed JSON, whose keys depend on the kind


class DamagedError(UserError):
    """A stored folder is not as it was written."""


def save_manifest(folder: Path, manifest: Mapping[str, object]) -> None:
    write_whole(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")


def read_any_manifest(folder: Path) -> Manifest:
    """The folder's manifest, of whatever kind and version; empty if it has none."""
    return read_manifest_file(folder / MANIFEST) if (folder / MANIFEST).is_file() else {}


def read_manifest_file(path: Path) -> Manifest:
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
        is_whole = isinstance(manifest["format_version"], int)
    except (OSError, ValueError, KeyError, TypeError):
        is_whole = False
    if not is_whole:
        raise DamagedError(f"{path} is missing or damaged. Copy the folder again.")
    return manifest


def refuse_newer(folder: Path, manifest: Manifest, known_version: int) -> None:
    if manifest["format_version"] > known_version:
        raise UserError(
            f"{folder} has format version {manifest['format_version']}, and this byolkit reads "
            f"up to {known_version}. Upgrade byolkit."
        )
