"""The folder that explore.py writes: three tables and the report. No one's work is overwritten."""

import csv
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from byolkit.core.atomic import checksum
from byolkit.core.console import counted, say
from byolkit.core.outputs import OutputKind, is_unedited, output_file
from byolkit.jobs.explore.report import Report, write_report
from byolkit.readers.inputs import Input
from byolkit.readers.labels import BULK, CHECK, FIT, guarded, guarded_id

_KIND = OutputKind("explore")
_OLD_RECORD = ".byolkit-written.json"  # Earlier releases kept all checksums in this one file.
_EXAMPLES = 3
_EXAMPLE_CHARACTERS = 200
_LONG_AGO = 631_152_000  # the year 1990, as a file's time


def write_outputs(folder: Path, report: Report, inputs: Sequence[Input]) -> None:
    """Write all files, and say what to do next.

    `inputs` are all rows in order. Those that `report.items` lacks get empty cells in rows.csv.
    """
    column = _content_column(report)
    header = ["id", "group", "x", "y", "duplicate_of", column]
    _write_table(_free_path(folder, "rows.csv"), header, _row_cells(report, inputs))

    header = ["group", "size", "name", "examples"]
    if report.classes:
        header.append("new")
    cells = (row[: len(header)] for row in _cluster_cells(report))
    _write_table(_free_path(folder, "groups.csv"), header, cells)

    sheet = _free_path(folder, "to_label.csv")
    offered = [report.items[row]._replace(label="", purpose=p) for row, p in report.sheet.items()]
    _write_sheet(sheet, offered, column)

    page = _free_path(folder, "report.html")
    with output_file(page, _KIND) as staging:
        write_report(staging, replace(report, sheet_name=sheet.name))

    num_checks = sum(item.purpose == CHECK for item in offered)
    say(
        f"To label: {counted(len(offered) - num_checks, 'fit row')} and "
        f"{counted(num_checks, 'check row')}. Label them in {page} and save the sheet into "
        f"{folder}, or fill in {sheet}.\n"
        f"Then give --labels_file {folder} to classify.py, which reads all of that folder's sheets."
    )


def keep_earlier_labels(folder: Path, report: Report, labels_file: str) -> None:
    """Copy labels from elsewhere into `folder`, so that it stands for all rounds."""
    source = Path(labels_file).resolve()
    is_a_sheet_here = source.parent == folder.resolve() and source.name.startswith("to_label")
    if is_a_sheet_here or source == folder.resolve():
        return
    path = _free_path(folder, "to_label-0.csv")
    # In a sheet, only check rows measure a classifier.
    items = [known.item for known in report.known]
    rows = [i if i.purpose in (CHECK, BULK) else i._replace(purpose=FIT) for i in items]
    _write_sheet(path, rows, _content_column(report))
    # Of a row in several sheets the newest label counts, and this copy must never outvote one.
    os.utime(path, (_LONG_AGO, _LONG_AGO))
    say(f"Copied the {counted(len(rows), 'label')} of {labels_file} to {path}.")


def _content_column(report: Report) -> str:
    return "path" if report.load_image else "text"


def _row_cells(report: Report, inputs: Sequence[Input]) -> Iterator[list[object]]:
    row = 0
    for item in inputs:
        cells: list[object] = ["", "", "", ""]
        if row < len(report.items) and report.items[row] is item:
            first = report.first_duplicate[row]
            x, y = report.positions[row].tolist()
            original = guarded_id(report.items[first].id or "") if first != row else ""
            cells = [report.cluster_of[row] + 1, f"{x:.3f}", f"{y:.3f}", original]
            row += 1
        yield [guarded_id(item.id or ""), *cells, guarded(item.content or "")]


def _cluster_cells(report: Report) -> Iterator[list[object]]:
    sizes = np.bincount(report.cluster_of)
    for number, (name, rows, is_new) in enumerate(report.clusters):
        examples = [report.items[row].content[:_EXAMPLE_CHARACTERS] for row in rows[:_EXAMPLES]]
        texts = [name, " | ".join(examples), str(is_new).lower()]
        yield [number + 1, sizes[number], *map(guarded, texts)]


def _write_sheet(path: Path, rows: Sequence[Input], column: str) -> None:
    cells = [[guarded(c or "") for c in (r.id, r.content, r.label, r.purpose)] for r in rows]
    # Without a byte-order mark, Excel would garble the texts, and they would come back so.
    is_ascii = all(cell.isascii() for row in cells for cell in row)
    encoding = "utf-8" if is_ascii else "utf-8-sig"
    _write_table(path, ["id", column, "label", "purpose"], cells, encoding)


def _write_table(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], encoding: str = "utf-8"
) -> None:
    with (
        output_file(path, _KIND) as staging,
        staging.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(rows)


def _free_path(folder: Path, name: str) -> Path:
    """Where to write `name`: in its usual place, or beside it if that holds the user's work."""
    usual = folder / name
    numbered = (usual.with_stem(f"{usual.stem}-{number}") for number in itertools.count(2))
    path = next(path for path in itertools.chain([usual], numbered) if _is_replaceable(path))
    if path != usual:
        say(f"{usual} holds someone's work, and stays. The new one is {path.name}.")
    if not is_unedited(path, _KIND):
        path.unlink(missing_ok=True)  # An earlier release wrote it, and no copy need be kept.
    return path


def _is_replaceable(path: Path) -> bool:
    if not os.path.lexists(path) or is_unedited(path, _KIND):
        return True
    with suppress(OSError, ValueError, AttributeError):
        return json.loads(path.with_name(_OLD_RECORD).read_bytes()).get(path.name) == checksum(path)
    return False
