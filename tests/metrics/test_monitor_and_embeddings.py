import math

import numpy as np
import pytest
import scipy.stats

from byolkit.core.errors import UserError
from byolkit.core.runs.monitor import Monitor
from byolkit.metrics.correlation import pearson, spearman
from byolkit.metrics.embeddings import collapse_metrics, match_accuracy, warn_of_collapse

RNG = np.random.default_rng(0)


def test_the_monitor_follows_each_metric_and_reports_the_first():
    monitor = Monitor(["loss", "eval_spread:max"])
    history = [(math.nan, 1), (2.0, 3), (2.0, 2), (1.0, 0), (1.5, 3)]
    improved = [
        monitor.improved({"eval_loss": loss, "eval_spread": spread}, step)
        for step, (loss, spread) in enumerate(history)
    ]
    assert improved == [False, True, False, True, False]
    assert monitor.results() == {
        "best_eval_loss": 1.0,
        "best_eval_loss_step": 3,
        "best_eval_spread": 3,
        "best_eval_spread_step": 1,
    }


def test_a_metric_that_is_not_measured_is_named():
    with pytest.raises(UserError, match="Did you mean eval_mlm_loss"):
        Monitor(["eval_loss"]).improved({"eval_mlm_loss": 1.0}, 0)


def test_correlations_equal_scipys_with_ties():
    x, y = RNG.integers(0, 5, 50), RNG.normal(size=50).round(1)
    assert spearman(x, y) == pytest.approx(scipy.stats.spearmanr(x, y).statistic)
    assert pearson(x, y) == pytest.approx(scipy.stats.pearsonr(x, y).statistic)


def test_healthy_and_collapsed_embeddings_are_told_apart(capsys):
    def measured(embeddings):
        return {f"eval_{name}": value for name, value in collapse_metrics(embeddings).items()}

    healthy = measured(RNG.normal(size=(2000, 32)))
    assert healthy == pytest.approx({"eval_spread": 1, "eval_effective_rank": 32}, rel=0.02)
    warn_of_collapse(measured(RNG.normal(size=(2000, 32)) + 1), healthy)
    assert not capsys.readouterr().err

    one_point = 1 + 1e-3 * RNG.normal(size=(2000, 32))
    three_directions = RNG.normal(size=(2000, 3)) @ RNG.normal(size=(3, 32))
    for collapsed in (one_point, three_directions, np.zeros((9, 32)), np.full((9, 32), np.nan)):
        warn_of_collapse(measured(collapsed), healthy)
        assert "collapsing" in capsys.readouterr().err


def test_matching_gives_a_collapsed_encoder_chance():
    points = RNG.normal(size=(50, 16))
    assert match_accuracy(points + 0.01, points) == 1
    assert match_accuracy(np.ones((50, 16)), np.ones((50, 16))) == pytest.approx(1 / 50)
