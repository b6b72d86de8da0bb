"""The summary's advice, as a user meets it."""

import pytest
from support.scripts import TEXT, run_here
from support.text import toy_options

from byolkit.core.runs import hardware


@pytest.mark.parametrize(
    ("flags", "in_use", "is_advised"),
    [({"avx512_bf16"}, "no", True), ({"avx512_bf16"}, "bf16", False), ({"avx512f"}, "no", False)],
)
def test_a_run_names_a_faster_precision_only_if_there_is_one(
    flags, in_use, is_advised, tiny_model, corpus, monkeypatch, capsys
):
    monkeypatch.setattr(hardware, "cpu_flags", lambda: flags)
    options = toy_options(tiny_model(), corpus, max_steps=1)
    assert run_here(TEXT, env={"ACCELERATE_MIXED_PRECISION": in_use}, **options) == 0
    assert ("--mixed_precision bf16" in capsys.readouterr().out) == is_advised


def test_a_gpu_is_advised_by_its_generation_whatever_the_cpu_can_do(monkeypatch):
    monkeypatch.setattr(hardware, "cpu_flags", lambda: {"amx_bf16"})
    pascal, turing, hopper = (6, 1), (7, 5), (9, 0)
    advice = [hardware.faster_precision("cuda", gpu) for gpu in (pascal, turing, hopper)]
    assert advice == [None, "fp16", "bf16"]
