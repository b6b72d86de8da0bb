"""`byolkit.json`: what a stored folder is, and in which version of its format."""

import json
from pathlib import Path
from typing import Any

from byolkit.core.atomic import write_whole
from byolkit.core.errors import UserError

MANIFEST = "byolkit.json"
FORMAT_VERSION = 1  # of checkpoints, and of every kind that is not named below
VERSIONS = {"index": 3, "coil": 2, "image": 2}


class DamagedError(UserError):
    """A stored folder is not as it was written."""


def write_manifest(folder: Path, kind: str, **facts: Any) -> None:
    manifest = {"format_version": VERSIONS.get(kind, FORMAT_VERSION), "kind": kind, **facts}
    write_whole(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")


def read_manifest(folder: Path) -> dict[str, Any]:
    """The folder's manifest; empty if it has none."""
    return read_versioned(folder / MANIFEST) if (folder / MANIFEST).is_file() else {}


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        known = VERSIONS.get(stored.get("kind"), FORMAT_VERSION)
        newer = stored["format_version"] > known
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise DamagedError(f"{path} is missing or damaged. Copy the folder again.") from None
    if newer:
        raise UserError(
            f"{path.parent} has format version {stored['format_version']}, and this byolkit reads "
            f"up to {known}. Upgrade byolkit."
        )
    return stored
