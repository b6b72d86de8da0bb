"""Passages and queries, with their ids, from the files that people have."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from byolkit.core.console import warn
from byolkit.core.errors import UserError
from byolkit.core.paths import data_suffix, find_data_files
from byolkit.formats.index import NUMBERED, text_key
from byolkit.readers.columns import ID, LABEL, TEXT, Column
from byolkit.readers.tables import TABLE_SUFFIXES, read_rows, row_of, sample_rows
from byolkit.readers.trec import check_id
from byolkit.retrieval.passages import Passage

QUESTION = Column(("question", "query", "questions", "q", "anchor", "prompt"))
ANSWER = Column(("answer", "positive", "passage", "answers", "a", "pos", "response"))

_ID = Column(("_id", "docid", "pid", "passage_id", "corpus_id", "docno"))
_TEXT = Column(("text", "contents", "passage", "content", "body"))
_TITLE = Column(("title",), required=False)
_QUERY = (Column(("_id", "qid", "query_id", "topic")), Column(("text", "query", "question")))

Passages = Iterable[Mapping[str, Any]] | Mapping[str, str]  # rows with id and text, or texts by id


def with_title(title: str | None, text: str) -> str:
    return f"{title} {text}".strip() if title else text


def is_the_query(passage: str, query: str) -> bool:
    """For a passage with the query's id. As in BEIR, a query must not find itself."""
    return f" {' '.join(passage.split())}".endswith(f" {' '.join(query.split())}")  # after a title


class AnswerIds:
    """Names passages that come without ids. Identical texts are one passage."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}

    def __call__(self, text: str) -> tuple[str, bool]:
        """The id, and whether the text is new."""
        known = len(self._numbers)
        number = self._numbers.setdefault(text_key(text), known + 1)
        return f"a{number}", number > known


def as_passages(passages: Passages) -> Iterator[Passage]:
    if isinstance(passages, Mapping) and passages.keys() >= {"id", "text"}:
        passages = [passages]  # one row, and not two texts by id
    elif isinstance(passages, Mapping):
        passages = [{"id": name, "text": text} for name, text in passages.items()]
    for number, fields in enumerate(passages, 1):
        if not isinstance(fields, Mapping):
            raise TypeError('a passage is a dict such as {"id": "a1", "text": "..."}')
        place, (name, *values) = row_of(fields, (_ID, _TEXT, _TITLE), f"passage {number}", True)
        yield _passage(check_id(name, place), 0, *values)


def read_corpus(
    pattern: str, id_column: str | None = None, text_column: str | None = None
) -> Iterator[Passage]:
    """An FAQ gives its answers, and plain text its lines."""
    files, answer_ids = find_data_files(pattern, "--corpus_file"), AnswerIds()
    columns = _ID.named(id_column), _TEXT.named(text_column), _TITLE
    for path in files:
        if id_column or text_column or not _is_faq(path):
            yield from (_passage(*row) for _, *row in _with_ids(path, columns, len(files) > 1))
            continue
        rows = read_rows([path], (QUESTION, ANSWER), by_position=True, with_rest=True)
        for _, (question, answer, rest) in rows:
            if question and answer and (named := answer_ids(answer))[1]:
                yield _passage(named[0], NUMBERED, answer, "", {"question": question, **rest})


def read_queries(pattern: str, flag: str = "--queries_file") -> dict[str, str]:
    """Texts by id. Plain text has one query a line, whose number is its id."""
    queries: dict[str, str] = {}
    files = find_data_files(pattern, flag)
    for path in files:
        for place, name, _, text, _ in _with_ids(path, _QUERY, len(files) > 1):
            if queries.setdefault(name, text) != text:
                raise UserError(f"{place}: another query has the id {name} too. Make ids unique.")
    if not queries:
        raise UserError(f"{flag}: {pattern} holds no queries. Check the file.")
    return queries


def _passage(name: str, source: int, text: str, title: str | None, rest: Any) -> Passage:
    return Passage.from_fields(name, with_title(title, text), rest | {"title": title}, source)


def _with_ids(path: Path, columns: Sequence[Column], several: bool) -> Iterator[Any]:
    """Each row's place, id, source and values. Without a column of ids, rows are numbered."""
    ids, texts, *titles = columns
    texts = replace(TEXT, usual=texts.usual, likely=TEXT.usual + TEXT.likely, given=texts.given)
    by_rule = [replace(ids, role="id", flag=ID.flag), texts, *titles]
    is_plain = _is_plain_text(path)
    tried = [] if is_plain else [(columns, _may_be_pairs(path)), (by_rule, False)]
    fitting = (own for own, by_position in tried if sample_rows(path, own, by_position))
    if own := next(fitting, by_rule if ids.given else None):
        for place, (name, *values) in read_rows([path], own, by_position=True, with_rest=True):
            yield place, check_id(name, place), 0, *values
        return
    if not is_plain:
        warn(f"{path} has no column of ids, so its rows' numbers are the ids.")
    prefix = "_".join(path.stem.split()) + "-" if several else ""
    for number, (place, cells) in enumerate(read_rows([path], by_rule[1:], with_rest=True), 1):
        yield from [(place, f"{prefix}{number}", NUMBERED, *cells)] if any(cells[:-1]) else []


def _may_be_pairs(path: Path) -> bool:
    """Whether two columns go by their order. A title or a label is neither an id nor an answer."""
    beside = Column(("title", *LABEL.usual, *LABEL.likely))
    return data_suffix(path) not in TABLE_SUFFIXES or not sample_rows(path, [beside])


def _is_plain_text(path: Path) -> bool:
    """MS MARCO's layout, id TAB text, is also saved as .txt."""
    if data_suffix(path) in TABLE_SUFFIXES:
        return False
    lines = (row.values[0] for row in read_rows([path], [_QUERY[1]]))
    sample = list(itertools.islice(filter(None, lines), 50))
    return sum("\t" in line for line in sample) <= len(sample) / 2


def _is_faq(path: Path) -> bool:
    """It says so in its header, or its first column holds sentences where ids would be."""
    if _is_plain_text(path) or sample_rows(path, (_ID, _TEXT)):
        return False
    if sample_rows(path, (QUESTION, ANSWER)):
        return True
    rows = sample_rows(path, (QUESTION, ANSWER), _may_be_pairs(path))
    return sum(" " in row.values[0] for row in rows) > len(rows) / 2
