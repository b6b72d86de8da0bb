import numpy as np
import pytest
import torch
from support.models import tiny_masked_lm

from byolkit.encoders import Packer, encode, pool

SEQUENCES = [np.random.default_rng(n).integers(5, 125, n).tolist() for n in (3, 40, 11, 7, 25, 2)]


def assert_equal_to_each_text_alone(encoder, packer):
    texts = packer(SEQUENCES)
    alone = [encoder(torch.tensor([ids])).last_hidden_state[0] for ids in SEQUENCES]
    states = encode(encoder, texts)
    torch.testing.assert_close(pool(states, texts, "mean"), torch.stack([s.mean(0) for s in alone]))
    torch.testing.assert_close(pool(states, texts, "first"), torch.stack([s[0] for s in alone]))
    return texts


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["roberta", "bert", "distilbert", "xlm-roberta", "modernbert"])
def test_packed_texts_get_the_states_that_they_get_alone(kind, attention):
    encoder = tiny_masked_lm(kind, attn_implementation=attention).base_model.eval()
    texts = assert_equal_to_each_text_alone(encoder, Packer.for_encoder(encoder, 1))
    assert len(texts.input_ids) < len(SEQUENCES)


def test_a_model_that_cannot_be_packed_is_padded(capsys, monkeypatch):
    monkeypatch.setattr("byolkit.encoders.packed.first_position", lambda encoder: 0)
    encoder = tiny_masked_lm("roberta").base_model.eval()
    texts = assert_equal_to_each_text_alone(encoder, Packer.for_encoder(encoder, 1))
    assert texts.input_ids.shape == (len(SEQUENCES), 40)
    assert "cannot share rows" in capsys.readouterr().err


def test_a_fixed_width_gives_one_shape():
    encoder = tiny_masked_lm().base_model.eval()
    texts = assert_equal_to_each_text_alone(encoder, Packer.for_encoder(encoder, 1, fixed_width=64))
    assert texts.input_ids.shape == (len(SEQUENCES), 64)
