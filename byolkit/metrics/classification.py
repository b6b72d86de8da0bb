"""Accuracy and F1 for class labels."""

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
