"""SQuAD's exact match and F1, from 0 to 1. Scripts without spaces count by character."""

import re
import string
from collections import Counter
from collections.abc import Sequence

import regex

from byolkit.tokens.words import split_words

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def answer_metrics(predicted: Sequence[str], true: Sequence[Sequence[str]]) -> dict[str, float]:
    """Each prediction is scored against the best of its true answers. With none, "" is right."""
    exact = 0
    f1 = 0.0
    for prediction, answers in zip(predicted, true, strict=True):
        words = _words(prediction)
        references = [reference for reference in map(_words, answers) if reference] or [[]]
        exact += words in references
        f1 += max(_f1(words, reference) for reference in references)
    return {"exact_match": exact / len(true), "f1": f1 / len(true)}


def _words(answer: str) -> list[str]:
    """Lower-cased, without punctuation and English articles."""
    if regex.search(r"[^\P{L}\p{Latin}]", answer):  # SQuAD's own rule knows only ASCII's marks
        answer = regex.sub(r"\p{P}", "", answer)
    bare = answer.lower().translate(_NO_PUNCTUATION)
    return split_words(re.sub(r"\b(a|an|the)\b", " ", bare))


def _f1(words: list[str], reference: list[str]) -> float:
    if not words or not reference:
        return float(words == reference)
    shared = (Counter(words) & Counter(reference)).total()
    return 2 * shared / (len(words) + len(reference))
