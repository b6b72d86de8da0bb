"""Images with labels, from a table of paths and labels or from a folder for each class."""

import os
from collections.abc import Sequence
from pathlib import Path

from byolkit.core.console import warn
from byolkit.core.errors import UserError
from byolkit.readers.columns import LABEL, Column
from byolkit.readers.inputs import Input
from byolkit.readers.labels import read_labels, sheets_in, unify_labels
from byolkit.readers.tables import read_rows, sample_rows
from byolkit.vision.files import METADATA, class_folders, image_files

_PATH = Column(("path", "file_name", "file", "image", "image_path", "file_path", "picture", "name"))


def find_metadata(*folders: str | None) -> str | None:
    """Return the first of these folders' metadata.csv that holds labels, and not only captions."""
    columns = _PATH, Column((*LABEL.usual, *LABEL.likely))
    for table in (Path(folder, METADATA) for folder in folders if folder):
        if not (table.is_file() and sample_rows(table, columns)):
            continue
        if any(label for _, (_, label) in read_rows([table], columns, quiet=True)):
            return str(table)
    return None


def image_labels(
    name: str,
    label_column: str | None,
    folders: Sequence[str | None] = (),
    *,
    exact: bool = False,
    multi_label: bool = False,
) -> list[Input]:
    """Read `--labels_file` as `read_labels` does. Each row's `content` is an image's path.

    `name` is a table, a glob of tables, a folder that explore.py wrote, a folder with a
    metadata.csv, or a tree with a folder for each class. The paths in a table may start from the
    table's folder, from the current one, or from one of `folders`.
    """
    path = Path(name)
    table = name
    if path.is_dir() and not sheets_in(path):
        has_metadata = (path / METADATA).is_file()
        if not (find_metadata(name) or (label_column and has_metadata)):
            rows = _labels_from_folders(name, exact)
            if not has_metadata or any(row.label for row in rows):
                return rows
        table = str(path / METADATA)
    rows = read_labels(
        table, label_column=label_column, exact=exact, content=_PATH, multi_label=multi_label
    )
    table_folder = path if path.is_dir() else path.parent
    return _with_existing_paths(
        rows, name, [table_folder, Path(), *map(Path, filter(None, folders))]
    )


def _labels_from_folders(name: str, exact: bool) -> list[Input]:
    paths = image_files(name, "--labels_file")
    classes = class_folders([path.as_posix() for path in paths])
    cells = [(str(path), label or "") for path, label in zip(paths, classes, strict=True)]
    labels = unify_labels(cells, exact=exact)
    return [Input(str(path), path, label=label) for path, label in zip(paths, labels, strict=True)]


def _with_existing_paths(rows: Sequence[Input], name: str, bases: Sequence[Path]) -> list[Input]:
    written = [(row.content or "").replace("\\", "/") for row in rows]
    # One base for all rows, so that no name is taken for its namesake in another folder.
    base = max(bases, key=lambda base: sum(os.path.isfile(base / path) for path in written))
    found = []
    missing = []
    for row, path in zip(rows, (base / path for path in written), strict=True):
        if os.path.isfile(path):
            found.append(row._replace(name=str(path), content=path))
        elif row.label:
            missing.append(path)
    if missing:
        fault = f"{name} names {len(missing):,} images that are not there, such as {missing[0]}."
        if not found:
            raise UserError(f"--labels_file: {fault} Write each path from the table's own folder.")
        warn(fault)
    return found
