"""The map: a place in the plane for every row, near the rows that it resembles."""

import numpy as np
from threadpoolctl import threadpool_limits

from byolkit.neighbors.search import Floats, nearest, sample

_LANDMARKS = 2000  # t-SNE takes seconds for this many rows, and minutes for 100,000.
_FEWEST_FOR_TSNE = 5
_NEAR_LANDMARKS = 4
_INVERSE_TEMPERATURE = 20  # A landmark whose cosine is 0.05 less weighs about a third as much.
# The next two are fractions of the map's standard deviation.
_REACH = 0.25  # A row between two distant islands would lie in neither.
_JITTER = 0.012  # Rows beside one landmark would otherwise hide each other.


def map_positions(points: Floats, seed: int) -> Floats:
    """(rows, size) unit vectors to (rows, 2).

    t-SNE places a sample of landmarks, and each row goes between the landmarks nearest to it.
    """
    from sklearn.manifold import TSNE

    landmarks = points[sample(len(points), _LANDMARKS)]
    if len(np.unique(landmarks, axis=0)) < _FEWEST_FOR_TSNE:
        return points[:, [-1, 0]]
    tsne = TSNE(perplexity=min(30, len(landmarks) / 4), max_iter=500, random_state=seed)
    with threadpool_limits(1, "openmp"):  # Several threads would add up in a varying order.
        places = tsne.fit_transform(landmarks)
    places /= places.std()

    cosines, near = nearest(points, landmarks, _NEAR_LANDMARKS)
    weights = np.exp(_INVERSE_TEMPERATURE * (cosines - cosines[:, :1]))
    weights *= np.linalg.norm(places[near] - places[near[:, :1]], axis=2) < _REACH
    between = (weights[..., None] * places[near]).sum(1) / weights.sum(1, keepdims=True)
    return between + np.random.default_rng(seed).normal(0, _JITTER, between.shape)
