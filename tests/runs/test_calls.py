"""What each call of the loop does, and what a loop that lacks one is told."""

import signal
from pathlib import Path

import pytest
from support.models import sentences
from support.scripts import TEXT, edited_copy, logged, refusal, results, run_here, signal_at
from support.text import toy_options


@pytest.fixture
def toy(tiny_model, corpus):
    return lambda **changes: toy_options(tiny_model(), corpus) | changes


def edited(*replacements):
    return edited_copy(TEXT, Path("mine"), *replacements)


def test_a_loop_that_never_loads_its_state_is_told_once(toy, capsys):
    line = "state.load(run.checkpoint)"
    assert run_here(edited((line, f"0 and {line}")), **toy(save_steps=1)) == 0
    assert capsys.readouterr().err.count("did not call state.load,") == 1


def test_a_loop_without_agree_is_refused(toy, capsys):
    script = edited(("if run.all_finite(grad_norm=grad_norm):", "if True:"))
    assert "must call run.all_finite" in refusal(capsys, script, **toy())


def test_the_whole_loop_is_told_nothing_and_one_without_start_is_refused(toy, capsys):
    assert run_here(TEXT, **toy()) == 0
    assert "did not call" not in capsys.readouterr().err
    unstarted = edited(
        ("    run.start(\n", "    0 and run.start(\n"), ("if run.should_evaluate(run.step)", "if 0")
    )
    assert "must call run.start" in refusal(capsys, unstarted, **toy(output_dir="other"))


def test_ctrl_c_comes_as_an_interrupt_once_the_step_is_saved(toy):
    catching = "try: train(OPTIONS, accelerator, run)\n"
    catching += "        except KeyboardInterrupt: open('caught', 'w').close(); raise"
    with signal_at(2, signal.SIGINT):
        assert run_here(edited(("train(OPTIONS, accelerator, run)", catching)), **toy()) == 130
    assert (Path("run/checkpoint-2").exists(), Path("caught").exists()) == (True, True)


def test_a_diagnostic_that_is_not_finite_vetoes_nothing(toy):
    script = edited(
        (
            "run.all_finite(grad_norm=grad_norm)",
            "run.all_finite(grad_norm=grad_norm, odd=torch.nan)",
        )
    )
    assert run_here(script, **toy()) == 0
    assert (results("run")["skipped_steps"], logged("run", "odd")[4]) == (0, None)


def test_should_evaluate_follows_its_argument(toy):
    line = "        state.snapshot()\n"
    asking = "        assert [s for s in range(9) if run.should_evaluate(s)] == [0, 3, 6, 8]\n"
    assert run_here(edited((line, asking + line)), **toy(max_steps=8, eval_steps=3)) == 0


def test_a_finished_run_and_a_stream_notice_changed_content(toy, capsys, monkeypatch):
    monkeypatch.setattr("byolkit.text.corpus.MAX_HELD_OUT", 1)  # so its head is 20 lines
    texts = sentences(60)
    Path("a.txt").write_text("\n".join(texts))
    options = toy(train_file="a.txt", streaming=True)
    assert run_here(TEXT, **options) == 0
    Path("a.txt").write_text("\n".join([*texts[:-1], "w1"]))
    assert "training data is not what it was" in refusal(capsys, TEXT, **options | {"max_steps": 6})
    Path("run/checkpoint-4").rename("elsewhere")
    assert "has finished, and the whole training data" in refusal(capsys, TEXT, **options)


def test_a_full_disk_under_tensorboard_is_named(toy, capsys):
    line = "        state.snapshot()\n"
    filling = (
        "        [f] = run.folder.glob('tensorboard/*'); f.unlink(); f.symlink_to('/dev/full')\n"
    )
    message = refusal(capsys, edited((line, filling + line)), **toy(report_to="tensorboard"))
    assert "cannot write run/tensorboard/events" in message


def test_wandb_gets_the_users_project(toy, monkeypatch):
    from unittest import mock

    monkeypatch.setenv("WANDB_PROJECT", "mine")
    with mock.patch("wandb.init") as init:
        assert run_here(TEXT, **toy(report_to="wandb")) == 0
    assert init.call_args.kwargs["project"] == "mine"
