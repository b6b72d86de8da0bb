"""Correlations between predicted and true scores. NaN if either side is constant."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata


def pearson(first: ArrayLike, second: ArrayLike) -> float:
    with np.errstate(invalid="ignore"):
        return float(np.corrcoef(np.array([first, second]))[0, 1]) if np.size(first) > 1 else np.nan


def spearman(first: ArrayLike, second: ArrayLike) -> float:
    return pearson(rankdata(first), rankdata(second))
