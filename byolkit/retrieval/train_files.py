"""Training files that hold their own texts: FAQs, triples, Tevatron's and COIL's JSON Lines."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from byolkit.data import python_reference
from byolkit.errors import UserError
from byolkit.readers.columns import Column
from byolkit.readers.files import data_suffix
from byolkit.readers.json_values import read_json_values
from byolkit.readers.tables import JSON_SUFFIXES, read_rows, sample_rows
from byolkit.retrieval.texts import ANSWER, QUESTION, with_title

_NEGATIVE = Column(("negative", "neg", "hard_negative"))

Decode = Callable[[list[int]], str]


@dataclass
class Group:
    """One row: a query, and the texts that do and do not answer it."""

    query: str
    positives: list[str]
    negatives: list[str]


def read_groups(files: Sequence[Path], decode: Decode) -> Iterator[Group]:
    """`decode` turns the token ids of COIL's layout back into text."""
    for path in files:
        if data_suffix(path) in JSON_SUFFIXES and _has_lists(path):
            groups = _json_groups(path, decode)
        else:
            triple = (QUESTION, ANSWER, _NEGATIVE)
            is_named = sample_rows(path, triple[:2], by_position=False)
            columns = triple if sample_rows(path, triple, by_position=not is_named) else triple[:2]
            rows = (row.values for row in read_rows([path], columns, by_position=True))
            groups = (Group(query, [answer], [*rest]) for query, answer, *rest in rows)
        for group in groups:
            positives, negatives = (
                list(filter(None, t)) for t in (group.positives, group.negatives)
            )
            if group.query and positives:
                yield Group(group.query, positives, negatives)


def demo_groups() -> list[Group]:
    """A paragraph's first sentence is a query, and the rest of the paragraph its answer."""
    groups = []
    for paragraphs in python_reference.reference_paragraphs().values():
        for paragraph in paragraphs:
            first, *rest = python_reference.split_sentences(paragraph)
            if len(first.split()) >= 6 and len(" ".join(rest).split()) >= 12:
                groups.append(Group(first, [" ".join(rest)], []))
    return groups


def _has_lists(path: Path) -> bool:
    _, first = next(read_json_values(path), (0, None))
    names = ("positive_passages", "pos", "positives")
    return isinstance(first, dict) and any(isinstance(first.get(name), list) for name in names)


def _json_groups(path: Path, decode: Decode) -> Iterable[Group]:
    def text(value: Any) -> str:
        if isinstance(value, dict):
            body = next(value[key] for key in ("text", "passage", "query") if key in value)
            return with_title(value.get("title"), text(body))
        return decode(value) if isinstance(value, list) else QUESTION.convert(value, place)

    def texts(row: dict[str, Any], *names: str) -> list[str]:
        return [text(value) for name in names for value in row.get(name) or ()]

    for line, row in read_json_values(path):
        place = f"{path}, line {line}"
        try:
            query = text(row["qry"] if "qry" in row else row["query"])
            positives = texts(row, "positive_passages", "pos", "positives")
            negatives = texts(row, "negative_passages", "neg", "negatives")
        except (KeyError, TypeError, AttributeError, OverflowError, StopIteration):
            raise UserError(
                f"{place}: expected Tevatron's query, positive_passages and negative_passages, or "
                "COIL's qry, pos and neg. Mend or remove the line."
            ) from None
        except ValueError as error:
            raise UserError(f"{place}: {error}") from None
        yield Group(query, positives, negatives)
