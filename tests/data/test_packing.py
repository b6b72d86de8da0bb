import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from byolkit.tokens.packing import pack


@given(st.lists(st.integers(1, 128), min_size=1, max_size=80), st.integers(128, 512))
def test_texts_neither_overlap_nor_cross_rows(lengths, max_width):
    rows, width, starts = pack(lengths, max_width)
    used = np.zeros(rows * width, int)
    for start, length in zip(starts, lengths, strict=True):
        assert start % width + length <= width
        used[start : start + length] += 1
    assert used.max() == 1
    assert width <= max_width
    assert rows * width <= len(lengths) * max(lengths) * 1.05


def test_sentences_leave_almost_no_padding():
    batches = np.random.default_rng(0).lognormal(3.1, 0.45, (50, 64)).astype(int).clip(4, 128)
    placements = [pack(lengths.tolist(), 512) for lengths in batches]
    assert batches.sum() / sum(p.rows * p.width for p in placements) > 0.97
