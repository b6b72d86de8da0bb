"""The threshold at which a precision is kept, from the held-out guesses on randomly drawn rows.

The precision that a few check rows show is as often too high as too low, so the threshold follows
a lower confidence bound. An exact binomial bound needs about 60 right guesses in a row to show
0.95. A calibration curve shows more, since the mistakes among the low scores say how quickly
mistakes thin out among the high ones.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, expit, logit

from byolkit.embedding.classifier import Classifier, Mask
from byolkit.neighbors.search import Floats, Rows

Reals = NDArray[np.float64]

NO_LABELS = 1.01  # a threshold that no score reaches

# The promise is 9 runs of 10. Three margins make room for what the curve leaves out: that the
# folds' classifiers differ from the final one, that the same rows set the temperature, and that any
# set of new rows differs a little from the corpus.
_CONFIDENCE = 0.92
_WEIGHT_OF_A_ROW = 0.7  # in the likelihood
_EXTRA_MISTAKES = 25  # divided by the number of guesses: a quarter more, with 100 of them
_LEAST_EXTRA_MISTAKES = 0.1
# The binomial bound is tried at every threshold, so it gets more opportunities to be lucky.
_BINOMIAL_CONFIDENCE = 0.975
_MAX_CURVE_GUESSES = 1000  # with more, the curve's shape would be a larger error than chance is
_LEAST_GUESSES = 10  # above a threshold, for any bound

# The curve is P(right) = (1 - floor) * sigmoid(intercept + slope * x), where x is the logit of the
# score less its mean. The prior is wide around the values that seven sets of texts had.
_INTERCEPTS = np.linspace(-3, 9, 61)
_INTERCEPT_PRIOR = (2.0, 2.0)  # a mean and a standard deviation
_SLOPES = np.linspace(0, 1.8, 25)
_SLOPE_PRIOR = (0.85, 0.2)  # perfectly calibrated scores would have 1
# The floor is the rate of mistakes that no score foretells, such as those of noisy labels.
_FLOOR_PRIOR = {0.002: 0.69, 0.01: 0.27, 0.025: 0.01, 0.05: 0.01, 0.1: 0.02}
_SCORE_RANGE = (1e-3, 1 - 1e-6)  # keeps the logit finite
_NEGLIGIBLE = 1e-4  # of the likeliest curve's posterior


class Guesses(NamedTuple):
    """The labels that a classifier gives at its lowest threshold, the highest score first."""

    scores: Floats
    is_right: Mask
    rows: Rows


@dataclass(frozen=True)
class OperatingPoint:
    threshold: float
    coverage: float  # the fraction of the rows that get a label
    precision: float | None  # as observed; None without a label
    lower_bound: float


class PrecisionEstimate:
    """What the randomly drawn rows say about the precision at each threshold."""

    def __init__(self, classifier: Classifier, scores: Floats, truth: Mask) -> None:
        """`scores` are held out, and `truth` says which labels are right. Both (rows, labels)."""
        self.num_rows = len(scores)
        self._lowest = classifier.threshold
        self._guesses = _guesses(classifier, scores, truth)
        # Entry i of these arrays is for the threshold that admits the first i + 1 guesses.
        counts = np.arange(1, len(self._guesses.scores) + 1)
        self._observed = self._guesses.is_right.cumsum() / counts
        # With several labels a row, mistakes follow no such curve.
        self._uses_curve = not classifier.multi_label and len(counts) <= _MAX_CURVE_GUESSES
        self._bounds = self._lower_bounds(1)

    def at(self, threshold: float) -> OperatingPoint:
        count = int((self._guesses.scores >= threshold).sum())
        if not count:
            return OperatingPoint(threshold, 0.0, None, 0.0)
        coverage = len(np.unique(self._guesses.rows[:count])) / self.num_rows
        precision, bound = float(self._observed[count - 1]), float(self._bounds[count - 1])
        return OperatingPoint(threshold, coverage, precision, bound)

    def threshold_for(self, precision: float) -> float:
        """The lowest threshold whose lower bound reaches `precision`, or else NO_LABELS.

        Without any random row, each label's own score must promise half the mistakes allowed.
        """
        if not self.num_rows:
            return max(round(1 - (1 - precision) / 2, 6), self._lowest)
        return self._lowest_threshold(self._bounds, precision)

    def highest_bound(self) -> float:
        """The highest precision that these rows can show."""
        return float(self._bounds.max(initial=0))

    def coverage_with(self, num_rows: int, precision: float) -> float:
        """The coverage to expect at this precision, if there were so many such rows."""
        bounds = self._lower_bounds(num_rows / self.num_rows)
        return self.at(self._lowest_threshold(bounds, precision)).coverage

    def _lowest_threshold(self, bounds: Reals, precision: float) -> float:
        scores = self._guesses.scores
        ends_a_tie = np.append(scores[1:] < scores[:-1], True)[: len(scores)]
        passing = np.flatnonzero((bounds >= precision) & ends_a_tie)
        if not len(passing):
            return NO_LABELS
        if passing[-1] == len(scores) - 1:
            return self._lowest
        return _round_number_between(float(scores[passing[-1] + 1]), float(scores[passing[-1]]))

    def _lower_bounds(self, multiple: float) -> Reals:
        """For each threshold, from `multiple` times as many rows as there are."""
        counts = multiple * np.arange(1, len(self._observed) + 1)
        if self._uses_curve and len(counts) >= _LEAST_GUESSES:
            bounds = _curve_bounds(self._guesses, multiple)
        else:
            hits = counts * self._observed  # Clopper and Pearson's bound
            bounds = betaincinv(hits.clip(1e-9), counts - hits + 1, 1 - _BINOMIAL_CONFIDENCE)
        # Whatever the curve says, the rows themselves must agree.
        return np.where(counts >= _LEAST_GUESSES, np.minimum(bounds, self._observed), 0)


def _round_number_between(low: float, high: float) -> float:
    """`high`, rounded down to as few decimals as keep it above `low`."""
    for decimals in range(3, 8):
        rounded = math.floor(high * 10**decimals) / 10**decimals
        if low < np.float32(rounded) <= high:
            return rounded
    return high


def _guesses(classifier: Classifier, scores: Floats, truth: Mask) -> Guesses:
    rows, columns = np.nonzero(classifier.decide(scores))
    order = np.argsort(-scores[rows, columns], kind="stable")
    rows, columns = rows[order], columns[order]
    return Guesses(scores[rows, columns], truth[rows, columns], rows)


def _curve_bounds(guesses: Guesses, multiple: float) -> Reals:
    """A Bayesian logistic regression of right or wrong on the score, with its posterior on a grid.

    Each curve gives a precision for every threshold. The bound is a low quantile of those.
    """
    logits = logit(guesses.scores.astype(float).clip(*_SCORE_RANGE))
    floors, intercepts, slopes = (
        axis.reshape(-1, 1)
        for axis in np.meshgrid(list(_FLOOR_PRIOR), _INTERCEPTS, _SLOPES, indexing="ij")
    )
    curves = (1 - floors) * expit(
        intercepts + slopes * (logits - logits.mean())
    )  # (curves, guesses)
    log_prior = (
        np.log(list(_FLOOR_PRIOR.values())).repeat(len(curves) // len(_FLOOR_PRIOR))
        + _log_normal(intercepts[:, 0], *_INTERCEPT_PRIOR)
        + _log_normal(slopes[:, 0], *_SLOPE_PRIOR)
    )

    def posterior(hits: Reals, misses: Reals) -> Reals:
        log_likelihood = np.log(curves) @ hits + np.log1p(-curves) @ misses
        log_posterior = log_prior + _WEIGHT_OF_A_ROW * log_likelihood
        weights = np.exp(log_posterior - log_posterior.max())
        return weights / weights.sum()

    hits = guesses.is_right.astype(float)
    weights = posterior(hits, 1 - hits)
    if multiple > 1:  # further rows are expected to follow the mean curve
        hits = hits + (multiple - 1) * (weights @ curves)
        weights = posterior(hits, multiple - hits)

    is_likely = weights > _NEGLIGIBLE * weights.max()
    precisions = curves[is_likely].cumsum(1) / np.arange(1, len(logits) + 1)
    quantiles = np.quantile(
        precisions, 1 - _CONFIDENCE, axis=0, weights=weights[is_likely], method="inverted_cdf"
    )
    extra = max(_EXTRA_MISTAKES / (multiple * len(logits)), _LEAST_EXTRA_MISTAKES)
    return (1 - (1 + extra) * (1 - quantiles)).clip(0)


def _log_normal(values: Reals, mean: float, std: float) -> Reals:
    return -(((values - mean) / std) ** 2) / 2
