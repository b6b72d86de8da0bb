"""A classifier on an encoder's vectors, for one label a row or for several."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn
from torch.nn.functional import normalize

from byolkit.formats.classifiers import (
    ARRAY_NAMES,
    FORMAT_VERSION,
    NO_DOMAIN_LIMIT,
    StoredClassifier,
    read_classifier,
    write_classifier,
)
from byolkit.neighbors.search import Floats, Rows, condensed

Mask = NDArray[np.bool_]

BLOCK_ROWS = 2048  # scored at a time, which bounds the memory
INVERSE_TEMPERATURE = 8.0  # about the best on most sets, before any calibration
MULTI_LABEL_SIGMOID = (15.0, -5.6)  # its usual slope and intercept: 0.37 becomes one half
UNRELATED_WEIGHT = 0.5  # less lets gibberish through, and more lets prose on other subjects through

# Stored classifiers depend on the kernel's scales, and on UNRELATED_WEIGHT. A flat kernel suits
# several labels, since a text's topics roughly add up in its vector.
_KERNEL_SCALE = 2.0
_MULTI_LABEL_KERNEL_SCALE = 0.5
_RIDGE = 0.1
_MULTI_LABEL_RIDGES = (0.03, 0.15, 0.75)  # intents do best with the first, emotions with the last
_RARE_LABEL_BOOST = 0.15  # the exponent of a label's rarity. The ridge shrinks rare labels most.
_MAX_ANCHORS = 2000  # the regression's time grows with the cube of their number
_NEVER = -100.0  # the bias of a class without rows
_LEAST_FACTOR = 1e-12  # above 0, so that an input far out of domain still has a best guess


class Classifier(nn.Module):
    """A class's logit is the cosine to its mean, plus a kernel ridge regression on the anchors.

    The mean is steady where labels are few, and the regression follows a class that has several
    parts. With one label a row the scores are a softmax, and with `multi_label` a sigmoid for each
    label. Either is scaled down for an input that is far from all classes.

    A classifier with one label a row may have one more output than labels. That one stands for
    "none of these": it takes part in the softmax, and is left out of the scores.
    """

    centre: Tensor  # (size,), which is subtracted from each unit vector
    anchors: Tensor  # (anchors, size): training rows, or the means of a few, at unit length
    votes: Tensor  # (anchors, outputs): the regression's coefficients
    weight: Tensor  # (outputs, size): the centred class means
    bias: Tensor  # (outputs,)
    directions: Tensor  # (labels, size): the class means without centring
    unrelated: Tensor  # (inputs, size): built-in inputs of no class; or one row of zeros
    # The logits' slope, the domain's edge and that edge's width. With `multi_label`, the
    # sigmoid's intercept follows.
    calibration: Tensor

    def __init__(
        self, labels: Sequence[str], arrays: Mapping[str, ArrayLike], *, multi_label: bool = False
    ) -> None:
        super().__init__()
        self.labels = list(labels)
        self.multi_label = multi_label
        self.version = FORMAT_VERSION
        self.threshold = 0.0  # a label is given if its score reaches this
        self.encoder = ""  # the fingerprint of the encoder, once it is to be saved
        self.num_pseudo_labelled = 0  # so many of the last anchors come from a corpus
        for name in ARRAY_NAMES:
            self.register_buffer(name, torch.as_tensor(arrays[name]).float())

    @classmethod
    def fit(
        cls,
        labels: Sequence[str],
        vectors: Floats,
        targets: Floats,
        *,
        multi_label: bool = False,
        pseudo_labelled: tuple[Floats, Floats] | None = None,
    ) -> Self:
        """Fit in closed form. `byolkit.embedding.calibration` also calibrates the scores.

        `vectors` (rows, size) have unit length. `targets` (rows, outputs) are from 0 to 1.
        `pseudo_labelled` holds further vectors and their soft targets, which come from a corpus.
        """
        parts = [condensed(vectors, targets, _MAX_ANCHORS)]
        if pseudo_labelled:
            parts.append(pseudo_labelled)
        anchors = torch.from_numpy(np.vstack([part[0] for part in parts]))
        values = torch.from_numpy(np.vstack([part[1] for part in parts]))
        centre = anchors.mean(0)
        centred = normalize(anchors - centre)
        kernel = _kernel(centred, centred, multi_label)
        if multi_label:
            votes, bias = _multi_label_regression(kernel, values)
            weight = torch.zeros(len(bias), len(centre))
            slope, intercept = MULTI_LABEL_SIGMOID
            calibration = [slope, *NO_DOMAIN_LIMIT, intercept]
        else:
            votes = torch.cholesky_solve(values, _factorize(kernel, _RIDGE))
            bias = torch.where(values.sum(0) == 0, _NEVER, 0.0)
            weight = normalize(values.T @ centred)
            calibration = [INVERSE_TEMPERATURE, *NO_DOMAIN_LIMIT]
        arrays = {
            "centre": centre,
            "anchors": anchors,
            "votes": votes,
            "weight": weight,
            "bias": bias,
            "directions": normalize(values.T[: len(labels)] @ anchors),
            "unrelated": torch.zeros(1, len(centre)),
            "calibration": torch.tensor(calibration),
        }
        classifier = cls(labels, arrays, multi_label=multi_label)
        classifier.num_pseudo_labelled = len(anchors) - len(parts[0][0])
        return classifier

    def labelled_vectors(self) -> Floats:
        """The anchors that stand for the user's labelled rows, without those from a corpus."""
        if self.version == 2:  # it did not record them, but only their targets sum to 1
            centred = normalize(self.anchors - self.centre)
            targets = _kernel(centred, centred, self.multi_label) @ self.votes + _RIDGE * self.votes
            return self.anchors[targets.sum(1) > 0.999].numpy()
        return self.anchors[: len(self.anchors) - self.num_pseudo_labelled].numpy()

    def logits(self, vectors: Tensor) -> Tensor:
        """(rows, size) to (rows, outputs), before any calibration."""
        centred = normalize(normalize(vectors) - self.centre)
        anchors = normalize(self.anchors - self.centre)
        regression = _kernel(centred, anchors, self.multi_label) @ self.votes
        return centred @ self.weight.T + self.bias + regression

    def similarity(self, vectors: Tensor) -> Tensor:
        """(rows,): the cosine to the nearest class, less a part of that to an unrelated input."""
        vectors = normalize(vectors)
        to_class = (vectors @ self.directions.T).amax(1)
        return to_class - UNRELATED_WEIGHT * (vectors @ self.unrelated.T).amax(1)

    def probabilities(self, logits: Tensor, similarity: Tensor) -> Tensor:
        """(rows, labels): P(label | in domain) times P(in domain)."""
        slope, edge, width = self.calibration[:3].unbind()
        in_domain = ((similarity - edge) / width).sigmoid().clamp(min=_LEAST_FACTOR)[:, None]
        if self.multi_label:
            return (slope * logits + self.calibration[3]).sigmoid() * in_domain
        return (slope * logits).softmax(1)[:, : len(self.labels)] * in_domain

    def forward(self, vectors: Tensor) -> Tensor:
        """(rows, size) to the scores (rows, labels)."""
        return self.probabilities(self.logits(vectors), self.similarity(vectors))

    def scores(self, vectors: ArrayLike) -> Floats:
        """`forward` for numpy, in bounded memory."""
        rows = np.asarray(vectors, np.float32)
        scores = np.empty((len(rows), len(self.labels)), np.float32)
        for start in range(0, len(rows), BLOCK_ROWS):
            block = slice(start, start + BLOCK_ROWS)
            scores[block] = self(torch.tensor(rows[block])).numpy()
        return scores

    def decide(self, scores: Floats, threshold: float | None = None) -> Mask:
        """(rows, labels): which labels are given, by the classifier's threshold or by this one.

        A score of 0, which an unreadable text has, never gives a label.
        """
        is_given = (scores > 0) & (scores >= (self.threshold if threshold is None else threshold))
        if self.multi_label:
            return is_given
        return is_given & (scores.argmax(1)[:, None] == np.arange(scores.shape[1]))

    @classmethod
    def load(cls, path: Path) -> Self:
        stored = read_classifier(path)
        classifier = cls(stored.labels, stored.arrays, multi_label=stored.multi_label)
        classifier.version = stored.version
        classifier.encoder = stored.encoder
        classifier.threshold = stored.threshold
        classifier.num_pseudo_labelled = stored.num_pseudo_labelled
        return classifier

    def save(self, path: Path) -> None:
        arrays = {name: array.contiguous().numpy() for name, array in self.state_dict().items()}
        stored = StoredClassifier(
            version=self.version,
            labels=self.labels,
            arrays=arrays,
            encoder=self.encoder,
            threshold=self.threshold,
            multi_label=self.multi_label,
            num_pseudo_labelled=self.num_pseudo_labelled,
        )
        write_classifier(path, stored)


def one_hot(classes: Rows, count: int) -> Floats:
    """(rows,) class numbers to the targets (rows, count)."""
    return (classes[:, None] == np.arange(count)).astype(np.float32)


def _kernel(first: Tensor, second: Tensor, multi_label: bool) -> Tensor:
    """A Gaussian kernel on unit vectors."""
    scale = _MULTI_LABEL_KERNEL_SCALE if multi_label else _KERNEL_SCALE
    return (first @ second.T).sub_(1).mul_(scale).exp_()  # in place, since it is large


def _factorize(kernel: Tensor, ridge: float) -> Tensor:
    regularised = kernel.clone()
    regularised.diagonal().add_(ridge)
    return torch.linalg.cholesky(regularised)


def _multi_label_regression(kernel: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Votes (rows, labels) and biases (labels,), with the ridge that is best by leave-one-out."""
    frequencies = targets.mean(0)
    fits = []
    for ridge in _MULTI_LABEL_RIDGES:
        inverse = torch.cholesky_inverse(_factorize(kernel, ridge))
        votes = inverse @ (targets - frequencies)
        residuals = votes / inverse.diagonal()[:, None]  # in closed form (Rifkin and Lippert 2007)
        fits.append((float(residuals.square().sum()), votes))
    _, votes = min(fits, key=lambda fit: fit[0])
    smoothed = frequencies + 0.01
    boost = (smoothed.mean() / smoothed) ** _RARE_LABEL_BOOST
    return boost * votes, boost * frequencies
