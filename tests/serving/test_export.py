import csv
import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from support import labelled as labelled_data
from support.encoders import save_sentence_encoder, save_vision_model
from support.models import sentences
from support.scripts import EMBED, ROOT, SCRIPTS, TF, refusal, run_here
from support.text import table_of, topical_rows
from tokenizers import Tokenizer

from byolkit.encoders.sentence_modules import Pooler

EXPORT, CLASSIFY = SCRIPTS / "export.py", SCRIPTS / "classify.py"


def test_onnx_gives_sentence_transformers_vectors_and_the_classifiers_labels(tiny_model, capsys):
    encoder = save_sentence_encoder("encoder", tiny_model())
    texts = sentences(7, 0, 1, 60)
    Path("labels.csv").write_text(table_of(topical_rows(20)))
    Path("new.txt").write_text("\n".join(texts))
    files = {"labels_file": "labels.csv", "input": "new.txt", "output": "out.csv"}
    assert run_here(CLASSIFY, model="encoder", save_classifier="saved", **files) == 0
    assert (
        run_here(EXPORT, model="encoder", output_dir="onnx", classifier="saved", normalize=True)
        == 0
    )
    assert "largest difference" in capsys.readouterr().out
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.S)[1]
    exec(re.sub(r"texts = .*", f"texts = {texts}", code), names := {})
    np.testing.assert_allclose(
        names["embedding"], encoder.encode(texts, normalize_embeddings=True), atol=1e-5
    )
    with open("out.csv") as file:
        assert names["predicted"] == [row["label"] for row in csv.DictReader(file)]
    assert "holds other files" in refusal(capsys, EXPORT, model="encoder", output_dir="encoder")


def test_int8_is_smaller_and_a_wrong_graph_is_refused(tiny_model, capsys, monkeypatch):
    encoder = save_sentence_encoder("encoder", tiny_model("distilbert"))
    assert run_here(EXPORT, model="encoder", output_dir="onnx", int8=True) == 0
    ids = np.array([Tokenizer.from_file("onnx/tokenizer.json").encode("w1 w7 w9").ids])
    session = onnxruntime.InferenceSession("onnx/model.onnx")
    [[found]] = session.run(["embedding"], {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    assert 0.98 < float(encoder.similarity(found, encoder.encode("w1 w7 w9"))) < 1 - 1e-7
    before = Path("onnx/model.onnx").read_bytes()
    monkeypatch.setattr(Pooler, "padded", lambda pooler, states, lengths: states.mean(1))
    assert "does not give this model's vectors" in refusal(
        capsys, EXPORT, model="encoder", output_dir="onnx"
    )
    assert Path("onnx/model.onnx").read_bytes() == before


@pytest.mark.parametrize("kind", ["timm/test_resnet", "dinov2"])
def test_a_backbone_takes_plain_pixels(kind, pictures):
    save_vision_model("start", kind)
    assert run_here(EXPORT, model="start", output_dir="onnx") == 0
    assert run_here(EMBED, model="start", input=pictures / "ring", output="v.npy") == 0
    images = np.stack([Image.open(path) for path in sorted((pictures / "ring").iterdir())])
    feed = {"pixel_values": images.transpose(0, 3, 1, 2).astype("f4") / 255}
    [found] = onnxruntime.InferenceSession("onnx/model.onnx").run(["embedding"], feed)
    np.testing.assert_allclose(found, np.load("v.npy"), atol=1e-4)
    assert json.loads(Path("onnx/byolkit.json").read_text())["image_size"] == 32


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
