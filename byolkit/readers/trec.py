"""Relevance judgments and runs, in TREC's and BEIR's layouts."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from byolkit.core.atomic import whole_file
from byolkit.core.console import warn
from byolkit.core.errors import UserError
from byolkit.core.lines import read_lines
from byolkit.core.paths import WORKBOOK_SUFFIXES, data_suffix, find_data_files
from byolkit.metrics.ranking import ranked
from byolkit.readers.columns import Column, as_number, parse_number
from byolkit.readers.tables import JSON_SUFFIXES, read_rows, sample_rows

Scores = dict[str, dict[str, float]]

_JUDGMENT = (
    Column(("query-id", "qid", "query", "topic")),
    Column(("corpus-id", "doc-id", "pid", "passage-id", "docno", "doc")),
    Column(("score", "relevance", "rel", "label", "grade"), kind="number"),
)
_MAX_TITLE_LINES = 20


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
        own: Scores = {}
        width = 6
        for place, fields in _records(path, {6: 4, 3: 2}, "query Q0 passage rank score tag"):
            width = len(fields)
            query, passage, value = fields[0:5:2] if width == 6 else fields
            if passage in own.setdefault(query, {}) or passage in run.get(query, ()):
                raise UserError(f"{place}: {passage} is ranked twice for {query}. Keep one.")
            own[query][passage] = parse_number(value, place)
        sign = -1 if width == 3 and _holds_ranks(path, own) else 1
        for query, values in own.items():
            run.setdefault(query, {}).update((p, sign * value) for p, value in values.items())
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
    fall = all(values == sorted(values, reverse=True) for values in lists)
    count_from_one = all(sorted(values) == list(range(1, len(values) + 1)) for values in lists)
    rise = all(values == sorted(set(values)) for values in lists)
    if rise or fall or count_from_one:
        return rise or not fall
    raise UserError(
        f"{path}: cannot tell whether the third field is a rank or a score. Add the header "
        "`qid docid rank` or `qid docid score`."
    )


def write_run(path: Path, rankings: Iterable[tuple[str, Mapping[str, float]]]) -> None:
    with whole_file(path) as staging, staging.open("w", encoding="utf-8") as file:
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
    if not is_lines or sample_rows(path, _JUDGMENT):
        yield from read_rows([path], _JUDGMENT)
        return
    for place, fields in _records(path, {4: 3, 3: 2}, "query 0 passage grade"):
        yield place, (fields[0], fields[-2], parse_number(fields[-1], place))


def _records(
    path: Path, number_at: Mapping[int, int], layout: str
) -> Iterator[tuple[str, list[str]]]:
    """The fields of each line below any title or header.

    `number_at` gives, for each allowed count of fields, the one that must be a number.
    """
    width = None
    for number, line in read_lines(path):
        if not line.strip(" \t,;"):
            continue
        # A spreadsheet quotes its texts. Between spaces, a quote belongs to its id.
        splits = (next(csv.reader([line.strip(f" {mark}")], delimiter=mark)) for mark in "\t;,")
        ways = [splits, [line.split()]] if line[0] == '"' else [[line.split()], splits]
        fitting = (s for way in ways for s in way if len(s) in ([width] if width else number_at))
        fields = [field.strip(" ") for field in next(fitting, [])]
        is_data = width or number > _MAX_TITLE_LINES or re.search(r"Q0|^\s*\S+\s+0\s", line)
        if not is_data and (not fields or as_number(fields[number_at[len(fields)]]) is None):
            warn(f"{path}: took line {number} for a title or a header.")
            continue
        if not fields:
            raise UserError(f"{path}, line {number}: expected `{layout}`. Mend or remove the line.")
        width = len(fields)
        yield f"{path}, line {number}", fields
