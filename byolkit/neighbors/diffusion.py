"""Diffusion on a mutual kNN graph: vectors flow together within a cluster, whatever its size."""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

_MAX_LINKS = 20  # from each row
_ROWS_FOR_A_LINK = 100  # a small corpus has small clusters, which more links would join
_ONE_WAY_WEIGHT = 0.05  # a link that is not returned often leads out of its cluster
_ORIGINAL_WEIGHT = 0.7  # of a row's first vector, which keeps the order within a cluster


def num_links(rows: int) -> int:
    """How many of its nearest rows, itself among them, each row is linked to."""
    return min(_MAX_LINKS, max(2, rows // _ROWS_FOR_A_LINK), rows)


def diffuse(vectors: Tensor, nearest: Tensor, rounds: int) -> tuple[Tensor, float]:
    """The unit vectors after diffusion, and the mean norm that they kept in its last round.

    `vectors` has shape (rows, size). `nearest` has shape (rows, links): each row's nearest rows,
    the nearest first. In each round a row moves to the mean of those that it is linked with, and
    the rows are centred again. So without clusters, the norm goes to 0.
    """
    graph = _transition_matrix(nearest.cpu().numpy())
    columns = torch.from_numpy(graph.indices).long().to(vectors.device)
    offsets = torch.from_numpy(graph.indptr[:-1]).long().to(vectors.device)
    weights = torch.from_numpy(graph.data).to(vectors)

    moved = vectors
    directions = torch.zeros_like(vectors)  # early rounds show small clusters, and late ones large
    for _ in range(rounds):
        # A sparse matrix times a dense one, in the form that every device has.
        moved = embedding_bag(columns, moved, offsets, mode="sum", per_sample_weights=weights)
        moved -= moved.mean(0)
        directions += normalize(moved)
    diffused = normalize(normalize(directions) + _ORIGINAL_WEIGHT * vectors)
    return diffused, float(moved.norm(dim=1).mean())


def _transition_matrix(nearest: np.ndarray) -> csr_array:
    """Each row sums to 1. A link weighs the geometric mean of both ends' 1 / sqrt(rank)."""
    rows, links = nearest.shape
    by_rank = np.tile(np.arange(1, links + 1) ** -0.5, rows)
    directed = csr_array((by_rank, nearest.flatten(), np.arange(rows + 1) * links), (rows, rows))
    graph = (directed * directed.T).sqrt() + _ONE_WAY_WEIGHT * (directed + directed.T) / 2
    return csr_array(graph / graph.sum(1)[:, None])
