"""A frozen pass on several threads, against transformers on one text at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import tiny_masked_lm

from byolkit.encoders import Packer, encode, pool
from byolkit.encoders.inference import embed_sequences
from byolkit.encoders.lengths import batches_by_length
from byolkit.encoders.quantization import for_inference

# Two lengths fill batches of their own, and the others have to share.
LENGTHS = np.random.default_rng(0).permutation([*[30] * 45, *[12] * 30, *range(1, 25)])
SEQUENCES = [
    np.random.default_rng(row).integers(5, 125, n).tolist() for row, n in enumerate(LENGTHS)
]


def mean_vectors(encoder, sequences, max_rows=None):
    def forward(texts):
        return pool(encode(encoder, texts), texts, "mean")

    return embed_sequences(
        sequences, forward, network=encoder, packer=encoder.packer, max_rows=max_rows
    )


def training_encoder(kind):
    encoder = tiny_masked_lm(kind).base_model.train()
    encoder.packer = Packer.for_encoder(encoder, 1)
    return encoder


@pytest.mark.parametrize("kind", ["roberta", "bert", "distilbert", "modernbert"])
def test_each_text_gets_its_own_vector_without_dropout(kind, four_threads):
    encoder = training_encoder(kind)
    found = mean_vectors(encoder, SEQUENCES)
    assert encoder.training
    assert not found.requires_grad
    encoder.eval()
    alone = [encoder(torch.tensor([ids]))[0][0].mean(0) for ids in SEQUENCES]
    torch.testing.assert_close(found, torch.stack(alone))


def test_int8_overrules_mixed_precision_and_ignores_the_batch(four_threads):
    encoder = training_encoder("bert")
    for_inference(encoder, int8=True)
    with torch.autocast("cpu", torch.bfloat16):
        together = mean_vectors(encoder, SEQUENCES)
    assert torch.equal(together, mean_vectors(encoder, SEQUENCES, max_rows=1))


def test_a_padding_token_within_a_text_counts_the_same_in_any_batch():
    encoder = training_encoder("roberta")  # left to itself, it gives such a token no position
    text = [7, 1, 8, 9]
    beside_another = mean_vectors(encoder, [text, [5, 6]])[:1]
    torch.testing.assert_close(mean_vectors(encoder, [text]), beside_another)


def test_compiled_layers_run_as_they_are(four_threads):
    """Compiling is not safe on several threads at once."""
    encoder = training_encoder("bert")
    expected = mean_vectors(encoder, SEQUENCES)
    encoder.encoder.layer[0].compile(backend=lambda graph, inputs: pytest.fail("it was compiled"))
    assert torch.equal(mean_vectors(encoder, SEQUENCES), expected)


@given(st.lists(st.integers(1, 12), max_size=40), st.integers(1, 9), st.integers(0, 30))
def test_batches_hold_each_row_once_within_their_limits(lengths, max_rows, mixed_tokens):
    batches = batches_by_length(
        lengths, max_rows=max_rows, mixed_tokens=mixed_tokens, max_tokens=30
    )
    assert sorted(row for rows in batches for row in rows) == list(range(len(lengths)))
    for rows in batches:
        sizes = [lengths[row] for row in rows]
        assert len(rows) <= max_rows
        assert len(rows) * max(sizes) <= 30
        assert min(sizes) == max(sizes) or (len(rows) - 1) * max(sizes) < mixed_tokens
