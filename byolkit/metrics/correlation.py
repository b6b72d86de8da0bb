"""Correlations between predicted and true scores. NaN if either side is constant."""

import numpy as np
from numpy.typing import ArrayLike


def pearson(first: ArrayLike, second: ArrayLike) -> float:
    if np.size(first) < 2:
        return np.nan
    with np.errstate(invalid="ignore"):
        return float(np.corrcoef(np.array([first, second]))[0, 1])


def spearman(first: ArrayLike, second: ArrayLike) -> float:
    from scipy.stats import rankdata  # its import takes a tenth of a short run

    return pearson(rankdata(first), rankdata(second))
