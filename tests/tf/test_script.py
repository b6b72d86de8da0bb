"""The TensorFlow script as a user runs it."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import torch
import transformers
from support import text
from support.labelled import FILES, texts_with_a_marker, toy_options
from support.scripts import (
    TEXT,
    TF,
    assert_close_logs,
    assert_resumes_exactly,
    edited_copy,
    flags,
    logged,
    refusal,
    results,
    run_forked,
    run_here,
    run_process,
    snapshot,
    weights,
)


@pytest.fixture
def toy(tiny_model, labelled):
    return lambda **changes: toy_options(tiny_model("bert"), labelled, **changes)


@pytest.fixture(autouse=True)
def _saved_model_only_where_it_is_used(request, monkeypatch):
    """It takes longer than a toy run does."""
    if "served" not in request.node.name:
        monkeypatch.setattr(
            "byolkit.jobs.tf.export.export_saved_model", lambda *parts, **named: None
        )


def predictions(name="run/predictions.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.mark.parametrize("task", ["token-classification", "question-answering"])
def test_tokens_and_answers_are_learned_predicted_in_order_and_served(toy, labelled, task):
    options = toy(
        task=task,
        max_steps=150,
        eval_steps=150,
        save_steps=150,
        dropout=0,
        predict_file=labelled / FILES[task],
    )
    assert run_here(TF, **options) == 0
    assert (
        results("run")["eval_f1"]
        == results("run")["predict_f1"]
        > 0.95
        > logged("run", "eval_f1")[0]
    )
    alone = {"model_name_or_path": "run/model", "predict_file": options["predict_file"]}
    assert run_here(TF, do_train=False, output_dir="alone", **alone) == 0
    assert predictions("alone/predictions.jsonl") == predictions()
    served = tf.saved_model.load("run/model/saved_model/1").signatures["serving_default"]
    assert len(served.structured_outputs) == 1 + (task == "question-answering")
    texts = texts_with_a_marker(48, length=(3, 30))
    if task == "question-answering":
        assert [row["id"] for row in predictions()] == [str(number) for number in range(48)]
        assert [row["answer"] for row in predictions()[:2]] == ["w7", ""]
    else:
        assert [row["tokens"] for row in predictions()] == texts


def test_a_text_model_is_fine_tuned_exported_and_served(toy, tiny_model, corpus):
    assert run_here(TEXT, **text.toy_options(tiny_model(), corpus, output_dir="text")) == 0
    texts = [" ".join(words) for words in texts_with_a_marker(9, seed=1)]
    Path("new.txt").write_text("\n".join(texts))
    options = toy(
        model_name_or_path="text",
        max_steps=60,
        eval_steps=30,
        save_steps=60,
        predict_file="new.txt",
    )
    assert run_here(TF, **options | {"report_to": "tensorboard", "trace_graph": True}) == 0
    assert results("run")["eval_accuracy"] > 0.9

    theirs = transformers.pipeline("text-classification", "run/model", device="cpu")(texts)
    assert [row["label"] for row in predictions()] == [row["label"] for row in theirs]
    assert [row["score"] for row in predictions()] == pytest.approx(
        [row["score"] for row in theirs], abs=1e-4
    )

    code = """if True:
        import sys
        sys.modules["byolkit"] = None
        import numpy as np, tensorflow as tf
        serve = tf.saved_model.load("run/model/saved_model").signatures["serving_default"]
        for shape in [(1, 3), (5, 40)]:
            ids = tf.constant(np.arange(np.prod(shape)).reshape(shape) % 100 + 5, tf.int32)
            served = serve(input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0)
        np.savez("served", ids=ids, **served)
    """
    run_process([sys.executable, "-c", code])
    served, model = (
        np.load("served.npz"),
        transformers.AutoModelForSequenceClassification.from_pretrained("run/model"),
    )
    np.testing.assert_allclose(
        served["logits"], model(torch.tensor(served["ids"]).long()).logits.detach(), atol=1e-4
    )

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert {"loss", "eval_accuracy"} <= set(
        EventAccumulator("run/tensorboard").Reload().Tags()["scalars"]
    )
    assert EventAccumulator("run/tensorboard/graph").Reload().Tags()["graph"]

    before = snapshot("run")
    assert (
        run_here(
            TF,
            do_train=False,
            model_name_or_path="run/model",
            predict_file="new.txt",
            output_dir="run",
        )
        == 0
    )
    assert predictions("run/predictions-1.jsonl") == predictions()
    assert before.items() <= snapshot("run").items()


def test_a_resume_is_exact_with_dropout_and_accumulation(toy):
    options = toy(per_device_train_batch_size=5, gradient_accumulation_steps=2, max_steps=8)
    assert_resumes_exactly(TF, options, stops=[3, 6])
    assert tf.train.list_variables("run/checkpoint-8/variables")


def test_a_step_equals_torchs(toy, tiny_model):
    """Plain SGD on all the data at once, so the change of weights is the gradient."""
    options = toy(
        model_name_or_path=tiny_model("bert", 0.0), optimizer="sgd", max_steps=1, warmup_steps=0
    )
    options |= {
        "per_device_train_batch_size": 16,
        "gradient_accumulation_steps": 3,
        "learning_rate": 0.5,
    }
    options |= {"max_grad_norm": 0.01, "weight_decay": 0.1}
    assert run_here(TF, **options) == 0
    assert run_here(TF, **options | {"learning_rate": 1e-30, "output_dir": "unmoved"}) == 0
    model = transformers.AutoModelForSequenceClassification.from_pretrained("unmoved/model")
    texts = texts_with_a_marker(48)
    batch = transformers.AutoTokenizer.from_pretrained("unmoved/model")(
        list(map(" ".join, texts)), padding=True, return_tensors="pt"
    )
    loss = model(**batch, labels=torch.tensor([int("w7" in words) for words in texts])).loss
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    assert (logged("run", "loss")[1], logged("run", "grad_norm")[1]) == pytest.approx(
        (loss.item(), norm.item()), rel=1e-4
    )
    for name, weight in model.named_parameters():
        expected = weight * (1 - 0.5 * 0.1 * (weight.ndim > 1)) - 0.5 * weight.grad
        np.testing.assert_allclose(
            weights("run/model")[name], expected.detach(), atol=2e-7, rtol=1e-5
        )


def test_two_replicas_with_accumulation_log_what_one_device_logs(toy):
    options = toy(
        task="token-classification", dropout=0, max_grad_norm=0.1, per_device_eval_batch_size=7
    )
    options |= {"predict_file": options["eval_file"], "save_steps": 2}
    line = "    scores: dict[str, float] = {}\n"
    script = edited_copy(
        TF, Path("mine"), (line, f"{line}    assert 'torch' not in __import__('sys').modules\n")
    )
    divided = options | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    ways = {
        "2 x CPU in 1 process": divided | {"logical_cpus": 2, "output_dir": "mirrored"},
        "2 x CPU in 2 processes": divided | {"processes": 2, "output_dir": "workers"},
    }

    def labels(folder):
        return [row["labels"] for row in predictions(f"{folder}/predictions.jsonl")]

    assert run_here(TF, **options | {"output_dir": "alone"}) == 0
    for devices, way in ways.items():
        output = run_forked(script, **way)
        assert output.count(devices) == 1
        assert "retracing" not in output
        assert_close_logs(way["output_dir"], "alone")
        assert labels(way["output_dir"]) == labels("alone")

    assert run_here(TF, **options | {"output_dir": "alone", "max_steps": 6}) == 0
    for way in ways.values():
        run_forked(TF, **way | {"max_steps": 6})
        assert_close_logs(way["output_dir"], "alone")


def test_fp16_on_two_devices_skips_an_overflow_and_lowers_the_scale(toy):
    line = "            scaled = loss * gradients.loss_scale\n"
    overflow = "            scaled *= tf.where(gradients.loss_scale > 9000, float('inf'), 1.0)\n"
    script = edited_copy(TF, Path("mine"), (line, line + overflow))
    options = toy(logical_cpus=2, max_steps=5, save_steps=1, save_total_limit=0)
    assert "fp16" in run_forked(script, env={"ACCELERATE_MIXED_PRECISION": "fp16"}, **options)
    assert (results("run")["skipped_steps"], list(logged("run", "loss"))) == (2, [3, 4, 5])
    stored = [Path(f"run/checkpoint-{step}/model.safetensors").read_bytes() for step in (1, 2, 3)]
    assert stored[0] == stored[1] != stored[2]


def test_other_ways_to_compute_give_the_same_losses(toy):
    assert run_here(TF, **toy(dropout=0, max_steps=2)) == 0
    for name, change, environment, tolerance in [
        ("xla", {"xla": True}, {}, 1e-3),
        ("keras-loss", {"loss": "categorical_crossentropy"}, {}, 1e-3),
        ("bf16", {}, {"ACCELERATE_MIXED_PRECISION": "bf16"}, 0.05),
    ]:
        options = toy(dropout=0, max_steps=2, output_dir=name, **change)
        assert run_here(TF, **options, env=environment) == 0
        assert logged(name, "loss") == pytest.approx(logged("run", "loss"), rel=tolerance), name


def test_regression_with_a_value_clip_and_the_models_own_loss(toy):
    rows = [f"{' '.join(words)},w1,{len(words) / 4}\n" for words in texts_with_a_marker(12)]
    Path("scores.csv").write_text("".join(rows))
    options = toy(
        train_file="scores.csv", eval_file="scores.csv", max_steps=1, dropout=0, optimizer="sgd"
    )
    options |= {
        "max_grad_norm": 0,
        "max_grad_value": 1e-3,
        "learning_rate": 1,
        "per_device_train_batch_size": 6,
    }
    line = "        gradients = Gradients(model.trainable_variables)\n"
    penalty = (
        "        model.output_layer.bias.regularizer = lambda bias: 100 + tf.reduce_sum(bias)\n"
    )
    assert (
        run_here(
            edited_copy(TF, Path("mine"), (line, line + penalty)),
            **options,
            gradient_accumulation_steps=2,
        )
        == 0
    )
    assert logged("run", "loss")[1] == pytest.approx(100 + logged("run", "eval_loss")[0], rel=1e-5)
    assert abs(weights("run/model")["classifier.bias"]) == pytest.approx([1e-3])
    assert "eval_spearman" in results("run")


def test_with_no_data_it_runs_the_demo(tiny_model, capsys):
    assert (
        run_here(TF, model_name_or_path=tiny_model("distilbert"), max_steps=1, report_to="none")
        == 0
    )
    assert "a demo on the Python language reference" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"optimizer": "adamx"}, "Did you mean adam"),
        ({"loss": "mean_square_error"}, "Did you mean mean_squared_error?"),
        ({"eval_file": "odd.csv"}, "odd.csv, line 3: the model has no label 'yep'"),
        ({"train_file": "bare.csv"}, "bare.csv, line 2: no label"),
        ({"model_name_or_path": "no-such-model"}, "cannot load no-such-model"),
        ({"max_seq_length": 200}, "the model has 130 positions"),
        ({"do_train": False}, "is not fine-tuned for text-classification"),
    ],
)
def test_a_fault_gives_one_message(toy, change, expected, capsys):
    Path("odd.csv").write_text("text,label\nw1,no\nw7,yep\n")
    Path("bare.csv").write_text("text,label\nw1,\n")
    assert expected in refusal(capsys, TF, **toy(**change))


def test_without_tensorflow_it_says_how_to_install_it(toy, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    assert "pip install tensorflow" in refusal(capsys, TF, **toy())


@pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="needs a GPU")
def test_the_gpu_logs_what_the_cpu_logs(toy):
    assert "x GPU" in run_process([sys.executable, TF, *flags(toy(dropout=0))], cpu=False)
    run_process([sys.executable, TF, *flags(toy(dropout=0, output_dir="cpu"))])
    assert logged("run", "loss") == pytest.approx(logged("cpu", "loss"), rel=2e-2)


def test_each_row_to_predict_gets_one_row_and_new_labels_a_new_head(toy, capsys):
    Path("three.csv").write_text("text,label\n" + "w1 w2,a\nw3,b\nw4,c\n" * 4)
    Path("new.csv").write_text("id,text,label\nt1,w1,-1\nt2,,-1\nt3,w3,-1\n")
    options = toy(train_file="three.csv", eval_file=None, predict_file="new.csv", max_steps=1)
    assert run_here(TF, **options) == 0
    rows = [(row["row"], row["id"], row["label"] is None) for row in predictions()]
    assert rows == [(1, "t1", False), (2, "t2", True), (3, "t3", False)]
    assert "new.csv, line 3" in capsys.readouterr().err

    Path("new.txt").write_text("w1, w2, w3\n\nw4, w5, w6\n")
    assert "has finished, and --predict_file was new.csv" in refusal(
        capsys, TF, **options | {"predict_file": "new.txt"}
    )
    Path("two.csv").write_text("text,label\n" + "w1 w2,0\nw3,1\n" * 4)
    again = {"model_name_or_path": "run/model", "train_file": "two.csv", "predict_file": "new.txt"}
    assert run_here(TF, **options | again | {"output_dir": "again"}) == 0
    scores = [list(row.get("scores", ())) for row in predictions("again/predictions.jsonl")]
    assert scores == [["0", "1"], [], ["0", "1"]]


def test_tags_that_are_numbers_follow_accuracy(toy):
    Path("a.jsonl").write_text('{"tokens": ["w1", "w2"], "ner_tags": [0, 1]}\n' * 8)
    options = toy(task="token-classification", train_file="a.jsonl", eval_file=None, max_steps=1)
    assert run_here(TF, **options) == 0
    assert "best_eval_accuracy" in results("run")
    assert "eval_f1" not in results("run")


def test_a_label_comes_from_the_whole_text_in_its_writers_spelling(toy):
    opening, spellings = "w1 " * 20, {True: ["Yes", "Yes", "YES"], False: ["no"] * 3}
    texts = texts_with_a_marker(24)
    rows = [
        f"T-{n},{opening}{' '.join(words)},{spellings['w7' in words][n % 3]}\n"
        for n, words in enumerate(texts)
    ]
    Path("a.csv").write_text("ticket_id,message,label\n" + "".join(rows))
    files = dict.fromkeys(["train_file", "eval_file", "predict_file"], "a.csv")
    assert (
        run_here(TF, **toy(max_steps=120, eval_steps=120, save_steps=120, dropout=0, **files)) == 0
    )
    expected = [(f"T-{n}", "no" if n % 2 else "Yes") for n in range(24)]
    assert [(row["id"], row["label"]) for row in predictions()] == expected
    assert results("run")["eval_accuracy"] == 1


def test_a_constant_model_is_no_result(toy, capsys):
    """The texts say nothing of their labels, so the best that it can do is the commoner class."""
    Path("a.csv").write_text("text,label\n" + "w1 w2,yes\nw1 w2,yes\nw1 w2,no\n" * 12)
    options = toy(train_file="a.csv", eval_file=None, max_steps=12, eval_steps=12, save_steps=12)
    assert run_here(TF, **options) == 2
    assert "the model gives 'yes' for nearly every input" in capsys.readouterr().err
    assert results("run")["stands_for"] is None
