"""Geometry on many unit vectors, in bounded time and memory. Every result repeats."""

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Rows = NDArray[np.int64]

_COMPARED_WITH_ALL, _CELL, _CELLS_OF_A_ROW = 20_000, 500, 4
_COSINES_AT_ONCE = 4_000_000  # 16 MB


def unit(vectors: Floats) -> Floats:
    return torch.nn.functional.normalize(torch.from_numpy(vectors)).numpy()


def sample(count: int, most: int) -> Rows:
    """At most so many of the row numbers, in order."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def nearest(queries: Floats, known: Floats, count: int) -> tuple[Floats, Rows]:
    """For each query, the cosines and the numbers of the nearest known rows, the nearest first."""
    count = min(count, len(known))
    cosines = torch.empty(len(queries), count)
    rows = torch.empty(len(queries), count, dtype=torch.int64)
    # One buffer serves all blocks. Small results between freed blocks would fragment the heap.
    step = int(np.clip(_COSINES_AT_ONCE // max(len(known), 1), 1, max(len(queries), 1)))
    buffer = torch.empty(step, len(known))
    for start in range(0, len(queries), step):
        block = torch.from_numpy(queries[start : start + step])
        similarity = torch.mm(block, torch.from_numpy(known).T, out=buffer[: len(block)])
        cosines[start : start + step], rows[start : start + step] = similarity.topk(count)
    return cosines.numpy(), rows.numpy()


def neighbors(vectors: Floats, count: int) -> Rows:
    """Each row's nearest rows, itself among them. A large corpus is searched cell by cell."""
    if len(vectors) <= _COMPARED_WITH_ALL:
        return nearest(vectors, vectors, count)[1]
    seeds = vectors[sample(len(vectors), len(vectors) // _CELL)]
    cells = nearest(vectors, seeds, _CELLS_OF_A_ROW)[1]
    found = np.arange(len(vectors)).repeat(count).reshape(-1, count)
    for cell in np.unique(cells[:, 0]):
        own, near = np.flatnonzero(cells[:, 0] == cell), np.flatnonzero((cells == cell).any(1))
        found[own, : len(near)] = near[nearest(vectors[own], vectors[near], count)[1]]
    return found


def mean_of(vectors: Floats, rows: Rows) -> Floats:
    """For each line of row numbers, the direction of those rows' mean."""
    bags = torch.nn.functional.embedding_bag(torch.from_numpy(rows), torch.from_numpy(vectors))
    return unit(bags.numpy())


def sums_by(groups: Rows, values: Floats) -> Floats:
    sums = torch.zeros(groups.max() + 1, values.shape[1])
    return sums.index_add_(0, torch.from_numpy(groups).long(), torch.from_numpy(values)).numpy()


def condensed(vectors: Floats, targets: Floats, most: int) -> tuple[Floats, Floats]:
    """About `most` rows that stand for them all: the means of small cells within each class."""
    if len(vectors) <= most:
        return vectors, targets
    classes, cells = targets.argmax(1), np.zeros(len(vectors), np.int64)
    for own in (np.flatnonzero(classes == number) for number in np.unique(classes)):
        seeds = own[sample(len(own), 1 + most * len(own) // len(vectors))]
        cells[own] = seeds[nearest(vectors[own], vectors[seeds], 1)[1][:, 0]]
    _, cells, sizes = np.unique(cells, return_inverse=True, return_counts=True)
    return unit(sums_by(cells, vectors)), sums_by(cells, targets) / np.float32(sizes[:, None])


class SmoothedCorpus:
    """Unlabelled rows, each drawn towards its neighbours, which tells its topic from its wording.

    Rows have fewer neighbours where each of the expected `parts` has few rows.
    """

    def __init__(self, vectors: Floats, parts: int) -> None:
        self.vectors, self._centre = vectors, vectors.mean(0)
        self.centred = unit(vectors - self._centre)
        self.neighbors = neighbors(self.centred, min(10, 1 + len(vectors) // (2 * parts)))
        self.smooth = mean_of(self.centred, self.neighbors)

    def around(self, vectors: Floats) -> Floats:
        """For any rows, the mean of their smooth neighbours in the corpus."""
        count = self.neighbors.shape[1]
        return mean_of(self.smooth, nearest(unit(vectors - self._centre), self.centred, count)[1])
