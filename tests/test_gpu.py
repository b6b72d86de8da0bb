"""What only a GPU can show, and the GPU check at toy size. No download is needed."""

import re
import sys
import warnings
from pathlib import Path

import pytest
import torch
from support.scripts import (
    ROOT,
    flags,
    launcher,
    logged,
    results,
    run_here,
    run_process,
    signal_at,
    toy_jobs,
)

from byolkit.core.runs import Run

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["text", "image", "coil"])
def job(request, tiny_model, corpus, pictures, beir, labelled):
    """A script, and toy options without dropout."""
    script, options = toy_jobs(tiny_model(dropout=0.0), corpus, pictures, beir, labelled)[
        request.param
    ]
    return script, options | {"max_steps": 6}


@needs_a_gpu
def test_the_gpu_logs_what_the_cpu_logs(job):
    script, options = job
    assert run_here(script, **options | {"output_dir": "cpu"}) == 0
    assert run_here(script, cpu=False, **options) == 0
    assert torch.cuda.get_device_name() in Path("run/environment.json").read_text()
    assert logged("run", "loss") == pytest.approx(logged("cpu", "loss"), rel=2e-2)


@needs_a_gpu
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_mixed_precision_trains_and_resumes(job, precision):
    script, options = job
    settings = {"cpu": False, "env": {"ACCELERATE_MIXED_PRECISION": precision}}
    with signal_at(15):
        assert run_here(script, **settings, **options | {"max_steps": 30}) == 143
    assert run_here(script, **settings, **options | {"max_steps": 30}) == 0
    assert results("run")["skipped_steps"] < 15
    assert results("run")["train_loss"] > 0


@needs_a_gpu
def test_a_step_waits_for_the_device_once(job, monkeypatch):
    script, options = job
    steps = Run.steps
    syncs = []

    def watched(run, loader):
        for step, batches in steps(run, loader):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                try:
                    yield step, batches
                finally:
                    torch.cuda.set_sync_debug_mode("default")
            syncs.append(sum("synchroniz" in str(warning.message) for warning in caught))

    monkeypatch.setattr(Run, "steps", watched)
    quiet = {"logging_steps": 100, "eval_steps": 100, "save_steps": 100}
    assert run_here(script, cpu=False, **options | quiet) == 0
    assert syncs[2:5] == [1, 1, 1]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_log_what_one_logs(job):
    script, options = job
    half = {"per_device_train_batch_size": options["per_device_train_batch_size"] // 2}
    output = run_process([*launcher(2), script, *flags(options | half)], cpu=False)
    assert "x 2 devices" in output
    assert run_here(script, cpu=False, **options | {"output_dir": "alone"}) == 0
    assert logged("run", "loss") == pytest.approx(logged("alone", "loss"), rel=2e-2)


def test_the_gpu_check_runs_at_toy_size():
    """One check of each kind."""
    checks = ["train/sentences/fp32", "use/search", "speed/static"]
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", "--checks", *checks]
    run_process(command, timeout=600)
    report = Path("gpu-check.md").read_text()
    assert report.count("| passed |") == 4
    assert re.search(r"resumed; first loss (\S+) \(CPU \1\)", report)
    assert re.search(r"examples a second; \d+% waiting for data; \S+ of the matmul rate", report)
