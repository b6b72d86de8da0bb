"""Passages and queries, with their ids, from the files that people have."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from byolkit.core.console import listing, say, warn
from byolkit.core.errors import UserError, suggestion
from byolkit.core.paths import data_suffix, find_data_files
from byolkit.formats.index import NUMBERED, text_key
from byolkit.readers.cells import has_letters
from byolkit.readers.columns import ID, LABEL, TEXT, Column, ColumnNames, plain_name
from byolkit.readers.tables import (
    TABLE_SUFFIXES,
    column_names,
    is_tab_separated,
    matched_names,
    read_rows,
    row_of,
    sample_rows,
)
from byolkit.readers.trec import check_id
from byolkit.retrieval.passages import Fields, Passage

QUESTION = Column(("question", "query", "questions", "q", "anchor", "prompt"))
ANSWER = Column(("answer", "positive", "passage", "answers", "a", "pos", "response"))

_PASSAGE_ID = Column(("_id", "docid", "pid", "passage_id", "corpus_id", "docno"), ID.flag)
_PASSAGE_TEXT = Column(("text", "contents", "passage", "content", "body"), TEXT.flag)
_TITLE = Column(("title",), required=False)
_QUERY_ID = Column(("_id", "qid", "query_id", "topic"))
_QUERY_TEXT = Column(("text", "query", "question"))

_PART_OF_A_PASSAGE = {"title", "path", "heading"}
# Names of personal data and secrets, without case, spaces and punctuation.
_PRIVATE_NAME = re.compile(
    r"mail|phone|telefon|mobile|address|adresse|passport|passw|secret|salary|birth|^iban|iban$"
    r"|socialsecurity|creditcard|(api|access|auth|private|license|session)(key|token)"
    r"|(card|account|acct|tax|national|license|insurance|policy|routing)(number|num|no|nr|id)$"
    r"|(first|last|sur|full|given|family|customer|client|patient|employee|contact|user)name"
    r"|^(card|cc|pan|cvv|cvc|pin|ssn|dob|tel|fax|ip|pwd|token|street|customer|patient)$"
)

Passages = Iterable[Fields] | Mapping[str, str]  # rows with an id and a text, or texts by id


class _TextRow(NamedTuple):
    place: str
    id: str
    is_numbered: bool  # the file has no ids
    text: str
    title: str | None
    other_cells: Fields


class AnswerIds:
    """Names passages that come without ids: a1, a2 and so on. Identical texts are one passage."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}

    def __call__(self, text: str) -> tuple[str, bool]:
        """Return the text's id, and whether the text is new."""
        known = len(self._numbers)
        number = self._numbers.setdefault(text_key(text), known + 1)
        return f"a{number}", number > known


def with_title(title: str | None, text: str) -> str:
    return f"{title} {text}".strip() if title else text


def is_the_query(passage: str, query: str) -> bool:
    """For a passage with the query's id: whether it is the query itself, after any title.

    As in BEIR, a query must not find itself.
    """
    return f" {' '.join(passage.split())}".endswith(f" {' '.join(query.split())}")


def as_passages(passages: Passages) -> Iterator[Passage]:
    """From what a program gives to `Index.build` or `Index.add`."""
    if isinstance(passages, Mapping) and passages.keys() >= {"id", "text"}:
        passages = [passages]  # one row, and not two texts by id
    elif isinstance(passages, Mapping):
        passages = [{"id": name, "text": text} for name, text in passages.items()]
    columns = replace(_PASSAGE_ID, flag=None), replace(_PASSAGE_TEXT, flag=None), _TITLE
    for number, fields in enumerate(passages, 1):
        if not isinstance(fields, Mapping):
            raise TypeError('a passage is a dict such as {"id": "a1", "text": "..."}')
        place, (name, text, title, rest) = row_of(fields, columns, f"passage {number}", True)
        metadata = rest | {"title": title}
        yield Passage.from_fields(check_id(name, place), with_title(title, text), metadata)


def read_corpus(
    pattern: str, id_column: str | None = None, text_column: ColumnNames = None
) -> Iterator[Passage]:
    """A table gives its rows, an FAQ its answers, and plain text its lines."""
    files = find_data_files(pattern, "--corpus_file")
    answer_ids = AnswerIds()
    ids = _PASSAGE_ID.named(id_column)
    texts = _PASSAGE_TEXT.named(text_column)
    text_has_title = _TITLE.find([part.name for part in texts.parts()]) is not None
    for path in files:
        if not (id_column or text_column) and _is_faq(path):
            yield from _answers(path, answer_ids)
            continue
        for row in _text_rows(path, ids, texts, is_one_of_several=len(files) > 1):
            text = row.text if text_has_title else with_title(row.title, row.text)
            fields = {**row.other_cells, "title": row.title}
            yield Passage.from_fields(row.id, text, fields, NUMBERED if row.is_numbered else 0)


def read_queries(
    pattern: str, flag: str = "--queries_file", text_column: str | None = None
) -> dict[str, str]:
    """Texts by id. Plain text has one query a line, whose number is its id."""
    queries: dict[str, str] = {}
    files = find_data_files(pattern, flag)
    texts = _QUERY_TEXT.named(text_column)
    for path in files:
        for row in _text_rows(path, _QUERY_ID, texts, is_one_of_several=len(files) > 1):
            if queries.setdefault(row.id, row.text) != row.text:
                raise UserError(f"{row.place}: another query has the id {row.id}. Make ids unique.")
    if not queries:
        raise UserError(f"{flag}: {pattern} holds no queries. Check the file.")
    return queries


def with_chosen_metadata(
    passages: Iterable[Passage], columns: Sequence[str] = ()
) -> Iterator[Passage]:
    """Keep only these columns as metadata, and say which those are once all passages are read.

    Without `columns`, all stay but those that are named like personal data or secrets.
    """
    chosen = {plain_name(name) for name in columns}
    is_kept: dict[str, bool] = {}
    for passage in passages:
        for name in passage.metadata.keys() - is_kept.keys():
            is_chosen = plain_name(name) in chosen if columns else not _is_private(name)
            is_kept[name] = is_chosen or name in _PART_OF_A_PASSAGE
        metadata = {name: value for name, value in passage.metadata.items() if is_kept[name]}
        yield passage._replace(metadata=metadata)

    for name in columns:
        if plain_name(name) not in {"none", *map(plain_name, is_kept)}:
            raise UserError(
                f"--metadata_columns: no row fills a further column {name!r}. There are: "
                f"{listing(sorted(is_kept), 20)}.{suggestion(name, is_kept)}"
            )
    kept = sorted(name for name in is_kept if is_kept[name])
    if kept:
        say(f"Stored with each passage, for --where: {listing(kept, 20)}.")
    if not columns and (private := sorted(is_kept.keys() - kept)):
        say(f"Not stored, as they look private: {listing(private, 20)}. See --metadata_columns.")


def _is_private(column: str) -> bool:
    return bool(_PRIVATE_NAME.search(plain_name(column.replace("#", "no"))))


def _answers(faq: Path, answer_ids: AnswerIds) -> Iterator[Passage]:
    rows = read_rows([faq], (QUESTION, ANSWER), by_position=True, with_rest=True)
    for _, (question, answer, rest) in rows:
        if answer:
            name, is_new = answer_ids(answer)
            if is_new:
                fields = {"question": question, **rest, "title": ""}
                yield Passage.from_fields(name, answer, fields, NUMBERED)


def _text_rows(
    path: Path, ids: Column, texts: Column, *, is_one_of_several: bool
) -> Iterator[_TextRow]:
    """Without a column of ids, rows are numbered; among several files, after the file's name."""
    if columns := _id_and_text_columns(path, ids, texts):
        rows = read_rows([path], [*columns, _TITLE], by_position=True, with_rest=True)
        for place, (name, text, title, rest) in rows:
            yield _TextRow(place, check_id(name, place), False, text, title, rest)
        return
    if not _is_plain_text(path):
        cure = f"name it with {ids.flag}" if ids.flag else "call it 'id'"
        warn(f"{path} has no plain column of ids, so its rows are numbered. If it has one, {cure}.")
    prefix = "_".join(path.stem.split()) + "-" if is_one_of_several else ""
    rows = read_rows([path], [_found_by_content(texts), _TITLE], with_rest=True)
    for number, (place, (text, title, rest)) in enumerate(rows, 1):
        if text or title:
            yield _TextRow(place, f"{prefix}{number}", True, text, title, rest)


def _id_and_text_columns(path: Path, ids: Column, texts: Column) -> tuple[Column, Column] | None:
    """How to read a file that has ids, or None.

    Ids are copied into every result. So under a header, a column is the id only by its name, and
    never by its place: the first one may hold card numbers.
    """
    any_texts = _found_by_content(texts)
    if not ids.given:
        if _is_plain_text(path):
            return None
        header = column_names(path, [ids, texts], True) or column_names(path, [any_texts])
        if not header:  # as in MS MARCO: id TAB text
            return (ids, texts) if sample_rows(path, [ids, texts], True) else None
        if ids.find(header) is None:
            name = matched_names(path, [ID, any_texts])[0]
            if name is None:
                return None
            ids = ids.named(name)
    return ids, texts if sample_rows(path, [ids, texts, _TITLE], True) else any_texts


def _found_by_content(texts: Column) -> Column:
    """The column, or failing its usual names, the only one that can be a text."""
    return replace(texts, role="text", flag=TEXT.flag, likely=TEXT.usual + TEXT.likely)


def _is_plain_text(path: Path) -> bool:
    """MS MARCO's layout is also saved as .txt."""
    return data_suffix(path) not in TABLE_SUFFIXES and not is_tab_separated(path)


def _is_faq(path: Path) -> bool:
    """Its header says so; or it has two columns, and the first holds sentences and not ids."""
    pair = QUESTION, ANSWER
    if _is_plain_text(path) or sample_rows(path, (_PASSAGE_ID, _PASSAGE_TEXT)):
        return False
    if sample_rows(path, pair):
        return True
    header = column_names(path, pair, by_position=True)
    title_or_label = Column(("title", *LABEL.usual, *LABEL.likely))
    if title_or_label.find(header) is not None or any(map(_is_private, header)):
        return False
    firsts = [row.values[0] for row in sample_rows(path, pair, by_position=True)]
    return sum(" " in cell and has_letters(cell) for cell in firsts) > len(firsts) / 2
