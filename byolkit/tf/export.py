"""A fine-tuned model for transformers, and a SavedModel for TensorFlow Serving."""

import json
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from safetensors.numpy import save_file

from byolkit.cards import write_card
from byolkit.stamps import write_stamp
from byolkit.tf.model import TaskModel
from byolkit.tf.pretrained import FAMILIES, HEAD_CLASSES, Pretrained

_USAGE = """
    from transformers import AutoModelFor{head}, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
    model = AutoModelFor{head}.from_pretrained("path/to/this/folder")
    outputs = model(**tokenizer("Some text.", return_tensors="pt"))
"""
_OUTSIDE_THE_ENCODER = ("classifier", "pre_classifier", "qa_outputs")
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def export_model(folder: Path, model: TaskModel, pretrained: Pretrained, options: Any) -> None:
    prefix, family = FAMILIES[pretrained.config["model_type"]]
    head = HEAD_CLASSES[model.task]
    weights = {}
    for name, variable, transposed in model.stored_weights():
        value = np.asarray(variable.numpy(), np.float32)
        full_name = name if name.startswith(_OUTSIDE_THE_ENCODER) else f"{prefix}.{name}"
        weights[full_name] = np.ascontiguousarray(value.T if transposed else value)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    stale = ("problem_type", "torch_dtype", "num_labels")
    config = {key: value for key, value in pretrained.config.items() if key not in stale}
    config |= {
        "architectures": [f"{family}For{head}"],
        "dtype": "float32",
        "id2label": dict(enumerate(model.labels)),
        "label2id": {label: number for number, label in enumerate(model.labels)},
    }
    if model.task == "text-classification":
        config["problem_type"] = (
            "regression" if len(model.labels) == 1 else "single_label_classification"
        )
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for name, content in pretrained.tokenizer_files.items():
        (folder / name).write_bytes(content)
    facts = {"Started from": options.model_name_or_path, "Labels": ", ".join(model.labels[:50])}
    write_card(
        folder, f"An encoder for {model.task}", facts, _USAGE.format(head=head), [model.task]
    )
    write_stamp(folder, model.task, max_seq_length=options.max_seq_length)


def export_saved_model(folder: Path, model: TaskModel, pretrained: Pretrained) -> None:
    """It takes int32 `input_ids`, `attention_mask` and `token_type_ids` of any one shape."""
    # A copy outside the strategy and in fp32, so that one process can save it and any can serve it.
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        plain = type(model)(
            pretrained.config, pretrained.first_position, model.task, model.labels, 0
        )
    finally:
        keras.config.set_dtype_policy(policy)
    plain.set_weights(model.get_weights())

    def serve(
        input_ids: tf.Tensor, attention_mask: tf.Tensor, token_type_ids: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        logits = plain(dict(zip(_INPUTS, (input_ids, attention_mask, token_type_ids), strict=True)))
        if model.task == "question-answering":
            return {"start_logits": logits[:, 0], "end_logits": logits[:, 1]}
        return {"logits": logits[:, 0] if model.task == "text-classification" else logits}

    module = tf.Module()
    module.weights = [variable.value for variable in plain.variables]
    signature = [tf.TensorSpec([None, None], tf.int32, name) for name in _INPUTS]
    module.serve = tf.function(serve, input_signature=signature, autograph=False)
    tf.saved_model.save(module, str(folder / "saved_model"), signatures=module.serve)
