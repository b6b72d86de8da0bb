"""What GPUs and clusters need, as far as CPUs can show it."""

import copy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.models import tiny_masked_lm
from support.scripts import ROOT, TEXT, refusal, run_forked, run_here
from support.text import toy_options
from torch import nn

from byolkit.core import pt
from byolkit.core.data.examples import ExampleList
from byolkit.core.errors import UserError
from byolkit.core.options import LoaderOptions
from byolkit.core.pt.devices import device_errors
from byolkit.core.pt.loaders import MicroBatches
from byolkit.encoders import Packer, encode, pool


def test_a_gpu_meets_few_shapes_and_the_same_states():
    encoder = tiny_masked_lm().base_model.eval()
    exact = Packer.for_encoder(encoder, 1)
    coarse, rng = replace(exact, has_few_shapes=True), np.random.default_rng(0)
    lengths = rng.lognormal(3.1, 0.45, (300, 64)).astype(int).clip(4, 128)
    batches = [[rng.integers(5, 125, size).tolist() for size in sizes] for sizes in lengths]
    packed = list(map(coarse, batches))
    assert len({texts.input_ids.shape for texts in packed}) <= 4
    assert lengths.sum() / sum(texts.input_ids.numel() for texts in packed) > 0.85
    vectors = [
        pool(encode(encoder, texts), texts, "mean") for texts in (packed[0], exact(batches[0]))
    ]
    torch.testing.assert_close(*vectors, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "env",
    [
        {"ACCELERATE_USE_DEEPSPEED": "true"},
        {"ACCELERATE_USE_MEGATRON_LM": "true"},
        {"ACCELERATE_MIXED_PRECISION": "fp8"},
    ],
    ids=str,
)
def test_what_is_unsupported_is_refused_plainly(env, capsys):
    assert any(cure in refusal(capsys, TEXT, env=env) for cure in ("MULTI_GPU", "bf16"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="this GPU is used")
def test_a_gpu_that_goes_unused_is_explained(tiny_model, corpus, capsys, monkeypatch):
    monkeypatch.setattr("byolkit.core.runs.hardware._has_nvidia_gpu", lambda: True)
    options = toy_options(tiny_model(), corpus, max_steps=1)
    for number, (env, cause) in enumerate(
        [({}, "CUDA"), ({"CUDA_VISIBLE_DEVICES": ""}, "hides it")]
    ):
        assert run_here(TEXT, cpu=False, env=env, **options | {"output_dir": number}) == 0
        assert cause in capsys.readouterr().err.partition("though there is a GPU")[2]
    assert run_here(TEXT, **options) == 0
    assert "GPU" not in capsys.readouterr().err


@pytest.mark.parametrize(("device", "may_hurry"), [("cuda", True), ("mps", False)])
def test_only_a_copy_to_cuda_is_not_waited_for(device, may_hurry):
    class Batch:
        def to(self, device, non_blocking=False):
            return device.type, non_blocking

    accelerator = SimpleNamespace(process_index=0, num_processes=1, device=torch.device(device))
    examples = ExampleList([0], "")
    examples.is_on_device = True  # so that no memory is pinned
    loader = pt.StepLoader(examples, lambda *_: Batch(), LoaderOptions(), accelerator)
    _, _, batches = next(loader.after(0))
    assert batches == [(device, may_hurry)]


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB, max allowed: 9.07 GB)."),
        RuntimeError("Invalid buffer size: 14.58 GB"),
        torch.OutOfMemoryError("CUDA out of memory."),
    ],
    ids=["mps", "mps-buffer", "cuda"],
)
def test_out_of_memory_is_a_message_on_every_device(error):
    with pytest.raises(UserError, match=r"out of memory\. Less"), device_errors("Less."):
        raise error


def test_every_family_trains_on_two_processes_and_a_slow_one_is_waited_for():
    run_forked(ROOT / "tests/pt/families_worker.py", processes=2)
    assert Path("trained").read_text().split() == [
        "albert",
        "longformer",
        "esm",
        "mpnet",
        "distilbert",
    ]


def test_any_batch_wide_loss_gets_the_large_batchs_value_and_gradient():
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {"net": nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.3), nn.BatchNorm1d(4))}
    )
    model.temperature = nn.Parameter(torch.tensor(2.0))
    batches, reference = MicroBatches(torch.randn(3, 5, 3)), copy.deepcopy(model)

    def loss(outputs, model=model):
        return (torch.cat(outputs).T.cov() * model.temperature).square().sum()

    cache, total = pt.GradientCache(batches, model, model.net, loss), 0
    for batch in pt.accumulate(batches, model):
        part = cache.surrogate_loss(model.net(batch))
        part.backward()
        total += part
    expected = loss(
        [reference.net(batch) for batch in pt.accumulate(batches, reference)], reference
    )
    expected.backward()
    torch.testing.assert_close(total, expected)
    torch.testing.assert_close(*([w.grad for w in m.parameters()] for m in (model, reference)))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_batch_norm_that_does_more_is_left_alone_and_named(capsys):
    from timm.layers import BatchNormAct2d

    model = nn.Sequential(nn.BatchNorm2d(2), BatchNormAct2d(2))
    pt.sync_batch_norm(model, SimpleNamespace(num_processes=2), 4)
    assert (type(model[0]) is nn.BatchNorm2d, type(model[1])) == (False, BatchNormAct2d)
    assert "BatchNormAct2d" in capsys.readouterr().err
