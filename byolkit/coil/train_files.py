"""Training files that hold their own texts: FAQs, triples, Tevatron's and COIL's JSON Lines."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from byolkit.base.console import listing, warn
from byolkit.base.errors import UserError
from byolkit.base.paths import data_suffix
from byolkit.data import python_reference
from byolkit.readers.columns import Column
from byolkit.readers.json_values import read_json_values
from byolkit.readers.labels import class_name
from byolkit.readers.tables import JSON_SUFFIXES, read_rows, sample_rows
from byolkit.retrieval.texts import ANSWER, QUESTION, with_title

_NEGATIVE = Column(("negative", "neg", "hard_negative"))
_NEGATIVES = [Column(("negatives", "hard_negatives"), kind="any")]
_NEGATIVES += [Column((f"negative_{n}", f"neg_{n}", f"hard_negative_{n}")) for n in range(101)]
_LABEL = Column(("label", "relevant", "relevance"))
_RELEVANT = {"1": True, "true": True, "yes": True}
_RELEVANT |= {"0": False, "-1": False, "false": False, "no": False}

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
    named: list[Column] = []
    if sample_rows(path, pair, by_position=False):
        optional = [replace(c, required=False) for c in (_LABEL, _NEGATIVE, *_NEGATIVES)]
        first = sample_rows(path, [*pair, *optional], by_position=False) or []
        cells = zip(*(row.values[2:] for row in first), strict=True)
        named = [
            c for c, own in zip(optional, cells, strict=True) if any(v is not None for v in own)
        ]
    elif sample_rows(path, [*pair, _NEGATIVE], by_position=True):
        named = [_NEGATIVE]
    has_label = bool(named) and named[0].usual == _LABEL.usual
    is_judged = has_label and _labels_judge(path, pair)
    for place, (query, answer, *rest) in read_rows([path], [*pair, *named], by_position=True):
        label = rest.pop(0) if has_label else ""
        cells_of = (cell if isinstance(cell, list) else [cell] for cell in rest)
        negatives = [_NEGATIVE.convert(text, place) for cell in cells_of for text in cell]
        if is_judged and not _RELEVANT.get(class_name(label or "").lower(), True):
            yield query, [], [answer, *negatives]
        else:
            yield query, [answer], negatives


def _labels_judge(path: Path, pair: Sequence[Column]) -> bool:
    """Whether the label says if a passage answers its query. It may be a category instead."""
    rows = read_rows([path], [*pair, replace(_LABEL, required=False)], quiet=True)
    labels = {class_name(row.values[2] or "").lower() for row in rows} - {""}
    if "0" in labels and not labels <= _RELEVANT.keys():
        warn(
            f"{path}: its labels ({listing(sorted(labels))}) are not just 0 and 1, so every row "
            "counts as a positive. If 0 means not relevant, write 1 for all that are."
        )
    return labels <= _RELEVANT.keys()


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
