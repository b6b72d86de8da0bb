"""The text script as a user runs it."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from support.models import sentences, tiny_config
from support.scripts import (
    EMBED,
    ROOT,
    TEXT,
    assert_close_logs,
    assert_same_run,
    flags,
    launcher,
    logged,
    refusal,
    results,
    run_forked,
    run_here,
    run_process,
    snapshot,
    weights,
)
from support.text import toy_options

from byolkit.formats.models import model_folder


@pytest.fixture
def toy(tiny_model, corpus):
    return lambda **changes: toy_options(tiny_model(), corpus) | changes


def test_a_launched_run_learns_and_fills_its_folder(toy):
    options = toy(max_steps=None, num_train_epochs=6, logging_steps=10, report_to=None)
    options |= {"learning_rate": 1e-2, "num_threads": None, "max_eval_samples": 8}
    command = [
        *launcher(1, "--config_file", ROOT / "accelerate_config.yaml"),
        TEXT,
        *flags(options),
    ]
    output = run_process(command)

    assert {path.name for path in Path("run").glob("[!.]*")} == {
        *("config.yaml", "environment.json", "metrics.jsonl", "results.json", TEXT.name),
        *("tensorboard", "checkpoint-30", "checkpoint-36", "best", "model"),
    }
    assert list(logged("run", "loss")) == [1, 10, 20, 30, 36]
    assert logged("run", "epoch")[10] == pytest.approx(10 / 6)
    held_out = logged("run", "eval_mlm_loss")
    assert list(held_out) == [0, 6, 12, 18, 24, 30, 36]
    assert held_out[36] < held_out[0] - 0.3
    final = results("run")
    assert final["eval_perplexity"] == pytest.approx(math.exp(held_out[36]), rel=1e-4)
    assert final["best_eval_mlm_loss"] == min(held_out.values())
    assert final["best_eval_mlm_loss_step"] == min(held_out, key=held_out.get)
    assert json.loads(Path("run/best/byolkit.json").read_text())["step"] == min(
        held_out, key=held_out.get
    )
    assert "before" in output

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator("run/tensorboard").Reload()
    wanted = "mlm_loss byol_loss learning_rate ema_decay grad_norm tokens_per_second data_seconds"
    assert set(wanted.split()) <= set(events.Tags()["scalars"])
    assert [event.value for event in events.Scalars("eval_mlm_loss")] == pytest.approx(
        list(held_out.values())
    )
    assert (
        b"mlm_probability" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    )


def test_with_no_data_it_runs_the_demo_and_says_so(tiny_model, capsys):
    assert run_here(TEXT, model_name_or_path=tiny_model(), max_steps=2, report_to="none") == 0
    assert "a demo on the Python language reference" in capsys.readouterr().out
    [folder] = Path("runs/pretrain_roberta_byol").iterdir()
    assert results(folder)["verdict"] == "no clear change"


@pytest.mark.parametrize(
    ("change", "terms"),
    [
        ({}, {"mlm": 1, "byol": 1}),
        ({"byol_weight": 0}, {"mlm": 1}),
        ({"byol_weight": 0, "contrastive_weight": 2}, {"mlm": 1, "contrastive": 2}),
        ({"contrastive_weight": 10}, {"mlm": 1, "byol": 1, "contrastive": 10}),
    ],
)
def test_the_loss_is_the_sum_of_its_terms(toy, change, terms):
    assert run_here(TEXT, **toy(max_steps=1, **change)) == 0
    parts = {name: logged("run", f"{name}_loss") for name in ("mlm", "byol", "contrastive")}
    assert {name for name in parts if parts[name]} == set(terms)
    total = sum(weight * parts[name][1] for name, weight in terms.items())
    assert logged("run", "loss")[1] == pytest.approx(total, rel=1e-5)


def test_its_own_config_repeats_a_run(toy):
    assert run_here(TEXT, **toy(seed=7)) == 0
    assert "max_train_samples: null" in Path("run/config.yaml").read_text()
    assert run_here(TEXT, config="run/config.yaml", output_dir="again") == 0
    assert_same_run("run", "again")


@pytest.mark.parametrize(
    "change", [{"dataloader_num_workers": 2}, {"gradient_checkpointing": True}]
)
@pytest.mark.parametrize("streaming", [False, True])
def test_workers_and_checkpointing_change_no_bit(toy, change, streaming):
    assert run_here(TEXT, **toy(streaming=streaming, max_steps=9)) == 0
    assert (
        run_here(TEXT, **toy(streaming=streaming, max_steps=9, output_dir="other", **change)) == 0
    )
    assert_same_run("run", "other")


def test_accumulation_and_fixed_shapes_log_what_the_large_batch_logs(toy, tiny_model):
    options = toy(model_name_or_path=tiny_model(dropout=0.0), head_norm="layer", max_seq_length=32)
    assert run_here(TEXT, **options) == 0
    for name, change in {
        "by-two": {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2},
        "by-six": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6},
        "fixed": {"pad_to_max_length": True, "per_device_eval_batch_size": 1},
    }.items():
        assert run_here(TEXT, **options | change | {"output_dir": name}) == 0
        assert_close_logs(name, "run", rel=1e-3)


def test_bf16_is_close_to_fp32_and_saves_fp32(toy, tiny_model):
    options = toy(model_name_or_path=tiny_model(dropout=0.0))
    assert run_here(TEXT, **options) == 0
    assert (
        run_here(
            TEXT, env={"ACCELERATE_MIXED_PRECISION": "bf16"}, **options | {"output_dir": "half"}
        )
        == 0
    )
    assert logged("half", "loss") != logged("run", "loss")
    assert logged("half", "loss") == pytest.approx(logged("run", "loss"), rel=0.05)
    assert {value.dtype for value in weights("half/model").values()} == {np.dtype("float32")}


@pytest.mark.parametrize("lines", [1, 3])
def test_data_smaller_than_a_batch_trains(toy, lines):
    Path("few.txt").write_text("\n".join(sentences(lines)))
    assert run_here(TEXT, **toy(train_file="few.txt", dataloader_drop_last=True)) == 0
    assert results("run")["step"] == 4


def test_a_model_from_a_config_file(toy):
    tiny_config("modernbert").to_json_file("shape.json")
    assert run_here(TEXT, **toy(config_name="shape.json")) == 0
    assert json.loads(Path("run/model/config.json").read_text())["model_type"] == "modernbert"


def test_a_collapsed_run_fails_and_a_healthy_run_does_not(toy, capsys):
    assert run_here(TEXT, **toy(output_dir="healthy", max_steps=30, max_eval_samples=8)) == 0
    assert not capsys.readouterr().err
    options = toy(learning_rate=0.2, max_steps=30, byol_weight=50, ema_decay=0, head_norm="layer")
    options |= {"max_eval_samples": 8, "metric_for_best_model": "step:max"}
    assert "the embeddings are collapsing" in refusal(capsys, TEXT, **options)
    np.testing.assert_equal(
        weights(model_folder("run", "--model", "embed")), weights(options["model_name_or_path"])
    )


def test_evaluating_alone_repeats_the_figures_and_overwrites_nothing(toy, corpus):
    assert run_here(TEXT, **toy()) == 0
    before, final = snapshot("run"), results("run")
    for number, source in enumerate(
        [
            {},
            {"resume_from_checkpoint": "run/checkpoint-4"},
            {"model_name_or_path": "run/checkpoint-4"},
        ],
        1,
    ):
        assert run_here(TEXT, do_train=False, output_dir="run", **source) == 0
        again = json.loads(Path(f"run/evaluation-{number}.json").read_text())
        assert again == {name: final[name] for name in final if name.startswith(("eval_", "step"))}
    assert before.items() <= snapshot("run").items()

    plain = {"model_name_or_path": "run/model", "eval_file": corpus, "output_dir": "plain"}
    assert run_here(TEXT, do_train=False, **plain) == 0
    assert results("plain")["eval_mlm_loss"] > 0


@pytest.mark.parametrize(("kind", "pooling"), [("roberta", "mean"), ("distilbert", "first")])
def test_the_export_gives_the_same_vectors_everywhere(toy, tiny_model, kind, pooling, capsys):
    from sentence_transformers import SentenceTransformer
    from transformers import AutoModelForMaskedLM

    first, second = sentences(12, 1), sentences(12, 2)
    Path("sts.csv").write_text(
        "".join(f"{a},{b},{i % 5}\n" for i, (a, b) in enumerate(zip(first, second, strict=True)))
    )
    options = toy(
        model_name_or_path=tiny_model(kind), pooling=pooling, max_seq_length=16, sts_file="sts.csv"
    )
    assert run_here(TEXT, **options) == 0

    masked_lm, report = AutoModelForMaskedLM.from_pretrained("run/model", output_loading_info=True)
    assert not any(report.values())
    assert masked_lm.get_output_embeddings().weight is masked_lm.get_input_embeddings().weight

    encoder = SentenceTransformer("run/model", device="cpu")
    expected = encoder.encode(first)
    cosines = torch.cosine_similarity(torch.tensor(expected), torch.tensor(encoder.encode(second)))
    correlation = scipy.stats.spearmanr(cosines, np.arange(12) % 5).statistic
    assert results("run")["eval_sts_spearman"] == pytest.approx(correlation)

    Path("in.txt").write_text("\n".join(["", "", *first[:5], " ", *first[5:]]) + "\n")
    for model in ("run/model", "run/checkpoint-4"):
        assert run_here(EMBED, model=model, input="in.txt", output="out.npy", batch_size=2) == 0
        vectors = np.load("out.npy")
        assert np.isnan(vectors[[0, 1, 7]]).all()
        np.testing.assert_allclose(np.delete(vectors, [0, 1, 7], axis=0), expected, atol=1e-5)
    assert Path("out.names.txt").read_text().splitlines() == [
        f"in.txt, line {n}" for n in range(1, 16)
    ]
    assert "3 rows" in capsys.readouterr().err


def test_the_export_loads_without_byolkit(toy):
    assert run_here(TEXT, **toy()) == 0
    code = """if True:
        import sys
        sys.modules["byolkit"] = None
        from sentence_transformers import SentenceTransformer
        from transformers import AutoModel
        print(AutoModel.from_pretrained("run/model").config.model_type)
        print(SentenceTransformer("run/model").encode(["w1"]).shape)
    """
    assert {"roberta", "(1, 16)"} <= set(run_process([sys.executable, "-c", code]).splitlines())


def test_wandb_offline(toy):
    run_forked(TEXT, processes=1, **toy(report_to="wandb"))
    [record] = Path("run/wandb").glob(f"offline-run-*-{Path('run/wandb-id').read_text()}/*.wandb")
    assert all(name in record.read_bytes() for name in (b"eval_mlm_loss", b"mlm_probability"))


@pytest.mark.parametrize(
    ("files", "change", "expected"),
    [
        ({}, {"train_file": "nothing.txt"}, "--train_file: there is no file or folder nothing.txt"),
        ({"a.txt": ""}, {"train_file": "a.txt"}, "a.txt holds no text"),
        ({"a.txt": " \r\n\n"}, {"eval_file": "a.txt"}, "a.txt holds no text"),
        (
            {"a.csv": "id,text\n1,w1"},
            {"train_file": "a.csv", "text_column": "txt"},
            "no column 'txt'",
        ),
        (
            {"a.jsonl": '{"text": "w1"}\n{oops'},
            {"train_file": "a.jsonl"},
            "a.jsonl, line 2: broken JSON",
        ),
        ({"s.csv": "w1,w2,1\nw1,w3,high"}, {"sts_file": "s.csv"}, "s.csv, line 2, column 'score'"),
        ({}, {"model_name_or_path": "no-such-model"}, "cannot load no-such-model"),
        ({}, {"model_name_or_path": "./no/folder"}, "there is no folder ./no/folder"),
        ({}, {"train_file": None, "dataset_name": "no-such-set"}, "cannot load no-such-set"),
        ({}, {"max_seq_length": 129}, "the model has 128 positions"),
        ({}, {"mlm_probability": 1.5}, "--mlm_probability: 1.5 is impossible"),
        ({}, {"streaming": True, "max_steps": None}, "--streaming needs --max_steps"),
        (
            {},
            {"head_norm": "batch", "per_device_train_batch_size": 1},
            "cannot normalise one example",
        ),
        ({}, {"report_to": "wand"}, "is not one of tensorboard, wandb"),
        ({}, {"num_neighbors": None}, "--head_hidden_size is for two views. Add --num_neighbors 0"),
        ({}, {"bank_size": 9}, "--bank_size is for neighbours"),
        ({}, {"resume_from_checkpoint": "nowhere"}, "nowhere is not a checkpoint"),
    ],
)
def test_a_fault_gives_one_message_and_leaves_no_folder(toy, files, change, expected, capsys):
    for name, content in files.items():
        Path(name).write_text(content)
    assert expected in refusal(capsys, TEXT, **toy(**change))
    assert not Path("run").exists()


def test_a_models_own_code_is_never_run(toy, tiny_model, capsys):
    import shutil

    shutil.copytree(tiny_model(), "custom")
    Path("custom/own.py").write_text("open('ran', 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForMaskedLM": "own.Model"}
    Path("custom/config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    assert "custom code" in refusal(capsys, TEXT, **toy(model_name_or_path="custom"))
    assert not Path("ran").exists()
