import json
from pathlib import Path

import pytest
import torch
from support.scripts import ROOT, run_forked
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from byolkit import Evaluator, SequentialDistributedSampler

NUMBERS = torch.arange(7.0)


def test_losses_are_averaged_over_examples_not_batches():
    evaluator = Evaluator(DataLoader(NUMBERS, batch_size=4))
    assert evaluator.evaluate(nn.Identity(), lambda _, x: x.mean()) == {"eval_loss": 3.0}
    weighted = evaluator.evaluate(
        nn.Identity(), lambda _, x: {"mlm_loss": x, "mlm_loss_weight": x}, name="wiki"
    )
    assert weighted == {"eval_wiki_mlm_loss": pytest.approx(91 / 21)}


def test_compute_metrics_gets_predictions_of_differing_lengths_in_order():
    def compute_metrics(outputs):
        assert outputs["predictions"].tolist() == [[1, -100], [2, 3]]
        return {"count": len(outputs["labels"])}

    evaluator = Evaluator(
        [torch.tensor([[1]]), torch.tensor([[2, 3]])], compute_metrics=compute_metrics
    )
    metrics = evaluator.evaluate(nn.Identity(), lambda _, x: {"predictions": x, "labels": x[:, 0]})
    assert metrics == {"eval_count": 2}


@pytest.mark.parametrize(
    ("compute_metrics", "expected"),
    [
        (None, {"eval_is_odd": 3 / 7, "eval_batch_mean": 3, "eval_read": 3}),
        (
            lambda outputs: {"top": outputs.get("read").max()},
            {"eval_is_odd": 3 / 7, "eval_batch_mean": 3, "eval_top": 6},
        ),
        (lambda outputs: {"count": len(dict(**outputs))}, {"eval_count": 5}),
    ],
)
def test_an_output_that_nothing_reads_is_averaged(compute_metrics, expected):
    def predict(model, x):
        return {
            "is_odd": x % 2 == 1,
            "batch_mean": x.mean(),
            "read": x,
            "labels": x,
            "wide": x[:, None],
        }

    evaluator = Evaluator(DataLoader(NUMBERS, batch_size=4), compute_metrics=compute_metrics)
    assert evaluator.evaluate(nn.Identity(), predict) == pytest.approx(expected)


def test_each_module_gets_its_mode_back_even_after_an_error():
    model = nn.Sequential(nn.Dropout(), nn.Dropout().eval())

    def predict(model, batch):
        assert not model[0].training
        assert not torch.is_grad_enabled()
        raise KeyError

    with pytest.raises(KeyError):
        Evaluator([NUMBERS]).evaluate(model, predict)
    assert [module.training for module in model.modules()] == [True, True, False]


def test_what_would_miscount_is_refused():
    with pytest.raises(ValueError, match="twice or never"):
        Evaluator(DataLoader(NUMBERS, sampler=DistributedSampler(NUMBERS, 2, 0)))
    padded = DataLoader(NUMBERS, 4, sampler=SequentialDistributedSampler(NUMBERS, 2, 1))
    with pytest.raises(ValueError, match="one loss for each example"):
        Evaluator(padded).evaluate(nn.Identity(), lambda _, x: x.mean())


def test_real_processes_count_every_example_once_and_share_batch_norm():
    processes = 3
    run_forked(ROOT / "tests/pt/collectives_worker.py", processes=processes)
    for rank in range(processes):
        report = json.loads(Path(f"rank-{rank}.json").read_text())
        assert report["world"] == processes
        for count in (1, 7, 32, 97):
            expected = {"eval_loss": (count - 1) / 2, "eval_count": count, "eval_in_order": 1}
            assert report[str(count)] == expected
        assert report["batch_norm_error"] < 1e-5
