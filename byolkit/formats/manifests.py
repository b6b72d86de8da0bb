"""The current format version of each kind of stored folder. Jobs read and write manifests here."""

from pathlib import Path

from byolkit.core.manifests import (
    FORMAT_VERSION,
    Manifest,
    read_any_manifest,
    refuse_newer,
    save_manifest,
)

VERSIONS = {"index": 3, "coil": 3, "image": 2}  # any other kind has FORMAT_VERSION


def write_manifest(folder: Path, kind: str, **facts: object) -> None:
    version = VERSIONS.get(kind, FORMAT_VERSION)
    save_manifest(folder, {"format_version": version, "kind": kind, **facts})


def read_manifest(folder: Path) -> Manifest:
    """The folder's manifest, or an empty one. A format that is newer than ours is refused."""
    manifest = read_any_manifest(folder)
    if manifest:
        refuse_newer(folder, manifest, VERSIONS.get(manifest.get("kind", ""), FORMAT_VERSION))
    return manifest
