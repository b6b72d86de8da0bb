"""Rows from txt, JSON, JSON Lines, CSV, TSV, Excel and parquet files, through one interface."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from byolkit.base.console import listing, warn
from byolkit.base.errors import UserError, first_line
from byolkit.base.lines import read_lines
from byolkit.base.paths import WORKBOOK_SUFFIXES, data_suffix
from byolkit.readers.columns import Column, find_columns, is_known_name
from byolkit.readers.delimited import find_dialect, first_few, read_records
from byolkit.readers.json_values import read_json_values
from byolkit.readers.layout import Layout, Record, find_layout, without_titles
from byolkit.readers.workbooks import read_sheets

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
            yield from _parquet_rows(path, columns, with_rest)
        elif suffix in JSON_SUFFIXES:
            yield from rows_of(_json_records(path, columns), columns, with_rest)
        elif suffix in WORKBOOK_SUFFIXES:
            yield from _workbook_rows(path, columns, by_position, quiet, with_rest)
        elif suffix in TABLE_SUFFIXES or _is_wanted_as_table(path, columns, by_position):
            yield from _delimited_rows(path, columns, by_position, quiet, with_rest)
        else:
            for number, line in read_lines(path):
                values = tuple(line.strip() if column.required else None for column in columns)
                yield Row(f"{path}, line {number}", values + ({},) * with_rest)


def _is_wanted_as_table(path: Path, columns: Sequence[Column], by_position: bool) -> bool:
    """For a file whose suffix does not say. Its commas may be its texts' own, but not its tabs."""
    needed = [column for column in columns if column.required or column.given]
    if len(needed) > 1 or needed[0].position is not None:
        return True
    may_have_labels = by_position and any(column.role == "label" for column in columns)
    lines = [line for _, line in first_few(read_lines(path)) if line] if may_have_labels else []
    return 2 * sum("\t" in line for line in lines) > len(lines)


def sample_rows(path: Path, columns: Sequence[Column], *, by_position: bool) -> list[Row] | None:
    """The first rows, if the file has such columns. For telling layouts apart."""
    try:
        rows = read_rows([path], columns, by_position=by_position, quiet=True)
        first = next(rows)
    except (UserError, StopIteration):
        return None
    return [first, *itertools.islice(rows, 50)]


def rows_of(
    records: Iterable[tuple[str, Mapping[str, Any]]],
    columns: Sequence[Column],
    with_rest: bool = False,
) -> Iterator[Row]:
    """From places and mappings. The first few decide which key each column has."""
    records = iter(records)
    head = list(first_few(records))
    if head and any(column.role for column in columns):
        names = list(dict.fromkeys(name for _, record in head for name in record))
        cells = [list(map(record.get, names)) for _, record in head]
        found = zip(columns, find_columns(columns, names, cells, head[0][0]), strict=True)
        columns = [c if i is None else replace(c, usual=(names[i], *c.usual)) for c, i in found]
    for place, record in itertools.chain(head, records):
        yield row_of(record, columns, place, with_rest)


def row_of(
    record: Mapping[str, Any], columns: Sequence[Column], place: str, with_rest: bool = False
) -> Row:
    """The wanted columns of a JSON object, or of any other mapping."""
    names = list(record)
    indices = [column.index(names, place) for column in columns]
    for column, index in zip(columns, indices, strict=True):
        if index is None and column.required:
            raise column.missing(place, names)
    return _row(place, columns, indices, list(record.values()), names if with_rest else None)


def _row(
    place: str,
    columns: Sequence[Column],
    indices: list[int | None],
    cells: Sequence[Any],
    names: list[str] | None,
) -> Row:
    found = zip(columns, indices, strict=True)
    values = [None if i is None else column.convert(cells[i], place) for column, i in found]
    if names is not None:
        named = enumerate(zip(names, cells, strict=False))
        values.append({name: cell for i, (name, cell) in named if name and i not in indices})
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


def _json_records(path: Path, columns: Sequence[Column]) -> Iterator[tuple[str, dict[str, Any]]]:
    required = [column for column in columns if column.required]
    values = read_json_values(path)
    head = list(itertools.islice(values, 2))
    if len(head) == 1 and isinstance(only := head[0][1], dict):  # as {"version": 1, "data": [...]}
        lists = [own for own in only.values() if own and isinstance(own, list)]
        lists = [own for own in lists if isinstance(own[0], dict) or len(only) == 1]
        if len(lists) == 1 and required[0].find(list(only)) is None:
            head = [(f"{head[0][0]}, item {n}", item) for n, item in enumerate(lists[0], 1)]
    for line, item in itertools.chain(head, values):
        if isinstance(item, str) and len(required) == 1:
            item = {required[0].label: item}
        if not isinstance(item, dict):
            shape = ", ".join(f'"{column.label}": ...' for column in required)
            raise UserError(f"{path}, line {line}: not a JSON object. Write rows as {{{shape}}}.")
        yield f"{path}, line {line}", item


def _delimited_rows(
    path: Path, columns: Sequence[Column], by_position: bool, quiet: bool, with_rest: bool
) -> Iterator[Row]:
    dialect, head = find_dialect(path, columns)
    if head:
        where = f"{path}, line"
        layout = _layout(where, head, columns, by_position, quiet)
        records = read_records(path, dialect, layout.first_line, keeps_empty=layout.width == 1)
        yield from _table_rows(where, records, layout, columns, with_rest)


def _workbook_rows(
    path: Path, columns: Sequence[Column], by_position: bool, quiet: bool, with_rest: bool
) -> Iterator[Row]:
    """Of several sheets, all that have the header with the most known names."""
    sheets = read_sheets(path)
    tops = {name: without_titles(rows[:100], columns)[0][1] for name, rows in sheets.items()}
    known = {name: [c for c in top if is_known_name(c, columns)] for name, top in tops.items()}
    best = max(sheets, key=lambda name: (len(known[name]), len(sheets[name])), default="")
    chosen = [n for n in sheets if n == best or (known[n] and set(known[n]) == set(known[best]))]
    if len(sheets) > 1 and not quiet:
        warn(f"{path}: of its {len(sheets)} sheets, read {listing(chosen)}.")
    for name in chosen:
        where = f"{path}, sheet {name}, row" if len(sheets) > 1 else f"{path}, row"
        layout = _layout(where, sheets[name][:100], columns, by_position, quiet)
        records = (record for record in sheets[name] if record[0] >= layout.first_line)
        yield from _table_rows(where, records, layout, columns, with_rest)


def _layout(
    where: str, head: list[Record], columns: Sequence[Column], by_position: bool, quiet: bool
) -> Layout:
    layout = find_layout(where, head, columns, by_position=by_position)
    if head[0][0] < layout.first_line and not quiet:
        warn(f"{where} {layout.first_line}: took what stands above it for a title.")
    if layout.guess and not quiet:
        warn(f"{where} {layout.first_line}: {layout.guess}. The usual names would leave no doubt.")
    return layout


def _table_rows(
    where: str,
    records: Iterable[Record],
    layout: Layout,
    columns: Sequence[Column],
    with_rest: bool,
) -> Iterator[Row]:
    # Editors drop the empty cells that end a row, so an optional one may be missing.
    found = zip(columns, layout.indices, strict=True)
    needed = max((i + 1 for c, i in found if i is not None and c.required), default=0)
    for line, cells in records:
        may_be_header = line == layout.first_line or layout.width > 1  # joined files repeat it
        if may_be_header and [cell.strip() for cell in cells] == layout.header:
            continue
        place = f"{where} {line}"
        if len(cells) < needed or any(cell.strip() for cell in cells[layout.width :]):
            raise UserError(
                f"{place}: {len(cells)} cells where the table has {layout.width}. Mend the row; a "
                "text that holds the separator or a line break needs quotes."
            )
        cells = cells + [""] * (layout.width - len(cells))
        names = layout.header or [] if with_rest else None
        yield _row(place, columns, layout.indices, cells, names)


def _parquet_rows(path: Path, columns: Sequence[Column], with_rest: bool) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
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
            cells, place = list(map(record.get, names)), f"{path}, row {number}"
            yield _row(place, columns, indices, cells, names if with_rest else None)
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"{path} is not a whole parquet file ({first_line(error)}). Copy or export it again."
        ) from None
