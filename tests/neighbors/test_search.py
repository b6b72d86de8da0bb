import numpy as np
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from byolkit.neighbors import search

VECTORS = normalize(np.random.default_rng(0).normal(size=(3000, 6))).astype(np.float32)


def test_a_search_in_blocks_is_exact(monkeypatch):
    monkeypatch.setattr(search, "_COSINES_AT_ONCE", 7 * 200)
    exact = NearestNeighbors(n_neighbors=3, metric="cosine").fit(VECTORS[:200])
    distances, rows = exact.kneighbors(VECTORS[200:300])
    cosines, found = search.nearest(VECTORS[200:300], VECTORS[:200], 3)
    assert (found == rows).all()
    np.testing.assert_allclose(cosines, 1 - distances, atol=1e-5)


def test_a_large_corpus_is_searched_in_cells(monkeypatch):
    monkeypatch.setattr(search, "_EXACT_SEARCH_ROWS", 1500)
    monkeypatch.setattr(search, "_CELL_ROWS", 100)
    exact = NearestNeighbors(n_neighbors=5).fit(VECTORS).kneighbors(VECTORS)[1]
    assert (search.neighbors(VECTORS, 5)[:, None] == exact[..., None]).any(2).mean() > 0.95
