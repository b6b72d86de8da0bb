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
