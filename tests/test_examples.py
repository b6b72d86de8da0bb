"""The two small examples, and `byolkit check-resume` on them."""

import ast
import sys
from pathlib import Path

import pytest
import torch
from support.scripts import (
    MINIMAL_SIGNALS,
    MINIMAL_TEXT,
    ROOT,
    assert_close_logs,
    assert_resumes_exactly,
    edited_copy,
    flags,
    forked,
    logged,
    minimal_text_options,
    refusal,
    run_here,
    run_on_two_processes,
    signals_options,
)
from transformers import AutoModelForMaskedLM

from byolkit.cli import check_resume
from byolkit.cli.main import main


@pytest.fixture(params=[MINIMAL_TEXT, MINIMAL_SIGNALS], ids=lambda path: path.stem)
def example(request, tiny_model, corpus):
    if request.param == MINIMAL_SIGNALS:
        return MINIMAL_SIGNALS, signals_options()
    return MINIMAL_TEXT, minimal_text_options(tiny_model(dropout=0.0), corpus)


def test_an_example_resumes_exactly_and_two_processes_log_what_one_logs(example):
    script, options = example
    options |= {"per_device_train_batch_size": 6, "eval_steps": 2}
    assert_resumes_exactly(script, options, stops=[2])
    on_two = {"output_dir": "two", "per_device_train_batch_size": 3, "dataloader_num_workers": 1}
    run_on_two_processes(script, options | on_two, "model, target")
    assert_close_logs("two", "run")


def test_the_signals_example_learns_to_tell_the_frequencies_apart():
    assert run_here(MINIMAL_SIGNALS, output_dir="run", max_steps=64, report_to="none") == 0
    accuracy = logged("run", "eval_accuracy")
    assert accuracy[64] > accuracy[0] + 0.05


def test_the_text_example_learns_and_exports_a_masked_lm(tiny_model, corpus):
    options = minimal_text_options(tiny_model(), corpus) | {"max_steps": 12, "save_steps": 3}
    assert run_here(MINIMAL_TEXT, **options | {"learning_rate": 1e-2}) == 0
    for name in ("eval_mlm_loss", "eval_byol_loss"):
        assert logged("run", name)[12] < logged("run", name)[0]
    assert {path.name for path in Path("run").glob("check*")} == {"checkpoint-9", "checkpoint-12"}
    trained, base = map(AutoModelForMaskedLM.from_pretrained, ("run/model", tiny_model()))
    assert not torch.equal(trained.lm_head.dense.weight, base.lm_head.dense.weight)


def test_the_text_example_names_bad_input(tiny_model, corpus, capsys):
    Path("empty.txt").write_text("\n\n")
    options = minimal_text_options(tiny_model(), corpus)
    for change, expected in [
        ({"train_file": "absent.txt"}, "cannot read absent.txt"),
        ({"train_file": "empty.txt"}, "no examples"),
        ({"model_name_or_path": "./absent"}, "Check --model_name_or_path"),
    ]:
        assert expected in refusal(capsys, MINIMAL_TEXT, **options | change)


def test_all_that_an_example_takes_from_the_library_is_documented():
    page = (ROOT / "docs/library.md").read_text()
    used = set()
    for script in (MINIMAL_TEXT, MINIMAL_SIGNALS):
        for node in ast.walk(ast.parse(script.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("byolkit"):
                used |= {alias.name for alias in node.names}
            elif isinstance(node, ast.Attribute):
                owner = getattr(node.value, "id", None)
                if owner in ("pt", "run", "state"):
                    used.add(f"{owner}.{node.attr}")
    assert len(used) > 30
    assert [name for name in sorted(used) if f"`{name}" not in page] == []


@pytest.fixture
def check(monkeypatch, capsys):
    """`byolkit check-resume`, with forks in place of processes that would import torch anew."""

    def run_python(arguments):
        if arguments[0] == "-m":
            arguments = [check_resume.__file__, *arguments[2:]]
        with forked(*arguments) as process:
            return process.wait(), process.log.read_text()

    def run(script):
        words = ["byolkit", "check-resume", str(script), *flags(signals_options())]
        monkeypatch.setattr(sys, "argv", words)
        return main(), capsys.readouterr().out

    monkeypatch.setattr(check_resume, "_run_python", run_python)
    return run


def test_check_resume_passes_an_exact_script_and_leaves_nothing(check):
    status, output = check(MINIMAL_SIGNALS)
    assert (status, "It resumes exactly" in output, Path("run").exists()) == (0, True, False)


def test_check_resume_names_the_step_and_tensor_of_a_planted_fault(check):
    counting = edited_copy(
        MINIMAL_SIGNALS,
        Path("mine"),
        ("    run.start(loader)\n", "    run.start(loader)\n    updates = 0\n"),
        (
            "            optimizer.step()\n",
            "            optimizer.step()\n            updates += 1\n",
        ),
        ("decay=options.ema_decay", "decay=1 - 1 / (updates + 1)"),
    )
    status, output = check(counting)
    assert status == 1
    assert "At step 4, the tensor target.0.0.weight" in output
    assert "At step 5, " in output
