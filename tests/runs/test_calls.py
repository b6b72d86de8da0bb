"""What each call of the loop does, and what a loop that lacks one is told."""

import signal
from pathlib import Path
from unittest import mock

import pytest
from support.models import sentences
from support.scripts import (
    MINIMAL_SIGNALS,
    TEXT,
    edited_copy,
    logged,
    refusal,
    results,
    run_here,
    signal_at,
    signals_options,
)
from support.text import toy_options

SNAPSHOT = "        state.snapshot()\n"


def toy(**changes):
    return signals_options() | changes


def edited(*replacements):
    return edited_copy(MINIMAL_SIGNALS, Path("mine"), *replacements)


def test_a_loop_that_never_loads_its_state_is_told_once(capsys):
    assert run_here(edited(("state.load(run.checkpoint)", "pass")), **toy(save_steps=1)) == 0
    assert capsys.readouterr().err.count("did not call state.load,") == 1


def test_a_loop_without_all_finite_is_refused(capsys):
    script = edited(("if run.all_finite(grad_norm=grad_norm):", "if True:"))
    assert "must call run.all_finite" in refusal(capsys, script, **toy())


def test_a_loop_without_start_is_refused(capsys):
    script = edited(("run.start(loader)", "pass"), ("if run.should_evaluate(run.step)", "if 0"))
    assert "must call run.start" in refusal(capsys, script, **toy())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_comes_as_an_interrupt_once_the_step_is_saved(number):
    catching = "try: train(OPTIONS, accelerator, run)\n"
    catching += "        except KeyboardInterrupt: open('caught', 'w').close(); raise"
    script = edited(("train(OPTIONS, accelerator, run)", catching))
    with signal_at(2, number):
        assert run_here(script, **toy()) == 128 + number
    assert Path("run/checkpoint-2").exists()
    assert Path("caught").exists()


def test_a_diagnostic_that_is_not_finite_skips_no_step():
    script = edited(("(grad_norm=grad_norm)", "(grad_norm=grad_norm, odd=torch.nan)"))
    assert run_here(script, **toy()) == 0
    assert (results("run")["skipped_steps"], logged("run", "odd")[4]) == (0, None)


def test_should_evaluate_follows_its_argument():
    asking = "        assert [s for s in range(9) if run.should_evaluate(s)] == [0, 3, 6, 8]\n"
    assert run_here(edited((SNAPSHOT, asking + SNAPSHOT)), **toy(max_steps=8, eval_steps=3)) == 0


def test_a_finished_run_and_a_stream_notice_changed_content(tiny_model, capsys, monkeypatch):
    monkeypatch.setattr("byolkit.text.corpus.MAX_HELD_OUT", 1)  # so its head is 20 lines
    texts = sentences(60)
    Path("a.txt").write_text("\n".join(texts))
    options = toy_options(tiny_model(), "a.txt", streaming=True)
    assert run_here(TEXT, **options) == 0
    Path("a.txt").write_text("\n".join([*texts[:-1], "w1"]))
    assert "training data is not what it was" in refusal(capsys, TEXT, **options | {"max_steps": 6})
    Path("run/checkpoint-4").rename("elsewhere")
    assert "has finished, and the whole training data" in refusal(capsys, TEXT, **options)


def test_a_full_disk_under_tensorboard_is_named(capsys):
    filling = "        [f] = run.folder.glob('tensorb*/*'); f.unlink(); f.symlink_to('/dev/full')\n"
    script = edited((SNAPSHOT, filling + SNAPSHOT))
    message = refusal(capsys, script, **toy(report_to="tensorboard"))
    assert "cannot write run/tensorboard/events" in message


def test_wandb_gets_the_users_project(monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    with mock.patch("wandb.init") as init:
        assert run_here(MINIMAL_SIGNALS, **toy(report_to="wandb")) == 0
    assert init.call_args.kwargs["project"] == "mine"
