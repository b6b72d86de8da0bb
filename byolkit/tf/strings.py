"""Tokenizing inside a SavedModel, for the vocabularies that tensorflow-text knows: WordPiece."""

import importlib.util
import json
from collections.abc import Callable

import tensorflow as tf
from tokenizers import Tokenizer

from byolkit.base.console import warn

_TRIAL = ["Hello, World! It's 3.50€ at Café Müller\t(unaffordable).", "密码 ok", ""]

Inputs = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # ids, mask and types


def string_inputs(
    tokenizer: Tokenizer, length: int, pad_id: int
) -> Callable[[tf.Tensor], Inputs] | None:
    """From strings to a model's inputs. None unless it gives the ids that `tokenizer` gives."""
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

    def inputs_of(texts: tf.Tensor) -> Inputs:
        words = pieces.tokenize(texts)[:, : length - 2]
        ones = tf.ones([tf.size(texts), 1], tf.int32)
        ids = tf.concat([opening * ones, words, closing * ones], 1)
        mask = tf.ones_like(ids).to_tensor()
        return ids.to_tensor(pad_id), mask, tf.zeros_like(mask)

    ids, mask, _ = inputs_of(tf.constant(_TRIAL))
    if tf.ragged.boolean_mask(ids, mask > 0).to_list() != [reference.encode(t).ids for t in _TRIAL]:
        warn("tensorflow-text splits texts otherwise, so the SavedModel takes no raw strings.")
        return None
    return inputs_of
