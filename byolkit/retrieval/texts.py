"""Passages and queries, with their ids, from the files that people have."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from byolkit.base.console import warn
from byolkit.base.errors import UserError
from byolkit.base.paths import data_suffix, find_data_files
from byolkit.readers.columns import Column
from byolkit.readers.tables import JSON_SUFFIXES, Row, read_rows, sample_rows
from byolkit.readers.trec import check_id

QUESTION = Column(("question", "query", "questions", "q", "anchor", "prompt"))
ANSWER = Column(("answer", "positive", "passage", "answers", "a", "pos", "response"))

PASSAGE = (
    Column(("_id", "docid", "pid", "passage_id", "corpus_id", "docno")),
    Column(("text", "contents", "passage", "content", "body")),
    Column(("title",), required=False),
)
_QUERY = (Column(("_id", "qid", "query_id", "topic")), Column(("text", "query", "question")))
_TABLES = (*JSON_SUFFIXES, ".parquet", ".csv", ".tsv", ".tab")
_SAMPLE_ROWS = 50


def text_key(text: str) -> int:
    """63 bits that stand for a text."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def with_title(title: str | None, text: str) -> str:
    return f"{title} {text}".strip() if title else text


def is_the_query(passage: str, query: str) -> bool:
    """For a passage with the query's id. As in BEIR, a query must not find itself."""
    return passage == query or passage.endswith(f" {query}")  # after a title


class AnswerIds:
    """Names passages that come without ids. Identical texts are one passage."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}

    def __call__(self, text: str) -> tuple[str, bool]:
        """The id, and whether the text is new."""
        known = len(self._numbers)
        number = self._numbers.setdefault(text_key(text), known + 1)
        return f"a{number}", number > known


def passage_columns(options: object) -> tuple[Column, ...]:
    """`--id_column` and `--text_column`, where a script has them, overrule the usual names."""
    ids, texts, titles = PASSAGE
    return ids.overruled(options, "id_column"), texts.overruled(options, "text_column"), titles


def read_passages(
    files: Sequence[Path], columns: Sequence[Column] = PASSAGE
) -> Iterator[tuple[str, str]]:
    return ((name, text) for name, text, _ in read_corpus(files, columns))


def read_corpus(
    files: Sequence[Path], columns: Sequence[Column] = PASSAGE
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Ids, texts and any other fields. An FAQ gives its answers, and plain text its lines."""
    answer_ids = AnswerIds()
    for path in files:
        if not any(column.given for column in columns) and _is_faq(path):
            rows = read_rows([path], (QUESTION, ANSWER), by_position=True, with_rest=True)
            for _, (question, answer, rest) in rows:
                if question and answer:
                    name, is_new = answer_ids(answer)
                    yield from [(name, answer, {"question": question, **rest})] if is_new else []
        else:
            for _, (name, text, title, rest) in _with_ids(path, columns, several=len(files) > 1):
                yield name, with_title(title, text), rest | ({"title": title} if title else {})


def read_queries(pattern: str, flag: str = "--queries_file") -> dict[str, str]:
    """Texts by id. Plain text has one query a line, whose number is its id."""
    queries: dict[str, str] = {}
    files = find_data_files(pattern, flag)
    for path in files:
        for place, (name, text, _) in _with_ids(path, _QUERY, several=len(files) > 1):
            if queries.setdefault(name, text) != text:
                raise UserError(f"{place}: another query has the id {name} too. Make ids unique.")
    if not queries:
        raise UserError(f"{flag}: {pattern} holds no queries. Check the file.")
    return queries


def _with_ids(path: Path, columns: Sequence[Column], *, several: bool) -> Iterable[Row]:
    if lacks_ids := not columns[0].given and _lacks_ids(path, columns):
        warn(f"{path} has no column {columns[0].label!r}, so its rows' numbers are the ids.")
    if lacks_ids or _is_plain_text(path):
        prefix = "_".join(path.stem.split()) + "-" if several else ""
        lines = enumerate(read_rows([path], columns[1:], with_rest=True), 1)
        return (Row(r.place, (f"{prefix}{n}", *r.values)) for n, r in lines if any(r.values[:-1]))
    rows = read_rows([path], columns, by_position=True, with_rest=True)
    return (Row(place, (check_id(values[0], place), *values[1:])) for place, values in rows)


def _lacks_ids(path: Path, columns: Sequence[Column]) -> bool:
    """A table of titles and texts, or of texts alone. Its rows' numbers serve as ids."""
    if data_suffix(path) not in _TABLES or sample_rows(path, columns, by_position=False):
        return False
    rows = sample_rows(path, columns[1:], by_position=False)
    has_titles = bool(rows and any(any(row.values[1:]) for row in rows))
    return has_titles or bool(rows and not sample_rows(path, columns, by_position=True))


def _is_plain_text(path: Path) -> bool:
    """MS MARCO's layout, id TAB text, is also saved as .txt."""
    if data_suffix(path) in _TABLES:
        return False
    lines = (row.values[0] for row in read_rows([path], [_QUERY[1]]))
    sample = list(itertools.islice(filter(None, lines), _SAMPLE_ROWS))
    return sum("\t" in line for line in sample) <= len(sample) / 2


def _is_faq(path: Path) -> bool:
    """It says so in its header, or its first column holds sentences where ids would be."""
    if _is_plain_text(path) or sample_rows(path, PASSAGE, by_position=False):
        return False
    if sample_rows(path, (QUESTION, ANSWER), by_position=False):
        return True
    if _lacks_ids(path, PASSAGE):
        return False
    rows = sample_rows(path, (QUESTION, ANSWER), by_position=True) or []
    return sum(" " in row.values[0] for row in rows) > len(rows) / 2
