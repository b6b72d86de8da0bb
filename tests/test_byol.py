import copy

import pytest
import torch
from torch import nn

from byolkit import byol_loss, update_ema
from byolkit.core.options import AdamOptions
from byolkit.core.pt import adamw, mlp_head, set_learning_rate
from byolkit.losses import contrastive_loss, symmetric_byol_loss


def test_the_loss_is_the_squared_distance_of_unit_vectors():
    prediction, target = (torch.randn(5, 7, requires_grad=True) for _ in range(2))
    unit = [vectors / vectors.norm(dim=1, keepdim=True) for vectors in (prediction, target)]
    expected = (unit[0] - unit[1]).square().sum(1)
    torch.testing.assert_close(byol_loss(prediction, target, reduction="none"), expected)
    torch.testing.assert_close(byol_loss(prediction, target, reduction="sum"), expected.sum())
    torch.testing.assert_close(byol_loss(prediction, target), expected.mean())
    byol_loss(prediction, target).backward()
    assert target.grad is None
    assert prediction.grad.any()


def test_the_symmetric_loss_crosses_the_views():
    predictions, targets = torch.randn(2, 2, 5, 7)
    expected = (2 - 2 * torch.cosine_similarity(predictions, targets.flip(0), dim=2)).sum(0)
    found = symmetric_byol_loss(list(predictions), list(targets), reduction="none")
    torch.testing.assert_close(found, expected)


def test_the_contrastive_loss_is_clips():
    from transformers.models.clip.modeling_clip import image_text_contrastive_loss

    first, second = torch.randn(2, 5, 7)
    expected = image_text_contrastive_loss(
        torch.cosine_similarity(first[:, None], second, dim=2) / 0.1
    )
    torch.testing.assert_close(contrastive_loss(first, second, temperature=0.1), expected)


def test_the_loss_is_computed_in_fp32_and_survives_zeros():
    loss = byol_loss(torch.zeros(2, 3).half(), torch.ones(2, 3).half())
    assert (loss.dtype, loss.item()) == (torch.float32, 2.0)


def test_the_loss_refuses_what_would_broadcast_or_be_ignored():
    with pytest.raises(ValueError, match="shapes differ"):
        byol_loss(torch.ones(4, 3), torch.ones(1, 3))
    with pytest.raises(ValueError, match="reduction"):
        byol_loss(torch.ones(4, 3), torch.ones(4, 3), reduction="avg")


@pytest.mark.parametrize("wrap", [lambda module: module, nn.DataParallel, torch.compile])
def test_ema_pairs_by_name_and_moves_buffers_too(wrap):
    online = nn.ModuleDict({"predictor": nn.Linear(4, 4), "projector": mlp_head(4, 4, 4, "batch")})
    target = nn.ModuleDict({"projector": mlp_head(4, 4, 4, "batch")})
    for _ in range(3):
        online["projector"](torch.randn(8, 4))
    before = copy.deepcopy(target.state_dict())
    update_ema(target, wrap(online), decay=0.75)
    for name, value in target.state_dict().items():
        new = online.state_dict()[name].cpu()
        expected = 0.75 * before[name] + 0.25 * new if value.is_floating_point() else new
        torch.testing.assert_close(value, expected)
    assert target["projector"][1].num_batches_tracked == 3


def test_a_tied_weight_moves_once():
    online = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    online[1].weight = online[0].weight
    target = copy.deepcopy(online)
    nn.init.zeros_(target[0].weight)
    update_ema(target, online, decay=0.5)
    torch.testing.assert_close(target[0].weight, online[0].weight / 2)


def test_ema_refuses_a_target_that_is_no_copy():
    online = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="deep copy"):
        update_ema(online, online, decay=0.9)
    with pytest.raises(ValueError, match=r"has no 0\.weight"):
        update_ema(nn.Sequential(nn.Linear(2, 2)), online, decay=0.9)


def test_adamw_spares_biases_and_norms_and_gives_heads_their_own_rate():
    model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(3, 3))
    options = AdamOptions(learning_rate=0.1, weight_decay=0.5)
    optimizer = adamw(model, options, module_rates={model[2]: 0.4})
    set_learning_rate(optimizer, 0.05, options.learning_rate)
    before = copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    shrinkage = {"0.weight": 0.05 * 0.5, "2.weight": 0.2 * 0.5}
    for name, value in model.state_dict().items():
        torch.testing.assert_close(value, before[name] * (1 - shrinkage.get(name, 0)))
