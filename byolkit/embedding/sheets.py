"""The tables and folders that users fill in, and those that they get back."""

import csv
import json
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from byolkit.core.atomic import checksum, disk_errors, unused_path, whole_file, write_whole
from byolkit.core.console import escaped, format_table, say
from byolkit.core.errors import UserError
from byolkit.core.paths import find_data_files, find_files
from byolkit.readers.columns import LABEL, TEXT, Column
from byolkit.readers.inputs import Input
from byolkit.readers.labels import guarded, read_labels, unify_labels
from byolkit.readers.tables import read_rows

_WRITTEN = ".byolkit-written.json"


def labelled_texts(pattern: str, *, exact: bool = False, **columns: Any) -> list[Input]:
    """The rows that are filled in. A label without a text stands for its class by its name."""
    rows = _class_names(pattern, columns.get("label_column"))
    rows = rows or read_labels(pattern, exact=exact, **columns)
    named = [row._replace(content=row.label.replace("_", " "), purpose="name") for row in rows]
    return [
        row if row.content else name for row, name in zip(rows, named, strict=True) if row.label
    ]


def _class_names(pattern: str, column: str | None) -> list[Input]:
    """Nothing, unless the file is one column of a few short and distinct names."""
    label = Column((*LABEL.usual, *LABEL.likely, "name"), LABEL.flag, column)
    text = Column((*TEXT.usual, *TEXT.likely), required=False)  # a corpus's column is not to be had
    with suppress(UserError):
        files = find_data_files(pattern, "--labels_file")
        rows = list(read_rows(files, [label, text], quiet=True, with_rest=True))
        names = {name: place for place, (name, *rest) in rows if name and not any(rest)}
        is_table = sum(bool(re.search("[\t,;]", name)) for name in names) > len(names) / 2
        is_list = len(names) == sum(bool(row.values[0]) for row in rows) <= 500 and not is_table
        if is_list and names and all(len(name) <= 80 for name in names):
            say(f"Taking the {len(names):,} rows of {pattern} for the names of classes.")
            return [Input(place, None, label=name) for name, place in names.items()]
    return []


def labelled_paths(pattern: str, *, exact: bool = False, **columns: Any) -> list[Input]:
    from byolkit.vision.labelled import image_labels

    named = Path(pattern)
    tables = [named] if named.exists() else find_files(pattern, "--labels_file")
    label = columns.get("label_column")
    rows = [row for table in tables for row in image_labels(str(table), label, exact=True)]
    labels = zip(rows, unify_labels([(r.name, r.label) for r in rows], exact=exact), strict=True)
    return [row._replace(content=row.name, id=row.name, label=own) for row, own in labels if own]


def write_sheet(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]], encoding: str = "utf-8"
) -> None:
    """A CSV file in which a spreadsheet runs nothing."""
    with (
        whole_file(path) as staging,
        staging.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([guarded(c) if isinstance(c, str) else c for c in row] for row in rows)


@contextmanager
def unedited(folder: Path, name: str) -> Iterator[Path]:
    """Yield where to write `name`. A file that we did not leave just so stays, beside ours."""
    written, path, number = {}, folder / name, 1
    with suppress(OSError, ValueError):
        written = json.loads((folder / _WRITTEN).read_bytes())
    while path.exists() and not (path.is_file() and written.get(path.name) == checksum(path)):
        number += 1
        path = (folder / name).with_stem(f"{Path(name).stem}-{number}")
    if number > 1:
        say(f"{folder / name} holds someone's work, and stays. The new one is {path.name}.")
    yield path
    write_whole(folder / _WRITTEN, json.dumps(written | {path.name: checksum(path)}))


def copy_into(folder: Path, label: str, picture: str) -> None:
    """Under a name that is free, in the label's own folder, whatever the label's spelling."""
    name = re.sub(r'[\x00-\x1f/\\:*?"<>|%]|^[._]', lambda found: f"%{ord(found[0]):02X}", label)
    copy = folder / (name.encode()[:200].decode(errors="ignore") or "_unsure") / Path(picture).name
    if copy.exists():
        stem = copy.stem.replace("{", "{{").replace("}", "}}")
        copy = unused_path(copy.parent, f"{stem}-{{}}{copy.suffix}")
    with disk_errors(copy):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(picture, copy)


def print_classes(given: Any, guessed: Any, is_asked: Any) -> None:
    """Each class's rows and held-out accuracy, and the commonest confusions."""
    pairs = Counter(zip(given[is_asked], guessed[is_asked], strict=True))
    rows, asked = [["class", "rows", "asked", "right"]], Counter(given[is_asked])
    for name, count in sorted(Counter(given).items()):
        rows.append([escaped(name), *(f"{n:,}" for n in (count, asked[name], pairs[name, name]))])
    mistakes = [(pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]][:10]
    lines = [escaped(f"  {count:,} x {own} taken for {other}") for (own, other), count in mistakes]
    say(format_table(rows))
    say("\n".join(["The commonest confusions:" + " none" * (not lines), *lines]))
