"""Relevance judgments and runs, in TREC's and BEIR's layouts."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from byolkit.core.console import warn
from byolkit.core.errors import UserError
from byolkit.core.lines import read_lines
from byolkit.core.outputs import output_file
from byolkit.core.paths import WORKBOOK_SUFFIXES, data_suffix, find_data_files
from byolkit.formats.outputs import SEARCH_RESULTS
from byolkit.metrics.ranking import ranked
from byolkit.readers.columns import Column, as_number, parse_number
from byolkit.readers.tables import JSON_SUFFIXES, column_names, read_rows

Scores = dict[str, dict[str, float]]  # by query, and then by passage

_JUDGMENT = (
    Column(("query-id", "qid", "query", "topic")),
    Column(("corpus-id", "doc-id", "pid", "passage-id", "docno", "doc")),
    Column(("score", "relevance", "rel", "label", "grade"), kind="number"),
)
_MAX_TITLE_LINES = 20


class _Layout(NamedTuple):
    example: str  # for messages
    number_at: Mapping[int, int]  # for each allowed count of fields, the one that is a number


_QRELS_LAYOUT = _Layout("query 0 passage grade", {4: 3, 3: 2})
_RUN_LAYOUT = _Layout("query Q0 passage rank score tag", {6: 4, 3: 2})


def read_qrels(pattern: str, flag: str) -> Scores:
    """`query 0 passage grade`, or `query passage grade`, with or without a header."""
    qrels: Scores = {}
    for path in find_data_files(pattern, flag):
        for place, (query, passage, grade) in _judgments(path):
            grades = qrels.setdefault(check_id(query, place), {})
            if grades.setdefault(check_id(passage, place), grade) != grade:
                raise UserError(f"{place}: {query} and {passage} have two grades. Keep one.")
    if not qrels:
        raise UserError(f"{flag}: {pattern} holds no judgments. Write `query 0 passage grade`.")
    return qrels


def read_run(pattern: str, flag: str) -> Scores:
    """`query Q0 passage rank score tag`, or `query passage` and a rank or a score."""
    run: Scores = {}
    for path in find_data_files(pattern, flag):
        in_file: Scores = {}
        is_short = False
        for place, fields in _records(path, _RUN_LAYOUT):
            is_short = len(fields) == 3
            query, passage, value = fields if is_short else fields[0:5:2]
            if passage in in_file.setdefault(query, {}) or passage in run.get(query, ()):
                raise UserError(f"{place}: {passage} is ranked twice for {query}. Keep one.")
            in_file[query][passage] = parse_number(value, place)
        sign = -1 if is_short and _holds_ranks(path, in_file) else 1
        for query, values in in_file.items():
            scores = {passage: sign * value for passage, value in values.items()}
            run.setdefault(query, {}).update(scores)
    if not run:
        raise UserError(f"{flag}: {pattern} holds no ranking. Check the file.")
    return run


def _holds_ranks(path: Path, run: Scores) -> bool:
    """Whether the last of three fields is a rank, and not a score."""
    header = next((line.lower() for _, line in read_lines(path) if line.strip()), "")
    if named := re.search(r"\W(rank|score)\W*$", header):
        return named[1] == "rank"
    lists = [list(values.values()) for values in run.values()]
    if not all(value.is_integer() for values in lists for value in values):
        return False
    if all(values == sorted(set(values)) for values in lists):
        return True
    if all(values == sorted(values, reverse=True) for values in lists):
        return False
    if all(sorted(values) == list(range(1, len(values) + 1)) for values in lists):
        return True
    raise UserError(
        f"{path}: cannot tell whether the third field is a rank or a score. Add the header "
        "`qid docid rank` or `qid docid score`."
    )


def write_run(path: Path, rankings: Iterable[tuple[str, Mapping[str, float]]]) -> None:
    """Write each query's passages, the best first, as a TREC run."""
    with output_file(path, SEARCH_RESULTS) as staging, staging.open("w", encoding="utf-8") as file:
        for query, scores in rankings:
            for rank, passage in enumerate(ranked(scores), 1):
                file.write(f"{query} Q0 {passage} {rank} {scores[passage]:.9g} byolkit\n")


def check_id(value: str, place: str) -> str:
    """An id is one field of a run's line, so it can hold no white space."""
    if value.split() != [value] or "\0" in value:
        raise UserError(
            f"{place}: {value[:40]!r} cannot be an id, which is one field of a TREC run. "
            "Give ids that are not empty and hold no white space."
        )
    return value


def _judgments(path: Path) -> Iterator[tuple[str, tuple[str, str, float]]]:
    is_lines = data_suffix(path) not in (*JSON_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet")
    if not is_lines or column_names(path, _JUDGMENT):
        yield from read_rows([path], _JUDGMENT)
        return
    for place, fields in _records(path, _QRELS_LAYOUT):
        yield place, (fields[0], fields[-2], parse_number(fields[-1], place))


def _records(path: Path, layout: _Layout) -> Iterator[tuple[str, list[str]]]:
    """The place and the fields of each line below any title or header."""
    width = None  # that of the first line of data
    for number, line in read_lines(path):
        if not line.strip(" \t,;"):
            continue
        fields = _fields(line, [width] if width else list(layout.number_at))
        if not width and number <= _MAX_TITLE_LINES and not _is_data(line, fields, layout):
            warn(f"{path}: took line {number} for a title or a header.")
            continue
        place = f"{path}, line {number}"
        if not fields:
            raise UserError(f"{place}: expected `{layout.example}`. Mend or remove the line.")
        width = len(fields)
        yield place, fields


def _fields(line: str, widths: list[int]) -> list[str]:
    """The line as the first separator splits it that gives one of the widths. Else nothing."""
    as_table = (next(csv.reader([line.strip(f" {mark}")], delimiter=mark)) for mark in "\t;,")
    by_spaces = [line.split()]
    # A spreadsheet quotes its texts. Between spaces, a quote belongs to its id.
    splits = chain(as_table, by_spaces) if line.startswith('"') else chain(by_spaces, as_table)
    fitting = next((fields for fields in splits if len(fields) in widths), [])
    return [field.strip(" ") for field in fitting]


def _is_data(line: str, fields: list[str], layout: _Layout) -> bool:
    """Also a line whose number is broken, which must be refused and not pass for a header."""
    if re.search(r"Q0|^\s*\S+\s+0\s", line):
        return True
    if not fields:
        return False
    has_ids = all(re.search(r"\d", field) for field in fields[:2])
    return has_ids or as_number(fields[layout.number_at[len(fields)]]) is not None
