"""Fit a classifier whose scores are probabilities, by cross-validation on the labelled rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from byolkit.embedding.classifier import MULTI_LABEL_SIGMOID, Classifier, Mask
from byolkit.embedding.labelled import LabelledVectors
from byolkit.metrics.labelled import folds
from byolkit.neighbors.search import Floats

Learner = Callable[[Mask], Classifier]  # fits on those of the labelled rows that the mask keeps

_FOLDS = 10
_LABEL_NOISE = 0.005  # keeps one mislabelled row from dominating a likelihood
# The penalty on the squared logarithm of a change in the inverse temperature. Raising it takes
# more evidence than lowering it, because a few rows are easily all right by luck.
_PENALTY_FOR_RAISING = 12.0
_PENALTY_FOR_LOWERING = 3.0
_SIGMOID_PRIOR_STD = np.array([3.0, 2.0, 1.0])  # about the spread of these values between sets
_STAND_INS = 5  # rows with usual values, which matter only where the user's rows are few


class Calibrated(NamedTuple):
    classifier: Classifier
    held_out: Floats  # (rows, labels): each row's scores from a classifier that has not seen it


def fit_calibrated(
    labelled: LabelledVectors, unrelated: Floats | None = None, learn: Learner | None = None
) -> Calibrated:
    """Fit on all rows, calibrate the scores, and set the default threshold.

    `unrelated` (rows, size) are `Embedder.unrelated_vectors()`. Without them no input counts as
    out of domain. `learn` replaces `Classifier.fit`.
    """

    def fit_plain(rows: Mask) -> Classifier:
        vectors, targets = labelled.vectors[rows], labelled.targets[rows]
        return Classifier.fit(labelled.labels, vectors, targets, multi_label=labelled.multi_label)

    learn = learn or fit_plain
    classifier = learn(np.ones(len(labelled), bool))
    logits, similarity = _cross_validate(labelled, learn)
    evidence = labelled.is_evidence

    if unrelated is not None:
        in_domain = similarity[evidence & labelled.is_learnable & labelled.truth.any(1)]
        out_of_domain = classifier.similarity(torch.tensor(unrelated))
        edge = _domain_edge(in_domain.numpy(), out_of_domain.numpy())
        classifier.calibration[1:3] = torch.tensor(edge)

    calibrate = _calibrate_sigmoid if labelled.multi_label else _calibrate_softmax
    calibrate(classifier, logits[evidence], similarity[evidence], labelled.truth[evidence])
    held_out = classifier.probabilities(logits, similarity).numpy()
    if labelled.multi_label:
        classifier.threshold = _threshold_for_f1(held_out[evidence], labelled.truth[evidence])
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
            vectors = torch.from_numpy(labelled.vectors[is_held_out])
            logits[is_held_out] = trial.logits(vectors)
            similarity[is_held_out] = trial.similarity(vectors)
    return logits, similarity


def _domain_edge(in_domain: Floats, out_of_domain: Floats) -> tuple[float, float]:
    """The similarity at which an input is as likely out of domain as not, and that edge's width.

    It lies a third of the way from the unrelated inputs to the held-out rows, and below 95% of
    the latter.
    """
    far = float(np.median(out_of_domain))
    in_domain = np.append(in_domain, [far + (1 - far) / 4] * _STAND_INS)
    lowest, median = np.quantile(in_domain, [0.05, 0.5]).tolist()
    edge = min(far + (median - far) / 3, lowest)
    return edge, max((median - edge) / 6, 1e-3)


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
    places = [0, 3, 4]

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
