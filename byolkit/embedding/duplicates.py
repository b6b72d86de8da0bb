"""Near-copies. Vectors also bring the merely similar together, so the surface has the last word."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image

from byolkit.embedding.embedders import Embedder, ImageEmbedder
from byolkit.neighbors.search import Floats, Rows, neighbors, sample, unit
from byolkit.readers.inputs import Input

Test = Callable[[int, int], bool]


def first_duplicates(embedder: Embedder, items: Sequence[Input], vectors: Floats) -> Rows:
    """For each row, the number of the first of its near-copies, which may be its own."""
    seen: dict[bytes, int] = {}
    firsts = np.array([seen.setdefault(embedder.key(item), n) for n, item in enumerate(items)])
    distinct = np.unique(firsts)
    contents = [items[row].content for row in distinct]
    if isinstance(embedder, ImageEmbedder):
        vectors, are_copies = _pixels(map(embedder.small, contents))
    else:
        vectors, are_copies = vectors[distinct], _letters(contents)
    for row, near in enumerate(np.sort(neighbors(vectors, min(8, len(vectors))))):
        near = near[(near < row) & (vectors[near] @ vectors[row] > 0.7)]
        other = next((other for other in near if are_copies(row, other)), row)
        firsts[distinct[row]] = firsts[distinct[other]]
    return firsts[firsts]


def _letters(texts: Sequence[str]) -> Test:
    """Most runs of letters are shared, apart from those of a signature that many texts have."""

    def plain(row: int) -> str:
        text = re.sub(r"\d{4,}", "0", texts[row].casefold())  # a ticket's or an order's number
        return re.sub(r"[\s.,;:!?'\"]+", " ", f" {text} ")

    def runs(text: str) -> set[str]:
        length = 3 if len(text) < 1000 else 6  # long texts share most short runs
        return {text[at : at + length] for at in range(len(text) - length + 1)}

    some = sample(len(texts), 500)
    counts = Counter(run for row in some for run in runs(plain(row)))
    common = {run for run, count in counts.items() if count > max(10, len(some) / 2)}
    own = lru_cache(2000)(lambda row: runs(plain(row)) - common)

    def are_copies(a: int, b: int) -> bool:
        if 2 * len(own(a) & own(b)) <= 0.84 * (len(own(a)) + len(own(b))):
            return False
        # In a short text, the same words in another order are a paraphrase.
        return len(texts[a]) > 190 or SequenceMatcher(None, plain(a), plain(b)).ratio() > 0.91

    return are_copies


def _pixels(pictures: Iterable[Image.Image]) -> tuple[Floats, Test]:
    """The colours agree roughly, and in grey one matches some slight crop of the other."""
    tiny = [
        (np.array(p.resize((8, 8))), np.array(p.resize((32, 32)).convert("L"))) for p in pictures
    ]
    colours = np.array([colour for colour, _ in tiny], np.float32)
    # Each of these matrices takes a few percent off the ends of 32 pixels, and gives 16.
    eye, ends = Image.fromarray(np.eye(32, dtype=np.float32)), product((0, 1, 2), repeat=2)
    crops = np.array([eye.resize((32, 16), box=(0, a, 32, 32 - b)) for a, b in ends])

    def are_copies(a: int, b: int) -> bool:
        first, second = (
            _contrasts((crops[:, None] @ tiny[row][1] @ crops.mT).reshape(81, -1)) for row in (a, b)
        )
        in_grey = max((first @ second[0]).max(), (second @ first[0]).max())
        return in_grey > 0.965 and _contrasts(colours[[a, b]]).prod(0).sum() > 0.7

    return _contrasts(colours.mean(3)), are_copies


def _contrasts(pictures: Floats) -> Floats:
    """Vectors whose cosines are the images' correlations."""
    values = pictures.reshape(len(pictures), -1)
    return unit(values - values.mean(1, keepdims=True))
