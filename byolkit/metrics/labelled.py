"""How well embeddings keep labelled rows with their class, and whether that has changed."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from byolkit.core.data.randomness import Purpose, uniform
from byolkit.metrics.embeddings import unit_length

LEADING = "eval_map"

_DRAWS = 20
_VOTERS, _VOTE_TEMPERATURE, _FOLDS = 20, 0.07, 5
_ROWS_AT_ONCE = 512
_TIE = 1e-6  # cosines closer than this differ by rounding alone

_RESAMPLES = 1000
_SMALLEST_CLEAR_CHANGE = 0.01
_FEWEST_ROWS_TO_JUDGE = 10

Labels = NDArray[np.int64]
ExampleScores = NDArray[np.float32]  # (draws, rows), from 0 to 1; NaN where a row is not asked


def score_examples(embeddings: ArrayLike, labels: Labels) -> dict[str, ExampleScores]:
    """Each score's mark for each row. `labels` count from 0, without gaps."""
    vectors = unit_length(np.nan_to_num(embeddings)).astype(np.float32)
    # A score that could ask only a few of the classes would say nothing about the others.
    enough = [shots for shots in (1, 5) if (np.bincount(labels) > shots).mean() >= 0.5]
    marks = {f"eval_{shots}shot_accuracy": _few_shot(vectors, labels, shots) for shots in enough}
    marks[LEADING], marks["eval_1nn_accuracy"] = _rankings(vectors, labels)
    voted = np.zeros((1, len(labels)), np.float32)
    for asked in folds(labels):
        voted[0, asked] = vote(vectors[~asked], labels[~asked], vectors[asked]) == labels[asked]
    marks["eval_knn_accuracy"] = voted
    return {name: rows for name, rows in marks.items() if not np.isnan(rows).all()}


def scores(marks: Mapping[str, ExampleScores]) -> dict[str, float]:
    return {name: float(np.nanmean(rows, dtype=np.float64)) for name, rows in marks.items()}


def folds(labels: Labels) -> list[NDArray[np.bool_]]:
    """Five parts, with each class spread over all."""
    parts = labels.argsort(kind="stable").argsort() % _FOLDS
    return [parts == part for part in np.unique(parts)]


def vote(known: NDArray[np.float32], labels: Labels, queries: NDArray[np.float32]) -> Labels:
    """The 20 nearest unit vectors vote, with weight exp(cosine / 0.07) (Wu et al. 2018)."""
    voters, classes = min(_VOTERS, len(known)), []
    for start in range(0, len(queries), _ROWS_AT_ONCE):
        cosines = queries[start : start + _ROWS_AT_ONCE] @ known.T
        nearest = np.argpartition(cosines, -voters)[:, -voters:]
        weights = np.exp(np.take_along_axis(cosines, nearest, 1) / _VOTE_TEMPERATURE)
        votes = np.zeros((len(cosines), labels.max() + 1))
        np.add.at(votes, (np.arange(len(cosines))[:, None], labels[nearest]), weights)
        classes.append(votes.argmax(1))
    return np.concatenate(classes)


def _few_shot(vectors: NDArray[np.float32], labels: Labels, shots: int) -> ExampleScores:
    """Nearest class mean. A class that has no more rows than `shots` is a rival, but not asked."""
    marks = np.full((_DRAWS, len(labels)), np.nan, np.float32)
    rows = np.arange(len(labels))
    for draw in range(_DRAWS):
        order = np.lexsort((uniform(Purpose.SHOTS, shots, draw, rows), labels))
        is_shot = rows - np.searchsorted(labels[order], labels[order]) < shots
        given, asked = order[is_shot], order[~is_shot]
        sums = np.zeros((labels.max() + 1, vectors.shape[1]))
        np.add.at(sums, labels[given], vectors[given])
        means = unit_length(sums).astype(np.float32)
        for start in range(0, len(asked), _ROWS_AT_ONCE):
            some = asked[start : start + _ROWS_AT_ONCE]
            marks[draw, some] = (vectors[some] @ means.T).argmax(1) == labels[some]
    return marks


def _rankings(vectors: NDArray[np.float32], labels: Labels) -> tuple[ExampleScores, ExampleScores]:
    """Each row's average precision, and whether its nearest is of its class.

    Tied rows share their place, so a collapsed encoder gains nothing from a file sorted by label.
    """
    precisions, nearest = np.full((2, 1, len(labels)), np.nan, np.float32)
    for start in range(0, len(labels), _ROWS_AT_ONCE):
        for row, cosines in enumerate(vectors[start : start + _ROWS_AT_ONCE] @ vectors.T, start):
            cosines[row] = -np.inf
            everyone, own = np.sort(cosines)[1:], np.sort(cosines[labels == labels[row]])[1:]
            nearest[0, row] = (labels[cosines >= everyone[-1] - _TIE] == labels[row]).mean()
            if len(own):
                found, passed = (len(r) - r.searchsorted(own - _TIE) for r in (own, everyone))
                precisions[0, row] = (found / passed).mean()
    return precisions, nearest


class Change(NamedTuple):
    before: float
    after: float
    low: float  # of the 95% interval of after - before
    high: float

    @property
    def direction(self) -> int:
        """1 for a clear rise, -1 for a clear fall, else 0."""
        is_large = abs(self.after - self.before) >= _SMALLEST_CLEAR_CHANGE
        return is_large * ((self.low > 0) - (self.high < 0))


def changes(
    before: Mapping[str, ExampleScores], after: Mapping[str, ExampleScores]
) -> dict[str, Change]:
    """A paired bootstrap: rows and draws are resampled, the same ones for both encoders."""
    found, old, new = {}, scores(before), scores(after)
    for name in filter(before.__contains__, after):
        gains, is_asked = np.nan_to_num(after[name] - before[name]), ~np.isnan(after[name])
        draws, rows = (_resampled(size, axis) for axis, size in enumerate(gains.shape))
        total, asked = (((rows @ part.T) * draws).sum(1) for part in (gains, is_asked))
        ends = np.quantile(total[asked > 0] / asked[asked > 0], [0.025, 0.975])
        found[name] = Change(old[name], new[name], *ends.tolist())
    return found


@lru_cache(maxsize=3)
def _resampled(size: int, axis: int) -> NDArray[np.float32]:
    """(resamples, size): how often each of `size` things comes up in as many draws."""
    lots = (uniform(Purpose.BOOTSTRAP, n, axis, np.arange(size)) for n in range(_RESAMPLES))
    counts = (np.bincount((own * size).astype(np.int64), minlength=size) for own in lots)
    return np.fromiter(counts, np.dtype((np.float32, size)))


def judge(found: Mapping[str, Change], rows: int) -> tuple[str, str]:
    """ "better", "no clear change" or "worse", and the sentence that says so."""
    leading = found[LEADING]
    moved = f"{LEADING} went from {leading.before:.3f} to {leading.after:.3f}"
    if rows < _FEWEST_ROWS_TO_JUDGE:
        return "no clear change", f"No clear change: {moved}, but {rows} rows are too few to tell."
    rose, fell = ([name for name in found if found[name].direction == way] for way in (1, -1))
    if LEADING in fell or (fell and not rose):
        verdict, opening = "worse", "The encoder is worse on these rows"
    elif LEADING in rose:
        verdict, opening = "better", "The encoder is better on these rows"
    else:
        verdict, opening = "no clear change", "There is no clear change on these rows"
    remarks = [moved]
    for names, verb in ((rose * (verdict != "better"), "rose"), (fell, "fell")):
        if others := [name for name in names if name != LEADING]:
            remarks.append(f"{' and '.join(others)} clearly {verb}")
    return verdict, f"{opening}: {'; '.join(remarks)}."
