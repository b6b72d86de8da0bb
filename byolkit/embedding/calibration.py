"""Fit a classifier whose scores are probabilities, by cross-validation on the labelled rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from byolkit.embedding.classifier import (
    BLOCK_ROWS,
    MULTI_LABEL_SIGMOID,
    UNRELATED_WEIGHT,
    Classifier,
    Mask,
)
from byolkit.embedding.labelled import CLASS_NAME, LabelledVectors
from byolkit.metrics.labelled import folds
from byolkit.neighbors.search import Floats, sample

Learner = Callable[[Mask], Classifier]  # fits on those of the labelled rows that the mask keeps

_FOLDS = 10
_MAX_CALIBRATION_ROWS = 4000  # plenty for two numbers
_LABEL_NOISE = 0.005  # keeps one mislabelled row from dominating a likelihood
# The penalty on the squared logarithm of a change in the inverse temperature. Raising it takes
# more evidence than lowering it, because a few rows are easily all right by luck.
_PENALTY_FOR_RAISING = 12.0
_PENALTY_FOR_LOWERING = 3.0
_SIGMOID_PRIOR_STD = np.array([4.0, 1.5])  # about the spread of these values between sets
_STAND_INS = 5  # rows with usual values, which matter only where the user's rows are few

_USUAL_SIMILARITY = 1 / 4  # of a new row, from the unrelated inputs (0) to a class's mean (1)
_EDGE_POSITION = 1 / 3  # from the unrelated inputs (0) to the median held-out row (1)
_LOST_IN_DOMAIN = 0.025  # at most this fraction of the held-out rows lies beyond the edge
_ENOUGH_ROWS = 20  # to tell how similar to the classes a usual row is
_LOW_END = 2.7  # A normal 2.5% quantile lies so many times (q95 - q75) below q75.
_EDGE_WIDTH = 1 / 24  # of its distance to the median row. A wide edge blurs the ranking by margin.


class Calibrated(NamedTuple):
    classifier: Classifier
    held_out: Floats  # (rows, labels): each row's scores from a classifier that has not seen it


def fit_calibrated(
    labelled: LabelledVectors,
    unrelated: Floats | None = None,
    learn: Learner | None = None,
    typical: Floats | None = None,
) -> Calibrated:
    """Fit on all rows, calibrate the scores, and set the default threshold.

    `unrelated` (rows, size) are `Embedder.unrelated_vectors()`. Without them no input counts as
    out of domain. `learn` replaces `Classifier.fit`. `typical` (rows, size) are unlabelled rows,
    which show how far the domain reaches if the labelled ones are too few for that.
    """

    def fit_plain(rows: Mask) -> Classifier:
        vectors, targets = labelled.vectors[rows], labelled.targets[rows]
        return Classifier.fit(labelled.labels, vectors, targets, multi_label=labelled.multi_label)

    def fit(rows: Mask) -> Classifier:
        classifier = (learn or fit_plain)(rows)
        if unrelated is not None:
            classifier.unrelated = torch.from_numpy(unrelated)
        return classifier

    classifier = fit(np.ones(len(labelled), bool))
    logits, similarity = _cross_validate(labelled, fit)
    evidence = np.flatnonzero(labelled.is_evidence)
    evidence = evidence[sample(len(evidence), _MAX_CALIBRATION_ROWS)]

    if unrelated is not None:
        edge = _domain_edge(classifier, labelled, similarity.numpy(), typical)
        classifier.calibration[1:3] = torch.tensor(edge)

    calibrate = _calibrate_sigmoid if labelled.multi_label else _calibrate_softmax
    calibrate(classifier, logits[evidence], similarity[evidence], labelled.truth[evidence])
    held_out = classifier.probabilities(logits, similarity).numpy()
    choose = _threshold_for_f1 if labelled.multi_label else _threshold_for_no_class
    classifier.threshold = choose(held_out[evidence], labelled.truth[evidence])
    return Calibrated(classifier, held_out)


def _cross_validate(labelled: LabelledVectors, learn: Learner) -> tuple[Tensor, Tensor]:
    """Each row's held-out logits (rows, outputs) and similarity (rows,)."""
    logits = torch.zeros(labelled.targets.shape)
    similarity = torch.zeros(len(labelled))
    # Random rows get folds of their own. So each is scored by nearly the final classifier, which
    # matters where a class has a single fit row.
    for rows in (np.flatnonzero(labelled.is_random), np.flatnonzero(~labelled.is_random)):
        for fold in folds(labelled.targets[rows].argmax(1), _FOLDS):
            is_held_out = np.isin(np.arange(len(labelled)), rows[fold])
            if is_held_out.all():
                continue
            trial = learn(~is_held_out)
            for block in torch.from_numpy(rows[fold]).split(BLOCK_ROWS):
                vectors = torch.from_numpy(labelled.vectors)[block]
                logits[block] = trial.logits(vectors)
                similarity[block] = trial.similarity(vectors)
    return logits, similarity


def _domain_edge(
    classifier: Classifier, labelled: LabelledVectors, held_out: Floats, typical: Floats | None
) -> tuple[float, float]:
    """The similarity below which an input is out of domain, and the width of that edge.

    The edge lies part of the way from the unrelated inputs to the labelled rows, whose similarities
    are `held_out` (rows,), and below nearly all of those.
    """
    # An input from elsewhere is as far from the classes as the unrelated inputs are, and as far
    # from those as the user's rows are.
    to_class = (classifier.unrelated @ classifier.directions.T).amax(1)
    to_unrelated = (classifier.anchors @ classifier.unrelated.T).amax(1).median()
    out_of_domain = (to_class - UNRELATED_WEIGHT * to_unrelated).numpy()
    far = float(np.median(out_of_domain))
    near = float(classifier.similarity(classifier.directions).median())

    is_example = labelled.truth.any(1) & labelled.is_learnable & (labelled.purposes != CLASS_NAME)
    examples = held_out[is_example & ~labelled.trained_encoder]
    in_domain = np.append(examples, [far + _USUAL_SIMILARITY * (near - far)] * _STAND_INS)
    lowest, median = np.quantile(in_domain, [_LOST_IN_DOMAIN, 0.5]).tolist()
    if typical is not None and len(examples) < _ENOUGH_ROWS <= len(typical):
        similarity = classifier.similarity(torch.tensor(typical)).numpy()
        is_fine_tuned = bool(labelled.trained_encoder.any())
        lowest = min(lowest, _low_end(similarity, is_fine_tuned=is_fine_tuned))
    edge = min(far + _EDGE_POSITION * (median - far), lowest)
    return edge, max(_EDGE_WIDTH * (median - edge), 1e-4)


def _low_end(similarity: Floats, *, is_fine_tuned: bool) -> float:
    """The similarity that nearly all in-domain rows reach, from unlabelled rows (rows,)."""
    if is_fine_tuned:  # most rows now lie close to a class, and the doubtful ones in a long tail
        return float(np.quantile(similarity, _LOST_IN_DOMAIN))
    # Many of the rows may be out of domain, so the low end is also foretold from the high end.
    low, high, highest = np.quantile(similarity, [0.1, 0.75, 0.95]).tolist()
    return max(low, high - _LOW_END * (highest - high))


def _calibrate_softmax(
    classifier: Classifier, logits: Tensor, similarity: Tensor, truth: Mask
) -> None:
    """Temperature scaling (Guo et al. 2017), on whether each row's best guess is right."""
    usual = float(classifier.calibration[0])
    guesses = logits[:, : truth.shape[1]].argmax(1).numpy()
    is_right = truth[np.arange(len(truth)), guesses]
    costs = {}
    for value in usual * np.geomspace(1 / 8, 4, 51):
        classifier.calibration[0] = value
        scores = classifier.probabilities(logits, similarity).amax(1).numpy()
        penalty = _PENALTY_FOR_RAISING if value > usual else _PENALTY_FOR_LOWERING
        costs[value] = _log_loss(scores, is_right) + penalty * np.log(value / usual) ** 2
    classifier.calibration[0] = min(costs, key=costs.__getitem__)


def _calibrate_sigmoid(
    classifier: Classifier, logits: Tensor, similarity: Tensor, truth: Mask
) -> None:
    """Platt scaling, with one sigmoid for all labels: most have too few rows for their own."""
    usual = np.array(MULTI_LABEL_SIGMOID)
    places = [0, 3]  # of the slope and the intercept

    def cost(values: Floats) -> float:
        classifier.calibration[places] = torch.tensor(values, dtype=torch.float32)
        scores = classifier.probabilities(logits, similarity).numpy()
        return _log_loss(scores, truth) + (((values - usual) / _SIGMOID_PRIOR_STD) ** 2).sum() / 2

    cost(minimize(cost, usual, method="Nelder-Mead", options={"xatol": 0.02, "fatol": 0.1}).x)


def _log_loss(scores: Floats, is_right: Mask) -> float:
    scores = _LABEL_NOISE + (1 - 2 * _LABEL_NOISE) * scores
    return float(-np.log(np.where(is_right, scores, 1 - scores)).sum(dtype=float))


def _threshold_for_f1(scores: Floats, truth: Mask) -> float:
    """With calibrated scores, the best threshold is half of the best F1 (Lipton et al. 2014)."""
    threshold = 0.4
    for _ in range(5):
        is_given = scores >= threshold
        hits = (is_given & truth).sum() + 0.8 * _STAND_INS
        threshold = hits / (is_given.sum() + truth.sum() + 2 * _STAND_INS)
    return round(float(threshold), 3)


def _threshold_for_no_class(scores: Floats, truth: Mask) -> float:
    """The lowest threshold that best parts the right guesses from the rows of no class.

    In domain, the best of n scores is at least 1/n. So half of that only stops what is beyond the
    domain's edge, and is the threshold unless some rows are labelled "none of these".
    """
    best = scores.max(1)
    is_right = truth[np.arange(len(truth)), scores.argmax(1)]
    candidates = np.geomspace(0.5 / scores.shape[1], 0.5, 30)
    is_given = best >= candidates[:, None]
    served = is_given[:, is_right].sum(1) + (~is_given[:, ~truth.any(1)]).sum(1)
    return float(f"{candidates[served.argmax()]:.2g}")
