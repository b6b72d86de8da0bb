import pytest
from hypothesis import given
from hypothesis import strategies as st

from byolkit import SequentialDistributedSampler


@given(st.integers(0, 50), st.integers(1, 9))
def test_shards_are_equal_contiguous_and_cover_everything(size, replicas):
    shards = [SequentialDistributedSampler(range(size), replicas, r) for r in range(replicas)]
    joined = [index for shard in shards for index in shard]
    assert {len(list(shard)) for shard in shards} == {len(shards[0])} == {-(-size // replicas)}
    assert joined[:size] == list(range(size))
    assert all(0 <= index < size for index in joined)
    assert [i for shard in shards for i in list(shard)[: shard.num_real]] == list(range(size))


def test_alone_it_serves_everything():
    assert list(SequentialDistributedSampler("abc")) == [0, 1, 2]


def test_an_impossible_rank_is_refused():
    with pytest.raises(ValueError, match="rank 2"):
        SequentialDistributedSampler("abc", 2, 2)
