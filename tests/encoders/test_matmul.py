import copy

import pytest
import torch
from torch import nn

from byolkit.encoders import matmul
from byolkit.encoders.quantization import for_inference

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def networks(monkeypatch):
    monkeypatch.setattr(matmul, "_is_quicker", lambda: True)
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(128, 160), nn.Linear(160, 130, bias=False), nn.Linear(130, 3))
    matmul.use_quick_matmul(quick := copy.deepcopy(plain))
    assert [type(layer) for layer in quick] == [matmul.QuickLinear, matmul.QuickLinear, nn.Linear]
    return plain, quick


@pytest.mark.parametrize("shape", [(200,), (3, 50), (2, 4, 20), (5,), (0,)])
def test_outputs_and_gradients_are_torchs(networks, shape):
    inputs, found = torch.randn(128, *shape).movedim(0, -1).requires_grad_(), []
    for network in networks:
        outputs = network(inputs)
        gradients = torch.autograd.grad(outputs.square().sum(), [inputs, *network.parameters()])
        found.append([outputs, *gradients])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_bf16_int8_and_export_take_their_own_ways(networks):
    (plain, quick), inputs = networks, torch.randn(200, 128)
    with torch.autocast("cpu"):
        assert torch.equal(quick(inputs), plain(inputs))
    rows = ({0: torch.export.Dim("rows")},)
    assert "mkldnn" not in str(torch.export.export(quick, (inputs,), dynamic_shapes=rows).graph)
    for network in networks:
        for_inference(network, int8=True)
    assert torch.equal(quick(inputs), plain(inputs))
