from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.preprocessing import normalize
from support.models import sentences
from support.scripts import EMBED, TEXT, logged, run_here
from support.text import neighbor_options
from torch import nn

from byolkit.encoders.quantization import for_inference


@pytest.fixture(params=["as it is", "none"])
def engine(request, monkeypatch):
    """On a Mac, torch has none until qnnpack, its number 2, is chosen."""
    usual, number = torch.backends.quantized.engine, torch._C._get_qengine
    if request.param == "none":
        monkeypatch.setattr(torch._C, "_get_qengine", lambda: 2 * (number() == 2))
    yield
    torch.backends.quantized.engine = usual


def test_a_large_token_does_not_blur_the_others(engine):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(64, 32, bias=False)), torch.randn(9, 64)
    inputs[0] *= 1000
    expected = model(inputs)
    for_inference(model, int8=True)
    assert 0.999 < torch.cosine_similarity(model(inputs), expected).min() < 1 - 1e-6
    positive = inputs[1:2].abs()  # alone, it has another range than the batch
    assert torch.equal(model(positive), model(torch.cat([positive, inputs]))[:1])


@pytest.mark.parametrize("size", [64, 30])
def test_a_layer_multiplies_the_rounded_tokens_by_the_rounded_weights(engine, size):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(size, 20))
    weight, bias = (tensor.detach().double().numpy() for tensor in model.parameters())
    steps = abs(weight).max(1, keepdims=True) / 63
    # Tokens that bytes hold exactly, each with its own range. The last two are constant.
    codes = np.random.default_rng(0).integers(0, 256, (6, size))
    codes[:, :2] = 0, 255
    tokens = codes * np.c_[[1, 2**-7, 8, 2**-3, 0, 0]] + np.c_[[-99, 0.5, -4000, 0, 3, 0]]
    expected = tokens @ (np.round(weight / steps) * steps).T + bias
    for_inference(model, int8=True)
    for rows in (slice(None), slice(0, 1), slice(4, 6)):
        found = model(torch.tensor(tokens[rows]).float()).numpy()
        scale = abs(expected[rows]).max(1, keepdims=True)
        np.testing.assert_allclose(found / scale, expected[rows] / scale, atol=1e-5)


def test_int8_gives_nearly_the_same_vectors_and_bank(tiny_model, corpus):
    Path("a.txt").write_text("\n".join(sentences(20)))
    for int8 in (False, True):
        assert (
            run_here(EMBED, model=tiny_model(), input="a.txt", output=f"{int8}.npy", int8=int8) == 0
        )
        assert (
            run_here(TEXT, **neighbor_options(tiny_model(), corpus, output_dir=int8, int8=int8))
            == 0
        )
    cosines = (normalize(np.load("False.npy")) * normalize(np.load("True.npy"))).sum(1)
    assert 0.98 < cosines.min() < 1 - 1e-6
    exact, rough = (logged(folder, "loss")[1] for folder in ("False", "True"))
    assert 0 < abs(rough / exact - 1) < 0.05
