"""BERT, RoBERTa and DistilBERT in Keras 3. Each layer knows its name in transformers.

Dropout keeps no state: it draws from a seed that the loop passes in, and is off without one.
"""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from byolkit.core.errors import UserError

_NAMES = {  # in BERT, and in DistilBERT
    "block": ("encoder.layer", "transformer.layer"),
    "query": ("attention.self.query", "attention.q_lin"),
    "key": ("attention.self.key", "attention.k_lin"),
    "value": ("attention.self.value", "attention.v_lin"),
    "attended": ("attention.output.dense", "attention.out_lin"),
    "attention_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "widen": ("intermediate.dense", "ffn.lin1"),
    "narrow": ("output.dense", "ffn.lin2"),
    "output_norm": ("output.LayerNorm", "output_layer_norm"),
}
_DISTILBERT_SETTINGS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_attention_heads": "n_heads",
    "num_hidden_layers": "n_layers",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
}
_ACTIVATIONS = {
    "gelu": tf.nn.gelu,  # the exact one
    "gelu_new": lambda x: tf.nn.gelu(x, approximate=True),
    "gelu_pytorch_tanh": lambda x: tf.nn.gelu(x, approximate=True),
    "relu": tf.nn.relu,
}
_MASKED = -1e4  # enough, and within fp16


def bert_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config under BERT's keys."""
    settings = {"layer_norm_eps": 1e-12, "type_vocab_size": 0, **config}
    if config["model_type"] == "distilbert":
        settings |= {key: config[own] for key, own in _DISTILBERT_SETTINGS.items()}
        settings |= {"type_vocab_size": 0, "layer_norm_eps": 1e-12}
    positions = settings.get("position_embedding_type", "absolute")
    if settings["hidden_act"] not in _ACTIVATIONS or positions != "absolute":
        raise UserError(
            f"--model_name_or_path: the Keras encoder lacks this model's {settings['hidden_act']} "
            f"activation or {positions} positions. Choose a standard BERT, RoBERTa or DistilBERT."
        )
    return settings


def dropout(x: tf.Tensor, rate: float, seed: tf.Tensor | None, place: int) -> tf.Tensor:
    if seed is None or rate == 0:
        return x
    return tf.nn.experimental.stateless_dropout(x, rate, seed + tf.constant([0, place], seed.dtype))


def dense(stored_as: str, inputs: int, outputs: int, seed: int = 0, **settings: Any) -> Any:
    start = keras.initializers.RandomNormal(stddev=0.02, seed=seed) if seed else "zeros"
    layer = keras.layers.Dense(outputs, kernel_initializer=start, **settings)
    return _built(layer, stored_as, inputs)


def _built(layer: Any, stored_as: str, inputs: int) -> Any:
    layer.build((None, inputs))
    layer.stored_as = stored_as
    return layer


def _norm(stored_as: str, settings: Mapping[str, Any]) -> Any:
    layer = keras.layers.LayerNormalization(epsilon=settings["layer_norm_eps"])
    return _built(layer, stored_as, settings["hidden_size"])


class Block(keras.layers.Layer):
    def __init__(self, settings: Mapping[str, Any], number: int) -> None:
        super().__init__()
        is_distilled = settings["model_type"] == "distilbert"
        names = {part: stored[is_distilled] for part, stored in _NAMES.items()}
        name = {part: f"{names['block']}.{number}.{stored}" for part, stored in names.items()}
        hidden, wide = settings["hidden_size"], settings["intermediate_size"]
        self.query, self.key, self.value, self.attended = (
            dense(name[part], hidden, hidden) for part in ("query", "key", "value", "attended")
        )
        self.widen = dense(name["widen"], hidden, wide)
        self.narrow = dense(name["narrow"], wide, hidden)
        self.attention_norm = _norm(name["attention_norm"], settings)
        self.output_norm = _norm(name["output_norm"], settings)
        self._heads, self._hidden = settings["num_attention_heads"], hidden
        self._activation = _ACTIVATIONS[settings["hidden_act"]]
        self._attention_rate = settings["attention_probs_dropout_prob"]
        self._rate = settings["hidden_dropout_prob"]
        self._attended_rate = 0 if is_distilled else self._rate
        self._place = 3 * number + 10
        self.built = True

    def call(self, x: tf.Tensor, bias: tf.Tensor, seed: tf.Tensor | None = None) -> tf.Tensor:
        """`x` is (batch * length, hidden), so that each Dense is one plain matrix product."""
        size = self._hidden // self._heads
        shape = [tf.shape(bias)[0], tf.shape(bias)[3], self._heads, size]
        query, key, value = (
            tf.transpose(tf.reshape(layer(x), shape), [0, 2, 1, 3])
            for layer in (self.query, self.key, self.value)
        )
        weights = tf.nn.softmax(tf.matmul(query * size**-0.5, key, transpose_b=True) + bias)
        mixed = dropout(weights, self._attention_rate, seed, self._place) @ value
        mixed = self.attended(tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, self._hidden]))
        x = self.attention_norm(x + dropout(mixed, self._attended_rate, seed, self._place + 1))
        fed = self.narrow(self._activation(self.widen(x)))
        return self.output_norm(x + dropout(fed, self._rate, seed, self._place + 2))


class Encoder(keras.layers.Layer):
    def __init__(self, settings: Mapping[str, Any], first_position: int) -> None:
        super().__init__()

        def table(name: str, rows: int) -> Any:
            layer = keras.layers.Embedding(rows, settings["hidden_size"], "zeros")
            return _built(layer, f"embeddings.{name}_embeddings", rows)

        self.words = table("word", settings["vocab_size"])
        self.positions = table("position", settings["max_position_embeddings"])
        types = settings["type_vocab_size"]
        self.types = table("token_type", types) if types else None
        self.norm = _norm("embeddings.LayerNorm", settings)
        self.blocks = [Block(settings, number) for number in range(settings["num_hidden_layers"])]
        self._first_position, self._rate = first_position, settings["hidden_dropout_prob"]
        self.built = True

    def call(self, inputs: Mapping[str, tf.Tensor], seed: tf.Tensor | None = None) -> tf.Tensor:
        """Token states (batch, length, hidden), for sequences that are padded on the right."""
        ids = inputs["input_ids"]
        batch, length = tf.unstack(tf.shape(ids))
        x = self.words(ids) + self.positions(tf.range(length) + self._first_position)
        if self.types is not None:  # RoBERTa has one type, whose row training moves from zero
            x += self.types(tf.minimum(inputs["token_type_ids"], self.types.input_dim - 1))
        hidden = x.shape[-1]
        x = dropout(self.norm(tf.reshape(x, [-1, hidden])), self._rate, seed, 0)
        bias = (1 - tf.cast(inputs["attention_mask"], x.dtype))[:, None, None] * _MASKED
        for block in self.blocks:
            x = block(x, bias, seed=seed)
        return tf.reshape(x, [batch, length, hidden])
