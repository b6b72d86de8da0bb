"""A fine-tuned model for transformers, and a SavedModel for TensorFlow Serving."""

import importlib.util
import json
import shutil
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from byolkit.core.console import warn
from byolkit.formats.manifests import read_manifest, write_manifest
from byolkit.hub.cards import write_card
from byolkit.jobs.tf.batches import INPUTS
from byolkit.jobs.tf.model import TaskModel, load_task_model
from byolkit.jobs.tf.pretrained import FAMILIES, HEAD_CLASSES, Pretrained

_USAGE = """
    from transformers import AutoModelFor{head}, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
    model = AutoModelFor{head}.from_pretrained("path/to/this/folder")
    outputs = model(**tokenizer("Some text.", return_tensors="pt"))
"""
_OUTSIDE_THE_ENCODER = ("classifier", "pre_classifier", "qa_outputs")
_STALE_CONFIG_KEYS = ("problem_type", "torch_dtype", "num_labels")
_LABELS_ON_THE_CARD = 50
# Texts on which tensorflow-text must agree with the model's own tokenizer.
_TRIAL = ["Hello, World! It's 3.50€ at Café Müller\t(unaffordable).", "密码 ok", ""]


def export_model(
    folder: Path, model: TaskModel, pretrained: Pretrained, base_model: str, **settings: object
) -> None:
    """Write a folder that transformers loads. `settings` say how to read texts for the model."""
    prefix, class_prefix = FAMILIES[pretrained.config["model_type"]]
    head = HEAD_CLASSES[model.task]
    weights = {}
    for name, variable, is_transposed in model.stored_weights():
        value = np.asarray(variable.numpy(), np.float32)
        full_name = name if name.startswith(_OUTSIDE_THE_ENCODER) else f"{prefix}.{name}"
        weights[full_name] = np.ascontiguousarray(value.T if is_transposed else value)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    config = {
        key: value for key, value in pretrained.config.items() if key not in _STALE_CONFIG_KEYS
    }
    config |= {
        "architectures": [f"{class_prefix}For{head}"],
        "dtype": "float32",
        "id2label": dict(enumerate(model.labels)),
        "label2id": {label: number for number, label in enumerate(model.labels)},
    }
    if model.task == "text-classification":
        is_regression = len(model.labels) == 1
        config["problem_type"] = "regression" if is_regression else "single_label_classification"
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for name, content in pretrained.tokenizer_files.items():
        (folder / name).write_bytes(content)
    facts = {"Labels": ", ".join(model.labels[:_LABELS_ON_THE_CARD])}
    title = f"An encoder for {model.task}"
    usage = _USAGE.format(head=head)
    write_card(
        folder, title, facts, usage, [model.task], library="transformers", base_model=base_model
    )
    write_manifest(folder, model.task, **settings)


def export_saved_model(folder: Path, model: TaskModel, pretrained: Pretrained) -> None:
    """`saved_model/1/`, numbered for TensorFlow Serving, and `saved_model/` itself.

    Both take int32 `input_ids`, `attention_mask` and `token_type_ids` of any one shape. Only the
    numbered one may take strings too, since those need tensorflow-text wherever it is loaded.
    """
    plain = _plain_copy(model, pretrained)

    def serve(
        input_ids: tf.Tensor, attention_mask: tf.Tensor, token_type_ids: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        logits = plain(dict(zip(INPUTS, (input_ids, attention_mask, token_type_ids), strict=True)))
        if model.task == "question-answering":
            return {"start_logits": logits[:, 0], "end_logits": logits[:, 1]}
        return {"logits": logits[:, 0] if model.task == "text-classification" else logits}

    module = tf.Module()
    module.weights = [variable.value for variable in plain.variables]
    signature = [tf.TensorSpec([None, None], tf.int32, name) for name in INPUTS]
    module.serve = tf.function(serve, input_signature=signature, autograph=False)
    module.labels = tf.function(lambda: {"labels": tf.constant(model.labels)}, input_signature=[])
    signatures = {"serving_default": module.serve, "labels": module.labels}
    tf.saved_model.save(module, str(folder / "saved_model"), signatures=signatures)

    length = read_manifest(folder).get("max_seq_length", pretrained.max_length)
    is_for_texts = model.task == "text-classification"
    if is_for_texts and (inputs_of := _string_inputs(pretrained, length)):

        def serve_texts(texts: tf.Tensor) -> dict[str, tf.Tensor]:
            outputs = serve(*inputs_of(texts))
            if len(model.labels) > 1:
                outputs["label"] = tf.gather(model.labels, tf.argmax(outputs["logits"], 1))
                outputs["score"] = tf.reduce_max(tf.nn.softmax(outputs["logits"]), 1)
            return outputs

        strings = [tf.TensorSpec([None], tf.string, "texts")]
        module.serve_texts = tf.function(serve_texts, input_signature=strings, autograph=False)
        signatures["texts"] = module.serve_texts
    tf.saved_model.save(module, str(folder / "saved_model/1"), signatures=signatures)
    for saved in (folder / "saved_model", folder / "saved_model/1"):
        (saved / "assets.extra").mkdir()
        (saved / "assets.extra/labels.json").write_text(json.dumps(model.labels))
        for name, content in pretrained.tokenizer_files.items():
            (saved / "assets.extra" / name).write_bytes(content)


def saved_model_of(source: Path, folder: Path) -> None:
    """Write the SavedModel of a run's `model/`, `best/` or checkpoint into `folder`.

    One that `source` already holds is copied, since it has the forward of an edited script.
    """
    pretrained = Pretrained(source)
    manifest = read_manifest(source)
    write_manifest(folder, "saved-model", max_seq_length=manifest["max_seq_length"])
    if (source / "saved_model/1").is_dir():
        shutil.copytree(source / "saved_model", folder / "saved_model")
        return
    model = load_task_model(pretrained, manifest["kind"], pretrained.labels)
    export_saved_model(folder, model, pretrained)


def _plain_copy(model: TaskModel, pretrained: Pretrained) -> TaskModel:
    """A copy in fp32 and outside the strategy, which one process can save and any can serve."""
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        copy = type(model)(
            pretrained.config, pretrained.first_position, model.task, model.labels, 0
        )
    finally:
        keras.config.set_dtype_policy(policy)
    copy.set_weights(model.get_weights())
    return copy


def _string_inputs(
    pretrained: Pretrained, length: int
) -> Callable[[tf.Tensor], tuple[tf.Tensor, ...]] | None:
    """A tokenizer in TensorFlow's operations: from strings to ids, mask and token types.

    None unless the vocabulary is WordPiece, and the result equals that of the model's tokenizer.
    """
    tokenizer = pretrained.tokenizer
    rules = json.loads(tokenizer.to_str())
    if rules["model"]["type"] != "WordPiece":
        return None
    if importlib.util.find_spec("tensorflow_text") is None:
        warn("the SavedModel takes no raw strings. For those, run: pip install tensorflow-text")
        return None
    import tensorflow_text

    reference = Tokenizer.from_str(tokenizer.to_str())
    reference.enable_truncation(length)
    opening, closing = reference.encode("").ids
    vocabulary = rules["model"]["vocab"]
    pieces = tensorflow_text.FastBertTokenizer(
        sorted(vocabulary, key=vocabulary.get),
        token_out_type=tf.int32,
        unknown_token=rules["model"]["unk_token"],
        lower_case_nfd_strip_accents=(rules["normalizer"] or {}).get("lowercase", False),
    )

    def inputs_of(texts: tf.Tensor) -> tuple[tf.Tensor, ...]:
        words = pieces.tokenize(texts)[:, : length - 2]
        ones = tf.ones([tf.size(texts), 1], tf.int32)
        ids = tf.concat([opening * ones, words, closing * ones], 1)
        mask = tf.ones_like(ids).to_tensor()
        return ids.to_tensor(pretrained.pad_id), mask, tf.zeros_like(mask)

    ids, mask, _ = inputs_of(tf.constant(_TRIAL))
    if tf.ragged.boolean_mask(ids, mask > 0).to_list() != [reference.encode(t).ids for t in _TRIAL]:
        warn("tensorflow-text splits texts differently, so the SavedModel takes no raw strings.")
        return None
    return inputs_of
