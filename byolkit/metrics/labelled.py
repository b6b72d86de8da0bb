"""How well embeddings keep labelled examples with their class, and whether that has changed."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from byolkit.core.data.randomness import Purpose, uniform
from byolkit.metrics.embeddings import unit_length

LEADING = "eval_map"  # the metric that decides the verdict

_FEW_SHOT_DRAWS = 20
_FOLDS = 5
_VOTERS = 20  # these two are the weighted kNN of Wu et al. 2018
_VOTE_TEMPERATURE = 0.07
_ROWS_AT_ONCE = 512
_TIE = 1e-6  # cosines closer than this differ by rounding alone

_BOOTSTRAP_RESAMPLES = 1000
_SMALLEST_CLEAR_CHANGE = 0.01
_FEWEST_ROWS_TO_JUDGE = 10

Vectors = NDArray[np.float32]  # (examples, size), of length 1
Labels = NDArray[np.int64]  # (examples,), counting from 0 without gaps
ExampleScores = NDArray[np.float32]  # (draws, examples), from 0 to 1; NaN where one is not scored
Verdict = Literal["better", "no clear change", "worse"]


def score_examples(embeddings: ArrayLike, labels: Labels) -> dict[str, ExampleScores]:
    """Each metric's score for each example."""
    vectors = unit_length(np.nan_to_num(embeddings)).astype(np.float32)
    metrics = {}
    for shots in (1, 5):
        # A metric that could score only a few of the classes would say nothing about the others.
        if (np.bincount(labels) > shots).mean() >= 0.5:
            metrics[f"eval_{shots}shot_accuracy"] = _few_shot(vectors, labels, shots)
    metrics[LEADING], metrics["eval_1nn_accuracy"] = _rankings(vectors, labels)
    metrics["eval_knn_accuracy"] = _cross_validated_knn(vectors, labels)
    return {name: values for name, values in metrics.items() if not np.isnan(values).all()}


def scores(metrics: Mapping[str, ExampleScores]) -> dict[str, float]:
    """Each metric's mean over its draws and examples."""
    return {name: float(np.nanmean(values, dtype=np.float64)) for name, values in metrics.items()}


def folds(labels: Labels, count: int = _FOLDS) -> list[NDArray[np.bool_]]:
    """A mask for each fold of a cross-validation. Each class is spread over all folds."""
    numbers = labels.argsort(kind="stable").argsort() % count
    return [numbers == number for number in np.unique(numbers)]


def vote(known: Vectors, labels: Labels, queries: Vectors) -> Labels:
    """Each query's class: its 20 nearest known vectors vote, with weight exp(cosine / 0.07)."""
    voters = min(_VOTERS, len(known))
    classes = []
    for start in range(0, len(queries), _ROWS_AT_ONCE):
        cosines = queries[start : start + _ROWS_AT_ONCE] @ known.T
        nearest = np.argpartition(cosines, -voters)[:, -voters:]
        weights = np.exp(np.take_along_axis(cosines, nearest, 1) / _VOTE_TEMPERATURE)
        votes = np.zeros((len(cosines), labels.max() + 1))
        np.add.at(votes, (np.arange(len(cosines))[:, None], labels[nearest]), weights)
        classes.append(votes.argmax(1))
    return np.concatenate(classes)


def _cross_validated_knn(vectors: Vectors, labels: Labels) -> ExampleScores:
    is_right = np.zeros((1, len(labels)), np.float32)
    for held_out in folds(labels):
        predicted = vote(vectors[~held_out], labels[~held_out], vectors[held_out])
        is_right[0, held_out] = predicted == labels[held_out]
    return is_right


def _few_shot(vectors: Vectors, labels: Labels, shots: int) -> ExampleScores:
    """Nearest class mean. A class with no more examples than `shots` competes, but has no query."""
    is_right = np.full((_FEW_SHOT_DRAWS, len(labels)), np.nan, np.float32)
    rows = np.arange(len(labels))
    for draw in range(_FEW_SHOT_DRAWS):
        order = np.lexsort((uniform(Purpose.SHOTS, shots, draw, rows), labels))
        place_in_class = rows - np.searchsorted(labels[order], labels[order])
        support = order[place_in_class < shots]
        queries = order[place_in_class >= shots]
        sums = np.zeros((labels.max() + 1, vectors.shape[1]))
        np.add.at(sums, labels[support], vectors[support])
        means = unit_length(sums).astype(np.float32)
        for start in range(0, len(queries), _ROWS_AT_ONCE):
            some = queries[start : start + _ROWS_AT_ONCE]
            is_right[draw, some] = (vectors[some] @ means.T).argmax(1) == labels[some]
    return is_right


def _rankings(vectors: Vectors, labels: Labels) -> tuple[ExampleScores, ExampleScores]:
    """Each example's average precision, and whether its nearest neighbour is of its class.

    Tied examples have one rank, so a collapsed encoder gains nothing from a file sorted by label.
    """
    precisions = np.full((1, len(labels)), np.nan, np.float32)
    nearest_is_right = precisions.copy()
    for start in range(0, len(labels), _ROWS_AT_ONCE):
        for row, cosines in enumerate(vectors[start : start + _ROWS_AT_ONCE] @ vectors.T, start):
            cosines[row] = -np.inf  # the example itself, which then sorts first and is dropped
            others = np.sort(cosines)[1:]
            relevant = np.sort(cosines[labels == labels[row]])[1:]
            is_nearest = cosines >= others[-1] - _TIE
            nearest_is_right[0, row] = (labels[is_nearest] == labels[row]).mean()
            if len(relevant):
                hits = len(relevant) - relevant.searchsorted(relevant - _TIE)
                ranks = len(others) - others.searchsorted(relevant - _TIE)
                precisions[0, row] = (hits / ranks).mean()
    return precisions, nearest_is_right


class Change(NamedTuple):
    """One metric before and after training, and the 95% interval of after - before."""

    before: float
    after: float
    low: float
    high: float

    @property
    def direction(self) -> int:
        """1 for a clear rise, -1 for a clear fall, else 0."""
        if abs(self.after - self.before) < _SMALLEST_CLEAR_CHANGE:
            return 0
        if self.low > 0:
            return 1
        return -1 if self.high < 0 else 0


def changes(
    before: Mapping[str, ExampleScores], after: Mapping[str, ExampleScores]
) -> dict[str, Change]:
    """A paired bootstrap: examples and draws are resampled, the same ones for both encoders."""
    means_before = scores(before)
    means_after = scores(after)
    found = {}
    for name in after:
        if name not in before:
            continue
        gains = np.nan_to_num(after[name] - before[name])
        draw_counts = _resampled(gains.shape[0], axis=0)
        example_counts = _resampled(gains.shape[1], axis=1)
        total = ((example_counts @ gains.T) * draw_counts).sum(1)
        scored = ((example_counts @ ~np.isnan(after[name]).T) * draw_counts).sum(1)
        low, high = np.quantile(total[scored > 0] / scored[scored > 0], [0.025, 0.975]).tolist()
        found[name] = Change(means_before[name], means_after[name], low, high)
    return found


@lru_cache(maxsize=3)
def _resampled(size: int, axis: int) -> NDArray[np.float32]:
    """(resamples, size): how often each of `size` things comes up in as many draws."""
    counts = np.empty((_BOOTSTRAP_RESAMPLES, size), np.float32)
    for resample in range(_BOOTSTRAP_RESAMPLES):
        draws = size * uniform(Purpose.BOOTSTRAP, resample, axis, np.arange(size))
        counts[resample] = np.bincount(draws.astype(np.int64), minlength=size)
    return counts


def judge(found: Mapping[str, Change], rows: int, leading: str = LEADING) -> tuple[Verdict, str]:
    """The verdict on the changes that were measured on so many rows, and a sentence with it."""
    moved = f"{leading} went from {found[leading].before:.3f} to {found[leading].after:.3f}"
    if rows < _FEWEST_ROWS_TO_JUDGE:
        return "no clear change", f"No clear change: {moved}, but {rows} rows are too few to tell."
    rose = [name for name, change in found.items() if change.direction == 1]
    fell = [name for name, change in found.items() if change.direction == -1]
    verdict: Verdict
    if leading in fell or (fell and not rose):
        verdict = "worse"
        opening = "The encoder is worse on these rows"
    elif leading in rose:
        verdict = "better"
        opening = "The encoder is better on these rows"
    else:
        verdict = "no clear change"
        opening = "There is no clear change on these rows"

    remarks = [moved]
    if rose and verdict != "better":
        remarks.append(f"{', '.join(rose)} clearly rose")
    if others := [name for name in fell if name != leading]:
        remarks.append(f"{', '.join(others)} clearly fell")
    return verdict, f"{opening}: {'; '.join(remarks)}."
