"""Near-duplicates. Vectors only propose candidates, and the words or the pixels decide.

A row that is taken for a duplicate is never offered for labelling, so a false duplicate does more
harm than a missed one.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from byolkit.embedding.embedders import Embedder, ImageEmbedder
from byolkit.embedding.text_duplicates import TextComparison
from byolkit.neighbors.search import Floats, Rows, neighbors, principal_components
from byolkit.readers.inputs import Input

_COMPONENTS = 64  # of a text's vector, which are enough to find its duplicates
_NEIGHBORS = 8
_SETS_TRIED = 3  # those of the nearest earlier neighbours
_LEAST_COSINE = 0.7  # It only saves time: duplicates are far closer than this.


def first_duplicates(embedder: Embedder, items: Sequence[Input], vectors: Floats) -> Rows:
    """For each row, the number of the first row that it repeats, or else its own number.

    Args:
        items: Usable texts or images.
        vectors: (items, size) their unit vectors.
    """
    firsts = _first_equal(map(embedder.key, items))
    distinct = np.unique(firsts)
    if len(distinct) < 2:
        return firsts
    contents = [items[row].content for row in distinct]
    if isinstance(embedder, ImageEmbedder):
        from byolkit.embedding.image_duplicates import ImageComparison

        images = ImageComparison(contents, embedder.small)
        found = first_matches(images.outlines, images.repeats)
    else:
        texts = TextComparison(contents)
        worded, wording_of = np.unique(texts.firsts, return_inverse=True)
        rows = distinct[worded]
        reduced = principal_components(lambda block: vectors[rows[block]], len(rows), _COMPONENTS)
        matches = first_matches(reduced, lambda a, b: texts.repeats(worded[a], worded[b]))
        found = worded[matches][wording_of]
    firsts[distinct] = distinct[found]
    return firsts[firsts]


def _first_equal(keys: Iterable[bytes]) -> Rows:
    seen: dict[bytes, int] = {}
    return np.fromiter((seen.setdefault(key, row) for row, key in enumerate(keys)), np.int64)


def first_matches(vectors: Floats, repeats: Callable[[int, int], bool]) -> Rows:
    """A row joins a set only if it repeats that set's first row, so duplicates form no chains."""
    firsts = np.arange(len(vectors))
    for row, near in enumerate(neighbors(vectors, min(_NEIGHBORS, len(vectors)))):
        near = near[near < row]
        near = near[vectors[near] @ vectors[row] > _LEAST_COSINE]
        candidates = list(dict.fromkeys(firsts[near].tolist()))[:_SETS_TRIED]
        firsts[row] = next((first for first in candidates if repeats(row, first)), row)
    return firsts
