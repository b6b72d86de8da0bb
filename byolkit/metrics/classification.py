"""Accuracy and F1 for class labels, and CoNLL's entity scores for tags."""

import itertools
from collections import Counter
from collections.abc import Sequence


def classification_metrics(
    predicted: Sequence[str], true: Sequence[str], classes: Sequence[str]
) -> dict[str, float]:
    """`f1` is the last class's if there are two, as in GLUE, and otherwise the classes' mean."""
    right = Counter(label for label, guess in zip(true, predicted, strict=True) if label == guess)
    totals = Counter(true) + Counter(predicted)
    scored = classes[1:] if len(classes) == 2 else [name for name in classes if totals[name]]
    scores = [2 * right[name] / max(totals[name], 1) for name in scored]
    return {"accuracy": right.total() / len(true), "f1": sum(scores) / len(scores)}


def entity_metrics(
    predicted: Sequence[Sequence[str]], true: Sequence[Sequence[str]]
) -> dict[str, float]:
    """As conlleval: an entity counts only with its exact span and type. Accuracy is by word."""
    found, wanted = (
        {(sentence, *entity) for sentence, tags in enumerate(side) for entity in entities(tags)}
        for side in (predicted, true)
    )
    right = len(found & wanted)
    words = list(zip(itertools.chain(*predicted), itertools.chain(*true), strict=True))
    return {
        "f1": 2 * right / max(len(found) + len(wanted), 1),
        "precision": right / max(len(found), 1),
        "recall": right / max(len(wanted), 1),
        "accuracy": sum(guess == tag for guess, tag in words) / len(words),
    }


def entities(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Start, stop and type, from IOB1, BIO, BIOES or BILOU. A bare tag is one word's."""
    spans: list[tuple[int, int, str]] = []
    open_type = None
    for position, tag in enumerate(tags):
        prefix, kind = (tag[0], tag[2:]) if tag[1:2] == "-" and tag[0] in "BIESLU" else ("S", tag)
        if tag != "O":
            continues = prefix in "IEL" and kind == open_type
            spans.append((spans.pop()[0] if continues else position, position + 1, kind))
        open_type = kind if prefix in "BI" else None
    return spans
