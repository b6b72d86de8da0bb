"""The Keras model against transformers' own."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from support.hub import files_of, mock_hub
from support.models import sentences

from byolkit.core.errors import UserError
from byolkit.jobs.tf.data import load_task_data
from byolkit.jobs.tf.export import export_model
from byolkit.jobs.tf.model import load_task_model
from byolkit.jobs.tf.options import LabelledDataOptions
from byolkit.jobs.tf.pretrained import Pretrained
from byolkit.jobs.tf.state import build_optimizer

AUTO = {
    "text-classification": transformers.AutoModelForSequenceClassification,
    "token-classification": transformers.AutoModelForTokenClassification,
    "question-answering": transformers.AutoModelForQuestionAnswering,
}


def inputs_for(folder):
    batch = dict(
        transformers.AutoTokenizer.from_pretrained(folder)(
            sentences(5), padding=True, return_tensors="np"
        )
    )
    types = np.zeros_like(batch["input_ids"])
    types[:, 3:] = 1
    return {
        name: values.astype(np.int32)
        for name, values in (batch | {"token_type_ids": types}).items()
    }


def torch_outputs(model, inputs):
    if model.config.model_type == "distilbert":
        inputs = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    with torch.no_grad():
        return model.eval()(
            **{name: torch.tensor(values).long() for name, values in inputs.items()}
        )


@pytest.mark.parametrize("task", AUTO)
@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert"])
def test_weights_go_both_ways_with_equal_states_and_logits(tiny_model, kind, task):
    pretrained, inputs = Pretrained(tiny_model(kind)), inputs_for(tiny_model(kind))
    model = load_task_model(pretrained, task, ["no", "yes"])
    real = inputs["attention_mask"] > 0
    expected = torch_outputs(transformers.AutoModel.from_pretrained(tiny_model(kind)), inputs)[0]
    np.testing.assert_allclose(
        model.encoder(inputs).numpy()[real], expected.numpy()[real], atol=1e-4
    )

    rng = np.random.default_rng(0)
    model.set_weights([weight + rng.normal(0, 0.1, weight.shape) for weight in model.get_weights()])
    Path("out").mkdir()
    export_model(Path("out"), model, pretrained, "start")
    exported, report = AUTO[task].from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert exported.config.id2label == {0: "no", 1: "yes"}
    ours, theirs = model(inputs).numpy(), torch_outputs(exported, inputs)
    if task == "text-classification":
        np.testing.assert_allclose(ours[:, 0], theirs.logits, atol=1e-4)
    elif task == "token-classification":
        np.testing.assert_allclose(ours[real], theirs.logits.numpy()[real], atol=1e-4)
    else:
        np.testing.assert_allclose(ours[:, 0][real], theirs.start_logits.numpy()[real], atol=1e-4)
        np.testing.assert_allclose(ours[:, 1][real], theirs.end_logits.numpy()[real], atol=1e-4)
    again = load_task_model(Pretrained("out"), task, ["no", "yes"])
    np.testing.assert_array_equal(again(inputs), ours)


def test_old_names_no_prefix_and_built_in_padding_are_read(tiny_model):
    shutil.copytree(tiny_model("bert"), "old")
    weights = {
        name.removeprefix("bert.")
        .replace("Norm.weight", "Norm.gamma")
        .replace("Norm.bias", "Norm.beta"): value + 0
        for name, value in load_file("old/model.safetensors").items()
    }
    save_file(weights | {"embeddings.position_ids": np.arange(9)}, "old/model.safetensors")
    rules = json.loads(Path("old/tokenizer.json").read_text())
    rules["truncation"] = {"max_length": 3, "strategy": "LongestFirst", "stride": 0}
    Path("old/tokenizer.json").write_text(json.dumps(rules))
    old, new = (
        load_task_model(Pretrained(f), "token-classification", "ab")
        for f in ("old", tiny_model("bert"))
    )
    inputs = inputs_for(tiny_model("bert"))
    np.testing.assert_array_equal(old(inputs), new(inputs))
    assert len(Pretrained("old").tokenizer.encode("w1 w2 w3")) == 5


def test_dropout_is_a_function_of_its_seed(tiny_model):
    model = load_task_model(Pretrained(tiny_model("bert")), "token-classification", "ab")
    inputs = inputs_for(tiny_model("bert"))
    first, same, other = (model(inputs, seed=np.array([n, 0])).numpy() for n in (1, 1, 2))
    assert (first == same).all()
    assert (first != other).any()


def test_the_fused_adamw_equals_keras_own():
    import keras

    settings = {"learning_rate": 0.1, "weight_decay": 0.2, "beta_1": 0.8, "beta_2": 0.9}
    models = [
        keras.Sequential([keras.Input([3]), keras.layers.Dense(2, "relu", True, "ones")])
        for _ in "ab"
    ]
    theirs = keras.optimizers.AdamW(0.1, 0.2, beta_1=0.8, beta_2=0.9, epsilon=1e-3)
    theirs.exclude_from_weight_decay(var_names=["bias"])
    for model, optimizer in zip(
        models,
        [build_optimizer(models[0], "AdamW", epsilon=1e-3, **settings), theirs],
        strict=True,
    ):
        rng = np.random.default_rng(0)
        for _ in range(3):
            gradients = [
                keras.ops.array(rng.normal(size=v.shape), "float32") for v in model.weights
            ]
            optimizer.apply(gradients, model.trainable_variables)
    for ours, expected in zip(*(model.get_weights() for model in models), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-6)


@pytest.mark.parametrize("status", [429, 503])
def test_a_failed_download_is_no_absent_file(tiny_model, status):
    with mock_hub() as hub:
        hub.repos["me/a"] = files_of(tiny_model("bert")) | {"tokenizer_config.json": status}
        with pytest.raises(UserError, match=r"did not give its tokenizer_config\.json"):
            Pretrained("me/a")
        del hub.repos["me/a"]["tokenizer_config.json"]
        assert "tokenizer_config.json" not in Pretrained("me/a").tokenizer_files


def test_an_export_names_no_path(tiny_model):
    start = Path(shutil.copytree(tiny_model("bert"), "layoffs")).resolve()
    for file, key in {
        "config.json": "_name_or_path",
        "tokenizer_config.json": "vocab_file",
    }.items():
        (start / file).write_text(
            json.dumps(json.loads((start / file).read_text()) | {key: str(start)})
        )
    pretrained = Pretrained(start)
    Path("out").mkdir()
    model = load_task_model(pretrained, "text-classification", "ab")
    export_model(Path("out"), model, pretrained, str(start))
    assert not [name for name, content in files_of("out").items() if b"layoffs" in content]


def test_a_base_model_must_read_the_texts_and_our_default_gives_way(tiny_model, monkeypatch):
    Path("a.csv").write_text("text,label\n" + "บัตรของฉันหาย,a\nขอเงินคืน,b\n" * 2)
    options = LabelledDataOptions(task="text-classification", train_file="a.csv", max_seq_length=64)
    with pytest.raises(UserError, match="cannot read these texts: their Thai"):
        load_task_data(options, Pretrained(tiny_model("bert")), is_new=True)
    shutil.copytree(tiny_model("bert"), "thai")
    tokenizer = Pretrained("thai").tokenizer
    tokenizer.add_tokens(["บัตรของฉันหาย", "ขอเงินคืน"])
    tokenizer.save("thai/tokenizer.json")
    monkeypatch.setattr("byolkit.jobs.tf.data.MULTILINGUAL", "thai")
    ours = Pretrained(tiny_model("bert"), is_default=True)
    assert load_task_data(options, ours, is_new=True).pretrained.name == "thai"


def test_no_text_that_is_trained_on_is_scored_as_held_out(tiny_model):
    texts = [f"w{n % 10} w{n // 10}" for n in range(300)]
    Path("a.csv").write_text(
        "text,label\n" + "".join(f"{t},{t[:2]}\n" for t in texts + texts[:150])
    )
    options = LabelledDataOptions(task="text-classification", train_file="a.csv", max_seq_length=16)
    data = load_task_data(options, Pretrained(tiny_model("bert")))
    trained, scored = ({e.inputs for e in s.examples} for s in (data.train, data.evaluation))
    assert scored
    assert not trained & scored
    assert len(trained | scored) == 300
