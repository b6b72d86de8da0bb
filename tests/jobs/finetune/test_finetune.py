"""finetune_text.py, as a user runs it."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from sklearn.metrics import log_loss
from sklearn.preprocessing import normalize
from support.routing import CLASSIFY, read_table, save_topical_encoder, write_table
from support.scripts import (
    SCRIPTS,
    TEXT,
    assert_close_logs,
    assert_resumes_exactly,
    import_script,
    logged,
    refusal,
    results,
    run_here,
    run_on_two_processes,
    weights,
)
from support.text import topical_rows

from byolkit.formats.models import model_folder
from byolkit.formats.trained_rows import read_trained_rows, text_hash
from byolkit.jobs.finetune.data import FinetuningData
from byolkit.jobs.finetune.recipe import with_defaults
from byolkit.jobs.finetune.rows import LabelledText, split_rows
from byolkit.text.encoder import load_encoder

FINETUNE = SCRIPTS / "finetune_text.py"
script = import_script(FINETUNE)


def moods(count, seed=0):
    """The label hangs on one common word, which the encoder's topics drown."""
    rng = random.Random(seed)
    for text, _ in topical_rows(count, seed):
        words = [word for word in text.split() if word not in ("w0", "w1")]
        mood = rng.randrange(2)
        yield " ".join([*words, f"w{mood}"]), ["sad", "glad"][mood]


@pytest.fixture
def toy(tiny_model):
    write_table("labels.csv", "text,label", moods(96))
    write_table("corpus.csv", "text", [[text] for text, _ in moods(100, seed=1)])
    options = {"model_name_or_path": tiny_model("bert"), "labels_file": "labels.csv"}
    options |= {"unlabelled_file": "corpus.csv", "output_dir": "run", "max_steps": 4}
    options |= {"per_device_train_batch_size": 8, "logging_steps": 1, "report_to": "none"}
    return lambda **changes: options | {"num_threads": 1, "learning_rate": 1e-3} | changes


def accuracy_through_classify(model, rows, **options):
    write_table("test.csv", "text", [[text] for text, _ in rows])
    files = {"labels_file": "labels.csv", "input": "test.csv", "output": f"{Path(model).name}.csv"}
    assert run_here(CLASSIFY, model=model, **files, **options) == 0
    found = read_table(files["output"])
    return np.mean([row["guess"] == label for row, (_, label) in zip(found, rows, strict=True)])


def test_labels_teach_the_encoder_what_it_did_not_see(toy, capsys):
    write_table("labels.csv", "text,label", moods(320))
    options = toy(max_steps=60, learning_rate=1e-2, per_device_train_batch_size=16)
    assert run_here(FINETUNE, **options) == 0
    assert "280 rows to train on" in capsys.readouterr().out
    assert results("run")["verdict"] == "better"
    test = list(moods(200, seed=2))
    before = accuracy_through_classify(options["model_name_or_path"], test)
    assert accuracy_through_classify("run", test) > max(0.95, before + 0.1)
    assert len(read_trained_rows("run/model")) == 280


def test_several_labels_a_row(toy, capsys):
    def rows(count, seed):
        for text, mood in moods(count, seed):
            has_w2 = "w2" in text.split()
            yield text, "|".join(["glad"] * (mood == "glad") + ["w2"] * has_w2) or "(none)"

    write_table("labels.csv", "text,label", rows(200, 0))
    assert "--multi_label" in refusal(capsys, FINETUNE, **toy())
    options = toy(
        multi_label=True, max_steps=60, learning_rate=1e-2, per_device_train_batch_size=32
    )
    assert run_here(FINETUNE, **options) == 0
    assert "The corpus is not trained on" in capsys.readouterr().out
    scores = logged("run", "eval_example_f1")
    assert scores[60] > max(0.9, scores[0] + 0.1)


def test_the_loss_equals_its_formula():
    rng = np.random.default_rng(0)
    embeddings = rng.normal(1, 1, (9, 5))
    classes = np.arange(9) % 3
    head = script.Head(3, 5, script.Options())
    head.class_vectors.data = torch.randn(3, 5)
    kept = torch.tensor([1.0] * 8 + [0])
    found = head(torch.tensor(embeddings).float(), torch.eye(3)[classes], kept)

    vectors = normalize(normalize(embeddings) - normalize(embeddings).mean(0))[:8]
    pairs = [(i, j) for i in range(8) for j in range(8) if i != j]
    same = [(vectors[i] @ vectors[j] - 1) ** 2 for i, j in pairs if classes[i] == classes[j]]
    other = [(vectors[i] @ vectors[j]) ** 2 for i, j in pairs if classes[i] != classes[j]]
    odds = np.exp(vectors @ normalize(head.class_vectors.data).T / 0.2)
    expected = np.mean(same) + np.mean(other) + log_loss(classes[:8], normalize(odds, "l1"))
    assert found.item() == pytest.approx(expected, rel=1e-4)


def test_a_stopped_run_ends_in_the_unbroken_one(toy):
    assert_resumes_exactly(FINETUNE, toy(max_steps=43, logging_steps=5), stops=(2, 41))


def test_accumulation_and_two_processes_log_what_one_batch_logs(toy):
    assert run_here(FINETUNE, **toy(output_dir="whole")) == 0
    divided = toy(per_device_train_batch_size=2, gradient_accumulation_steps=2)
    run_on_two_processes(FINETUNE, divided, "model, target")
    assert_close_logs("run", "whole")


def test_check_rows_are_scored_and_never_trained_on(toy, capsys):
    rows = list(moods(60))
    sheet = [(*row, "check" if number < 20 else "fit") for number, row in enumerate(rows)]
    write_table("labels.csv", "text,label,purpose", [*sheet, (*rows[0], "bulk")])
    write_table("corpus.csv", "text", [[text.upper()] for text, _ in [*rows, *moods(7, seed=1)]])
    assert run_here(FINETUNE, **toy()) == 0
    output = capsys.readouterr().out
    assert "27 texts to pseudo-label" in output  # with the check rows, as they are in the corpus
    assert "20 labelled rows, never trained on" in output
    assert read_trained_rows("run/model") == {text_hash(text) for text, _ in rows[20:]}

    swapped = [(text, "sad", purpose) for text, _, purpose in sheet[:20]] + sheet[20:]
    write_table("swapped.csv", "text,label,purpose", swapped)
    assert run_here(FINETUNE, **toy(labels_file="swapped.csv", output_dir="swapped")) == 0
    np.testing.assert_equal(weights("swapped/model"), weights("run/model"))

    scoring = {"do_train": False, "model_name_or_path": "run", "labels_file": "labels.csv"}
    assert run_here(TEXT, **scoring, output_dir="scored") == 0
    assert "labels.csv: 20 rows in 2 classes" in capsys.readouterr().out
    assert run_here(FINETUNE, **toy(do_train=False)) == 0
    assert f"{results('run')['eval_accuracy']:.4g}" in capsys.readouterr().out


@pytest.mark.parametrize(("rate", "status"), [(0.005, 0), (5, 2)])
def test_a_run_that_made_things_worse_stands_for_its_base_model(toy, rate, status):
    base_model = save_topical_encoder("topical")
    # The check rows have their true topics, and the training rows teach nothing about them.
    rng = random.Random(0)
    fit = [(text, label if rng.random() < 0.6 else f"topic {rng.randrange(4)}", "fit")
           for text, label in topical_rows(80)]  # fmt: skip
    check = [(*row, "check") for row in topical_rows(200, seed=1)]
    write_table("labels.csv", "text,label,purpose", fit + check)
    options = toy(model_name_or_path=base_model, unlabelled_file=None, learning_rate=rate)
    assert run_here(FINETUNE, **options | {"max_steps": 40}) == status
    assert results("run")["verdict"] == "worse"
    kept = model_folder("run", "--model", "classify")
    name = "encoder.layer.0.output.dense.weight"
    np.testing.assert_array_equal(weights(kept)[name], weights(base_model)[f"bert.{name}"])
    assert not read_trained_rows(kept)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([("w1", "a"), ("w2", "b")], "No labelled row could be held out"),
        ([*moods(30), ("w9 w9", "rare")], "rows are too few to tell"),
        ([*moods(30), ("w9", "sad"), ("W9", "glad")], "gives different labels to 1 text"),
    ],
)
def test_odd_labels_and_an_empty_corpus_give_a_result(toy, rows, expected, capsys):
    write_table("labels.csv", "text,label", rows)
    write_table("corpus.csv", "text", [[""], [" "]])
    assert run_here(FINETUNE, **toy()) == 0
    output = "".join(capsys.readouterr())
    assert expected in output
    assert "The corpus is not trained on" in output
    assert yaml.safe_load(Path("run/config.yaml").read_text())["max_steps"] == 4


def test_one_class_is_refused_before_any_work(toy, capsys):
    write_table("labels.csv", "text,label", [("w1", "a"), ("w2", "a")])
    assert "have 1 label (a)" in refusal(capsys, FINETUNE, **toy())
    assert not Path("run").exists()


def labelled(rows):
    return sorted(LabelledText(text_hash(text), text, (label,)) for text, label in rows)


def test_rows_that_the_base_model_was_trained_on_are_not_held_out():
    rows = labelled(moods(80))
    seen = {row.key for row in rows[::2]}
    train, held_out = split_rows(rows, seen, script.Options())
    assert len(held_out) == 10
    assert not seen & {row.key for row in held_out}
    assert sorted(train + held_out) == rows


def test_bulk_rows_only_train_and_a_held_out_text_has_no_copy_in_training():
    rows = labelled(moods(200))
    rows = [row._replace(purpose="bulk") for row in rows[::2]] + rows[1::2]
    rows = sorted(rows + labelled((f"{row.text}?", row.labels[0]) for row in rows))
    train, held_out = split_rows(rows, (), script.Options())
    assert len(held_out) == 38
    assert all(row.purpose != "bulk" for row in held_out)
    assert not {row.text.rstrip("?") for row in held_out} & {row.text.rstrip("?") for row in train}


@pytest.mark.parametrize(("count", "rate", "steps"), [(16, 2.5e-5, 40), (20_000, 1e-4, 625)])
def test_the_defaults_suit_few_labels_and_many(tiny_model, count, rate, steps):
    encoder = load_encoder(str(tiny_model("bert")))
    rows = labelled(topical_rows(count))
    data = FinetuningData(rows, [], [], encoder.tokenize, 128)
    options = with_defaults(script.Options(), encoder, data, 1)
    assert options.learning_rate == pytest.approx(rate)
    assert round(options.num_train_epochs * -(-count // 32)) == steps
