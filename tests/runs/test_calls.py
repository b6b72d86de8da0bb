"""What each call of the loop does, and what a loop that lacks one is told."""

from pathlib import Path

import pytest
from support.models import sentences
from support.scripts import TEXT, edited_copy, logged, refusal, results, run_here
from support.text import toy_options


@pytest.fixture
def toy(tiny_model, corpus):
    return lambda **changes: toy_options(tiny_model(), corpus) | changes


def edited(*replacements):
    return edited_copy(TEXT, Path("mine"), *replacements)


@pytest.mark.parametrize(
    ("call", "line"),
    [
        ("run.log", "run.log(step, learning_rate"),
        ("run.save_checkpoint", "run.save_checkpoint(step"),
        ("run.finish", "run.finish(export)"),
        ("run.log_evaluation", "    evaluate(step)\n"),
        ("state.load", "state.load(run.checkpoint)"),
    ],
)
def test_an_omitted_call_is_named_once(toy, call, line, capsys):
    indent = " " * (len(line) - len(line.lstrip()))
    assert run_here(edited((line, f"{indent}0 and {line.lstrip()}")), **toy(save_steps=1)) == 0
    assert capsys.readouterr().err.count(f"did not call {call},") == 1


def test_the_whole_loop_is_told_nothing_and_one_without_start_is_refused(toy, capsys):
    assert run_here(TEXT, **toy()) == 0
    assert "did not call" not in capsys.readouterr().err
    unstarted = edited(
        ("    run.start(\n", "    0 and run.start(\n"), ("if run.should_evaluate(run.step)", "if 0")
    )
    assert "must call run.start" in refusal(capsys, unstarted, **toy(output_dir="other"))


def test_ctrl_c_is_heard_without_agree_and_comes_as_an_interrupt(toy, capsys):
    interrupting = "if step != 2 or not __import__('signal').raise_signal(2):"
    catching = "try: train(options, accelerator, run)\n"
    catching += "        except KeyboardInterrupt: open('caught', 'w').close(); raise"
    script = edited(
        ("if run.agree(grad_norm=grad_norm):", interrupting),
        ("train(options, accelerator, run)", catching),
    )
    assert run_here(script, **toy()) == 130
    assert "did not call run.agree" in capsys.readouterr().err
    assert (Path("run/checkpoint-2").exists(), Path("caught").exists()) == (True, True)


def test_a_diagnostic_that_is_not_finite_vetoes_nothing(toy):
    script = edited(
        ("run.agree(grad_norm=grad_norm)", "run.agree(grad_norm=grad_norm, odd=torch.nan)")
    )
    assert run_here(script, **toy()) == 0
    assert (results("run")["skipped_steps"], logged("run", "odd")[4]) == (0, None)


def test_should_evaluate_follows_its_argument(toy):
    line = "        state.mark()\n"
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
    line = "        state.mark()\n"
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
