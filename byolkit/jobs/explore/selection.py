"""Which rows to label: `check` rows measure a classifier, and `fit` rows teach it.

Check rows are a random sample of the rows that a classifier will have to label. They are drawn
before the fit rows, and nothing that a model says of a row changes its probability.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from byolkit.jobs.explore.corpus import Corpus, centrality, k_means
from byolkit.neighbors.search import Floats, Rows, nearest, sums_by, unit
from byolkit.readers.labels import CHECK, FIT

# A message that is this fraction of the corpus, and repeated this often, is always a fit row.
_FREQUENT_FRACTION = 0.01
_FREQUENT_COUNT = 10
# A later round has more cells than rows to offer, so that it can pass over the easy ones.
_SPARE_CELLS = 1.3
_MAX_KNOWN_PER_NEW_ROW = 4


class EarlierRounds(NamedTuple):
    """What is known of the corpus before a later round."""

    answered: Rows  # The input rows that are not to be offered again.
    trained_on: Floats  # (examples, size): the labelled vectors, without check rows.
    confidence: Floats  # (distinct rows,): the score of the classifier's best guess.


def draw_sheet(
    corpus: Corpus,
    num_to_label: int,
    num_to_check: int,
    seed: int,
    earlier: EarlierRounds | None = None,
    is_readable: NDArray[np.bool_] | None = None,
) -> dict[int, str]:
    """Map the input rows of a sheet to their purposes: the most useful fit row comes first.

    No two rows of the sheet are duplicates, and none repeats a row that is answered already.
    `is_readable` (distinct rows,) leaves out those that no classifier will ever label.
    """
    is_open = np.ones(len(corpus), bool) if is_readable is None else is_readable.copy()
    if earlier:
        is_open[corpus.distinct_of[earlier.answered]] = False

    frequent = _frequent_rows(corpus, is_open)[: num_to_label // 2]
    is_open[frequent] = False
    num_to_label -= len(frequent)

    # If the corpus is too small for both, the check rows get a third of it.
    room = max(is_open.sum() - num_to_label, is_open.sum() // 3)
    check = _random_rows(corpus, is_open, seed)[: min(num_to_check, room)]
    is_open[check] = False

    fit = np.append(frequent, _representative_rows(corpus, is_open, num_to_label, seed, earlier))
    sheet = dict.fromkeys(corpus.originals[fit].tolist(), FIT)
    return sheet | dict.fromkeys(corpus.originals[check].tolist(), CHECK)


def _frequent_rows(corpus: Corpus, is_open: NDArray[np.bool_]) -> Rows:
    """The open rows with very many duplicates, the most frequent first.

    As a check row, such a message would count once, although one mistake on it would be repeated
    all over the corpus. Surveys do the same: they ask every large unit, and sample the others.
    """
    least = max(_FREQUENT_COUNT, _FREQUENT_FRACTION * corpus.counts.sum())
    rows = np.flatnonzero(is_open & (corpus.counts >= least))
    return rows[np.argsort(-corpus.counts[rows], kind="stable")]


def _random_rows(corpus: Corpus, is_open: NDArray[np.bool_], seed: int) -> Rows:
    """The open rows, in the order in which a shuffle of all input rows first meets them.

    So a row with three duplicates is four times as likely to come early. A later round with the
    same seed continues the same shuffle.
    """
    shuffled = np.random.default_rng(seed).permutation(corpus.distinct_of)
    first_met = shuffled[np.sort(np.unique(shuffled, return_index=True)[1])]
    return first_met[is_open[first_met]]


def _representative_rows(
    corpus: Corpus,
    is_open: NDArray[np.bool_],
    count: int,
    seed: int,
    earlier: EarlierRounds | None,
) -> Rows:
    """The most central open row of each of `count` k-means cells, the most useful cell first.

    In the first round that is the largest cell. Later it is the one with the most uncertainty for
    each labelled row that it holds.
    """
    rows = np.flatnonzero(is_open)
    if not 0 < count < len(rows):
        return rows[:count]
    if earlier is None:
        cells = k_means(corpus.points, count, seed)
        worth = np.bincount(cells).astype(float)
    else:
        num_known = min(len(earlier.trained_on), _MAX_KNOWN_PER_NEW_ROW * count)
        cells = k_means(corpus.points, round(_SPARE_CELLS * (count + num_known)), seed)
        uncertainty = np.bincount(cells, 1 - earlier.confidence)
        centres = unit(sums_by(cells, corpus.vectors))
        known_cells = nearest(earlier.trained_on, centres, 1)[1][:, 0]
        worth = uncertainty / (1 + np.bincount(known_cells, minlength=len(uncertainty)))

    ranked = rows[np.lexsort((-centrality(corpus.centred, cells)[rows], -worth[cells[rows]]))]
    leads_its_cell = np.zeros(len(ranked), bool)
    leads_its_cell[np.unique(cells[ranked], return_index=True)[1]] = True
    # Some cells may have no open row, so the runners-up follow.
    return np.append(ranked[leads_its_cell], ranked[~leads_its_cell])[:count]
