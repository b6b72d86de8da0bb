import csv
import itertools
import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from support import labelled as labelled_data
from support.encoders import as_the_docs_serve, save_sentence_encoder, save_vision_model
from support.hub import files_of
from support.models import sentences, tiny_tokenizer
from support.scripts import EMBED, ROOT, SCRIPTS, TF, refusal, run_here
from support.text import table_of, topical_rows
from tokenizers import Tokenizer
from torch import nn

from byolkit.encoders import matmul
from byolkit.encoders.sentence_modules import Pooler
from byolkit.encoders.static import save_static

EXPORT, CLASSIFY = SCRIPTS / "export.py", SCRIPTS / "classify.py"


def test_onnx_gives_sentence_transformers_vectors_and_classifys_answers(tiny_model, capsys):
    """With a prompt, lower-casing, a threshold, and texts of one window to several."""
    from sentence_transformers import SentenceTransformer
    from transformers import AutoTokenizer

    prompts = {"prompts": {"query": "w7 W8 "}, "default_prompt_name": "query"}
    save_sentence_encoder("encoder", tiny_model(), **prompts)
    Path("encoder/sentence_bert_config.json").write_text('{"do_lower_case": true}')
    known = [text for text, _ in topical_rows(20)]
    texts = [*sentences(7, 0, 1, 90), *(text.upper() for text in known[:8]), "w3 " * 40]
    Path("labels.csv").write_text(table_of(topical_rows(20)))
    texts += ["", "\N{POUTING FACE}", "w1 </s> w2", " w4 \N{POUTING FACE} w5 w6 "]
    with open("new.csv", "w", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    files = {"labels_file": "labels.csv", "input": "new.csv", "output": "out.csv"}
    assert run_here(CLASSIFY, model="encoder", save_classifier="saved", threshold=0.5, **files) == 0
    job = {"model": "encoder", "output_dir": "onnx", "classifier": "saved", "input": "new.csv"}
    assert run_here(EXPORT, **job, normalize=True) == 0
    assert re.search("on 20 of your inputs.* 0 labels differ", capsys.readouterr().out)

    served = as_the_docs_serve(texts)
    expected = SentenceTransformer("encoder").encode(texts, normalize_embeddings=True)
    expected[texts.index("")] = 0
    np.testing.assert_allclose(served["embedding"], expected, atol=1e-5)
    with open("out.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert served["predicted"] == [row["label"] for row in rows]
    assert "" in served["predicted"] and len(set(served["predicted"])) > 1
    scores = [float(row["score"] or 0) for row in rows]
    assert served["scores"].max(1) == pytest.approx(scores, abs=2e-3)
    assert served["scores"][-4:].any(1).tolist() == [False, False, True, True]
    assert served["about"]["prompt"] == ""
    assert as_the_docs_serve(texts[:1])["scores"] == pytest.approx(served["scores"][:1], abs=1e-4)
    assert not as_the_docs_serve([""])["scores"].any()
    inputs = AutoTokenizer.from_pretrained("onnx")(texts, padding=True, truncation=True)
    assert dict(inputs) == served["inputs"]
    assert "holds other files" in refusal(capsys, EXPORT, model="encoder", output_dir="encoder")


def test_several_labels_are_served_as_classify_gives_them():
    """With a static model, whose graph is the quickest to export."""
    table = np.random.default_rng(0).normal(size=(len(tiny_tokenizer()), 16))
    save_static(Path("static"), torch.tensor(table), tiny_tokenizer().backend_tokenizer)
    rows = list(topical_rows(60))
    pairs = [(f"{a} {b}", f"{one}|{two}") for (a, one), (b, two) in itertools.pairwise(rows[:20])]
    Path("labels.csv").write_text(table_of(rows[20:50] + pairs))
    texts = [text for text, _ in rows[50:]] + [f"{rows[50][0]} {rows[51][0]}", "w1 w2"]
    Path("new.txt").write_text("\n".join(texts))
    files = {"labels_file": "labels.csv", "input": "new.txt", "output": "out.csv"}
    fitting = {"multi_label": True, "save_classifier": "saved"}
    assert run_here(CLASSIFY, model="static", **fitting, **files) == 0
    assert run_here(EXPORT, model="static", classifier="saved", output_dir="onnx") == 0
    with open("out.csv", encoding="utf-8-sig") as file:
        labels = [row["label"] for row in csv.DictReader(file)]
    assert as_the_docs_serve(texts)["predicted"] == labels
    assert any("|" in label for label in labels)


def test_int8_ignores_the_batch_and_replaces_only_the_last_export(tiny_model, capsys, monkeypatch):
    monkeypatch.setattr(matmul, "_is_quicker", lambda: True)  # as on AMD's CPUs with AVX-512
    monkeypatch.setattr(matmul, "_SMALLEST", 1)
    encoder = save_sentence_encoder("encoder", tiny_model("distilbert"))
    Path("onnx/saved_model/2").mkdir(parents=True)
    Path("onnx/byolkit.json").write_text('{"format_version": 1, "kind": "onnx"}')
    own = ["README.md", "saved_model/2/saved_model.pb", "server.py"]
    stale = ["model.onnx.data"]
    for name in own + stale:
        Path("onnx", name).write_text("earlier")
    assert run_here(EXPORT, model="encoder", output_dir="onnx", int8=True) == 0
    before = files_of("onnx")
    assert sorted(name for name in before if before[name] == b"earlier") == own

    products = [node.op_type for node in onnx.load("onnx/model.onnx").graph.node]
    linear_layers = [layer for layer in encoder.modules() if isinstance(layer, nn.Linear)]
    assert products.count("MatMulInteger") == len(linear_layers)

    session = onnxruntime.InferenceSession("onnx/model.onnx")

    def embedded(texts):
        rows = Tokenizer.from_file("onnx/tokenizer.json").encode_batch(texts)
        masks = [row.attention_mask for row in rows]
        return session.run(None, {"input_ids": [r.ids for r in rows], "attention_mask": masks})[0]

    texts = sentences(9, 0, 1, 40)
    found = embedded(texts)
    np.testing.assert_allclose(found, np.vstack([embedded([text]) for text in texts]), atol=1e-5)
    assert 0.98 < encoder.similarity_pairwise(found, encoder.encode(texts)).min() < 1 - 1e-7

    Path("onnx/vocab.txt").write_text("a name that other exports have")
    assert run_here(EXPORT, model="encoder", output_dir="onnx", int8=True) == 0
    assert (before := files_of("onnx"))["vocab.txt"]

    monkeypatch.setattr(Pooler, "padded", lambda pooler, states, lengths: states.mean(1))
    assert "does not give this model's vectors" in refusal(
        capsys, EXPORT, model="encoder", output_dir="onnx"
    )
    assert files_of("onnx") == before


@pytest.mark.parametrize(
    ("kind", "int8", "error"), [("timm/test_resnet", True, 0.03), ("dinov2", False, 1e-4)]
)
def test_a_backbone_takes_plain_pixels(kind, int8, error, pictures):
    save_vision_model("start", kind)
    checked = {"input": pictures / "ring"} if int8 else {}
    assert run_here(EXPORT, model="start", output_dir="onnx", int8=int8, **checked) == 0
    assert run_here(EMBED, model="start", input=pictures / "ring", output="v.npy") == 0
    images = np.stack([Image.open(path) for path in sorted((pictures / "ring").iterdir())])
    pixels, expected = images.transpose(0, 3, 1, 2).astype("f4") / 255, np.load("v.npy")
    session = onnxruntime.InferenceSession("onnx/model.onnx")
    [found], [alone] = (session.run(None, {"pixel_values": some}) for some in (pixels, pixels[:1]))
    np.testing.assert_allclose(found, expected, atol=error * abs(expected).max())
    np.testing.assert_allclose(found[:1], alone, atol=1e-5)
    assert json.loads(Path("onnx/byolkit.json").read_text())["image_size"] == 32
    weights = Path("start/model.safetensors").stat().st_size
    assert not int8 or Path("onnx/model.onnx").stat().st_size < weights / 2


def test_best_becomes_a_saved_model_that_takes_strings(labelled):
    import transformers
    from support.models import WORDS, tiny_masked_lm

    tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "##1", *WORDS[:119]]
    tiny_masked_lm("bert").save_pretrained("start")
    transformers.BertTokenizer(vocab={t: n for n, t in enumerate(tokens)}).save_pretrained("start")
    options = labelled_data.toy_options("start", labelled, output_dir="runs/e")
    assert run_here(TF, **options) == 0
    assert run_here(EXPORT, model="runs/e/best", output_dir="served") == 0
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/tensorflow.md").read_text(), re.S)[1]
    exec(code, names := {})
    assert set(names["answer"]["label"].numpy()) <= {b"yes", b"no"}

    texts = ["W7 w1191 w3", "w2 " * 40, ""]
    served = names["tf"].saved_model.load("served/saved_model/1").signatures["texts"]
    answer = served(texts=names["tf"].constant(texts))
    expected = transformers.pipeline("text-classification", "runs/e/best")(
        texts, truncation=True, max_length=16
    )
    assert [label.decode() for label in answer["label"].numpy()] == [e["label"] for e in expected]
    assert answer["score"].numpy() == pytest.approx([e["score"] for e in expected], abs=1e-4)
    assert Path("served/saved_model/1/assets.extra/tokenizer.json").exists()
