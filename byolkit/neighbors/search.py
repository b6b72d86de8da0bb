"""Nearest neighbours and means of many unit vectors, in bounded memory. Every result repeats.

`unit`, `principal_components` and `sums_by` also take float16, in which a large corpus is kept.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Rows = NDArray[np.int64]

_COSINES_AT_ONCE = 2_000_000  # 8 MB
_EXACT_SEARCH_ROWS = 20_000  # An exact search among more rows takes minutes.
_CELL_ROWS = 500
_CELLS_PER_ROW = 4  # A row is a candidate in this many of the cells nearest to it.
_SMOOTHING_NEIGHBORS = 10


def unit(vectors: Floats) -> Floats:
    """Each row at length 1. A row of zeros stays."""
    return torch.nn.functional.normalize(torch.from_numpy(vectors).float()).numpy()


def sample(count: int, most: int) -> Rows:
    """A fixed random choice of at most `most` of the numbers below `count`, in order."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def blocks(count: int, size: int = 4096) -> Iterator[slice]:
    """Slices that cover `count` rows, for work whose temporary arrays would be too large."""
    return (slice(start, start + size) for start in range(0, count, size))


def nearest(queries: Floats, known: Floats, count: int) -> tuple[Floats, Rows]:
    """The cosines and the numbers of each query's nearest known rows, the nearest first.

    Both results have the shape (queries, count), or fewer columns if fewer rows are known.
    """
    count = min(count, len(known))
    cosines = torch.empty(len(queries), count)
    rows = torch.empty(len(queries), count, dtype=torch.int64)
    # One buffer serves all blocks. Small results between freed blocks would fragment the heap.
    size = int(np.clip(_COSINES_AT_ONCE // max(len(known), 1), 1, max(len(queries), 1)))
    buffer = torch.empty(size, len(known))
    for block in blocks(len(queries), size):
        some = torch.from_numpy(queries[block])
        similarity = torch.mm(some, torch.from_numpy(known).T, out=buffer[: len(some)])
        cosines[block], rows[block] = similarity.topk(count)
    return cosines.numpy(), rows.numpy()


def neighbors(vectors: Floats, count: int) -> Rows:
    """(rows, count): each row's nearest rows, the nearest first, itself included.

    A large corpus is divided into cells around random rows, and searched approximately.
    """
    if len(vectors) <= _EXACT_SEARCH_ROWS:
        return nearest(vectors, vectors, count)[1]
    centres = vectors[sample(len(vectors), len(vectors) // _CELL_ROWS)]
    cells = nearest(vectors, centres, _CELLS_PER_ROW)[1]
    found = np.arange(len(vectors)).repeat(count).reshape(-1, count)
    for cell in np.unique(cells[:, 0]):
        members = np.flatnonzero(cells[:, 0] == cell)
        candidates = np.flatnonzero((cells == cell).any(1))
        # Many equal vectors all fall into one cell.
        candidates = candidates[sample(len(candidates), _EXACT_SEARCH_ROWS)]
        known = vectors[candidates]
        for block in blocks(len(members)):
            near = nearest(vectors[members[block]], known, count)[1]
            found[members[block], : len(candidates)] = candidates[near]
    return found


def mean_of(vectors: Floats, rows: Rows) -> Floats:
    """For each line of `rows` (lines, count), the mean of those vectors, at unit length."""
    means = torch.nn.functional.embedding_bag(torch.from_numpy(rows), torch.from_numpy(vectors))
    return torch.nn.functional.normalize(means, out=means).numpy()


def principal_components(read: Callable[[slice], Floats], num_rows: int, count: int) -> Floats:
    """(rows, count): unit vectors on the main axes through the origin, the main axis first.

    `read` gives a block of the vectors (rows, size), so that they need never be held all at once.
    """
    scatter = np.zeros((1, 1), np.float32)
    for block in blocks(num_rows):
        directions = unit(read(block))
        scatter = scatter + directions.T @ directions
    axes = np.linalg.eigh(scatter)[1][:, ::-1][:, :count].copy()
    components = np.empty((num_rows, axes.shape[1]), np.float32)
    for block in blocks(num_rows):
        components[block] = unit(read(block) @ axes)
    return components


def sums_by(clusters: Rows, values: Floats) -> Floats:
    """(clusters, size): the sum of the `values` (rows, size) in each cluster."""
    sums = torch.zeros(clusters.max() + 1, values.shape[1])
    for block in blocks(len(values)):
        rows = torch.from_numpy(values[block]).float()
        sums.index_add_(0, torch.from_numpy(clusters[block]).long(), rows)
    return sums.numpy()


def condensed(vectors: Floats, targets: Floats, most: int) -> tuple[Floats, Floats]:
    """About `most` vectors and targets that stand for all: the means of cells within each class."""
    if len(vectors) <= most:
        return vectors, targets
    classes = targets.argmax(1)
    cells = np.zeros(len(vectors), np.int64)
    for number in np.unique(classes):
        members = np.flatnonzero(classes == number)
        centres = members[sample(len(members), 1 + most * len(members) // len(vectors))]
        cells[members] = centres[nearest(vectors[members], vectors[centres], 1)[1][:, 0]]
    _, cells, sizes = np.unique(cells, return_inverse=True, return_counts=True)
    return unit(sums_by(cells, vectors)), sums_by(cells, targets) / np.float32(sizes[:, None])


def smoothing_count(num_rows: int, num_clusters: int) -> int:
    """How many neighbours a row is averaged with: at most half of an average cluster."""
    return min(_SMOOTHING_NEIGHBORS, 1 + num_rows // (2 * num_clusters))


class SmoothedCorpus:
    """Unlabelled rows, each averaged with its neighbours: that keeps the topic, not the wording.

    Attributes:
        vectors: (rows, size) unit vectors.
        centred: (rows, size) the same without their mean, at unit length.
        neighbors: (rows, count) each row's nearest rows, itself included.
        smooth: (rows, size) the mean of those centred neighbours, at unit length.
    """

    def __init__(self, vectors: Floats, num_clusters: int) -> None:
        self.vectors = vectors
        self._centre = vectors.mean(0)
        self.centred = np.empty_like(vectors)
        for block in blocks(len(vectors)):
            self.centred[block] = unit(vectors[block] - self._centre)
        self.neighbors = neighbors(self.centred, smoothing_count(len(vectors), num_clusters))
        self.smooth = mean_of(self.centred, self.neighbors)

    def around(self, vectors: Floats) -> Floats:
        """For any unit vectors, the mean of their smoothed neighbours in the corpus."""
        count = self.neighbors.shape[1]
        return mean_of(self.smooth, nearest(unit(vectors - self._centre), self.centred, count)[1])
