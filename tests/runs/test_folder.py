"""What a run's folder stands for, and what a run leaves alone in it."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.scripts import (
    MINIMAL_SIGNALS,
    TEXT,
    edited_copy,
    refusal,
    results,
    run_here,
    signal_at,
    signals_options,
    snapshot,
)
from support.text import toy_options

from byolkit.core.errors import UserError
from byolkit.formats.models import model_folder


@pytest.fixture
def toy(tiny_model, corpus):
    return lambda **changes: toy_options(tiny_model(), corpus) | changes


def scoring(*scores, may_be_best="True", failure=""):
    """An example with a metric `eval_mine` that has these values at steps 0, 1 and so on."""
    metrics = f'{{"eval_mine": {scores}[step]}}, may_be_best={may_be_best}'
    concluding = "    from byolkit.core.runs import Conclusion\n"
    concluding += f"    run.conclude(Conclusion('', failure={failure!r}))\n"
    return edited_copy(
        MINIMAL_SIGNALS,
        Path("mine"),
        ("evaluator.evaluate(encoder, predict)", metrics),
        ("    run.finish(", f"{concluding}    run.finish("),
    )


def scored_options(steps):
    changes = {"max_steps": steps, "eval_steps": 1, "save_steps": 1}
    return signals_options() | changes | {"metric_for_best_model": "mine:max"}


@pytest.mark.parametrize(
    ("scores", "may_be_best", "taken", "step", "words"),
    [
        ((0.7, 0.6, 0.5), "True", "best", 0, "the base model"),
        ((0.5, 0.7, 0.6), "True", "best", 1, "step 1"),
        ((0.5, 0.6, 0.7), "True", "model", 2, "the final model"),
        ((0.5, 0.7, 0.7), "True", "model", 2, "the final model"),
        ((0.5, 0.6, 0.7), "step == 0", "best", 0, "the base model"),
    ],
)
def test_a_folder_is_its_best_model_and_the_run_said_so(
    scores, may_be_best, taken, step, words, capsys
):
    assert run_here(scoring(*scores, may_be_best=may_be_best), **scored_options(2)) == 0
    assert results("run")["stands_for"] == taken
    ending = capsys.readouterr().out.rpartition("\n\n")[2]
    assert ending.splitlines()[0].endswith(f"is in run/{taken}")
    assert model_folder("run", "--model", "embed") == f"run/{taken}"
    assert json.loads(Path("run", taken, "byolkit.json").read_text())["step"] == step
    printed = capsys.readouterr()
    assert (printed.out, f"taking run/{taken}, {words}" in printed.err) == ("", True)


def test_a_small_change_for_the_worse_is_shown_with_enough_digits(capsys):
    assert run_here(scoring(10.3612, 10.3608), **scored_options(1)) == 0
    assert "eval_mine got worse, from 10.3612 to 10.3608." in capsys.readouterr().out


@pytest.mark.parametrize("has_earlier_best", [True, False])
def test_a_failed_run_ends_with_status_2_and_never_stands_for_its_model(has_earlier_best, capsys):
    may_be_best = "step == 0" if has_earlier_best else "True"
    script = scoring(0.5, 0.6, may_be_best=may_be_best, failure="It collapsed.")
    for _ in range(2):
        assert "It collapsed." in refusal(capsys, script, **scored_options(1))
    for name in ["run/model"] if has_earlier_best else ["run/model", "run"]:
        with pytest.raises(UserError, match="It collapsed"):
            model_folder(name, "--model", "embed")
    if has_earlier_best:
        assert model_folder("run", "--model", "embed") == "run/best"
    assert model_folder("run/model", "--model", "score") == "run/model"


@pytest.mark.parametrize(
    ("metric", "taken"),
    [("eval_map", "best"), ("eval_view_accuracy", "model"), ("eval_mlm_loss", "model")],
)
def test_an_earlier_releases_best_counts_if_labels_chose_it(metric, taken, monkeypatch, tmp_path):
    manifest = {"format_version": 1, "kind": "model"}
    files = {
        "environment.json": {"byolkit": "0.2.0"},
        "results.json": {"step": 9, metric: 0.6},
        "model/byolkit.json": manifest | {"step": 9},
        "best/byolkit.json": manifest | {"step": 0, "metric": metric, "value": 0.8},
    }
    for name, content in files.items():
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_text(json.dumps(content))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert model_folder("~/run", "--model", "train") == str(tmp_path / "run" / taken)


def test_a_run_that_was_given_more_steps_and_stopped_stands_for_nothing(toy):
    assert run_here(TEXT, **toy(max_steps=2)) == 0
    with signal_at(3):
        assert run_here(TEXT, **toy()) == 143
    with pytest.raises(UserError, match="has not finished"):
        model_folder("run", "--model", "embed")


def test_a_model_trained_in_its_own_folder_stands_for_the_result(toy, tiny_model):
    shutil.copytree(tiny_model(), "run")
    assert model_folder("run", "--model", "embed") == "run"
    options = toy(model_name_or_path="run", metric_for_best_model="step:max")
    assert run_here(TEXT, **options) == 0
    assert model_folder("run", "--model", "embed") == "run/model"


def test_a_tilde_is_the_home_folder_in_flags_and_configs(
    toy, corpus, monkeypatch, tmp_path, capsys
):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    shutil.copy(corpus, home / "a.txt")
    options = toy(train_file="~/a.txt", output_dir="~/run", cache_dir="~/cache")
    assert run_here(TEXT, **options) == 0
    (home / "score.yaml").write_text("do_train: false\noutput_dir: ~/run\n")
    for words in (["--do_train=false", "--output_dir=~/run"], ["--config=~/score.yaml"]):
        capsys.readouterr()
        assert run_here(TEXT, *words) == 0
        assert str(home / "run/checkpoint-4") in capsys.readouterr().out
    scored = json.loads((home / "run/evaluation-2.json").read_text())
    assert scored["eval_mlm_loss"] == pytest.approx(results(home / "run")["eval_mlm_loss"])
    assert (Path("~").exists(), (home / "cache").is_dir()) == (False, True)


def test_more_steps_delete_nothing_that_the_user_put_in_the_folder(toy):
    options = toy(max_steps=2, save_steps=1, save_total_limit=1, metric_for_best_model="step:max")
    assert run_here(TEXT, **options) == 0
    added = [
        "model/onnx/server.py",
        "checkpoint-2/classifier.safetensors",
        "checkpoint-1/theirs.bin",
    ]
    for name in added:
        Path("run", name).parent.mkdir(exist_ok=True)
        Path("run", name).write_text(f"my {name}")
        os.utime(Path("run", name), (0, 0))  # as if moved here
    Path("run/best/README.md").write_text("my own card")
    assert run_here(TEXT, **options | {"max_steps": 5}) == 0
    contents = {content for _, content in snapshot("run").values()}
    assert {b"my own card", *(f"my {name}".encode() for name in added)} <= contents
    assert {path.name[-1] for path in Path("run").glob("checkpoint-*")} == {"1", "2", "5"}
    assert run_here(TEXT, **options | {"max_steps": 6}) == 0
    assert len(list(Path("run").glob("set-aside-*"))) == 2  # what is only ours is replaced


def test_a_start_from_nothing_keeps_the_model_and_script_that_were_there(toy):
    assert run_here(TEXT, **toy()) == 0
    trained = Path("run/model/model.safetensors").read_bytes()
    shutil.rmtree("run/checkpoint-4")
    Path("run/results.json").unlink()
    Path("run", TEXT.name).write_text("my edit")
    assert run_here(TEXT, **toy(seed=1)) == 0
    assert Path("run/set-aside-1/model/model.safetensors").read_bytes() == trained
    assert Path("run/set-aside-1", TEXT.name).read_text() == "my edit"


def test_a_refused_run_removes_only_an_empty_folder_that_it_made(toy, capsys):
    Path("bad.jsonl").write_text("{oops\n")
    Path("made").mkdir()
    for folder in ("made", "new"):
        refusal(capsys, TEXT, **toy(train_file="bad.jsonl", output_dir=folder))
    assert (list(Path("made").iterdir()), Path("new").exists()) == ([], False)


def test_a_card_that_was_moved_in_or_edited_in_a_checkpoint_is_kept(toy):
    options = toy(max_steps=2, save_steps=1)
    assert run_here(TEXT, **options) == 0
    for folder in ("model", "checkpoint-1"):
        Path("run", folder, "README.md").write_text(f"my {folder}")
        os.utime(Path("run", folder, "README.md"), (0, 0))
    assert run_here(TEXT, **options | {"max_steps": 4}) == 0
    assert {b"my model", b"my checkpoint-1"} <= {own for _, own in snapshot("run").values()}


def test_a_run_that_goes_on_in_a_new_folder_keeps_its_best_model():
    script = scoring(0.5, 0.7, 0.6, 0.6)
    options = scored_options(3)
    assert run_here(script, **options) == 0
    later = {"output_dir": "new", "resume_from_checkpoint": "run/checkpoint-2"}
    assert run_here(script, **options | later) == 0
    assert model_folder("new", "--model", "embed") == "new/best"
    assert results("new") == results("run")


def test_the_only_checkpoint_resumes_after_its_card_was_edited(toy):
    with signal_at(2):
        assert run_here(TEXT, **toy(save_total_limit=1)) == 143
    Path("run/checkpoint-2/README.md").write_text("my notes")
    with signal_at(1):  # a run that started again would stop here
        assert run_here(TEXT, **toy(save_total_limit=1)) == 0
    assert Path("run/checkpoint-2/README.md").read_text() == "my notes"
