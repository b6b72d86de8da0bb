"""Images with labels, from a table of paths and labels or from a folder for each class."""

import os
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from byolkit.core.console import warn
from byolkit.core.errors import UserError
from byolkit.readers.columns import LABEL, Column
from byolkit.readers.inputs import Input
from byolkit.readers.labels import label_files, read_labels, sheets_in, unify_labels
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
    tables = label_files(table)
    other_bases = [Path(), *(Path(folder) for folder in folders if folder)]
    located = []
    for file, group in groupby(rows, lambda row: _table_of(row, tables)):
        located += _located(list(group), [file.parent, *other_bases])
    return _existing(located, name)


def _labels_from_folders(name: str, exact: bool) -> list[Input]:
    paths = image_files(name, "--labels_file")
    classes = class_folders([path.as_posix() for path in paths])
    cells = [(str(path), label or "") for path, label in zip(paths, classes, strict=True)]
    labels = unify_labels(cells, exact=exact)
    return [Input(str(path), path, label=label) for path, label in zip(paths, labels, strict=True)]


def _table_of(row: Input, tables: Sequence[Path]) -> Path:
    """A row's name begins with its table's path."""
    return next((table for table in tables if row.name.startswith(str(table))), tables[0])


def _located(rows: Sequence[Input], bases: Sequence[Path]) -> list[Input]:
    """Choose one base for all rows, so that no name is taken for its namesake in another folder."""
    written = [(row.content or "").replace("\\", "/") for row in rows]
    base = max(bases, key=lambda base: sum(os.path.isfile(base / path) for path in written))
    paths = [base / path for path in written]
    return [row._replace(name=str(p), content=p) for row, p in zip(rows, paths, strict=True)]


def _existing(rows: Sequence[Input], name: str) -> list[Input]:
    found = [row for row in rows if os.path.isfile(row.name)]
    if missing := [row.name for row in rows if row.label and not os.path.isfile(row.name)]:
        fault = f"{name} names {len(missing):,} images that are not there, such as {missing[0]}."
        if not found:
            raise UserError(f"--labels_file: {fault} Write each path from the table's own folder.")
        warn(fault)
    return found
