"""Training files that hold their own texts: FAQs, triples, Tevatron's and COIL's JSON Lines."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from byolkit.base.console import listing, warn
from byolkit.base.errors import UserError
from byolkit.base.paths import data_suffix
from byolkit.data import python_reference
from byolkit.readers.columns import Column, as_number
from byolkit.readers.json_values import read_json_values
from byolkit.readers.tables import JSON_SUFFIXES, read_rows, sample_rows
from byolkit.retrieval.texts import ANSWER, QUESTION, with_title

_NEGATIVE = Column(("negative", "neg", "hard_negative"))
_NAMES: list[tuple[str, ...]] = [("negatives", "hard_negatives")]
_NAMES += [tuple(f"{name}_{n}" for name in _NEGATIVE.usual) for n in range(101)]
_NEGATIVES = [Column(names, kind="any", required=False) for names in (_NEGATIVE.usual, *_NAMES)]
_LABEL = Column(("label", "relevant", "relevance"), required=False)
_NO = ("0", "-1", "false", "no")

Decode = Callable[[list[int]], str]
Group = tuple[str, list[str], list[str]]  # a query, and the texts that do and do not answer it


def read_groups(
    files: Sequence[Path], decode: Decode, pair: Sequence[Column] = (QUESTION, ANSWER)
) -> Iterator[Group]:
    """`decode` turns the token ids of COIL's layout back into text."""
    for path in files:
        has_lists = data_suffix(path) in JSON_SUFFIXES and _has_lists(path)
        for query, positives, negatives in (
            _json_groups(path, decode) if has_lists else _table_groups(path, pair)
        ):
            if query and (any(positives) or not positives):
                yield query, list(filter(None, positives)), list(filter(None, negatives))


def demo_groups() -> list[Group]:
    """A paragraph's first sentence is a query, and the rest of the paragraph its answer."""
    groups: list[Group] = []
    for paragraphs in python_reference.reference_paragraphs().values():
        for paragraph in paragraphs:
            first, *rest = python_reference.split_sentences(paragraph)
            if len(first.split()) >= 6 and len(" ".join(rest).split()) >= 12:
                groups.append((first, [" ".join(rest)], []))
    return groups


def _table_groups(path: Path, pair: Sequence[Column]) -> Iterator[Group]:
    """A label judges the passage if all labels are 0 or 1. Otherwise it is a category."""
    is_named = sample_rows(path, pair, by_position=False)
    is_triples = not is_named and sample_rows(path, [*pair, _NEGATIVE], by_position=True)
    named = _present(path, pair, _NEGATIVES) if is_named else []
    columns = [*pair, _LABEL, *([_NEGATIVE] if is_triples else named)]
    rows = partial(read_rows, [path], columns, by_position=True)
    has_labels = is_named and _present(path, pair, [_LABEL])
    labels = {_spelled(row.values[2]) for row in rows(quiet=True)} - {""} if has_labels else set()
    if (is_category := not labels <= {*_NO, "1", "true", "yes"}) and "0" in labels:
        warn(
            f"{path}: its labels ({listing(sorted(labels))}) are not just 0 and 1, so every row "
            "counts as a positive. If 0 means not relevant, write 1 for all that are."
        )
    for place, (query, answer, label, *rest) in rows():
        cells = (cell if isinstance(cell, list) else [cell] for cell in rest if cell is not None)
        negatives = [_NEGATIVE.convert(text, place) for cell in cells for text in cell]
        is_wrong = not is_category and _spelled(label) in _NO
        yield (query, [], [answer, *negatives]) if is_wrong else (query, [answer], negatives)


def _present(path: Path, pair: Sequence[Column], optional: Sequence[Column]) -> list[Column]:
    rows = sample_rows(path, [*pair, *optional], by_position=False) or []
    return [c for n, c in enumerate(optional, 2) if any(row.values[n] is not None for row in rows)]


def _spelled(label: str | None) -> str:
    return (label or "").lower() if (number := as_number(label)) is None else f"{number:g}"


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
        yield query, positives, negatives
