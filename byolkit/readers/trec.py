"""Relevance judgments and runs, in TREC's and BEIR's layouts."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from byolkit.atomic import whole_file
from byolkit.console import warn
from byolkit.errors import UserError
from byolkit.metrics.ranking import ranked
from byolkit.readers.columns import Column, as_number, parse_number
from byolkit.readers.files import data_suffix, find_data_files
from byolkit.readers.lines import read_lines
from byolkit.readers.tables import JSON_SUFFIXES, read_rows

__all__ = ["read_qrels", "read_run", "write_run"]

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
        raise UserError(
            f"{flag}: {pattern} holds no judgments. Write `query 0 passage grade` lines."
        )
    return qrels


def read_run(pattern: str, flag: str) -> Scores:
    """`query Q0 passage rank score tag`, or MS MARCO's `query passage rank`."""
    run: Scores = {}
    for path in find_data_files(pattern, flag):
        for place, fields in _records(path, {6: 4, 3: 2}, "query Q0 passage rank score tag"):
            if len(fields) == 6:
                query, passage, score = fields[0], fields[2], parse_number(fields[4], place)
            else:
                query, passage, score = fields[0], fields[1], -parse_number(fields[2], place)
                if not score.is_integer():
                    raise UserError(
                        f"{place}: {fields[2]} is no rank. Write a TREC run's six fields."
                    )
            if passage in run.setdefault(query, {}):
                raise UserError(f"{place}: {passage} is ranked twice for {query}. Keep one.")
            run[query][passage] = score
    if not run:
        raise UserError(f"{flag}: {pattern} holds no ranking. Check the file.")
    return run


def write_run(path: Path, rankings: Iterable[tuple[str, Mapping[str, float]]]) -> None:
    with whole_file(path) as staging, staging.open("w", encoding="utf-8") as file:
        for query, scores in rankings:
            for rank, passage in enumerate(ranked(scores), 1):
                file.write(f"{query} Q0 {passage} {rank} {scores[passage]:.9g} byolkit\n")


def check_id(value: str, place: str) -> str:
    """An id is one field of a run's line, so it can hold no white space."""
    if value.split() != [value]:
        raise UserError(
            f"{place}: {value[:40]!r} cannot be an id, which is one field of a TREC run. "
            "Give ids that are not empty and hold no white space."
        )
    return value


def _judgments(path: Path) -> Iterator[tuple[str, tuple[str, str, float]]]:
    if data_suffix(path) in (*JSON_SUFFIXES, ".parquet") or _names_its_columns(path):
        yield from read_rows([path], _JUDGMENT)
        return
    for place, fields in _records(path, {4: 3, 3: 2}, "query 0 passage grade"):
        yield place, (fields[0], fields[-2], parse_number(fields[-1], place))


def _names_its_columns(path: Path) -> bool:
    for number, line in read_lines(path):
        names = re.split(r"[\t,;|]", line)
        if all(column.find(names) is not None for column in _JUDGMENT):
            return True
        if number > _MAX_TITLE_LINES:
            break
    return False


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
        splits = (line.split(), *(line.strip(f" {mark}").split(mark) for mark in "\t;,"))
        fitting = (s for s in splits if len(s) == width or (not width and len(s) in number_at))
        fields = [field.strip(' "') for field in next(fitting, [])]
        is_data = (
            width is not None
            or number > _MAX_TITLE_LINES
            or "Q0" in line
            or line.split()[1:2] == ["0"]
        )
        if not is_data and (not fields or as_number(fields[number_at[len(fields)]]) is None):
            warn(f"{path}: took line {number} for a title or a header.")
            continue
        if not fields:
            raise UserError(f"{path}, line {number}: expected `{layout}`. Mend or remove the line.")
        width = len(fields)
        yield f"{path}, line {number}", fields
