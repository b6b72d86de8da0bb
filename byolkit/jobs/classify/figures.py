"""What the held-out rows say about a classifier, for the console and for a JSON file."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from byolkit.core.console import counted, escaped, format_table, say, warn
from byolkit.embedding.calibration import Calibrated
from byolkit.embedding.classifier import Mask
from byolkit.embedding.labelled import LabelledVectors
from byolkit.embedding.suspects import suspect_labels
from byolkit.jobs.classify.output import RowCounts
from byolkit.jobs.classify.precision import NO_LABELS, OperatingPoint, PrecisionEstimate
from byolkit.readers.labels import CHECK

_USUAL_THRESHOLDS = (0.5, 0.7, 0.9)
_CONFUSIONS_SHOWN = 10
_Z_95 = 1.959964


@dataclass(frozen=True)
class ClassFigures:
    label: str
    labelled_rows: int
    random_rows: int
    precision: float | None  # on the random rows, at the threshold. None without any.
    recall: float | None


@dataclass(frozen=True)
class Confusion:
    label: str
    guess: str
    count: int


@dataclass(frozen=True)
class SuspectRow:
    id: str
    label: str
    guess: str
    score: float


@dataclass(frozen=True)
class Figures:
    """The field names are the keys of `--metrics_file`. What was not measured is None."""

    labelled_rows: int
    trained_rows: int  # of those, the ones that the encoder was fine-tuned on
    random_rows: int  # the rows behind every figure below
    has_check_rows: bool  # otherwise the random rows are all rows of the file
    accuracy: float | None
    accuracy_interval: tuple[float, float] | None
    micro_f1: float | None  # with several labels a row, in place of the accuracy
    asked_precision: float | None
    chosen: OperatingPoint
    highest_bound: float
    coverage_with_more_rows: dict[int, float]  # by the number of random rows
    thresholds: list[OperatingPoint]
    classes: list[ClassFigures]
    confusions: list[Confusion]
    suspects: list[SuspectRow]


def measure(
    labelled: LabelledVectors,
    ids: Sequence[str],
    fitted: Calibrated,
    estimate: PrecisionEstimate,
    threshold: float,
    asked_precision: float | None,
) -> Figures:
    """`fitted.classifier` still has its default threshold, and `threshold` is the chosen one."""
    classifier = fitted.classifier
    scores = fitted.held_out[labelled.is_random]
    truth = labelled.truth[labelled.is_random]
    guesses = classifier.decide(scores)
    if not labelled.multi_label:  # a row that has a class is judged by its guess, however unsure
        guesses = np.where(truth.any(1, keepdims=True), classifier.decide(scores, 0), guesses)
    is_right = (guesses == truth).all(1)
    has_accuracy = len(scores) > 0 and not labelled.multi_label

    confusions = Counter[tuple[str, str]]()
    if not labelled.multi_label:
        mistakes = zip(truth[~is_right], guesses[~is_right], strict=True)
        confusions.update((labelled.cell(label), labelled.cell(guess)) for label, guess in mistakes)
    coverage_with_more = {}
    if asked_precision and len(scores):
        for count in (2 * len(scores), 4 * len(scores)):
            coverage_with_more[count] = estimate.coverage_with(count, asked_precision)
    thresholds = {classifier.threshold, threshold, *_USUAL_THRESHOLDS} - {NO_LABELS}
    # A table without any label would say nothing.
    is_given = classifier.decide(scores, None if threshold == NO_LABELS else threshold)

    return Figures(
        labelled_rows=len(labelled),
        trained_rows=int(labelled.trained_encoder.sum()),
        random_rows=len(scores),
        has_check_rows=CHECK in labelled.purposes,
        accuracy=float(is_right.mean()) if has_accuracy else None,
        accuracy_interval=_wilson_interval(is_right) if has_accuracy else None,
        micro_f1=_micro_f1(guesses, truth) if labelled.multi_label else None,
        asked_precision=asked_precision,
        chosen=estimate.at(threshold),
        highest_bound=estimate.highest_bound(),
        coverage_with_more_rows=coverage_with_more,
        thresholds=[estimate.at(value) for value in sorted(thresholds) if len(scores)],
        classes=_by_class(labelled, is_given, truth),
        confusions=[Confusion(*pair, n) for pair, n in confusions.most_common(_CONFUSIONS_SHOWN)],
        suspects=[
            SuspectRow(ids[suspect.row], suspect.label, suspect.guess, float(suspect.score))
            for suspect in suspect_labels(labelled, fitted)
        ],
    )


def print_figures(figures: Figures) -> None:
    """The details come first, so that the main result is the last thing on the screen."""
    if figures.random_rows:
        _print_classes(figures)
    if figures.suspects:
        say("Suspect labels, the likeliest mistake first:")
    for row in figures.suspects:
        line = f"  {row.id}: labelled {row.label}, but looks like {row.guess} ({row.score:.2f})"
        say(escaped(line))
    if figures.trained_rows:
        say(
            f"The encoder was trained on {figures.trained_rows:,} of the labelled rows, so no "
            "figure and no threshold rests on those."
        )
    if figures.random_rows:
        _print_quality(figures)
    else:
        say(
            "The accuracy is unknown, since no labelled row was drawn at random and held out. "
            "Label explore.py's check rows, or a few random rows of each class."
        )
    if figures.asked_precision:
        _print_promise(figures, figures.asked_precision)


def to_json(figures: Figures | None, counts: RowCounts | None) -> str:
    """`figures` come from fitting a classifier, and `counts` from labelling an input."""
    metrics: dict[str, object] = asdict(figures) if figures else {}
    if counts:
        metrics["input"] = asdict(counts)
    return json.dumps(metrics, indent=2) + "\n"


def _by_class(labelled: LabelledVectors, is_given: Mask, truth: Mask) -> list[ClassFigures]:
    hits = (is_given & truth).sum(0)
    return [
        ClassFigures(
            label=label,
            labelled_rows=int(labelled.truth[:, column].sum()),
            random_rows=int(truth[:, column].sum()),
            precision=_ratio(hits[column], is_given[:, column].sum()),
            recall=_ratio(hits[column], truth[:, column].sum()),
        )
        for column, label in enumerate(labelled.labels)
    ]


def _micro_f1(is_given: Mask, truth: Mask) -> float | None:
    return _ratio(2 * (is_given & truth).sum(), is_given.sum() + truth.sum())


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _wilson_interval(is_right: Mask) -> tuple[float, float]:
    """At 95%. scipy.stats has it too, but takes a second to import."""
    count = len(is_right)
    hits = int(is_right.sum())
    middle = hits + _Z_95**2 / 2
    spread = _Z_95 * (hits * (count - hits) / count + _Z_95**2 / 4) ** 0.5
    return max(0, (middle - spread) / (count + _Z_95**2)), (middle + spread) / (count + _Z_95**2)


def _print_classes(figures: Figures) -> None:
    table = [["class", "rows", "checked", "precision", "recall"]]
    for row in figures.classes:
        counts = f"{row.labelled_rows:,}", f"{row.random_rows:,}"
        table.append([escaped(row.label), *counts, _shown(row.precision), _shown(row.recall)])
    which = "default" if figures.chosen.threshold == NO_LABELS else "chosen"
    say(f"By class, on the {_random_rows(figures)}, at the {which} threshold:")
    say(format_table(table))
    if figures.confusions:
        say("The commonest confusions:")
    for confusion in figures.confusions:
        say(escaped(f"  {confusion.count:,} x {confusion.label} taken for {confusion.guess}"))


def _print_quality(figures: Figures) -> None:
    basis = f"cross-validated on {_random_rows(figures)}"
    if not figures.has_check_rows:
        basis += ", if they are a fair sample"
    if figures.accuracy_interval:
        low, high = figures.accuracy_interval
        say(f"Accuracy {figures.accuracy:.3f} (95% interval {low:.3f} to {high:.3f}), {basis}.")
    else:
        say(f"Micro F1 {_shown(figures.micro_f1)} at the default threshold, {basis}.")
    table = [["threshold", "labelled", "precision", "lower bound"]]
    for point in figures.thresholds:
        shown = _shown(point.precision), _shown(point.lower_bound or None)
        table.append([f"{point.threshold:g}", f"{point.coverage:.0%}", *shown])
    say(format_table(table))


def _print_promise(figures: Figures, precision: float) -> None:
    chosen = figures.chosen
    if not figures.random_rows:
        warn(
            f"a precision of {precision:g} cannot be promised, since nothing was measured. The "
            f"threshold is {chosen.threshold:g}, by the scores alone."
        )
        return
    if chosen.threshold == NO_LABELS:
        warn(
            f"{_random_rows(figures)} cannot show a precision of {precision:g} at any threshold, "
            f"so the classifier gives no label, only guesses. The highest lower bound is "
            f"{figures.highest_bound:.3f}. Label more rows, or lower --precision."
        )
    else:
        say(
            f"The threshold for precision {precision:g} is {chosen.threshold:g}. It labels about "
            f"{chosen.coverage:.0%} of the rows, and the lower bound on their precision is "
            f"{chosen.lower_bound:.3f}."
        )
    noun = "check rows" if figures.has_check_rows else "random rows"
    (fewer, coverage), (more, more_coverage) = figures.coverage_with_more_rows.items()
    say(
        f"With {fewer:,} {noun} it could label about {coverage:.0%} of the rows at that precision, "
        f"and with {more:,} about {more_coverage:.0%}."
    )


def _random_rows(figures: Figures) -> str:
    return counted(figures.random_rows, "check row" if figures.has_check_rows else "row")


def _shown(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
