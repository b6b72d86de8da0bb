"""BERT, RoBERTa and DistilBERT in Keras 3. Each layer with weights has its name in transformers.

Dropout keeps no state: it draws from a seed that the loop passes in, and is off without one.
Checkpoints list the variables in the order in which the layers are assigned, so keep that order.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import NamedTuple, Self

import keras
import tensorflow as tf

from byolkit.core.errors import UserError
from byolkit.jobs.tf.pretrained import Config

_ACTIVATIONS = {
    "gelu": tf.nn.gelu,  # the exact one
    "gelu_new": partial(tf.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": partial(tf.nn.gelu, approximate=True),
    "relu": tf.nn.relu,
}
_DISTILBERT_KEYS = {  # by BERT's
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_attention_heads": "n_heads",
    "num_hidden_layers": "n_layers",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
}
_BERT_EPSILON = 1e-12
_BERT_STDDEV = 0.02  # of new weights
MASKED = -1e4  # enough to silence a position in a softmax, and within fp16's range
# Each dropout adds its own offset to the seed. The embeddings and the head have lower ones.
_FIRST_BLOCK_OFFSET = 10
_DROPOUTS_IN_A_BLOCK = 3


@dataclass(frozen=True)
class Architecture:
    """What the encoder needs of a transformers config, under BERT's names."""

    vocab_size: int
    max_position_embeddings: int
    type_vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_hidden_layers: int
    hidden_act: str
    hidden_dropout_prob: float
    attention_probs_dropout_prob: float
    layer_norm_eps: float
    is_distilbert: bool

    @classmethod
    def of(cls, config: Config) -> Self:
        is_distilbert = config["model_type"] == "distilbert"
        defaults = {"layer_norm_eps": _BERT_EPSILON, "type_vocab_size": 0}
        values = {**defaults, **config, "is_distilbert": is_distilbert}
        if is_distilbert:
            values |= defaults | {key: config[theirs] for key, theirs in _DISTILBERT_KEYS.items()}
        positions = config.get("position_embedding_type", "absolute")
        activation = values["hidden_act"]
        if activation not in _ACTIVATIONS or positions != "absolute":
            raise UserError(
                f"--model_name_or_path: the Keras encoder lacks this model's {activation} "
                f"activation or {positions} positions. Choose a standard BERT, RoBERTa or "
                "DistilBERT."
            )
        return cls(**{field.name: values[field.name] for field in fields(cls)})


class _BlockNames(NamedTuple):
    """What transformers calls a block and its layers."""

    block: str
    query: str
    key: str
    value: str
    attention_output: str
    attention_norm: str
    intermediate: str
    output: str
    output_norm: str


_BERT_NAMES = _BlockNames(
    "encoder.layer",
    "attention.self.query",
    "attention.self.key",
    "attention.self.value",
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
)
_DISTILBERT_NAMES = _BlockNames(
    "transformer.layer",
    "attention.q_lin",
    "attention.k_lin",
    "attention.v_lin",
    "attention.out_lin",
    "sa_layer_norm",
    "ffn.lin1",
    "ffn.lin2",
    "output_layer_norm",
)


def dropout(x: tf.Tensor, rate: float, seed: tf.Tensor | None, offset: int) -> tf.Tensor:
    """Stateless dropout. Give each place in the model its own `offset`, to draw other masks."""
    if seed is None or rate == 0:
        return x
    own_seed = seed + tf.constant([0, offset], seed.dtype)
    return tf.nn.experimental.stateless_dropout(x, rate, own_seed)


def dense(
    stored_as: str, inputs: int, outputs: int, seed: int = 0, **settings: str
) -> keras.layers.Dense:
    """A built layer. Without a `seed` it starts at zero, for weights that are loaded anyway."""
    initializer = (
        keras.initializers.RandomNormal(stddev=_BERT_STDDEV, seed=seed) if seed else "zeros"
    )
    layer = keras.layers.Dense(outputs, kernel_initializer=initializer, **settings)
    return _built(layer, stored_as, inputs)


def _built(layer: keras.layers.Layer, stored_as: str, inputs: int) -> keras.layers.Layer:
    layer.build((None, inputs))
    layer.stored_as = stored_as
    return layer


def _norm(stored_as: str, architecture: Architecture) -> keras.layers.LayerNormalization:
    layer = keras.layers.LayerNormalization(epsilon=architecture.layer_norm_eps)
    return _built(layer, stored_as, architecture.hidden_size)


class Block(keras.layers.Layer):
    """Self-attention and a feed-forward network, each followed by a residual and a layer norm."""

    def __init__(self, architecture: Architecture, number: int) -> None:
        super().__init__()
        names = _DISTILBERT_NAMES if architecture.is_distilbert else _BERT_NAMES
        prefix = f"{names.block}.{number}."
        hidden = architecture.hidden_size
        wide = architecture.intermediate_size
        self.query = dense(prefix + names.query, hidden, hidden)
        self.key = dense(prefix + names.key, hidden, hidden)
        self.value = dense(prefix + names.value, hidden, hidden)
        self.attention_output = dense(prefix + names.attention_output, hidden, hidden)
        self.intermediate = dense(prefix + names.intermediate, hidden, wide)
        self.feed_forward_output = dense(prefix + names.output, wide, hidden)
        self.attention_norm = _norm(prefix + names.attention_norm, architecture)
        self.output_norm = _norm(prefix + names.output_norm, architecture)
        self._architecture = architecture
        self._offset = _FIRST_BLOCK_OFFSET + _DROPOUTS_IN_A_BLOCK * number
        self.built = True

    def call(self, x: tf.Tensor, bias: tf.Tensor, seed: tf.Tensor | None = None) -> tf.Tensor:
        """`x` is (batch * length, hidden), so that each Dense is one plain matrix product.

        `bias` is (batch, 1, 1, length), and masks the padding.
        """
        rate = self._architecture.hidden_dropout_prob
        attended = self.attention_output(self._attend(x, bias, seed))
        if not self._architecture.is_distilbert:
            attended = dropout(attended, rate, seed, self._offset + 1)
        x = self.attention_norm(x + attended)
        activation = _ACTIVATIONS[self._architecture.hidden_act]
        fed_forward = self.feed_forward_output(activation(self.intermediate(x)))
        return self.output_norm(x + dropout(fed_forward, rate, seed, self._offset + 2))

    def _attend(self, x: tf.Tensor, bias: tf.Tensor, seed: tf.Tensor | None) -> tf.Tensor:
        hidden = self._architecture.hidden_size
        heads = self._architecture.num_attention_heads
        head_size = hidden // heads

        def by_head(layer: keras.layers.Dense) -> tf.Tensor:  # (batch, heads, length, head_size)
            shape = [tf.shape(bias)[0], tf.shape(bias)[3], heads, head_size]
            return tf.transpose(tf.reshape(layer(x), shape), [0, 2, 1, 3])

        query, key, value = map(by_head, (self.query, self.key, self.value))
        weights = tf.nn.softmax(tf.matmul(query * head_size**-0.5, key, transpose_b=True) + bias)
        rate = self._architecture.attention_probs_dropout_prob
        mixed = dropout(weights, rate, seed, self._offset) @ value
        return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, hidden])


class Encoder(keras.layers.Layer):
    """The embeddings and the blocks. `first_position` is 0, except in RoBERTa."""

    def __init__(self, architecture: Architecture, first_position: int) -> None:
        super().__init__()

        def table(name: str, rows: int) -> keras.layers.Embedding:
            layer = keras.layers.Embedding(rows, architecture.hidden_size, "zeros")
            return _built(layer, f"embeddings.{name}_embeddings", rows)

        self.words = table("word", architecture.vocab_size)
        self.positions = table("position", architecture.max_position_embeddings)
        types = architecture.type_vocab_size
        self.types = table("token_type", types) if types else None
        self.norm = _norm("embeddings.LayerNorm", architecture)
        self.blocks = [Block(architecture, n) for n in range(architecture.num_hidden_layers)]
        self._first_position = first_position
        self._rate = architecture.hidden_dropout_prob
        self.built = True

    def call(self, inputs: Mapping[str, tf.Tensor], seed: tf.Tensor | None = None) -> tf.Tensor:
        """Token states (batch, length, hidden), for sequences that are padded on the right."""
        ids = inputs["input_ids"]
        batch, length = tf.unstack(tf.shape(ids))
        x = self.words(ids) + self.positions(tf.range(length) + self._first_position)
        if self.types is not None:  # RoBERTa has one type, whose row training moves from zero
            x += self.types(tf.minimum(inputs["token_type_ids"], self.types.input_dim - 1))
        hidden = x.shape[-1]
        x = dropout(self.norm(tf.reshape(x, [-1, hidden])), self._rate, seed, offset=0)
        bias = (1 - tf.cast(inputs["attention_mask"], x.dtype))[:, None, None] * MASKED
        for block in self.blocks:
            x = block(x, bias, seed=seed)
        return tf.reshape(x, [batch, length, hidden])
