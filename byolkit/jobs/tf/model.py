"""The encoder with a task's head, shaped as in transformers, so that weights go both ways."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from byolkit.core.errors import UserError
from byolkit.jobs.tf.encoder import MASKED, Architecture, Encoder, dense, dropout
from byolkit.jobs.tf.pretrained import FAMILIES, Config, Pretrained


class _TextHead(NamedTuple):
    hidden_layer: str
    activation: str
    output_layer: str


_TEXT_HEADS = {
    "bert": _TextHead("pooler.dense", "tanh", "classifier"),
    "roberta": _TextHead("classifier.dense", "tanh", "classifier.out_proj"),
    "distilbert": _TextHead("pre_classifier", "relu", "classifier"),
}


class StoredWeight(NamedTuple):
    name: str  # in transformers, without the family's prefix
    variable: keras.Variable
    is_transposed: bool  # torch stores a Linear's weight as (outputs, inputs)


class TaskModel(keras.Model):
    """Gives fp32 logits of shape (batch, choices, classes).

    A text makes one choice. Tagging makes one for each token. A question makes two, its answer's
    start and end, and their classes are the token positions. train_tf.py overrides `call` with a
    copy of it, for you to edit.
    """

    def __init__(
        self, config: Config, first_position: int, task: str, labels: Sequence[str], seed: int
    ) -> None:
        super().__init__()
        architecture = Architecture.of(config)
        hidden = architecture.hidden_size
        self.task = task
        self.labels = tuple(labels)
        self.encoder = Encoder(architecture, first_position)
        self.hidden_layer = None
        self.head_dropout = config.get("classifier_dropout") or architecture.hidden_dropout_prob
        output_name = "classifier"
        # Each new layer gets a seed of its own, and none of them is 0.
        if task == "text-classification":
            head = _TEXT_HEADS[FAMILIES[config["model_type"]].weight_prefix]
            self.hidden_layer = dense(
                head.hidden_layer, hidden, hidden, 2 * seed + 1, activation=head.activation
            )
            self.head_dropout = config.get("seq_classif_dropout", self.head_dropout)
            output_name = head.output_layer
        elif task == "question-answering":
            self.head_dropout = config.get("qa_dropout", 0)
            output_name = "qa_outputs"
        self.output_layer = dense(output_name, hidden, len(labels), 2 * seed + 2, dtype="float32")
        self.built = True

    def call(self, inputs: Mapping[str, tf.Tensor], seed: tf.Tensor | None = None) -> tf.Tensor:
        states = self.encoder(inputs, seed=seed)
        if self.hidden_layer is not None:
            states = self.hidden_layer(states[:, :1])
        logits = self.output_layer(dropout(states, self.head_dropout, seed, offset=1))
        if self.task != "question-answering":
            return logits
        is_token = inputs["attention_mask"][:, None] > 0
        return tf.where(is_token, tf.transpose(logits, [0, 2, 1]), MASKED)

    def stored_weights(self) -> Iterator[StoredWeight]:
        """The weights that transformers' model for this task has too."""
        for layer in _stored_layers(self):
            for variable, role in zip(layer.weights, ("weight", "bias"), strict=False):
                is_kernel = isinstance(layer, keras.layers.Dense) and role == "weight"
                yield StoredWeight(f"{layer.stored_as}.{role}", variable, is_kernel)


def load_task_model(
    pretrained: Pretrained,
    task: str,
    labels: Sequence[str],
    model_class: type[TaskModel] = TaskModel,
    *,
    dropout: float | None = None,
    seed: int = 0,
) -> TaskModel:
    """A `model_class` with the pretrained weights.

    The output layer is loaded only if the model was fine-tuned for this task with these labels.
    Otherwise it starts at random, from `seed`. `dropout` replaces all of the config's rates.
    """
    config = dict(pretrained.config)
    if dropout is not None:
        config |= {key: dropout for key in config if "dropout" in key}
    model = model_class(config, pretrained.first_position, task, labels, seed)
    stored = pretrained.weights()
    head = [
        layer.stored_as for layer in (model.hidden_layer, model.output_layer) if layer is not None
    ]
    for name, variable, is_transposed in model.stored_weights():
        layer = name.rpartition(".")[0]
        is_new = layer == model.output_layer.stored_as and not pretrained.has_head(task, labels)
        if is_new or (layer in head and name not in stored):
            continue
        value = stored.get(name)
        if value is not None and is_transposed:
            value = value.T
        if value is None or value.shape != tuple(variable.shape):
            raise UserError(
                f"--model_name_or_path: {pretrained.name} lacks a {name} that fits its config. "
                "Copy the model again."
            )
        variable.assign(value)
    return model


def _stored_layers(parent: keras.layers.Layer) -> Iterator[keras.layers.Layer]:
    """The layers under `parent`, at any depth, that have a name in transformers."""
    for name, value in vars(parent).items():
        if name.startswith("_"):  # Keras' own lists of the same layers
            continue
        for part in value if isinstance(value, list) else [value]:
            if hasattr(part, "stored_as"):
                yield part
            elif isinstance(part, keras.layers.Layer):
                yield from _stored_layers(part)
