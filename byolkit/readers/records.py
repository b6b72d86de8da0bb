"""Rows that name their own cells: JSON objects, parquet rows and Hugging Face datasets."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from byolkit.core.errors import UserError, refusing
from byolkit.core.paths import data_suffix
from byolkit.readers.columns import TEXT, Column, find_columns
from byolkit.readers.json_values import read_json_values
from byolkit.readers.layout import SAMPLE_ROWS, RawRow, first_few

Record = Mapping[str, object]
ClassNames = Mapping[str, Sequence[str]]  # for each column of class numbers, the classes' names

_PARQUET_BATCH_ROWS = 1024


def keyed_rows(
    records: Iterator[tuple[str, Record]], columns: Sequence[Column]
) -> Iterator[RawRow]:
    """Locate `columns` in records, which come with their places. The first few decide the keys.

    A record may lack a key that others have, since many writers leave out an empty value.
    """
    head = list(first_few(records))
    if not head:
        return
    keys = list(dict.fromkeys(key for _, record in head for key in record))
    if any(column.role for column in columns):
        sample = [[record.get(key) for key in keys] for _, record in head]
        found = find_columns(columns, keys, sample, head[0][0])
    else:
        found = [column.index(keys, head[0][0]) for column in columns]
    finders = [
        _KeyFinder(column, None if index is None else keys[index], [record for _, record in head])
        for column, index in zip(columns, found, strict=True)
    ]
    for place, record in itertools.chain(head, records):
        names = list(record)
        indices = [finder.index(names, place) for finder in finders]
        yield RawRow(place, names, indices, list(record.values()))


class _KeyFinder:
    """Finds one column in each record, given the key that it has in the first records."""

    def __init__(self, column: Column, key: str | None, head: Sequence[Record]) -> None:
        self._key = key
        self._column = column.named(None) if key else column
        # A key that stands beside the column's own in some record is another column.
        self._other_keys = {other for record in head if key in record for other in record}
        if key:
            aliases = [] if column.given else [n for n in column.usual if n not in self._other_keys]
            self._column = replace(self._column, usual=(key, *aliases))

    def index(self, names: list[str], place: str) -> int | None:
        if self._key in names:
            return names.index(self._key)
        column = self._column
        new_keys = [name if name not in self._other_keys else "" for name in names]
        index = column.find(new_keys)
        if index is None and column.required:
            # Where joined files call the column otherwise, a blank would lose their rows.
            is_renamed = Column(column.likely or TEXT.likely).find(new_keys) is not None
            if self._key is None or column.kind != "text" or is_renamed:
                raise column.missing(place, names)
        return index


def json_records(path: Path, columns: Sequence[Column]) -> Iterator[tuple[str, Record]]:
    """The objects of a JSON file, with their places. A bare string is a row of one column."""
    required = [column for column in columns if column.required]
    values = read_json_values(path)
    head = list(itertools.islice(values, 2))
    if len(head) == 1:
        [(line, value)] = head
        is_wrapper = isinstance(value, dict) and required[0].find(list(value)) is None
        lists = _lists_of_rows(value) if is_wrapper else []  # as in {"version": 1, "data": [...]}
        if len(lists) > 1 and data_suffix(path) == ".json":
            raise UserError(f"{path} holds several lists. Save the one that you want by itself.")
        if len(lists) == 1:
            head = [(f"{line}, item {number}", item) for number, item in enumerate(lists[0], 1)]
    for line, item in itertools.chain(head, values):
        if isinstance(item, str) and len(required) == 1:
            item = {required[0].name: item}
        if not isinstance(item, dict):
            shape = ", ".join(f'"{column.name}": ...' for column in required)
            raise UserError(f"{path}, line {line}: not a JSON object. Write rows as {{{shape}}}.")
        yield f"{path}, line {line}", item


def _lists_of_rows(wrapper: Record) -> list[list[object]]:
    """The outermost lists. Beside other keys, a list of single words is rather one row's tags."""
    lists = [value for value in wrapper.values() if value and isinstance(value, list)]
    if len(wrapper) > 1:
        lists = [items for items in lists if isinstance(items[0], dict) or " " in str(items[0])]
    if lists:
        return lists
    inner = (value for value in wrapper.values() if isinstance(value, dict))
    return [items for value in inner for items in _lists_of_rows(value)]


def parquet_rows(path: Path, columns: Sequence[Column], with_rest: bool) -> Iterator[RawRow]:
    """Only the located columns are read from the disk, unless `with_rest`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    cure = "Copy or export it again."
    with refusing(f"{path} is not a whole parquet file", cure, pa.ArrowException, OSError):
        file = pq.ParquetFile(path)
        names = file.schema_arrow.names
        classes: ClassNames = {}
        if b"ClassLabel" in (file.schema_arrow.metadata or {}).get(b"huggingface", b""):
            from datasets import Features

            classes = class_names(Features.from_arrow_schema(file.schema_arrow))
        sample = []
        if any(column.role for column in columns):
            for batch in itertools.islice(file.iter_batches(SAMPLE_ROWS), 1):
                sample = [list(row.values()) for row in batch.to_pylist()]
        indices = find_columns(columns, names, sample, str(path))
        needed = [name for index, name in enumerate(names) if with_rest or index in indices]
        batches = file.iter_batches(_PARQUET_BATCH_ROWS, columns=needed)
        records = (with_class_names(row, classes) for batch in batches for row in batch.to_pylist())
        for number, record in enumerate(records, 1):
            yield RawRow(f"{path}, row {number}", names, indices, list(map(record.get, names)))


def class_names(features: Mapping[str, object]) -> ClassNames:
    """The names of each column that `datasets` knows as a ClassLabel, or a list of them."""
    kinds = {key: getattr(kind, "feature", kind) for key, kind in features.items()}
    return {key: names for key, kind in kinds.items() if (names := getattr(kind, "names", None))}


def with_class_names(record: Record, classes: ClassNames) -> Record:
    """The record with a ClassLabel's numbers as names, and its -1 as None."""
    named = {key: _class_name(record[key], classes[key]) for key in classes.keys() & record}
    return {**record, **named}


def _class_name(value: object, names: Sequence[str]) -> object:
    if isinstance(value, list):
        return [_class_name(item, names) for item in value]
    if not isinstance(value, int) or value >= len(names):
        return value
    return names[value] if value >= 0 else None
