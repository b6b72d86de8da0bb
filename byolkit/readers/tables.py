"""Rows from txt, JSON, JSON Lines, CSV, TSV, Excel and parquet files, through one interface."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from byolkit.core.errors import UserError, refusing
from byolkit.core.lines import read_lines
from byolkit.core.paths import WORKBOOK_SUFFIXES, data_suffix
from byolkit.readers.columns import Column, find_columns, is_known_name
from byolkit.readers.delimited import delimited_rows, first_few
from byolkit.readers.json_values import read_json_values
from byolkit.readers.layout import Located
from byolkit.readers.workbooks import workbook_rows

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (*JSON_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet", ".csv", ".tsv", ".tab")


class Row(NamedTuple):
    place: str  # the file and the line, for messages
    values: tuple[Any, ...]  # one for each wanted column; None for an optional one that is absent


def read_rows(
    files: Iterable[Path],
    columns: Sequence[Column],
    *,
    by_position: bool = False,
    quiet: bool = False,
    with_rest: bool = False,
) -> Iterator[Row]:
    """The wanted columns of every row. A blank line of plain text is a row with an empty text.

    With `by_position`, a table that has just the required columns needs no header. `with_rest`
    adds one more value: the other cells, by their columns' names.
    """
    for path in files:
        suffix = data_suffix(path)
        if suffix == ".parquet":
            rows = _parquet_rows(path, columns, with_rest)
        elif suffix in JSON_SUFFIXES:
            rows = keyed_rows(_json_records(path, columns), columns)
        elif suffix in WORKBOOK_SUFFIXES:
            rows = workbook_rows(path, columns, by_position, quiet)
        elif suffix in TABLE_SUFFIXES or _is_wanted_as_table(path, columns, by_position):
            rows = delimited_rows(path, columns, by_position, quiet)
        else:
            indices = [0 if column.required else None for column in columns]
            rows = ((f"{path}, line {n}", (), indices, [line]) for n, line in read_lines(path))
        yield from (converted(row, columns, with_rest) for row in rows)


def _is_wanted_as_table(path: Path, columns: Sequence[Column], by_position: bool) -> bool:
    """For a file whose suffix does not say. Its commas may be its texts' own, but not its tabs."""
    needed = [column for column in columns if column.required or column.given]
    if len(needed) > 1 or needed[0].position is not None:
        return True
    lines = [line for _, line in first_few(read_lines(path)) if line] if needed[0].role else []
    if 2 * sum("\t" in line for line in lines) <= len(lines):
        return False
    may_have_labels = by_position and any(column.role == "label" for column in columns)
    return may_have_labels or any(is_known_name(name, columns) for name in lines[0].split("\t"))


def sample_rows(path: Path, columns: Sequence[Column], by_position: bool = False) -> list[Row]:
    """The first rows, or none if the file lacks such columns. For telling layouts apart."""
    try:
        rows = read_rows([path], columns, by_position=by_position, quiet=True)
        first = next(rows)
    except (UserError, StopIteration):
        return []
    return [first, *itertools.islice(rows, 50)]


def converted(row: Located, columns: Sequence[Column], with_rest: bool = False) -> Row:
    place, names, indices, cells = row
    found = zip(columns, indices, strict=True)
    values = [None if i is None else column.convert(cells[i], place) for column, i in found]
    if with_rest:
        values.append({name: cells[i] for i, name in enumerate(names) if name and i not in indices})
    return Row(place, tuple(values))


def keyed_rows(
    records: Iterator[tuple[str, Mapping[str, Any]]], columns: Sequence[Column]
) -> Iterator[Located]:
    """From places and mappings. The first few decide which key each column has."""
    head = list(first_few(records))
    known: set[str] = {name for _, record in head for name in record}
    if head and any(column.role for column in columns):
        names = list(dict.fromkeys(name for _, record in head for name in record))
        cells = [list(map(record.get, names)) for _, record in head]
        found = zip(columns, find_columns(columns, names, cells, head[0][0]), strict=True)
        columns = [c if i is None else replace(c, usual=(names[i], *c.usual)) for c, i in found]
    for place, record in itertools.chain(head, records):
        names = list(record)
        indices = [column.index(names, place) for column in columns]
        for column, index in zip(columns, indices, strict=True):
            may_be_blank = column.role == "label" and column.label in known
            if index is None and column.required and not may_be_blank:
                raise column.missing(place, names)
        yield place, names, indices, list(record.values())


def row_of(
    record: Mapping[str, Any], columns: Sequence[Column], place: str, with_rest: bool = False
) -> Row:
    return converted(next(keyed_rows(iter([(place, record)]), columns)), columns, with_rest)


def class_names(features: Mapping[str, Any]) -> dict[str, Sequence[str]]:
    """The names of each column that `datasets` knows as a ClassLabel, or a list of them."""
    kinds = {key: getattr(kind, "feature", kind) for key, kind in features.items()}
    return {key: kind.names for key, kind in kinds.items() if getattr(kind, "names", None)}


def with_names(record: dict[str, Any], classes: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """A ClassLabel's numbers become its names, and its -1 nothing."""

    def named(value: Any, names: Sequence[str]) -> Any:
        if isinstance(value, list):
            return [named(item, names) for item in value]
        return None if value is None or value < 0 else names[value] if value < len(names) else value

    return record | {key: named(record[key], classes[key]) for key in classes.keys() & record}


def _json_records(path: Path, columns: Sequence[Column]) -> Iterator[tuple[str, dict[str, Any]]]:
    required = [column for column in columns if column.required]
    values = read_json_values(path)
    head = list(itertools.islice(values, 2))
    is_one = len(head) == 1 and isinstance(head[0][1], dict)
    if is_one and required[0].find(list(head[0][1])) is None:  # as {"version": 1, "data": [...]}
        lists = _lists_of_rows(head[0][1])
        if len(lists) > 1 and data_suffix(path) == ".json":
            raise UserError(f"{path} holds several lists. Save the one that you want by itself.")
        if len(lists) == 1:
            head = [(f"{head[0][0]}, item {n}", item) for n, item in enumerate(lists[0], 1)]
    for line, item in itertools.chain(head, values):
        if isinstance(item, str) and len(required) == 1:
            item = {required[0].label: item}
        if not isinstance(item, dict):
            shape = ", ".join(f'"{column.label}": ...' for column in required)
            raise UserError(f"{path}, line {line}: not a JSON object. Write rows as {{{shape}}}.")
        yield f"{path}, line {line}", item


def _lists_of_rows(wrapper: dict[str, Any]) -> list[list[Any]]:
    """The outermost. Beside other keys, a list of single words is rather one row's tags."""
    lists = [value for value in wrapper.values() if value and isinstance(value, list)]
    if len(wrapper) > 1:
        lists = [own for own in lists if isinstance(own[0], dict) or " " in str(own[0])]
    inner = (value for value in wrapper.values() if isinstance(value, dict))
    return lists or [own for value in inner for own in _lists_of_rows(value)]


def _parquet_rows(path: Path, columns: Sequence[Column], with_rest: bool) -> Iterator[Located]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    cure = "Copy or export it again."
    with refusing(f"{path} is not a whole parquet file", cure, pa.ArrowException, OSError):
        file = pq.ParquetFile(path)
        names, classes = file.schema_arrow.names, {}
        if b"ClassLabel" in (file.schema_arrow.metadata or {}).get(b"huggingface", b""):
            from datasets import Features

            classes = class_names(Features.from_arrow_schema(file.schema_arrow))
        head = next(file.iter_batches(100), None) if any(c.role for c in columns) else None
        sample = [list(row.values()) for row in head.to_pylist()] if head else []
        indices = find_columns(columns, names, sample, str(path))
        wanted = [name for index, name in enumerate(names) if with_rest or index in indices]
        batches = file.iter_batches(1024, columns=wanted)
        records = (with_names(row, classes) for batch in batches for row in batch.to_pylist())
        for number, record in enumerate(records, 1):
            yield f"{path}, row {number}", names, indices, list(map(record.get, names))
