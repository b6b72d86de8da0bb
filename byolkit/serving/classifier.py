"""A linear classifier on unit vectors, fitted on a few labelled rows."""

import csv
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from byolkit.base.atomic import whole_file
from byolkit.base.console import escaped, format_table, listing, say
from byolkit.base.errors import UserError
from byolkit.metrics.embeddings import unit_length
from byolkit.metrics.labelled import Labels, folds
from byolkit.readers.columns import as_number
from byolkit.readers.inputs import Input
from byolkit.readers.labels import warn_of_lookalikes

Floats = NDArray[np.floating[Any]]
Fit = Callable[[Floats, Labels], tuple[Floats, Floats]]  # weights and biases, for classes from 0

_FORMAT_VERSION = 1
_SHARPNESS = (5, 10, 20, 40, 80)  # what class means' cosines may be multiplied by; 20 if untried


@dataclass
class Classifier:
    labels: list[str]
    weight: Floats  # (labels, size)
    bias: Floats
    encoder: str  # the fingerprint of the one whose vectors it takes

    @classmethod
    def fit(cls, vectors: Sequence[Floats], labels: Sequence[str], encoder: str) -> "Classifier":
        """The nearest class mean, unless a logistic regression beats it."""
        names, classes = np.unique(np.array(labels, object), return_inverse=True)
        if len(names) < 2:
            raise UserError(
                f"--labels_file has {len(labels):,} usable rows in {len(names)} classes "
                f"({listing(names.tolist())}). Give two classes at least, or check --label_column."
            )
        warn_of_lookalikes(names)
        points = unit_length(vectors).astype(np.float32)
        is_asked = np.bincount(classes)[classes] > 1  # a class's only row cannot be held out
        fit: Fit = partial(_class_means, 20)
        method, guesses = "the nearest class mean", classes
        if is_asked.any():
            cosines = _held_out_logits(partial(_class_means, 1), points, classes)
            chances = (_softmax(s * cosines)[is_asked, classes[is_asked]] for s in _SHARPNESS)
            sharpness = _SHARPNESS[int(np.argmax([np.log(c + 1e-9).mean() for c in chances]))]
            fit, guesses = partial(_class_means, sharpness), cosines.argmax(1)
            rivals = [partial(_logistic, freedom) for freedom in (10, 100)]
            tried = [(r, _held_out_logits(r, points, classes).argmax(1)) for r in rivals]
            rival, theirs = max(tried, key=lambda trial: (trial[1] == classes).sum())
            gains = (theirs == classes).astype(int) - (guesses == classes)
            # A small lead may be luck. With many rows and classes, the regression is seldom worse.
            is_large = len(names) >= 10 and len(classes) >= max(300, 3 * len(names))
            if gains.sum() > (0 if is_large else 1.5 * np.sqrt(abs(gains).sum())):
                fit, method, guesses = rival, "logistic regression", theirs
        say(f"Fitted {method} on {len(labels):,} rows in {len(names):,} classes.")
        say(_report(names[classes], names[guesses], is_asked))
        return cls(names.tolist(), *fit(points, classes), encoder)

    @classmethod
    def load(cls, path: Path, encoder: str) -> "Classifier":
        try:
            with safe_open(path, "numpy") as file:
                about, arrays = file.metadata(), list(map(file.get_tensor, ("weight", "bias")))
            is_newer, labels = (
                int(about["format_version"]) > _FORMAT_VERSION,
                json.loads(about["labels"]),
            )
        except (OSError, SafetensorError, KeyError, TypeError, ValueError):
            raise UserError(
                f"--classifier: {path} is not one that --save_classifier wrote, or is damaged. "
                "Give --labels_file to fit it again."
            ) from None
        if is_newer:
            raise UserError(f"--classifier: {path} has a newer format version. Upgrade byolkit.")
        if about["encoder"] != encoder:
            raise UserError(
                f"--classifier: {path} was fitted on another model's vectors, or with another "
                "--prompt or picture setting. Give those, or fit it again with --labels_file."
            )
        return cls(labels, arrays[0], arrays[1], encoder)

    def save(self, path: Path) -> None:
        arrays = {"weight": self.weight, "bias": self.bias}
        about = {"format_version": str(_FORMAT_VERSION), "labels": json.dumps(self.labels)}
        arrays = {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}
        with whole_file(path) as staging:
            staging.write_bytes(save(arrays, about | {"encoder": self.encoder}))

    def scores(self, vectors: Any) -> Floats:
        """(rows, labels), which add up to 1 for each row."""
        return _softmax(unit_length(vectors).astype(np.float32) @ self.weight.T + self.bias)


def write_labels(path: Path, rows: Iterable[tuple[Input, str, float | None]]) -> None:
    """A CSV of id, label and score. A row without a score could not be used."""
    counts = Counter[str]()
    with (
        whole_file(path) as staging,
        staging.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(["id", "label", "score"])
        for item, label, score in rows:
            name = item.name if item.id is None else item.id
            writer.writerow(
                [_as_text(name), _as_text(label), "" if score is None else f"{score:.6f}"]
            )
            counts[
                "labelled" if label else "unusable" if score is None else "below --threshold"
            ] += 1
        if counts.total() == counts["unusable"]:
            raise UserError("--input holds nothing that can be classified. Check the path.")
    parts = ", ".join(f"{count:,} {what}" for what, count in counts.items())
    say(f"Wrote {counts.total():,} rows ({parts}) to {path}")


def _as_text(cell: str) -> str:
    """A spreadsheet would run `=1+1`. A leading apostrophe stops that."""
    is_formula = cell.lstrip().startswith(tuple("=+-@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula and as_number(cell) is None else cell


def _class_means(sharpness: float, points: Floats, classes: Labels) -> tuple[Floats, Floats]:
    sums = np.zeros((classes.max() + 1, points.shape[1]))
    np.add.at(sums, classes, points)
    return sharpness * unit_length(sums).astype(np.float32), np.zeros(len(sums), np.float32)


def _logistic(freedom: float, points: Floats, classes: Labels) -> tuple[Floats, Floats]:
    from sklearn.linear_model import LogisticRegression

    centre = points.mean(0)
    spread = np.sqrt(((points - centre) ** 2).sum(1).mean()) or 1  # raw encoders have little
    model = LogisticRegression(C=freedom, max_iter=1000).fit((points - centre) / spread, classes)
    weight, bias = model.coef_ / spread, model.intercept_
    if len(weight) == 1:  # two classes get one score
        weight, bias = np.vstack([-weight, weight]) / 2, np.append(-bias, bias) / 2
    return weight, bias - weight @ centre


def _held_out_logits(fit: Fit, points: Floats, classes: Labels) -> Floats:
    logits = np.full((len(classes), classes.max() + 1), -1e4, np.float32)
    is_alone = np.bincount(classes)[classes] == 1
    for asked in (fold & ~is_alone for fold in folds(classes)):
        weight, bias = fit(points[~asked], classes[~asked])
        logits[asked] = points[asked] @ weight.T + bias
    return logits


def _softmax(logits: Floats) -> Floats:
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)


def _report(true: NDArray[Any], guessed: NDArray[Any], is_asked: NDArray[np.bool_]) -> str:
    if not is_asked.any():
        return f"With one row for each class ({listing(sorted(true))}), its accuracy is unknown."
    pairs = Counter(zip(true[is_asked], guessed[is_asked], strict=True))
    rows = [["class", "rows", "cross-validated accuracy"]]
    for name, count in sorted(Counter(true).items()):
        rows.append(
            [escaped(name), f"{count:,}", f"{pairs[name, name] / count:.3f}" if count > 1 else "-"]
        )
    rows.append(["all", f"{len(true):,}", f"{(true == guessed)[is_asked].mean():.3f}"])
    mistakes = [(pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]][:10]
    lines = [escaped(f"  {count:,} x {own} taken for {other}") for (own, other), count in mistakes]
    return "\n".join(
        [format_table(rows), "The commonest confusions:" + " none" * (not lines), *lines]
    )
