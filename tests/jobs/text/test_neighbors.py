"""Nearest-neighbour self-distillation, and the before/after evaluation, as a user runs them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from sklearn.metrics import average_precision_score
from sklearn.metrics.pairwise import cosine_similarity
from support.encoders import save_sentence_encoder
from support.models import sentences
from support.routing import CLASSIFY
from support.scripts import (
    TEXT,
    assert_close_logs,
    assert_resumes_exactly,
    assert_same_run,
    logged,
    refusal,
    results,
    run_here,
    run_on_two_processes,
    signal_at,
    weights,
)
from support.text import neighbor_options, table_of, topical_rows

from byolkit.formats.models import model_folder
from byolkit.jobs.text.recipes import RECIPES
from byolkit.tokens.languages import MULTILINGUAL

# It pushes all texts apart, which ruins the clusters without collapsing the embeddings.
SCATTERING = {"byol_weight": 0, "contrastive_weight": 5, "learning_rate": 3e-2, "max_steps": 30}


@pytest.fixture
def toy(tiny_model):
    Path("texts.csv").write_text(table_of(topical_rows(200)))
    Path("labels.csv").write_text(table_of(topical_rows(120, seed=1)))
    options = neighbor_options(tiny_model(), "texts.csv", labels_file="labels.csv", byol_weight=1)
    return lambda **changes: options | changes


def config(folder="run"):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def test_the_bare_command_makes_an_encoder_better_and_shows_it(toy, capsys):
    from sentence_transformers import SentenceTransformer

    options = toy(max_steps=80, eval_steps=20, per_device_train_batch_size=32, learning_rate=1e-2)
    assert run_here(TEXT, **options) == 0
    output, final, maps = capsys.readouterr().out, results("run"), logged("run", "eval_map")
    assert list(maps) == [0, 20, 40, 60, 80]
    assert final["verdict"] == "better"
    assert 0.2 < final["change_eval_map_low"] < maps[80] - maps[0] < final["change_eval_map_high"]
    assert "The encoder is better" in output
    assert "120 rows in 4 classes (topic 0, topic 1, topic 2, topic 3); 0 are also" in output
    best = json.loads(Path("run/best/byolkit.json").read_text())
    assert (best["metric"], best["value"]) == ("eval_map", max(maps.values()))
    card = Path("run/model/README.md").read_text()
    assert all(fact in card for fact in ("masked LM + nearest-neighbour", "190 texts", "is better"))
    assert ".csv" not in card

    texts, labels = map(np.array, zip(*topical_rows(120, seed=1), strict=True))
    cosines = cosine_similarity(SentenceTransformer("run/model").encode(texts.tolist()))
    precisions = [
        average_precision_score(np.delete(labels == label, row), np.delete(cosines[row], row))
        for row, label in enumerate(labels)
    ]
    assert final["eval_map"] == pytest.approx(np.mean(precisions), abs=1e-3)

    alone = {"do_train": False, "labels_file": "labels.csv"}
    for model, step in (("run/model", 80), (options["model_name_or_path"], 0)):
        assert run_here(TEXT, model_name_or_path=model, output_dir=step, **alone) == 0
        assert results(str(step))["eval_map"] == pytest.approx(maps[step], abs=1e-4)

    assert results("80")["verdict"] == "better"  # a model in a run is compared with its start
    assert "verdict" not in results("0")

    ruin = toy(model_name_or_path="run/model", output_dir="ruined", learning_rate=3, byol_weight=0)
    assert run_here(TEXT, **ruin) == 2  # it collapses
    output = capsys.readouterr().out
    assert results("ruined")["verdict"] == "worse"
    assert "Step 0 (the base model) had a better eval_map" in output


def test_no_learning_is_no_clear_change_and_labels_change_no_weight(toy, capsys):
    assert run_here(TEXT, **toy(learning_rate=1e-12, output_dir="still")) == 0
    assert results("still")["verdict"] == "no clear change"
    assert run_here(TEXT, **toy()) == 0
    capsys.readouterr()
    assert run_here(TEXT, **toy(labels_file=None, output_dir="without")) == 0
    assert "They cannot show that the encoder is better" in capsys.readouterr().out
    assert "verdict" not in results("without")
    stored = [Path(run, "model/model.safetensors").read_bytes() for run in ("run", "without")]
    assert stored[0] == stored[1]


@pytest.mark.parametrize("change", [{}, {"streaming": True}, {"max_seq_length": 8}])
def test_rows_that_are_training_texts_are_counted(toy, change, capsys):
    rows = [*list(topical_rows(200))[:30], *topical_rows(50, seed=1)]
    Path("labels.csv").write_text(table_of(rows))
    assert run_here(TEXT, **toy(eval_file="labels.csv", **change)) == 0
    assert "30 of the 80 rows are also training texts" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("header", "change"),
    [
        ("Sentence,Category", {}),
        ("text,queue", {"label_column": "queue"}),
        ("", {"text_column": 1, "label_column": 2}),
        ("", {}),
    ],
)
def test_the_columns_are_found_and_rows_without_labels_skipped(toy, header, change):
    scoring = toy(do_train=False, train_file=None)
    assert run_here(TEXT, **scoring) == 0
    Path("labels.csv").write_text(table_of([*topical_rows(120, seed=1), ("w1 w2", "")], header))
    assert run_here(TEXT, **scoring | change | {"output_dir": "other"}) == 0
    assert results("other") == results("run")


@pytest.mark.parametrize(
    ("content", "change", "expected"),
    [
        ("text,label\nw1,a\nw2,a\n", {}, "Scoring needs two classes"),
        ("text,label\nw1,a\nw2,b\n", {}, "and one with two rows"),
        ("text,queue,team\nw1,a,b\nw2,a,b\n", {}, "Choose with --label_column"),
        ("text,label\n", {"train_file": None}, "--labels_file is only scored"),
        ("text,label\n", {"recipe": "sentences", "num_neighbors": 0}, "is for neighbours"),
        ("text,label\n", {"mlm_weight": 0, "byol_weight": 0}, "every loss has weight 0"),
    ],
)
def test_a_fault_is_refused_before_any_work(toy, content, change, expected, capsys):
    Path("labels.csv").write_text(content)
    assert expected in refusal(capsys, TEXT, **toy(**change))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"recipe": "sentences"},
        {"recipe": "sentences", "bank_size": 16},
        {"streaming": True, "bank_size": 16, "crop_length": 5, "gradient_accumulation_steps": 2},
    ],
)
def test_a_stopped_run_ends_in_the_unbroken_one(toy, change):
    assert_resumes_exactly(TEXT, toy(max_steps=24, eval_steps=10, **change), stops=(1, 10, 21, 24))
    bank = torch.load("run/checkpoint-24/training_state.pt", weights_only=True)["bank"]
    assert len(bank["vectors"]) == change.get("bank_size", 190)


def test_other_labels_are_refused_on_a_resume(toy, capsys):
    with signal_at(2):
        assert run_here(TEXT, **toy()) == 143
    Path("labels.csv").write_text(table_of(topical_rows(120, seed=2)))
    assert "evaluation data is not what it was" in refusal(capsys, TEXT, **toy())
    assert run_here(TEXT, **toy(labels_file=None, output_dir="bare")) == 0
    assert "began without --labels_file" in refusal(capsys, TEXT, **toy(output_dir="bare"))


@pytest.mark.parametrize(
    "change",
    [
        {"recipe": "sentences", "bank_size": 150},
        {"streaming": True, "bank_size": 31, "mlm_weight": 0},
    ],
)
def test_accumulation_and_two_processes_log_what_one_batch_logs(toy, tiny_model, change):
    options = toy(model_name_or_path=tiny_model(dropout=0.0), max_steps=6, **change)
    options |= {"per_device_train_batch_size": 8}
    assert run_here(TEXT, **options | {"output_dir": "whole"}) == 0
    divided = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    run_on_two_processes(TEXT, options | divided, "model, *method.state.values()")
    assert_close_logs("run", "whole")


@pytest.mark.parametrize(
    ("lines", "rows"), [(["w1 w2"], 1), (["w1 w2"] * 50, 1), (["w1 w2", "w3", "w4 w5"] * 40, 3)]
)
def test_duplicates_share_a_row_and_tiny_corpora_train(toy, lines, rows, capsys):
    Path("few.txt").write_text("\n".join(lines))
    assert run_here(TEXT, **toy(train_file="few.txt", num_neighbors=20)) == 0
    assert f"Filling the bank with {rows} texts" in capsys.readouterr().out
    assert results("run")["skipped_steps"] == 0


def test_a_config_and_a_resume_keep_their_method_when_the_defaults_change(toy, monkeypatch):
    options = toy(learning_rate=None)
    assert run_here(TEXT, **options) == 0
    with signal_at(2):
        assert run_here(TEXT, **options | {"output_dir": "resumed"}) == 143
    changed = RECIPES["masked_lm"] | {"learning_rate": 1e-2, "ema_decay": 0.5}
    monkeypatch.setitem(RECIPES, "masked_lm", changed)
    assert run_here(TEXT, config="run/config.yaml", output_dir="again") == 0
    assert_same_run("again", "run")
    assert run_here(TEXT, **options | {"output_dir": "resumed"}) == 0
    assert_same_run("resumed", "run")


def test_labels_that_arrive_after_training_get_the_same_verdict(toy, capsys):
    options = toy(recipe="sentences", max_steps=12, learning_rate=1e-2)
    assert run_here(TEXT, **options) == 0
    before_after = capsys.readouterr().out.split("before   after")[1].split("The model is in")[0]
    assert run_here(TEXT, **options | {"output_dir": "bare", "labels_file": None}) == 0
    expected = {k: v for k, v in results("run").items() if k.startswith(("change_", "verdict"))}
    assert len(expected) == 11
    for number, way in enumerate([options, {"model_name_or_path": "bare"}, {}], 1):
        capsys.readouterr()
        late = {"output_dir": "bare", "labels_file": "labels.csv", "do_train": False}
        assert run_here(TEXT, **way | late) == 0
        found = json.loads(Path(f"bare/evaluation-{number}.json").read_text())
        assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)
        assert before_after.strip().splitlines()[-1] in capsys.readouterr().out


def test_repeated_labelled_rows_change_no_score(toy):
    scoring = toy(do_train=False, train_file=None)
    assert run_here(TEXT, **scoring) == 0
    Path("labels.csv").write_text(table_of([*topical_rows(120, seed=1)] * 3))
    assert run_here(TEXT, **scoring | {"output_dir": "thrice"}) == 0
    for name in ("eval_map", "eval_1nn_accuracy", "eval_5shot_accuracy"):
        assert results("thrice")[name] == pytest.approx(results("run")[name], abs=1e-5)


def test_a_flag_with_its_default_value_changes_nothing(toy):
    options = toy(byol_weight=None, mlm_weight=0, labels_file=None)
    usual = {"byol_weight": 1, "contrastive_weight": 0, "head_hidden_size": 1024}
    usual |= {"adam_epsilon": 1e-8, "dataloader_drop_last": False, "profile": False}
    assert run_here(TEXT, **options) == 0
    assert run_here(TEXT, **options | usual | {"save_minutes": 15, "output_dir": "given"}) == 0
    assert config("given") == config()
    assert config()["num_neighbors"] == 2


@pytest.mark.parametrize(
    ("block", "others"),
    [("TwoViews", [{}, {"byol_weight": 0}]), ("Neighbors", [{"num_neighbors": 0}])],
)
def test_without_one_methods_block_the_others_still_run(toy, block, others):
    source = re.sub(rf"^class {block}:.*?\n\n\n", "", TEXT.read_text(), flags=re.S | re.M)
    assert source.count(block) == 1  # its branch of the line that chooses
    Path("mine.py").write_text(source.replace(block, "Deleted"))
    for number, change in enumerate(others):
        options = toy(max_steps=2, labels_file=None, **change)
        assert run_here(Path("mine.py"), **options | {"output_dir": f"cut-{number}"}) == 0
        assert run_here(TEXT, **options | {"output_dir": f"whole-{number}"}) == 0
        assert_same_run(f"cut-{number}", f"whole-{number}")


@pytest.mark.parametrize("has_groups", [True, False])
def test_the_final_weights_keep_a_fraction_of_the_base_model(
    toy, tiny_model, has_groups, monkeypatch, capsys
):
    if not has_groups:
        monkeypatch.setattr("byolkit.neighbors.bank._CLEAR_CLUSTERS", 3)
    options = toy(recipe="sentences", labels_file=None)
    assert run_here(TEXT, **options) == 0
    assert ("no clear clusters" not in capsys.readouterr().out) == has_groups
    bank = torch.load("run/checkpoint-4/training_state.pt", weights_only=True)["bank"]
    assert run_here(TEXT, **options | {"output_dir": "whole", "target_share": 0}) == 0
    start, whole, final = map(weights, (tiny_model(), "whole/model", "run/model"))
    name = "roberta.embeddings.word_embeddings.weight"
    np.testing.assert_array_equal(whole[name], start[name])
    name = "roberta.encoder.layer.0.output.dense.weight"
    share = 1 - (1 - config()["target_share"]) * (1 if has_groups else bank["kept_length"] / 3)
    assert abs(whole[name] - start[name]).max() > 1e-3
    np.testing.assert_allclose(
        final[name], share * start[name] + (1 - share) * whole[name], atol=1e-7
    )


def test_a_step_before_the_interpolation_never_becomes_best(toy):
    options = toy(recipe="sentences", eval_steps=1, metric_for_best_model="byol_loss:max")
    assert run_here(TEXT, **options | {"target_share": 0.99, "learning_rate": 1e-2}) == 0
    losses = logged("run", "eval_byol_loss")
    assert max(losses, key=losses.get) in (1, 2, 3)
    assert results("run")["best_eval_byol_loss_step"] in (0, 4)


def test_an_adapted_base_model_is_recognised(toy, tiny_model, capsys):
    save_sentence_encoder("start", tiny_model("bert"))
    assert run_here(TEXT, **toy(model_name_or_path="start", labels_file=None)) == 0
    assert "adapted already" not in capsys.readouterr().err
    assert run_here(TEXT, **toy(model_name_or_path="run", output_dir="next")) == 0
    assert "better to start from start again" in capsys.readouterr().err
    assert (config()["recipe"], config("next")["recipe"]) == ("sentences", "adapted")


def test_a_short_run_of_a_masked_lm_reads_little_and_leans_on_masked_lm(toy, capsys):
    Path("many.txt").write_text("\n".join(sentences(3000, shortest=8)))
    assert run_here(TEXT, **toy(train_file="many.txt", labels_file=None, byol_weight=None)) == 0
    output = capsys.readouterr().out
    assert "Filling the bank with 256 texts" in output
    assert "32 examples held out" in output
    assert 0 < config()["byol_weight"] < 0.01


def test_a_model_that_cannot_read_the_texts_is_refused_or_replaced(toy, tiny_model, capsys):
    Path("thai.txt").write_text("\n".join(f"สวัสดี{'ครับ' * n}" for n in range(30)))
    options = toy(train_file="thai.txt", labels_file=None)
    assert f"Thai writing becomes unknown tokens or single letters. Use {MULTILINGUAL}" in refusal(
        capsys, TEXT, **options
    )
    ours = {"model_name_or_path": None, "default_model": tiny_model()}
    assert MULTILINGUAL in refusal(capsys, TEXT, **options | ours)  # which tests cannot download


def test_labels_from_a_spreadsheet_have_the_fingerprint_of_earlier_releases(toy):
    """Those read 1.0 as 1, and a stored run resumes only with the fingerprint that it has."""
    for name, end in (("plain", ""), ("decimal", ".0")):
        Path("labels.csv").write_text(table_of((t, own[-1] + end) for t, own in topical_rows(20)))
        assert run_here(TEXT, **toy(max_steps=1, output_dir=name)) == 0
    plain, decimal = (
        json.loads(Path(name, "checkpoint-1/checkpoint.json").read_text())["progress"]["data"]
        for name in ("plain", "decimal")
    )
    assert plain == decimal


@pytest.mark.parametrize("folder", ["run", "start"])
def test_a_run_that_late_labels_find_worse_stands_for_its_base_model(toy, folder, capsys):
    assert run_here(TEXT, **toy(max_steps=40, learning_rate=1e-2, output_dir="good")) == 0
    shutil.copytree("good/model", "start")
    ruin = toy(model_name_or_path="start", output_dir=folder, labels_file=None, **SCATTERING)
    ruin |= {"metric_for_best_model": "step:max"}
    assert run_here(TEXT, **ruin) == 0
    assert model_folder(folder, "--model", "embed") == f"{folder}/model"
    late = {"do_train": False, "labels_file": "labels.csv", "output_dir": folder}
    routing = {"model": folder, "input": "labels.csv", "output": "routed.csv"}
    assert run_here(CLASSIFY, **routing, labels_file="labels.csv", save_classifier="c") == 0
    for number in (1, 2):
        assert run_here(TEXT, model_name_or_path=folder, **late) == 0
        assert '"worse"' in Path(folder, f"evaluation-{number}.json").read_text()
    kept = weights(model_folder(folder, "--model", "embed"))
    np.testing.assert_equal(kept, weights("good/model"))
    assert run_here(CLASSIFY, **routing, classifier="c") == 0

    assert run_here(TEXT, **ruin | {"max_steps": 31}) == 0
    assert model_folder(folder, "--model", "embed") == f"{folder}/model"  # which nothing has judged
    for checkpoint in Path(folder).glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    assert f"name {folder}/model" in refusal(capsys, TEXT, **ruin | late)


@pytest.mark.parametrize("change", [{"max_seq_length": 4}, {"pooling": "first"}])
def test_before_is_the_base_model_at_its_own_length_and_pooling(toy, tiny_model, change):
    save_sentence_encoder(Path("start"), tiny_model())
    alone = toy(model_name_or_path="start", do_train=False, output_dir="alone")
    assert run_here(TEXT, **alone) == 0
    assert run_here(TEXT, **toy(model_name_or_path="start", **change)) == 0
    assert logged("run", "eval_map")[0] == pytest.approx(results("alone")["eval_map"])
    assert run_here(TEXT, **alone | {"model_name_or_path": "run/best", "output_dir": "best"}) == 0
    assert results("best")["eval_map"] == pytest.approx(results("run")["best_eval_map"])


def test_an_adapted_base_model_is_known_in_a_run_that_did_not_improve_on_it(toy, tiny_model):
    save_sentence_encoder(Path("start"), tiny_model())
    first = {"metric_for_best_model": "step:min"}
    assert run_here(TEXT, **toy(model_name_or_path="start", output_dir="a", **first)) == 0
    assert run_here(TEXT, **toy(model_name_or_path="a/model", output_dir="b", **first)) == 0
    for start, recipe in [("a/best", "sentences"), ("b/best", "adapted")]:
        assert run_here(TEXT, **toy(model_name_or_path=start, output_dir=recipe)) == 0
        assert config(recipe)["recipe"] == recipe
