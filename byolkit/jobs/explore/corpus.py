"""The vectors of a corpus, prepared once for clustering, mapping and choosing rows."""

import warnings

import numpy as np
from threadpoolctl import threadpool_limits

from byolkit.neighbors.search import (
    Floats,
    Rows,
    blocks,
    mean_of,
    neighbors,
    principal_components,
    sample,
    smoothing_count,
    sums_by,
    unit,
)

# More principal components than these take more time and memory, and cluster no better.
_CENTRED_SIZE = 128
_POINT_SIZE = 64
_GRAPH_NEIGHBORS = 20
_USUAL_CLUSTERS = 10
_KMEANS_ROWS = 20_000  # k-means is fitted on at most this many rows, and then assigns the rest.


class Corpus:
    """The distinct rows of a corpus: only the first of a row's duplicates takes part.

    Attributes:
        originals: (distinct,) the input row of each distinct row.
        distinct_of: (inputs,) the distinct row that stands for each input row.
        counts: (distinct,) the number of input rows that each stands for.
        vectors: (distinct, size) the encoder's unit vectors, perhaps in float16.
        centred: (distinct, 128) the same, centred, on their principal components.
        neighbors: (distinct, 20) each row's nearest rows, the nearest first, itself included.
        points: (distinct, 64) each centred vector averaged with its nearest neighbours, which
            keeps the topic and loses the wording. The main component comes first.
    """

    def __init__(self, vectors: Floats, firsts: Rows, num_clusters: int | None = None) -> None:
        """`firsts` (inputs,) is from `first_duplicates`.

        The unit `vectors` are of all inputs, or of the distinct ones alone, which saves a copy.
        """
        self.originals, self.distinct_of = np.unique(firsts, return_inverse=True)
        self.counts = np.bincount(self.distinct_of)
        self.vectors = vectors if len(self) == len(vectors) else vectors[self.originals]
        centre = self.vectors.mean(0, dtype=np.float32)
        self.centred = principal_components(
            lambda block: self.vectors[block] - centre, len(self), _CENTRED_SIZE
        )
        self.neighbors = neighbors(self.centred, min(_GRAPH_NEIGHBORS, len(self)))
        near = self.neighbors[:, : smoothing_count(len(self), num_clusters or _USUAL_CLUSTERS)]
        self.points = principal_components(
            lambda block: mean_of(self.centred, near[block]), len(self), _POINT_SIZE
        )

    def __len__(self) -> int:
        return len(self.originals)


def k_means(points: Floats, count: int, seed: int, centres: Floats | None = None) -> Rows:
    """Each row's cluster, starting from any `centres`. The clusters' numbers have no gaps."""
    from sklearn.cluster import KMeans

    fitted = points[sample(len(points), max(_KMEANS_ROWS, count))]
    init = "k-means++" if centres is None else centres
    model = KMeans(min(count, len(fitted)), init=init, n_init=1, max_iter=50, random_state=seed)
    # Several threads would add up in a varying order. Equal points give fewer clusters, of which
    # scikit-learn warns.
    with threadpool_limits(1, "openmp"), warnings.catch_warnings(action="ignore"):
        return np.unique(model.fit(fitted).predict(points), return_inverse=True)[1]


def centrality(vectors: Floats, clusters: Rows) -> Floats:
    """Each row's cosine to the mean of its cluster."""
    centres = unit(sums_by(clusters, vectors))
    cosines = np.empty(len(vectors), np.float32)
    for block in blocks(len(vectors)):
        cosines[block] = np.einsum("ij,ij->i", vectors[block], centres[clusters[block]])
    return cosines
