"""Learning from unlabelled rows: guess their labels, and fit on those guesses too."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch

from byolkit.embedding.calibration import Calibrated
from byolkit.embedding.classifier import Classifier, Mask
from byolkit.embedding.embedders import Embedder
from byolkit.embedding.labelled import LabelledVectors
from byolkit.neighbors.search import Floats, SmoothedCorpus, mean_of, nearest, sample, sums_by, unit
from byolkit.readers.inputs import Input

# The classifier learns from the means of small cells of the corpus. Single rows would teach it no
# more, but it would remember its guess for each of them, and be too sure of those.
_ROWS_PER_CELL = 6
_LEAST_CELLS_PER_CLASS = 4
_MAX_CELLS = 1000  # Memory grows with their square.
_K_MEANS_STEPS = 3
_MAX_RANDOM_ROWS = 5000
# Half the usual value. Harder guesses are as accurate, but erase the doubt that a threshold needs.
_GUESS_INVERSE_TEMPERATURE = 4.0
_INVERSE_TEMPERATURE = 6.5  # of the result: lower than usual, since pseudo-labels widen the margins


def unlabelled_vectors(
    corpus: Sequence[Input], labelled: Sequence[Input], embedder: Embedder, count: int
) -> Floats:
    """Unit vectors (rows, size) for up to `count` distinct, readable rows without a label."""
    some = (corpus[row] for row in sample(len(corpus), 2 * count))  # hashing an image reads it
    rows = {embedder.key(item): item for item in some if item.content}
    for item in labelled:
        rows.pop(embedder.key(item), None)
    items = list(rows.values())
    items = [items[row] for row in sample(len(items), count)]
    return embedder.encode(list(compress(items, embedder.can_read(items))))[1]


class SelfTraining:
    """A `Learner` for `fit_calibrated`. What does not depend on the labels is computed once.

    The check rows are put into the corpus, without their labels. So a held-out check row is scored
    just as a row of the corpus is, which is a little more boldly than a new row.
    """

    def __init__(self, labelled: LabelledVectors, unlabelled: Floats, plain: Classifier) -> None:
        """`unlabelled` is (rows, size). `plain` was calibrated on the labelled rows alone."""
        self._labelled = labelled
        self._calibration = plain.calibration
        random_rows = labelled.vectors[labelled.is_random]
        random_rows = random_rows[sample(len(random_rows), _MAX_RANDOM_ROWS)]
        corpus = SmoothedCorpus(np.vstack([unlabelled, random_rows]), len(labelled.labels))

        num_cells = max(
            min(len(corpus.vectors) // _ROWS_PER_CELL, _MAX_CELLS),
            _LEAST_CELLS_PER_CLASS * len(labelled.labels),
        )
        centres = corpus.smooth[sample(len(corpus.smooth), num_cells)]
        for _ in range(_K_MEANS_STEPS):
            cells = np.unique(nearest(corpus.smooth, centres, 1)[1][:, 0], return_inverse=True)[1]
            centres = unit(sums_by(cells, corpus.smooth))
        self._cells = unit(sums_by(cells, corpus.vectors))
        # Classes are easier to tell apart when each row is replaced by its neighbourhood.
        self._smooth_cells = unit(sums_by(cells, mean_of(corpus.smooth, corpus.neighbors)))
        self._smooth_labelled = corpus.around(labelled.vectors)

    def __call__(self, rows: Mask) -> Classifier:
        labels = self._labelled.labels
        vectors = self._labelled.vectors[rows]
        targets = self._labelled.targets[rows]
        # "None of these" is guessed like any class.
        outputs = [str(number) for number in range(targets.shape[1])]
        smooth = Classifier.fit(outputs, self._smooth_labelled[rows], targets)
        plain = Classifier.fit(outputs, vectors, targets)
        plain.calibration = self._calibration
        logits = smooth.logits(torch.from_numpy(self._smooth_cells))
        logits = (logits + plain.logits(torch.from_numpy(self._cells))) / 2
        guesses = (_GUESS_INVERSE_TEMPERATURE * logits).softmax(1).numpy()
        # A region that no label explains must stay unsure: it may be a class that nobody has named.
        trust = plain.scores(self._cells).max(1, keepdims=True)
        pseudo_labelled = self._cells, trust * guesses
        classifier = Classifier.fit(labels, vectors, targets, pseudo_labelled=pseudo_labelled)
        classifier.calibration[0] = _INVERSE_TEMPERATURE
        return classifier


def is_clearly_worse(labelled: LabelledVectors, fitted: Calibrated, baseline: Calibrated) -> bool:
    """Whether its held-out guesses are worse than the baseline's by more than a standard error."""
    rows = np.flatnonzero(labelled.is_evidence)
    is_right, was_right = (
        labelled.truth[rows, held_out[rows].argmax(1)]
        for held_out in (fitted.held_out, baseline.held_out)
    )
    gains = is_right.astype(int) - was_right
    return bool(gains.sum() < -np.sqrt(abs(gains).sum()))
