"""Signatures, footers and quoted replies, which pull unrelated texts' vectors together."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from byolkit.core.console import counted, escaped, say
from byolkit.embedding.passages import (
    BOILERPLATE_TEXTS,
    count_passages,
    passage_key,
    passages_of,
    quote_start,
)
from byolkit.jobs.explore.report import Boilerplate

_LEAST_FRACTION = 0.01  # of the different texts
_LEAST_CHARACTERS = 10  # "Hi," does no harm.
_MOST_LISTED = 30
_HARMFUL_FRACTION = 0.05  # of all characters; the console is silent about less
_SHOWN_CHARACTERS = 60


class RepeatedText(NamedTuple):
    keys: set[int]  # the `passage_key`s of all boilerplate
    passages: list[Boilerplate]  # those that take up the most room, first
    num_with_boilerplate: int  # rows
    num_with_quotes: int
    fraction: float  # of all characters, those that are boilerplate or quoted


def find_boilerplate(texts: Sequence[str], distinct_texts: Sequence[str]) -> RepeatedText:
    """The lines and sentences that many otherwise different texts have in common.

    `distinct_texts` has one text of each set of duplicates, so that a message which is repeated
    whole is no boilerplate. The counts are of all `texts`.
    """
    least = max(BOILERPLATE_TEXTS, _LEAST_FRACTION * len(distinct_texts))
    keys = {key for key, count in count_passages(distinct_texts).items() if count >= least}

    examples: dict[int, str] = {}
    counts = Counter[int]()
    num_with_boilerplate = 0
    num_with_quotes = 0
    characters = 0
    for text in texts:
        found = _boilerplate_in(text, keys)
        counts.update(found.keys())
        for key, passage in found.items():
            examples.setdefault(key, passage)
        num_with_boilerplate += bool(found)
        if (start := quote_start(text)) is not None:
            num_with_quotes += 1
            characters += len(text) - start
            found = _boilerplate_in(text[:start], keys)
        characters += _length(found.values())

    ranked = sorted(counts, key=lambda key: -counts[key] * len(examples[key]))
    return RepeatedText(
        keys=keys,
        passages=[Boilerplate(examples[key], counts[key]) for key in ranked[:_MOST_LISTED]],
        num_with_boilerplate=num_with_boilerplate,
        num_with_quotes=num_with_quotes,
        fraction=characters / max(_length(texts), 1),
    )


def print_boilerplate(repeated: RepeatedText) -> None:
    """Say so if there is enough of it to do harm."""
    if repeated.fraction < _HARMFUL_FRACTION:
        return
    findings = []
    if repeated.passages:
        text, count = repeated.passages[0]
        example = escaped(text[:_SHOWN_CHARACTERS])
        findings.append(
            f"{repeated.num_with_boilerplate:,} rows hold boilerplate, "
            f'and {count:,} the passage that begins "{example}".'
        )
    if repeated.num_with_quotes:
        findings.append(
            f"An earlier message is quoted in {counted(repeated.num_with_quotes, 'row')}."
        )
    say(
        f"{' '.join(findings)} That is {repeated.fraction:.0%} of the text, and it blurs the "
        "clusters and any classifier. docs/exploring.md shows how to strip it."
    )


def _boilerplate_in(text: str, keys: set[int]) -> dict[int, str]:
    passages = passages_of(text) if keys else []
    keyed = {passage_key(passage): passage for passage in passages}
    return {k: p for k, p in keyed.items() if k in keys and len(p) >= _LEAST_CHARACTERS}


def _length(texts: Iterable[str]) -> int:
    return sum(map(len, texts))
