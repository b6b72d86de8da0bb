"""Clusters by Ward's method, refined by k-means, and the rows that belong to none.

k-means alone gets stuck when there are dozens of clusters: it splits large ones and merges small
ones. Ward's method avoids that, and one tree gives every number of clusters.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from byolkit.jobs.explore.corpus import Corpus, k_means
from byolkit.neighbors.search import Floats, Rows, blocks, nearest, sample, sums_by, unit

_COMPONENTS = 32  # The later ones mostly tell the wordings of one topic apart.
_LEAVES = 600  # Ward's method starts from this many small cells, since its time is cubic here.
_LEAVES_PER_CLUSTER = 2  # or from more, if very many clusters are asked for
_LEAF_STEPS = 6

_MOST_CLUSTERS = 150
_LEAST_MEAN_SIZE = 5
_COUNTS_TRIED = 36
_SILHOUETTE_ROWS = 2000
_TREES = 3  # The best count of a single tree varies by half from seed to seed.
# Both were chosen on five public sets, and lie amid a wide range that gives the same choices.
_SILHOUETTE_WEIGHT = 1.5
_PENALTY_PER_LOG_COUNT = 0.07

_OUTLIER_NEIGHBORS = 9
_OUTLIER_DEVIATIONS = 2.0
_MAD_TO_DEVIATION = 1.4826  # for a normal distribution
_ROUNDING = 1e-3
_MOST_OUTLIERS = 30
_ROWS_PER_OUTLIER = 5


def cluster(
    corpus: Corpus, count: int | None, seed: int, is_new: NDArray[np.bool_] | None = None
) -> Rows:
    """Each distinct row's cluster. Cluster 0 has the most input rows.

    Args:
        count: The number of clusters, or None to choose one.
        is_new: (distinct,) rows that get their fraction of the clusters, and one at least.
    """
    points = unit(corpus.points[:, :_COMPONENTS])
    count = count or _best_count(points, corpus.neighbors, seed)
    if is_new is None or count == 1 or is_new.all() or not is_new.any():
        clusters = _partition(points, count, seed)
    else:
        num_new = int(np.clip(round(count * is_new.mean()), 1, count - 1))
        clusters = np.zeros(len(points), np.int64)
        clusters[is_new] = _partition(points[is_new], num_new, seed)
        clusters[~is_new] = clusters.max() + 1 + _partition(points[~is_new], count - num_new, seed)
        # The mask follows the edges of small cells, so some rows belong on its other side.
        clusters = k_means(points, clusters.max() + 1, seed, _means(points, clusters))
    by_size = np.argsort(-np.bincount(clusters, corpus.counts), kind="stable")
    return by_size.argsort()[clusters]


def find_outliers(corpus: Corpus) -> Rows:
    """The distinct rows that are unusually far from their nearest neighbours, the farthest first.

    A corpus in which no row stands out has none.
    """
    most = min(_MOST_OUTLIERS, len(corpus) // _ROWS_PER_OUTLIER)
    if not most:
        return np.zeros(0, np.int64)
    # A small corpus has small clusters, so a row is compared with fewer others.
    count = int(np.clip(len(corpus) // 10, 2, _OUTLIER_NEIGHBORS))
    closeness = np.empty(len(corpus))
    for block in blocks(len(corpus), 256):
        near = corpus.vectors[corpus.neighbors[block]].astype(np.float32)
        cosines = np.sort(np.einsum("ij,ikj->ik", corpus.vectors[block], near))
        closeness[block] = cosines[:, -count - 1 : -1].mean(1)  # The highest is the row's own.
    median = np.median(closeness)
    deviation = _MAD_TO_DEVIATION * np.median(abs(closeness - median))
    farthest = np.argsort(closeness, kind="stable")[:most]
    return farthest[closeness[farthest] < median - _OUTLIER_DEVIATIONS * deviation - _ROUNDING]


class _WardTree:
    """Ward's hierarchical clustering, on the means of small cells, each weighted by its rows.

    scipy's takes no weights, and clusters worse without them.
    """

    def __init__(self, points: Floats, num_leaves: int, seed: int) -> None:
        self._leaf_of = _small_cells(points, num_leaves, seed)
        sizes = np.bincount(self._leaf_of).astype(float)
        self.num_leaves = len(sizes)
        means = _means(points, self._leaf_of)
        # What merging two clusters adds to the sum of squared distances to the clusters' means.
        costs = _distances(means) ** 2 * np.outer(sizes, sizes) / np.add.outer(sizes, sizes)
        np.fill_diagonal(costs, np.inf)

        self._merges = []
        for _ in range(self.num_leaves - 1):
            kept, gone = divmod(int(costs.argmin()), self.num_leaves)
            self._merges.append((kept, gone))
            # The update of Lance and Williams (1967).
            merged = (sizes[kept] + sizes) * costs[kept] + (sizes[gone] + sizes) * costs[gone]
            merged = (merged - sizes * costs[kept, gone]) / (sizes[kept] + sizes[gone] + sizes)
            costs[kept] = costs[:, kept] = merged
            costs[gone] = costs[:, gone] = np.inf
            sizes[kept] += sizes[gone]

    def cut(self, count: int) -> Rows:
        """Each row's cluster, when `count` are left."""
        roots = np.arange(self.num_leaves)
        for kept, gone in self._merges[: max(self.num_leaves - count, 0)]:
            roots[roots == gone] = kept
        return np.unique(roots, return_inverse=True)[1][self._leaf_of]


def _small_cells(points: Floats, count: int, seed: int) -> Rows:
    """A few steps of k-means from random rows, which is much quicker than k-means++."""
    centres = points[np.random.default_rng(seed).permutation(len(points))[:count]]
    for _ in range(_LEAF_STEPS):
        cells = np.unique(nearest(points, centres, 1)[1][:, 0], return_inverse=True)[1]
        centres = unit(sums_by(cells, points))
    return cells


def _distances(points: Floats) -> Floats:
    rows = torch.from_numpy(points)
    return torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist").numpy()


def _means(points: Floats, clusters: Rows) -> Floats:
    means = sums_by(clusters, points)
    means /= np.bincount(clusters)[:, None]
    return means


def _partition(points: Floats, count: int, seed: int) -> Rows:
    tree = _WardTree(points, max(_LEAVES, _LEAVES_PER_CLUSTER * count), seed)
    centres = _means(points, tree.cut(count))
    return k_means(points, len(centres), seed, centres)


def _best_count(points: Floats, neighbors: Rows, seed: int) -> int:
    """The number of clusters with the best modularity and silhouette, less a penalty.

    Modularity alone merges small topics, and the silhouette alone is as content with two clusters
    as with hundreds. The penalty is for the user, who must read each one.
    """
    from sklearn.metrics import silhouette_score

    # Where each row is a leaf, all trees are the same.
    seeds = range(seed, seed + (_TREES if len(points) > _LEAVES else 1))
    trees = [_WardTree(points, _LEAVES, tree_seed) for tree_seed in seeds]
    most = min(_MOST_CLUSTERS, len(points) // _LEAST_MEAN_SIZE, trees[0].num_leaves)
    if most < 2:
        return 1
    rows = sample(len(points), _SILHOUETTE_ROWS)
    distances = _distances(points[rows])
    links = neighbors[:, 1 : len(points) // _LEAST_MEAN_SIZE]

    def quality(clusters: Rows) -> float:
        sampled = clusters[rows]
        if sampled.min() == sampled.max():
            return -np.inf
        silhouette = silhouette_score(distances, sampled, metric="precomputed")
        return _modularity(clusters, links) + _SILHOUETTE_WEIGHT * silhouette

    def score(count: int) -> float:
        qualities = [quality(tree.cut(count)) for tree in trees]
        return np.mean(qualities) - _PENALTY_PER_LOG_COUNT * np.log(count)

    counts = np.unique(np.geomspace(2, most, _COUNTS_TRIED).round().astype(int))
    return max(counts.tolist(), key=score)


def _modularity(clusters: Rows, neighbors: Rows) -> float:
    """The fraction of the links to neighbours that stay in a cluster, less that by chance."""
    inside = 0
    ends = np.bincount(clusters) * neighbors.shape[1]
    for column in neighbors.T:
        targets = clusters[column]
        inside += int((targets == clusters).sum())
        ends += np.bincount(targets, minlength=len(ends))
    return float(inside / neighbors.size - ((ends / ends.sum()) ** 2).sum())
