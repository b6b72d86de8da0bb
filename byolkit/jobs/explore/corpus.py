"""The vectors of a corpus, prepared once for clustering, mapping and choosing rows."""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from byolkit.neighbors.search import Floats, Rows, SmoothedCorpus, sample, sums_by, unit

_KMEANS_ROWS = 20_000  # k-means is fitted on at most this many rows, and then assigns the rest.


class Corpus:
    """The distinct rows of a corpus. Only the first of a row's duplicates takes part."""

    def __init__(self, vectors: Floats, firsts: Rows, expected_clusters: int = 10) -> None:
        self.originals, self.distinct_of = np.unique(firsts, return_inverse=True)
        self.counts = np.bincount(self.distinct_of)
        self.vectors = vectors[self.originals]
        smoothed = SmoothedCorpus(self.vectors, expected_clusters)
        self.centred = smoothed.centred
        axes = np.linalg.eigh(smoothed.smooth.T @ smoothed.smooth)[1][:, -64:]
        self.points = unit(smoothed.smooth @ axes)

    def __len__(self) -> int:
        return len(self.originals)


def k_means(points: Floats, count: int, seed: int, starts: int = 1) -> Rows:
    """Each row's cluster, from the best of several starts. The numbers have no gaps."""
    fitted = points[sample(len(points), max(_KMEANS_ROWS, count))]
    model = KMeans(min(count, len(fitted)), n_init=starts, max_iter=50, random_state=seed)
    with threadpool_limits(1, "openmp"), warnings.catch_warnings(action="ignore"):
        return np.unique(model.fit(fitted).predict(points), return_inverse=True)[1]


def centrality(vectors: Floats, clusters: Rows) -> Floats:
    """Each row's cosine to the mean of its cluster."""
    return np.einsum("ij,ij->i", vectors, unit(sums_by(clusters, vectors))[clusters])
