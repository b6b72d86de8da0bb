"""A later round of labelling: what the labels so far, or a stored classifier, say of a corpus."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from byolkit.embedding.calibration import fit_calibrated
from byolkit.embedding.classifier import Classifier, Mask
from byolkit.embedding.embedders import Embedder
from byolkit.embedding.labels_file import UserLabels
from byolkit.embedding.suspects import suspect_labels
from byolkit.jobs.explore.corpus import Corpus, centrality, k_means
from byolkit.jobs.explore.report import KnownLabel
from byolkit.jobs.explore.selection import EarlierRounds
from byolkit.neighbors.search import Floats, blocks, nearest, sample, sums_by, unit
from byolkit.readers.inputs import Input
from byolkit.readers.labels import CHECK, join_labels

_SAME_VECTOR = 1 - 2e-6  # a cosine, allowing for rounding
_TYPICAL_ROWS = 300  # These show the calibration what is in domain.
_LEAST_GUESS_SCORE = 0.1  # A row that scores less is out of domain, and a guess would mislead.
_MULTI_LABEL_GUESS_SCORE = 0.4

# New regions are looked for in cells of about this size, which are too small to mix classes.
_CELL_ROWS = 20
_MOST_CELLS = 300
_EDGE_QUANTILE = 0.1
_RUNNER_UP_QUANTILE = 0.75
_MARGIN = 0.2  # of the way from that second nearest class to the nearest


@dataclass(frozen=True)
class Knowledge:
    """What is known of the classes, and of the corpus's rows."""

    classifier: Classifier
    examples: Floats  # (rows, size): the labelled vectors that belong to a class
    labels: list[KnownLabel]  # the rows of --labels_file
    earlier: EarlierRounds

    @classmethod
    def from_classifier(cls, classifier: Classifier, corpus: Corpus) -> Self:
        """A stored classifier has no texts or ids, so its rows are recognised by their vectors."""
        examples = classifier.labelled_vectors()
        cosines = [nearest(unit(corpus.vectors[b]), examples, 1)[0] for b in blocks(len(corpus))]
        is_labelled = np.concatenate(cosines)[:, 0] >= _SAME_VECTOR
        confidence = _confidence(classifier, corpus)
        earlier = EarlierRounds(corpus.originals[is_labelled], examples, confidence)
        return cls(classifier, examples, [], earlier)

    @classmethod
    def from_labels(
        cls, user_labels: UserLabels, embedder: Embedder, items: Sequence[Input], corpus: Corpus
    ) -> Self:
        """Fit a classifier on the labelled rows, and find those among the corpus's `items`."""
        rows = user_labels.labelled
        typical = unit(corpus.vectors[sample(len(corpus), _TYPICAL_ROWS)])
        fitted = fit_calibrated(rows, embedder.unrelated_vectors(), typical=typical)

        # Correcting only those check rows that the classifier disputes would flatter it.
        suspects = [s for s in suspect_labels(rows, fitted) if rows.purposes[s.row] != CHECK]
        suspected = {user_labels.items[suspect.row]: suspect.guess for suspect in suspects}
        places = _rows_in_corpus(user_labels.all_items, items, embedder)
        labels = [
            KnownLabel(item, place, suspected.get(item, ""))
            for item, place in zip(user_labels.all_items, places, strict=True)
        ]

        # The check rows must not steer the choice of fit rows, or they would be no fair test.
        steers = rows.purposes != CHECK
        confidence = np.zeros(len(corpus), np.float32)
        if steers.any():
            chooser = Classifier.fit(
                rows.labels,
                rows.vectors[steers],
                rows.targets[steers],
                multi_label=rows.multi_label,
            )
            confidence = _confidence(chooser, corpus)
        answered = np.array([place for place in places if place is not None], np.int64)
        earlier = EarlierRounds(answered, rows.vectors[steers], confidence)
        return cls(fitted.classifier, rows.vectors[rows.truth.any(1)], labels, earlier)

    def guesses(self, corpus: Corpus) -> list[str]:
        """Each distinct row's likeliest label, or "" if no class is plausible."""
        classifier = self.classifier
        names = np.array(classifier.labels, object)
        least = _MULTI_LABEL_GUESS_SCORE if classifier.multi_label else _LEAST_GUESS_SCORE
        guesses = []
        for block in blocks(len(corpus)):
            for is_given in classifier.decide(classifier.scores(corpus.vectors[block]), least):
                given = names[is_given].tolist()
                guesses.append(join_labels(given) if len(given) > 1 else "".join(given))
        return guesses

    def is_new(self, corpus: Corpus, seed: int) -> Mask:
        """Which distinct rows lie in a small cell that no known class explains.

        A cell is explained if a labelled row or a class's mean would pass for one of its members.
        It also is if its nearest class is clearly nearer than the second one is to most such cells.
        """
        count = int(np.clip(len(corpus) // _CELL_ROWS, 2, _MOST_CELLS))
        cells = k_means(corpus.points, count, seed)
        centres = unit(sums_by(cells, corpus.vectors))
        cosines = centrality(corpus.vectors, cells)
        edges = [
            np.quantile(cosines[cells == cell], _EDGE_QUANTILE) for cell in range(len(centres))
        ]
        to_classes = nearest(centres, self.classifier.directions.numpy(), 2)[0]
        to_examples = nearest(centres, self.examples, 1)[0]
        is_explained = np.maximum(to_classes[:, 0], to_examples[:, 0]) >= edges
        if is_explained.any():
            runner_up = np.quantile(to_classes[is_explained, -1], _RUNNER_UP_QUANTILE)
            usual = np.median(to_classes[is_explained, 0])
            is_explained |= to_classes[:, 0] >= runner_up + _MARGIN * (usual - runner_up)
        return ~is_explained[cells]


def _confidence(classifier: Classifier, corpus: Corpus) -> Floats:
    parts = [classifier.scores(corpus.vectors[block]).max(1) for block in blocks(len(corpus))]
    return np.concatenate(parts)


def _rows_in_corpus(
    labelled: Sequence[Input], items: Sequence[Input], embedder: Embedder
) -> list[int | None]:
    """For each labelled row, the corpus row with its content. Among several, the id decides."""
    keys = [embedder.key(item) for item in labelled]
    rows_with: dict[bytes, dict[str | None, int]] = {key: {} for key in keys}
    for row, item in enumerate(items):
        if (row_of_id := rows_with.get(embedder.key(item))) is not None:
            row_of_id.setdefault(item.id, row)
    return [
        rows_with[key].get(item.id, min(rows_with[key].values(), default=None))
        for key, item in zip(keys, labelled, strict=True)
    ]
