import copy
from pathlib import Path

import pytest
import torch
from support.models import tiny_masked_lm
from torch import nn

from byolkit.core.pt import LARS, parameter_groups
from byolkit.encoders import Packer, dropout, encode
from byolkit.encoders.dropout import use_quick_dropout


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_quick_dropout_drops_its_share_everywhere_and_keeps_the_mean(p):
    model = nn.Sequential(nn.Dropout(p))
    use_quick_dropout(model)
    torch.manual_seed(0)
    inputs = torch.ones(50_001, 4, requires_grad=True)
    outputs = model(inputs)
    assert (outputs == 0).float().mean(0).tolist() == pytest.approx([p] * 4, abs=0.008)
    assert outputs.max().item() == pytest.approx(1 / (1 - p), rel=1e-4)
    assert torch.equal(torch.autograd.grad(outputs.sum(), inputs)[0], outputs)
    assert torch.equal(model.eval()(inputs), inputs)


@pytest.mark.parametrize("kind", ["bert", "roberta", "xlm-roberta", "distilbert"])
def test_our_attention_drops_its_weights_and_else_equals_transformers(kind, monkeypatch):
    theirs = tiny_masked_lm(kind, dropout=0.1)
    ours = copy.deepcopy(theirs)
    use_quick_dropout(ours)
    ranks = set()
    monkeypatch.setattr(dropout, "_dropped", lambda values, p: ranks.add(values.ndim) or values)
    texts = Packer.for_encoder(theirs.base_model, 1)([[0, 7, 8, 9, 2], [0, 9, 2], [0, 5, 6, 2]])
    ids = torch.tensor([[0, 7, 8, 2], [0, 9, 2, 1]])

    def outputs(model):
        encoder = model.base_model
        states = [encode(encoder, texts), encoder(ids)[0], encoder(ids, attention_mask=ids != 1)[0]]
        total = sum(part[..., 0].sum() for part in states)
        return states, torch.autograd.grad(total, list(encoder.parameters()))

    torch.testing.assert_close(outputs(ours.train()), outputs(theirs.eval()), atol=1e-4, rtol=1e-4)
    assert ranks == {3, 4}  # token states, and attention weights
    ours.save_pretrained("saved")
    assert "byolkit" not in Path("saved/config.json").read_text()


def test_lars_follows_the_papers_formula_and_spares_biases_and_norms():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 2))
    nn.init.zeros_(model[2].weight)
    optimizer = LARS(parameter_groups(model, 0.5, 0.1), momentum=0.9, trust=0.02)
    expected = [weight.detach().clone() for weight in model.parameters()]
    velocities = [torch.zeros_like(weight) for weight in expected]
    for _ in range(3):
        for parameter, weight, velocity in zip(
            model.parameters(), expected, velocities, strict=True
        ):
            parameter.grad = update = torch.randn_like(weight)
            if weight.ndim > 1:
                update = update + 0.1 * weight
                update = update * (0.02 * weight.norm() / update.norm() if weight.any() else 1)
            weight -= 0.5 * velocity.mul_(0.9).add_(update)
        optimizer.step()
    torch.testing.assert_close([weight.data for weight in model.parameters()], expected)


def test_attention_trains_in_bf16_with_the_gradients_of_transformers():
    theirs = tiny_masked_lm("bert", dropout=0.0).base_model
    use_quick_dropout(ours := copy.deepcopy(theirs))
    texts = Packer.for_encoder(theirs, 1)([[0, 7, 8, 9, 2], [0, 9, 2], [0, 5, 6, 2]])
    gradients = []
    for model in (ours, theirs):
        with torch.autocast("cpu"):
            encode(model, texts)[:, 0].sum().backward()
        gradients.append(model.encoder.layer[0].attention.self.query.weight.grad)
    assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[1].norm()
