"""Images with labels, from a table of paths and labels or from a folder for each class."""

import os
from collections.abc import Sequence
from pathlib import Path

from byolkit.core.console import warn
from byolkit.core.errors import UserError
from byolkit.readers.columns import LABEL, Column
from byolkit.readers.inputs import Input
from byolkit.readers.labels import read_labels, unify_labels
from byolkit.readers.tables import read_rows, sample_rows
from byolkit.vision.sources import METADATA, class_folders, image_files

_PATH = Column(("path", "file_name", "file", "image", "image_path", "file_path", "picture", "name"))


def find_metadata(*folders: str | None) -> str | None:
    """The first metadata.csv that holds labels. It may hold captions instead."""
    columns = _PATH, Column((*LABEL.usual, *LABEL.likely))
    tables = filter(Path.is_file, (Path(folder, METADATA) for folder in folders if folder))
    rows = ((t, read_rows([t], columns, quiet=True)) for t in tables if sample_rows(t, columns))
    return next((str(table) for table, own in rows if any(row.values[1] for row in own)), None)


def image_labels(
    name: str, label_column: str | None, folders: Sequence[str | None] = (), *, exact: bool = False
) -> list[Input]:
    """As `read_labels`. A path counts from its table, from here, or from one of `folders`."""
    table = Path(name, METADATA) if Path(name).is_dir() else Path(name)
    if Path(name).is_dir() and not (find_metadata(name) or (label_column and table.is_file())):
        paths = image_files(name, "--labels_file")
        cells = [(name, top or "") for top in class_folders([p.as_posix() for p in paths])]
        labels = unify_labels(cells, exact=exact)
        if any(labels) or not table.is_file():
            return [Input(str(p), p, label=own) for p, own in zip(paths, labels, strict=True)]
    rows = read_labels(str(table), label_column=label_column, exact=exact, content=_PATH)
    written = [(row.content or "").replace("\\", "/") for row in rows]
    bases = [table.parent, Path(), *map(Path, filter(None, folders))]
    # One base for all, so that no name is taken for its namesake elsewhere.
    base = max(bases, key=lambda base: sum(os.path.isfile(base / path) for path in written))
    paths = [base / path for path in written]
    rows = [row._replace(name=str(p), content=p) for row, p in zip(rows, paths, strict=True)]
    if missing := [row.name for row in rows if row.label and not os.path.isfile(row.name)]:
        fault = f"{name} names {len(missing):,} images that are not there, such as {missing[0]}."
        if not any(map(os.path.isfile, paths)):
            raise UserError(f"--labels_file: {fault} Write each path from the table's own folder.")
        warn(fault)
    return [row for row in rows if os.path.isfile(row.name)]
