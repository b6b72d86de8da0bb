import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from byolkit.core.data.examples import ExampleList, Stream, hold_out
from byolkit.core.data.order import DataOrder
from byolkit.core.data.randomness import mix, permute, uniform
from byolkit.core.options import RunOptions


def served(examples, per_device, accumulation=1, processes=1, after=0, **options):
    """For each step, the global batch's (item, seed) pairs."""
    options = RunOptions(
        per_device_train_batch_size=per_device, gradient_accumulation_steps=accumulation, **options
    )
    ranks = [
        DataOrder(examples, options, rank, processes).plans(after) for rank in range(processes)
    ]
    return [
        [
            pair
            for micro in range(accumulation)
            for plan in plans
            for pair in zip(plan.items[micro], plan.seeds[micro].tolist(), strict=True)
        ]
        for plans in zip(*ranks, strict=True)
    ]


def numbers(count, stream=False):
    return Stream(lambda: iter(range(count)), "s") if stream else ExampleList(range(count), "l")


def items(steps):
    return [item for step in steps for item, _ in step]


@given(st.integers(1, 3000), st.integers(0, 2**32))
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(np.arange(size), size, key)) == list(range(size))


def test_each_item_is_about_equally_likely_to_come_first():
    counts = np.bincount([permute([0], 10, key)[0] for key in range(2000)])
    assert 150 < counts.min() <= counts.max() < 250


def test_the_draws_that_stored_runs_rely_on_never_change():
    assert mix(0).tolist() == [0xE220A8397B1DCDAF]  # SplitMix64's published first output
    assert permute(np.arange(8), 8, 1, 42, 0).tolist() == [0, 7, 2, 1, 3, 4, 5, 6]


def test_uniform_is_uniform():
    counts, _ = np.histogram(uniform(3, np.arange(100_000)), bins=10, range=(0, 1))
    assert np.abs(counts - 10_000).max() < 400


def test_every_epoch_has_every_example_in_a_new_order():
    order = items(served(numbers(10), 4, num_train_epochs=3))
    epochs = [order[start : start + 12] for start in (0, 12, 24)]
    assert all(
        sorted(epoch[:10]) == list(range(10)) and epoch[10:] == epoch[:2] for epoch in epochs
    )
    assert len(set(map(tuple, epochs))) == 3
    assert order != items(served(numbers(10), 4, num_train_epochs=3, seed=1))


def test_drop_last_drops_unless_nothing_would_be_left():
    assert len(served(numbers(10), 4, num_train_epochs=1, dataloader_drop_last=True)) == 2
    [step] = served(numbers(3), 4, num_train_epochs=1, dataloader_drop_last=True)
    assert set(items([step])) == {0, 1, 2}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("count", "per_device", "accumulation"), [(10, 3, 1), (14, 2, 4), (20, 2, 3)]
)
def test_a_start_after_any_step_serves_the_rest(stream, count, per_device, accumulation):
    settings = (numbers(count, stream), per_device, accumulation)
    whole = served(*settings, max_steps=12)
    assert len(whole) == 12
    for done in range(13):
        assert served(*settings, after=done, max_steps=12) == whole[done:]


@given(st.integers(1, 40), st.booleans(), st.permutations([1, 2, 3]))
def test_the_global_batch_does_not_depend_on_how_it_is_divided(count, stream, layout):
    examples = numbers(count, stream)
    assert served(examples, *layout, max_steps=9) == served(examples, 6, max_steps=9)


def test_a_late_start_in_a_huge_set_needs_neither_time_nor_memory():
    [step] = served(numbers(10**15), 4, after=10**12, max_steps=10**12 + 1)
    assert len(set(items([step]))) == 4


@pytest.mark.parametrize(("total", "held_out"), [(2, 1), (10, 2), (1000, 50), (100_000, 2000)])
def test_the_held_out_part_is_small_and_apart(total, held_out):
    train, evaluation = (part.take(range(len(part))) for part in hold_out(numbers(total)))
    assert len(evaluation) == held_out
    assert sorted(train + evaluation) == list(range(total))
