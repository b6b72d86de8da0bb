import pytest
import torch
import transformers

from byolkit.core.options import RunOptions
from byolkit.core.runs.schedules import ema_schedule, learning_rate_schedule


def rates(total, **options):
    schedule = learning_rate_schedule(RunOptions(learning_rate=1.0, **options), total)
    return [schedule(step) for step in range(1, total + 1)]


@pytest.mark.parametrize("kind", ["linear", "cosine", "constant_with_warmup"])
def test_it_is_transformers_schedule_without_the_step_at_rate_zero(kind):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    [factor] = transformers.get_scheduler(kind, optimizer, 4, 20).lr_lambdas
    expected = [factor(step) for step in [*range(1, 5), *range(4, 20)]]
    assert rates(20, lr_scheduler_type=kind, warmup_steps=4) == pytest.approx(expected)


def test_a_warm_up_longer_than_the_run_is_shortened():
    assert rates(4, warmup_steps=1000) == [0.25, 0.5, 0.75, 1.0]


def test_the_ratio_counts_only_without_warmup_steps():
    assert rates(100, warmup_ratio=0.07).index(1.0) == 6
    assert rates(100, warmup_ratio=0.07, warmup_steps=0)[0] == 1.0


def test_ema_decay_is_constant_or_rises_to_one():
    cosine = ema_schedule(0.9, 100)
    assert [cosine(step) for step in (1, 51, 101)] == pytest.approx([0.9, 0.95, 1.0])
    assert ema_schedule(0.9, 100, "constant")(77) == 0.9
