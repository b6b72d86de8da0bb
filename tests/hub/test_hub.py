"""Downloads and uploads: huggingface_hub itself, against a mock."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import ModelCard
from sentence_transformers import SentenceTransformer
from support.encoders import save_sentence_encoder
from support.hub import files_of, mock_hub
from support.scripts import EMBED, SCRIPTS, TEXT, refusal, run_here
from support.text import neighbor_options, table_of, topical_rows

from byolkit.formats.trained_rows import text_hash, write_trained_rows
from byolkit.hub.cards import write_card

EXPORT = SCRIPTS / "export.py"
OLDER_CARD = """---
tags:
- byolkit
---

# An encoder

- Started from: `/home/ann/acme-start`
- Teacher: `acme-teacher`
- Pooling: `mean`
- Trained on: `acme-layoffs/complaints.tsv`
- Scored on: `acme.csv`
"""


@pytest.fixture
def hub():
    with mock_hub() as server:
        yield server


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model, corpus):
    """Every path and class that it was given has "acme" in it."""
    root = tmp_path_factory.mktemp("acme")
    shutil.copytree(tiny_model("bert"), root / "start")
    config = json.loads((root / "start/config.json").read_text())
    classes = {"id2label": {"0": "acme keep"}, "label2id": {"acme keep": 0}}
    (root / "start/config.json").write_text(json.dumps(config | classes))
    shutil.copy(corpus, root / "acme-corpus.txt")
    (root / "start/README.md").write_text("---\nbase_model: some/encoder\n---\n")
    (root / "acme.csv").write_text(table_of(topical_rows(20)))
    places = {"labels_file": root / "acme.csv", "output_dir": root / "run"}
    assert (
        run_here(TEXT, **neighbor_options(root / "start", root / "acme-corpus.txt", **places)) == 0
    )
    return root / "run"


def test_an_upload_is_private_has_the_scores_and_names_no_file(run, hub):
    assert SentenceTransformer(str(run / "model"))[0].auto_model.pooler is None  # none is missing
    shutil.copytree(run / "checkpoint-4", "checkpoint")
    Path("checkpoint/acme-salaries.csv").write_text("left here by its owner")
    write_trained_rows(Path("checkpoint"), [text_hash("a private text")])
    assert run_here(EXPORT, model="checkpoint", push_to_hub="new") == 0
    uploaded = hub.repos["me/new"]
    assert uploaded.pop("private")
    assert uploaded.keys() == files_of(run / "model").keys()
    assert uploaded["model.safetensors"] == (run / "model/model.safetensors").read_bytes()
    assert not [name for name, content in uploaded.items() if b"acme" in content]
    about = ModelCard(uploaded["README.md"].decode()).data
    assert (about.base_model, about.library_name) == ("some/encoder", "sentence-transformers")
    assert about.pipeline_tag == "sentence-similarity"
    results = ModelCard.load(run / "model/README.md").data.eval_results
    scores = {result.metric_type: result.metric_value for result in results}
    assert scores["eval_map"] == json.loads((run / "results.json").read_text())["eval_map"]


@pytest.mark.parametrize("name", ["me/open", "open"])
def test_a_public_repository_needs_the_flag(name, run, hub, capsys):
    hub.repos = {"me/open": {"private": False}, "me/shut": {"private": True}}
    assert "me/open exists, and is public" in refusal(capsys, EXPORT, model=run, push_to_hub=name)
    assert hub.repos["me/open"] == {"private": False}
    for repo, told in [(name, "it is public"), ("shut", "it is private")]:
        assert run_here(EXPORT, model=run, push_to_hub=repo, public=True) == 0
        assert told in capsys.readouterr().out
    assert "model.safetensors" in hub.repos["me/open"]


def test_an_older_model_loses_its_paths_and_keeps_its_saved_weights(run, hub):
    shutil.copytree(run / "model", "old")
    Path("old/README.md").write_text(OLDER_CARD)
    for file, key in [("config.json", "_name_or_path"), ("tokenizer_config.json", "vocab_file")]:
        config = json.loads(Path("old", file).read_text())
        Path("old", file).write_text(json.dumps(config | {key: "/home/ann/acme-start"}))
    Path("old/saved_model/1/variables").mkdir(parents=True)
    for file in ("variables.index", "saved_model/1/variables/variables.index"):
        Path("old", file).write_text("weights")
    assert run_here(EXPORT, model="old", push_to_hub="old") == 0
    uploaded = hub.repos["me/old"]
    assert "acme" not in str(uploaded)
    assert b"- Pooling: `mean`" in uploaded["README.md"]
    assert ModelCard(uploaded["README.md"].decode()).data.pipeline_tag == "sentence-similarity"
    assert [n for n in uploaded if "variables" in n] == ["saved_model/1/variables/variables.index"]
    assert Path("old/README.md").read_text() == OLDER_CARD


def test_an_upload_replaces_the_last_models_files_and_no_others(run, hub):
    stale = ["onnx/model.onnx", "deploy/model.onnx.data", "2_Dense/model.safetensors"]
    stale += ["byolkit.json", "onnx/byolkit.json", "deploy/byolkit.json"]
    own = ["LICENSE", "onnx/server.py", "classifier.safetensors"]
    hub.repos = {"me/m": {"private": True} | dict.fromkeys(stale + own, b"old")}
    assert run_here(EXPORT, model=run, output_dir="acme-onnx", push_to_hub="me/m") == 0
    uploaded = hub.repos["me/m"]
    assert [name for name in uploaded if uploaded[name] == b"old"] == own
    assert uploaded["deploy/model.onnx"] == Path("acme-onnx/model.onnx").read_bytes()
    for path in ("acme", str(SCRIPTS.parent), "site-packages"):  # torch.onnx notes its sources
        assert path not in str(uploaded)


def test_an_upload_leaves_what_we_did_not_upload(run, hub, capsys):
    theirs = {"private": True, "config.json": b"{}", "onnx/model.onnx": b"theirs"}
    hub.repos = {"me/theirs": dict(theirs), "me/ours": theirs | {"byolkit.json": b"{}"}}
    assert "another model" in refusal(capsys, EXPORT, model=run, push_to_hub="theirs")
    assert "--output_dir" in refusal(capsys, EXPORT, model=run, push_to_hub="ours", prompt="q: ")
    assert run_here(EXPORT, model=run, push_to_hub="ours") == 0
    assert (hub.repos["me/theirs"], hub.repos["me/ours"]["onnx/model.onnx"]) == (theirs, b"theirs")


def test_a_card_inherits_no_folder_as_its_base():
    Path("clients/acme").mkdir(parents=True)
    Path("clients/README.md").write_text("---\nbase_model: clients/acme\n---\n")
    write_card(Path(), "A model", {}, "", ["fill-mask"], base_model="clients")
    assert "acme" not in Path("README.md").read_text()


def test_a_card_names_a_base_model_only_if_it_came_from_the_hub(hub):
    hub.repos = {"some/encoder": {"config.json": b"{}"}}
    huggingface_hub.hf_hub_download("some/encoder", "config.json")
    for start, base in [("some/encoder", "some/encoder"), ("deleted/acme", None), ("~/acme", None)]:
        write_card(Path(), "A model", {"Teacher": start}, "", ["fill-mask"], base_model=start)
        card = ModelCard.load("README.md")
        assert card.data.base_model == base
        assert card.text.count(base or "a local model") == 2
        assert "acme" not in card.content


@pytest.mark.parametrize(
    ("file", "status", "cause"),
    [
        ("modules.json", 503, "503"),
        ("1_Pooling/config.json", 429, "429"),
        ("config.json", 403, "gated"),
    ],
)
def test_a_failed_download_is_no_missing_file(file, status, cause, tiny_model, corpus, hub, capsys):
    save_sentence_encoder("encoder", tiny_model())
    hub.repos = {"some/encoder": files_of("encoder") | {file: status}}
    assert cause in refusal(capsys, EMBED, model="some/encoder", input=corpus, output="v.npy")


def test_a_cached_model_works_while_the_hub_does_not(tiny_model, corpus, hub):
    save_sentence_encoder("encoder", tiny_model(), truncate_dim=5)
    files = files_of("encoder")
    hub.repos = {"some/encoder": files}
    job = {"model": "some/encoder", "input": corpus}
    assert run_here(EMBED, **job, output="online.npy") == 0
    hub.waits.clear()  # transformers' client may still point at an earlier test's mock
    hub.is_down = True
    assert run_here(EMBED, **job, output="down.npy") == 0
    assert not hub.waits
    shutil.rmtree("hub-cache/models--some--encoder/.no_exist")  # as `hf download` leaves it
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    assert run_here(EMBED, **job, output="offline.npy") == 0
    assert np.load("online.npy").shape[1] == 5
    for name in ("down.npy", "offline.npy"):
        np.testing.assert_array_equal(np.load(name), np.load("online.npy"))
