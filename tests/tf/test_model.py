"""The Keras model against transformers' own."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from support.models import sentences

from byolkit import tf as kit

OPTIONS = SimpleNamespace(dropout=None, seed=0, model_name_or_path="start", max_seq_length=16)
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
    pretrained, inputs = kit.Pretrained(tiny_model(kind)), inputs_for(tiny_model(kind))
    model = kit.load_task_model(pretrained, task, ["no", "yes"], OPTIONS)
    real = inputs["attention_mask"] > 0
    expected = torch_outputs(transformers.AutoModel.from_pretrained(tiny_model(kind)), inputs)[0]
    np.testing.assert_allclose(
        model.encoder(inputs).numpy()[real], expected.numpy()[real], atol=1e-4
    )

    rng = np.random.default_rng(0)
    model.set_weights([weight + rng.normal(0, 0.1, weight.shape) for weight in model.get_weights()])
    Path("out").mkdir()
    kit.export_model(Path("out"), model, pretrained, OPTIONS)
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
    again = kit.load_task_model(kit.Pretrained("out"), task, ["no", "yes"], OPTIONS)
    np.testing.assert_array_equal(again(inputs), ours)


def test_old_names_no_prefix_and_built_in_padding_are_read(tiny_model):
    import shutil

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
        kit.load_task_model(kit.Pretrained(f), "token-classification", "ab", OPTIONS)
        for f in ("old", tiny_model("bert"))
    )
    inputs = inputs_for(tiny_model("bert"))
    np.testing.assert_array_equal(old(inputs), new(inputs))
    assert len(kit.Pretrained("old").tokenizer.encode("w1 w2 w3")) == 5


def test_dropout_is_a_function_of_its_seed(tiny_model):
    model = kit.load_task_model(
        kit.Pretrained(tiny_model("bert")), "token-classification", "ab", OPTIONS
    )
    inputs = inputs_for(tiny_model("bert"))
    first, same, other = (model(inputs, seed=np.array([n, 0])).numpy() for n in (1, 1, 2))
    assert (first == same).all()
    assert (first != other).any()


def test_the_fused_adamw_equals_keras_own():
    import keras

    settings = {"learning_rate": 0.1, "weight_decay": 0.2, "adam_epsilon": 1e-3}
    options = SimpleNamespace(optimizer="AdamW", adam_beta1=0.8, adam_beta2=0.9, **settings)
    models = [
        keras.Sequential([keras.Input([3]), keras.layers.Dense(2, "relu", True, "ones")])
        for _ in "ab"
    ]
    theirs = keras.optimizers.AdamW(0.1, 0.2, beta_1=0.8, beta_2=0.9, epsilon=1e-3)
    theirs.exclude_from_weight_decay(var_names=["bias"])
    for model, optimizer in zip(
        models, [kit.build_optimizer(models[0], options), theirs], strict=True
    ):
        rng = np.random.default_rng(0)
        for _ in range(3):
            gradients = [
                keras.ops.array(rng.normal(size=v.shape), "float32") for v in model.weights
            ]
            optimizer.apply(gradients, model.trainable_variables)
    for ours, expected in zip(*(model.get_weights() for model in models), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-6)
