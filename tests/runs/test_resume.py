"""Stopping and going on, on the text script. The mechanism is the same for every script."""

import errno
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support.models import sentences
from support.scripts import (
    TEXT,
    assert_same_run,
    edited_copy,
    logged,
    refusal,
    results,
    run_here,
    signal_at,
    snapshot,
    weights,
)
from support.text import toy_options

from byolkit.core.data.cache import CachedTable


@pytest.fixture
def toy(tiny_model, corpus):
    options = toy_options(tiny_model(), corpus, max_steps=9, save_steps=3, head_norm="batch")
    return lambda **changes: options | changes


def stop_at(step, options, script=TEXT):
    with signal_at(step):
        assert run_here(script, **options) == 128 + signal.SIGTERM


def checkpoints(folder="run"):
    return sorted(int(path.name.partition("-")[2]) for path in Path(folder).glob("checkpoint-*"))


def saved_state(step, folder="run"):
    return torch.load(f"{folder}/checkpoint-{step}/training_state.pt", weights_only=True)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_stop_at_every_step_ends_in_the_unbroken_run(toy, streaming, capsys):
    options = toy(per_device_train_batch_size=3, gradient_accumulation_steps=4, streaming=streaming)
    options |= {"logging_steps": 4, "eval_steps": 2, "save_steps": None, "save_total_limit": 1}
    options |= {"metric_for_best_model": ["mlm_loss", "spread:max"]}
    assert run_here(TEXT, **options | {"output_dir": "unbroken"}) == 0
    for step in range(1, 10):
        stop_at(step, options)
        assert checkpoints() == [step]
        assert f"Stopped after step {step}. To resume:" in capsys.readouterr().out
    assert run_here(TEXT, **options) == 0
    assert_same_run("run", "unbroken")


def test_a_resume_reads_no_batch_that_it_skips(toy, monkeypatch):
    stop_at(7, toy(eval_steps=100))
    fetched, take = [], CachedTable.take
    monkeypatch.setattr(
        CachedTable, "take", lambda table, rows: fetched.append(len(rows)) or take(table, rows)
    )
    assert run_here(TEXT, **toy(eval_steps=100)) == 0
    assert [size for size in fetched if size != 2] == [6, 6]  # two steps; 2 examples are held out


def test_a_finished_run_changes_nothing_until_it_gets_more_steps(toy, capsys):
    assert run_here(TEXT, **toy()) == 0
    before = snapshot("run")
    assert run_here(TEXT, **toy()) == 0
    assert "This run has finished" in capsys.readouterr().out
    assert snapshot("run") == before
    assert run_here(TEXT, **toy(max_steps=11)) == 0
    assert list(logged("run", "loss")) == list(range(1, 12))

    for step in checkpoints():
        shutil.rmtree(f"run/checkpoint-{step}")
    before = snapshot("run")
    assert run_here(TEXT, **toy(max_steps=11)) == 0
    for change in ({"max_steps": 12}, {"max_steps": 11, "seed": 1}):
        assert "has finished, and --" in refusal(capsys, TEXT, **toy(**change))
    assert snapshot("run") == before


def test_a_cut_best_does_not_block_a_resume(toy):
    stop_at(4, toy())
    Path("run/best/byolkit.json").write_text("{")
    assert run_here(TEXT, **toy()) == 0
    assert Path("run/set-aside-1/best/model.safetensors").exists()
    assert json.loads(Path("run/best/byolkit.json").read_text())["step"] > 4


def test_harmless_changes_go_through(toy, corpus):
    stop_at(4, toy())
    shutil.copy(corpus, "moved.txt")
    changes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_steps": 6}
    changes |= {"train_file": "moved.txt", "logging_steps": 2, "dataloader_num_workers": 1}
    assert run_here(TEXT, env={"ACCELERATE_MIXED_PRECISION": "bf16"}, **toy(**changes)) == 0
    assert list(logged("run", "loss")) == [1, 2, 3, 4, 6]


def test_other_changes_are_named_and_refused(toy, capsys):
    stop_at(4, toy())
    before = snapshot("run")
    Path("other.txt").write_text("\n".join(sentences(42, seed=1)))
    for change, expected in [
        (
            {"seed": 1, "pooling": "first"},
            "--seed was 42 and is now 1; --pooling was mean and is now first",
        ),
        ({"per_device_train_batch_size": 4}, "was 6 and is now 4"),
        ({"train_file": "other.txt"}, "the training data is not what it was"),
        ({"max_steps": 3}, "past the last step, 3"),
    ]:
        assert expected in refusal(capsys, TEXT, **toy(**change))
    assert snapshot("run") == before


def test_a_resume_needs_neither_the_base_model_nor_the_same_script(toy, tiny_model, capsys):
    shutil.copytree(tiny_model(), "start")
    stop_at(4, toy(model_name_or_path="start"))
    shutil.rmtree("start")
    edited = edited_copy(TEXT, Path("mine"), ("import copy", "import copy  # mine"))
    assert run_here(edited, **toy(model_name_or_path="start")) == 0
    assert "has changed since this run last started" in capsys.readouterr().err
    assert Path("run/set-aside-1", TEXT.name).read_text() == TEXT.read_text()


def test_a_named_checkpoint_applies_once_and_deletes_nothing(toy):
    assert run_here(TEXT, **toy(save_total_limit=0)) == 0
    shutil.copytree("run", "unbroken")
    rewinding = toy(resume_from_checkpoint="run/checkpoint-3", save_total_limit=1)
    stop_at(7, rewinding)
    assert (checkpoints(), checkpoints("run/set-aside-1")) == ([7], [6, 9])
    assert Path("run/set-aside-1/model").is_dir()
    assert run_here(TEXT, **rewinding) == 0
    assert not Path("run/set-aside-2").exists()
    assert logged("run", "loss") == logged("unbroken", "loss")


def test_a_checkpoint_of_another_run_starts_a_branch(toy):
    assert run_here(TEXT, **toy()) == 0
    before = snapshot("run")
    assert (
        run_here(TEXT, **toy(output_dir="branch", resume_from_checkpoint="run/checkpoint-6")) == 0
    )
    assert logged("branch", "loss") == {step: logged("run", "loss")[step] for step in (7, 8, 9)}
    assert snapshot("run") == before


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("training_state.pt", lambda content: content[:-100]),
        ("model.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1])),
        ("checkpoint.json", lambda content: content[:50]),
        ("checkpoint.json", lambda content: content.replace(b'"step": 7', b'"step": 8')),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(toy, name, damage, capsys):
    assert run_here(TEXT, **toy(output_dir="unbroken")) == 0
    stop_at(7, toy())
    file = Path("run/checkpoint-7", name)
    file.write_bytes(damage(file.read_bytes()))
    assert run_here(TEXT, **toy()) == 0
    assert str(file) in capsys.readouterr().err
    assert_same_run("run", "unbroken")


def test_a_newer_format_is_refused(toy, capsys):
    stop_at(4, toy())
    for path, options in [
        (Path("run/checkpoint-4/checkpoint.json"), toy()),
        (Path("run/best/byolkit.json"), toy(model_name_or_path="run/best", output_dir="next")),
    ]:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
        assert "format version 2" in refusal(capsys, TEXT, **options)
    assert checkpoints() == [3, 4]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_save_keeps_the_old_checkpoint(toy, code, capsys, monkeypatch):
    options = toy(save_total_limit=1)
    assert run_here(TEXT, **options | {"output_dir": "unbroken"}) == 0
    stop_at(4, options)

    def fail(state, file):
        file.write(b"half")
        raise OSError(code, "no")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fail)
        assert "cannot write run/checkpoint-6" in refusal(capsys, TEXT, **options)
    assert checkpoints() == [4]
    assert not list(Path("run").glob(".*partial"))
    assert run_here(TEXT, **options) == 0
    assert_same_run("run", "unbroken")


def test_best_outlives_rotation_and_a_resume(toy):
    options = toy(save_steps=1, eval_steps=1, save_total_limit=1, metric_for_best_model="peak:max")
    line = "        if run.log_evaluation("
    peaking = f"        metrics['eval_peak'] = -abs(step - 3.0)\n{line}"
    script = edited_copy(TEXT, Path("mine"), (line, peaking))
    stop_at(5, options, script)
    assert run_here(script, **options) == 0
    best_step = json.loads(Path("run/best/byolkit.json").read_text())["step"]
    assert best_step == results("run")["best_eval_peak_step"] == 3
    assert checkpoints() == [9]


def test_a_save_also_comes_with_time(toy):
    assert run_here(TEXT, **toy(save_minutes=1e-9, save_total_limit=0, max_steps=4)) == 0
    assert checkpoints() == [1, 2, 3, 4]


def poisoned(condition):
    line = "        accelerator.backward(loss)\n"
    return edited_copy(
        TEXT,
        Path("poisoned"),
        (line, f"        loss = loss * (torch.inf if {condition} else 1)\n{line}"),
    )


def test_a_step_that_is_not_finite_changes_nothing(toy):
    assert run_here(poisoned("run.step == 3"), **toy(save_steps=1, save_total_limit=0)) == 0
    before, after = saved_state(2), saved_state(3)
    for part in ("online", "target"):
        torch.testing.assert_close(after[part], before[part], rtol=0, atol=0)
    torch.testing.assert_close(
        after["optimizer"]["state"], before["optimizer"]["state"], rtol=0, atol=0
    )
    assert (
        Path("run/checkpoint-3/model.safetensors").read_bytes()
        == Path("run/checkpoint-2/model.safetensors").read_bytes()
    )
    assert results("run")["skipped_steps"] == 1
    assert 3 not in logged("run", "loss")


def test_an_overflow_lowers_the_loss_scale_which_survives_a_resume(toy, monkeypatch):
    """Accelerate gives CPUs no scaler, so this one is put in where a GPU would have it."""
    from accelerate import Accelerator

    start = Accelerator.__init__

    def with_a_scaler(accelerator, **settings):
        start(accelerator, **settings)
        accelerator.native_amp, accelerator.scaler = (
            True,
            torch.amp.GradScaler("cpu", init_scale=8.0),
        )

    monkeypatch.setattr(Accelerator, "__init__", with_a_scaler)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    script = poisoned("run.step == 2")
    stop_at(4, toy(), script)
    assert run_here(script, **toy()) == 0
    assert saved_state(9)["scaler"]["scale"] == 4.0
    assert results("run")["skipped_steps"] == 1
    assert all(torch.tensor(value).isfinite().all() for value in weights("run/model").values())


def test_a_run_of_such_steps_stops_with_advice(toy, capsys):
    message = refusal(capsys, poisoned("run.step > 2"), **toy(max_steps=60))
    assert "25 steps in a row" in message
    assert "--learning_rate" in message


def test_weights_that_are_not_finite_are_never_saved(toy, capsys):
    line = "        optimizer.zero_grad()\n"
    poison = (
        "        if step == 6:\n            base_model.model.lm_head.bias.data[0] = torch.nan\n"
    )
    script = edited_copy(TEXT, Path("poisoned"), (line, line + poison))
    assert "no longer finite" in refusal(capsys, script, **toy())
    assert checkpoints() == [3]


def test_out_of_memory_says_which_flags_to_change(toy, capsys):
    line = "        state.snapshot()\n"
    script = edited_copy(TEXT, Path("greedy"), (line, line + "        torch.empty(2**58)\n"))
    assert "Halve --per_device_train_batch_size" in refusal(capsys, script, **toy())


@pytest.mark.parametrize(
    "name", ["config.yaml", "model/mine.bin", "checkpoint-1/mine.bin", TEXT.name]
)
def test_somebodys_files_are_never_overwritten(toy, name, capsys):
    Path("run", name).parent.mkdir(parents=True, exist_ok=True)
    Path("run", name).write_text("mine")
    before = snapshot("run")
    assert "is not a byolkit run" in refusal(capsys, TEXT, **toy())
    assert snapshot("run") == before


def test_a_folder_with_other_files_and_without_locks_works(toy, monkeypatch, capsys):
    def unsupported(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.lockf", unsupported)
    Path("run").mkdir()
    Path("run/notes.txt").write_text("mine")
    assert run_here(TEXT, **toy()) == 0
    assert "cannot be locked" in capsys.readouterr().err
    assert Path("run/notes.txt").read_text() == "mine"
    assert not any(path.is_symlink() for path in Path("run").rglob("*"))
