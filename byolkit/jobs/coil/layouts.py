"""The layouts of a `--train_file`: pairs, triples, labelled pairs, Tevatron's and COIL's."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from byolkit.core.console import listing, warn
from byolkit.core.errors import UserError
from byolkit.core.paths import data_suffix
from byolkit.readers import python_reference
from byolkit.readers.columns import Column, as_number
from byolkit.readers.json_values import read_json_values
from byolkit.readers.tables import JSON_SUFFIXES, read_rows, sample_rows
from byolkit.retrieval.texts import ANSWER, QUESTION, with_title

_MAX_NUMBERED_NEGATIVES = 100
_NEGATIVE = Column(("negative", "neg", "hard_negative"))
_NEGATIVE_NAMES = [
    _NEGATIVE.usual,
    ("negatives", "hard_negatives"),
    *(tuple(f"{name}_{n}" for name in _NEGATIVE.usual) for n in range(_MAX_NUMBERED_NEGATIVES + 1)),
]
_NEGATIVE_COLUMNS = [Column(names, kind="any", required=False) for names in _NEGATIVE_NAMES]
_LABEL = Column(("label", "relevant", "relevance"), required=False)
_NO = {"0", "-1", "false", "no"}
_YES = {"1", "true", "yes"}
_POSITIVE_LISTS = ("positive_passages", "pos", "positives")
_NEGATIVE_LISTS = ("negative_passages", "neg", "negatives")
# In the demo, a paragraph needs so many words to make a query and an answer.
_MIN_QUERY_WORDS = 6
_MIN_ANSWER_WORDS = 12

Decode = Callable[[list[int]], str]


class Group(NamedTuple):
    """A query, with the texts that do and do not answer it."""

    query: str
    positives: list[str]
    negatives: list[str]


def read_groups(
    files: Sequence[Path], decode: Decode, pair: Sequence[Column] = (QUESTION, ANSWER)
) -> Iterator[Group]:
    """One for each row that is not blank. `decode` turns COIL's token ids back into text."""
    for path in files:
        groups = _json_groups(path, decode) if _has_lists(path) else _table_groups(path, pair)
        for query, positives, negatives in groups:
            if query and (any(positives) or not positives):
                yield Group(query, list(filter(None, positives)), list(filter(None, negatives)))


def demo_groups() -> list[Group]:
    """A paragraph's first sentence is a query, and the rest of the paragraph its answer."""
    groups = []
    for paragraphs in python_reference.reference_paragraphs().values():
        for paragraph in paragraphs:
            query, *rest = python_reference.split_sentences(paragraph)
            answer = " ".join(rest)
            if len(query.split()) >= _MIN_QUERY_WORDS and len(answer.split()) >= _MIN_ANSWER_WORDS:
                groups.append(Group(query, [answer], []))
    return groups


def _table_groups(path: Path, pair: Sequence[Column]) -> Iterator[Group]:
    negative_columns = []
    labels_judge = False
    if sample_rows(path, pair):  # the header names the pair
        negative_columns = _filled_columns(path, pair, _NEGATIVE_COLUMNS)
        labels_judge = bool(_filled_columns(path, pair, [_LABEL])) and _labels_judge(path, pair)
    elif sample_rows(path, [*pair, _NEGATIVE], by_position=True):
        negative_columns = [_NEGATIVE]
    rows = read_rows([path], [*pair, _LABEL, *negative_columns], by_position=True)
    for place, (query, answer, label, *cells) in rows:
        negatives = [
            str(_NEGATIVE.convert(text, place))
            for cell in cells
            for text in (cell if isinstance(cell, list) else [cell])
        ]
        if labels_judge and _spelled(label) in _NO:
            yield Group(query, [], [answer, *negatives])
        else:
            yield Group(query, [answer], negatives)


def _filled_columns(path: Path, pair: Sequence[Column], optional: Sequence[Column]) -> list[Column]:
    """Those of the `optional` columns that the file has."""
    rows = sample_rows(path, [*pair, *optional])
    return [
        column
        for number, column in enumerate(optional, len(pair))
        if any(row.values[number] is not None for row in rows)
    ]


def _labels_judge(path: Path, pair: Sequence[Column]) -> bool:
    """A label says whether the passage is relevant if all are 0 or 1. Otherwise it is a class."""
    rows = read_rows([path], [*pair, _LABEL], by_position=True, quiet=True)
    labels = {_spelled(row.values[2]) for row in rows} - {""}
    if labels <= _NO | _YES:
        return True
    if "0" in labels:
        warn(
            f"{path}: its labels ({listing(sorted(labels))}) are not just 0 and 1, so every row "
            "counts as a positive. If 0 means not relevant, write 1 for all that are."
        )
    return False


def _spelled(label: str | None) -> str:
    number = as_number(label)
    return (label or "").lower() if number is None else f"{number:g}"


def _has_lists(path: Path) -> bool:
    if data_suffix(path) not in JSON_SUFFIXES:
        return False
    _, first = next(read_json_values(path), (0, None))
    return isinstance(first, dict) and any(isinstance(first.get(n), list) for n in _POSITIVE_LISTS)


def _json_groups(path: Path, decode: Decode) -> Iterator[Group]:
    for line, row in read_json_values(path):
        place = f"{path}, line {line}"
        try:
            group = _json_group(row, decode, place)
        except (KeyError, TypeError, OverflowError, StopIteration):
            raise UserError(
                f"{place}: expected Tevatron's query, positive_passages and negative_passages, or "
                "COIL's qry, pos and neg. Mend or remove the line."
            ) from None
        except ValueError as error:
            raise UserError(f"{place}: {error}") from None
        yield group


def _json_group(row: object, decode: Decode, place: str) -> Group:
    if not isinstance(row, dict):
        raise TypeError("a row must be an object")

    def text(value: object) -> str:
        if isinstance(value, dict):
            body = next(value[key] for key in ("text", "passage", "query") if key in value)
            return with_title(value.get("title"), text(body))
        return decode(value) if isinstance(value, list) else str(QUESTION.convert(value, place))

    def texts(names: Sequence[str]) -> list[str]:
        return [text(value) for name in names for value in row.get(name) or ()]

    query = row["qry"] if "qry" in row else row["query"]
    return Group(text(query), texts(_POSITIVE_LISTS), texts(_NEGATIVE_LISTS))
