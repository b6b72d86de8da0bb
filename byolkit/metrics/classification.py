"""Accuracy and F1 for class labels."""

from collections.abc import Sequence

from sklearn.metrics import accuracy_score, f1_score


def classification_metrics(
    predicted: Sequence[str], true: Sequence[str], classes: Sequence[str]
) -> dict[str, float]:
    """`f1` is the last class's if there are two, as in GLUE, and otherwise the classes' mean."""
    scored = [classes[1]] if len(classes) == 2 else None
    f1 = f1_score(true, predicted, labels=scored, average="macro", zero_division=0)
    return {"accuracy": float(accuracy_score(true, predicted)), "f1": float(f1)}
