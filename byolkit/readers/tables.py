"""Rows from txt, JSON, JSON Lines, CSV, TSV and parquet files, through one interface."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from byolkit.base.console import warn
from byolkit.base.errors import UserError, first_line
from byolkit.base.lines import read_lines
from byolkit.base.paths import data_suffix
from byolkit.readers.columns import Column
from byolkit.readers.delimited import read_records
from byolkit.readers.json_values import read_json_values
from byolkit.readers.layout import find_layout

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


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
        needed = [column for column in columns if column.required or column.given]
        if suffix == ".parquet":
            yield from _parquet_rows(path, columns, with_rest)
        elif suffix in JSON_SUFFIXES:
            yield from _json_rows(path, columns, with_rest)
        elif (
            suffix in (".csv", ".tsv", ".tab") or len(needed) > 1 or needed[0].position is not None
        ):
            yield from _delimited_rows(path, columns, by_position, quiet, with_rest)
        else:
            for number, line in read_lines(path):
                values = tuple(line.strip() if column.required else None for column in columns)
                yield Row(f"{path}, line {number}", values + ({},) * with_rest)


def sample_rows(path: Path, columns: Sequence[Column], *, by_position: bool) -> list[Row] | None:
    """The first rows, if the file has such columns. For telling layouts apart."""
    try:
        rows = read_rows([path], columns, by_position=by_position, quiet=True)
        first = next(rows)
    except (UserError, StopIteration):
        return None
    return [first, *itertools.islice(rows, 50)]


def row_of(
    record: Mapping[str, Any], columns: Sequence[Column], place: str, with_rest: bool = False
) -> Row:
    """The wanted columns of a JSON object, or of any other mapping."""
    names = list(record)
    indices = [_index(column, names, place) for column in columns]
    return _row(place, columns, indices, list(record.values()), names if with_rest else None)


def _row(
    place: str,
    columns: Sequence[Column],
    indices: Sequence[int | None],
    cells: Sequence[Any],
    names: Sequence[str] | None,
) -> Row:
    values = [
        None if index is None else column.convert(cells[index], place)
        for column, index in zip(columns, indices, strict=True)
    ]
    if names is not None:
        named = enumerate(zip(names, cells, strict=False))
        values.append(
            {name: cell for index, (name, cell) in named if name and index not in indices}
        )
    return Row(place, tuple(values))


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


def _index(column: Column, names: Sequence[str], place: str) -> int | None:
    index = column.find(names)
    if index is None and column.position is not None and column.position < len(names):
        index = column.position
    if index is None and (column.required or column.given):
        raise column.missing(place, names)
    return index


def _json_rows(path: Path, columns: Sequence[Column], with_rest: bool) -> Iterator[Row]:
    required = [column for column in columns if column.required]
    for line, value in read_json_values(path):
        place = f"{path}, line {line}"
        wrapped = _wrapped_list(value, required[0])
        for number, item in enumerate([value] if wrapped is None else wrapped, 1):
            where = place if wrapped is None else f"{place}, item {number}"
            if isinstance(item, str) and len(required) == 1:
                item = {required[0].label: item}
            if not isinstance(item, dict):
                example = ", ".join(f'"{column.label}": ...' for column in required)
                raise UserError(f"{where}: not a JSON object. Write each row as {{{example}}}.")
            yield row_of(item, columns, where, with_rest)


def _wrapped_list(value: Any, wanted: Column) -> list[Any] | None:
    """The rows of a file such as {"version": 1, "data": [{...}, ...]}."""
    if not isinstance(value, dict) or wanted.find(list(value)) is not None:
        return None
    lists = [
        items
        for items in value.values()
        if isinstance(items, list) and items and isinstance(items[0], dict)
    ]
    return lists[0] if len(lists) == 1 else None


def _delimited_rows(
    path: Path, columns: Sequence[Column], by_position: bool, quiet: bool, with_rest: bool
) -> Iterator[Row]:
    layout = find_layout(path, columns, by_position=by_position)
    if layout is None:
        return
    above = read_records(path, layout.dialect, strict=False)
    if not quiet and any(line < layout.first_line for line, _ in itertools.islice(above, 1)):
        warn(f"{path}: took what stands above line {layout.first_line} for a title.")
    if layout.guess and not quiet:
        warn(f"{path}: {layout.guess}. A header with the usual names would leave no doubt.")
    last_needed = max(index for index in layout.indices if index is not None)
    start, is_single = layout.first_line, layout.width == 1
    for line, cells in read_records(path, layout.dialect, first_line=start, keeps_empty=is_single):
        may_be_header = line == start or not is_single  # joined files repeat it
        if may_be_header and [cell.strip() for cell in cells] == layout.header:
            continue
        place = f"{path}, line {line}"
        if len(cells) <= last_needed or any(cell.strip() for cell in cells[layout.width :]):
            raise UserError(
                f"{place}: {len(cells)} cells where the table has {layout.width}. Mend the row; a "
                f"text that holds {layout.dialect.separator!r} or a line break needs quotes."
            )
        yield _row(
            place, columns, layout.indices, cells, layout.header or [] if with_rest else None
        )


def _parquet_rows(path: Path, columns: Sequence[Column], with_rest: bool) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(path)
        names, classes = file.schema_arrow.names, {}
        if b"ClassLabel" in (file.schema_arrow.metadata or {}).get(b"huggingface", b""):
            from datasets import Features

            classes = class_names(Features.from_arrow_schema(file.schema_arrow))
        indices = [_index(column, names, str(path)) for column in columns]
        wanted = [name for index, name in enumerate(names) if with_rest or index in indices]
        batches = file.iter_batches(1024, columns=wanted)
        records = (with_names(row, classes) for batch in batches for row in batch.to_pylist())
        for number, record in enumerate(records, 1):
            cells, place = list(map(record.get, names)), f"{path}, row {number}"
            yield _row(place, columns, indices, cells, names if with_rest else None)
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"{path} is not a whole parquet file ({first_line(error)}). Copy or export it again."
        ) from None
