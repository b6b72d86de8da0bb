"""The encoder with a task's head, shaped as in transformers, so that weights go both ways."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from byolkit.core.errors import UserError
from byolkit.jobs.tf.encoder import Encoder, bert_settings, dense, dropout
from byolkit.jobs.tf.pretrained import FAMILIES, Pretrained

_TEXT_HEADS = {  # the hidden layer, its activation, and the output layer
    "bert": ("pooler.dense", "tanh", "classifier"),
    "roberta": ("classifier.dense", "tanh", "classifier.out_proj"),
    "distilbert": ("pre_classifier", "relu", "classifier"),
}


class TaskModel(keras.Model):
    """Gives fp32 logits of shape (batch, choices, classes).

    A text makes one choice. Tagging makes one for each token. A question makes two, its answer's
    start and end, and their classes are the token positions. train_tf.py overrides `call` with a
    copy of it, for you to edit.
    """

    def __init__(
        self, config: Mapping[str, Any], offset: int, task: str, labels: Sequence[str], seed: int
    ) -> None:
        super().__init__()
        settings = bert_settings(config)
        hidden, family = settings["hidden_size"], FAMILIES[config["model_type"]][0]
        self.task, self.labels = task, tuple(labels)
        self.encoder = Encoder(settings, first_position=offset)
        self.hidden_layer = None
        self.head_dropout = settings.get("classifier_dropout") or settings["hidden_dropout_prob"]
        output_name = "classifier"
        if task == "text-classification":
            name, activation, output_name = _TEXT_HEADS[family]
            self.hidden_layer = dense(name, hidden, hidden, 2 * seed + 1, activation=activation)
            self.head_dropout = settings.get("seq_classif_dropout", self.head_dropout)
        elif task == "question-answering":
            output_name, self.head_dropout = "qa_outputs", settings.get("qa_dropout", 0)
        self.output_layer = dense(output_name, hidden, len(labels), 2 * seed + 2, dtype="float32")
        self.built = True

    def call(self, inputs: Mapping[str, tf.Tensor], seed: tf.Tensor | None = None) -> tf.Tensor:
        states = self.encoder(inputs, seed=seed)
        if self.hidden_layer is not None:
            states = self.hidden_layer(states[:, :1])
        logits = self.output_layer(dropout(states, self.head_dropout, seed, 1))
        if self.task != "question-answering":
            return logits
        is_token = inputs["attention_mask"][:, None] > 0
        return tf.where(is_token, tf.transpose(logits, [0, 2, 1]), -1e4)

    def stored_weights(self) -> Iterator[tuple[str, Any, bool]]:
        """Each weight's name in transformers, its variable, and whether it is stored transposed."""
        for layer in _stored_layers(self):
            for variable, role in zip(layer.weights, ("weight", "bias"), strict=False):
                is_kernel = isinstance(layer, keras.layers.Dense) and role == "weight"
                yield f"{layer.stored_as}.{role}", variable, is_kernel


def _stored_layers(parent: keras.layers.Layer) -> Iterator[Any]:
    for name, value in vars(parent).items():
        for part in value if isinstance(value, list) else [value]:
            if isinstance(part, keras.layers.Layer) and not name.startswith("_"):
                yield from [part] if hasattr(part, "stored_as") else _stored_layers(part)


def load_task_model(
    pretrained: Pretrained,
    task: str,
    labels: Sequence[str],
    model_class: type[TaskModel] = TaskModel,
    *,
    dropout: float | None = None,
    seed: int = 0,
) -> TaskModel:
    """The output layer is kept only if the model was fine-tuned for this task with these labels."""
    config = dict(pretrained.config)
    if dropout is not None:
        config |= {key: dropout for key in config if "dropout" in key}
    model = model_class(config, pretrained.first_position, task, labels, seed)
    has_head = pretrained.is_tuned_for(task) and (
        task == "question-answering" or pretrained.labels == list(labels)
    )
    stored = pretrained.weights()
    head = [layer for layer in (model.hidden_layer, model.output_layer) if layer is not None]
    for name, variable, transposed in model.stored_weights():
        layer = name.rpartition(".")[0]
        is_new = layer == model.output_layer.stored_as and not has_head
        if is_new or (name not in stored and any(layer == part.stored_as for part in head)):
            continue
        value = stored[name].T if transposed and name in stored else stored.get(name)
        if value is None or value.shape != tuple(variable.shape):
            raise UserError(
                f"--model_name_or_path: {pretrained.name} lacks a {name} that fits its config. "
                "Copy the model again."
            )
        variable.assign(value)
    return model
