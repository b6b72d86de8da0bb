"""Pictures with labels, from a table of paths and labels or from a folder for each class."""

import os
from collections.abc import Sequence
from pathlib import Path

from byolkit.base.console import warn
from byolkit.base.errors import UserError
from byolkit.base.paths import find_files
from byolkit.readers.columns import Column
from byolkit.readers.labels import LABEL_NAMES
from byolkit.readers.sources import Source
from byolkit.readers.tables import read_rows, sample_rows
from byolkit.vision.sources import METADATA, picture_set

_PATH = Column(("path", "file_name", "file", "image", "image_path", "file_path", "picture", "name"))


def find_metadata(*folders: str | None) -> str | None:
    """The first metadata.csv that has labels. It may hold captions instead."""
    for path in (Path(folder).expanduser() / METADATA for folder in folders if folder):
        if path.is_file() and sample_rows(path, (_PATH, Column(LABEL_NAMES)), by_position=False):
            return str(path)
    return None


def labelled_pictures(
    name: str, label_column: str | None, folders: Sequence[str | None] = ()
) -> list[tuple[str, str]]:
    """Paths and labels. A path counts from its table, from here, or from one of `folders`."""
    table, label = Path(name).expanduser(), Column(LABEL_NAMES, "--label_column", label_column)
    if table.is_dir() and not (table / METADATA).is_file():
        tree = picture_set(
            Source(name, find_files(name, "--labels_file")), "--labels_file", (_PATH, label)
        )
        return [
            (str(path), own or "") for path, own in zip(tree.names or (), tree.labels, strict=True)
        ]
    table = table / METADATA if table.is_dir() else table
    bases = [table.parent, Path(), *(Path(folder).expanduser() for folder in folders if folder)]
    rows = [row.values for row in read_rows([table], (_PATH, label), by_position=True)]
    written = [Path(path.replace("\\", "/")) for path, _ in rows]
    # One base for all, so that no name is taken for its namesake elsewhere.
    base = max(bases, key=lambda base: sum(os.path.isfile(base / path) for path in written))
    found = [(base / path, own) for path, (_, own) in zip(written, rows, strict=True)]
    missing = [path for path, _ in found if not os.path.isfile(path)]
    if rows and len(missing) == len(rows):
        raise UserError(
            f"--labels_file: none of the pictures in {name} is there, such as {missing[0]}. "
            "Write each path from the table's own folder."
        )
    if missing:
        warn(f"{name} names {len(missing):,} pictures that are not there, such as {missing[0]}.")
    return [(str(path), own) for path, own in found if os.path.isfile(path)]
