"""Each operation against torchvision's, and the draws against their rates."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
import torch
from support.images import filled_options
from support.scripts import IMAGE, import_script
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms import functional as reference

from byolkit.core.data.randomness import mix
from byolkit.jobs.image import augment
from byolkit.jobs.image.draws import Draws
from byolkit.jobs.image.store import ImageBatch
from byolkit.vision import tensors

script = import_script(IMAGE)
PIXELS = torch.randint(0, 256, (4, 3, 48, 48), dtype=torch.uint8, generator=torch.manual_seed(0))
PIXELS[:, :, :4] = PIXELS[:, :1, :4]  # some grey, where the hue is undefined
IMAGES = PIXELS / 255


@pytest.mark.parametrize(
    ("ours", "theirs", "values"),
    [
        (augment.brightness, reference.adjust_brightness, [0, 0.6, 1, 1.4]),
        (augment.contrast, reference.adjust_contrast, [0, 0.6, 1, 1.4]),
        (augment.saturation, reference.adjust_saturation, [0, 0.8, 1, 1.9]),
        (augment.hue, reference.adjust_hue, [-0.5, -0.1, 0, 0.3]),
        (augment.solarize, reference.solarize, [0, 0.3, 0.5, 1]),
        (augment.blur, lambda x, sigma: reference.gaussian_blur(x, 5, sigma), [0.1, 0.5, 1.0, 2.0]),
        (
            augment.quarter_turn,
            lambda x, turns: reference.rotate(x, 90 * int(turns)),
            [0, 1.2, 2, 3.9],
        ),
        (augment.grey, lambda x: reference.rgb_to_grayscale(x, 3), None),
        (augment.flip_horizontally, reference.hflip, None),
        (augment.flip_vertically, reference.vflip, None),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_an_operation_equals_torchvisions(ours, theirs, values):
    if values is None:
        torch.testing.assert_close(ours(IMAGES), theirs(IMAGES))
    else:
        expected = torch.stack([theirs(x, value) for x, value in zip(IMAGES, values, strict=True)])
        torch.testing.assert_close(ours(IMAGES, torch.tensor(values).float()), expected)


def test_crops_and_normalisation_equal_torchvisions():
    boxes = [(0, 0, 48, 48), (3, 7, 9, 12), (20, 1, 28, 45), (47, 47, 1, 1)]
    expected = [
        reference.resized_crop(x, *box, [16, 16]) for x, box in zip(IMAGES, boxes, strict=True)
    ]
    cropped = augment.resized_crop(PIXELS, np.array(boxes) / 48, 16)
    torch.testing.assert_close(cropped, torch.stack(expected), atol=1e-4, rtol=0)
    statistics = [0.1, 0.2, 0.3], [0.5, 0.6, 0.7]
    torch.testing.assert_close(
        tensors.normalize(IMAGES, *statistics), reference.normalize(IMAGES, *statistics)
    )


@pytest.mark.parametrize("size", [30, 270, 400])
def test_large_images_which_take_another_path_equal_torchvisions_too(size):
    pixels = torch.randint(256, (3, 3, 300, 300), dtype=torch.uint8, generator=torch.manual_seed(0))
    boxes = [(0, 0, 300, 300), (30, 7, 91, 120), (299, 1, 1, 298)]
    expected = [
        reference.resized_crop(x / 255, *box, [size] * 2)
        for x, box in zip(pixels, boxes, strict=True)
    ]
    cropped = augment.resized_crop(pixels, np.array(boxes) / 300, size)
    torch.testing.assert_close(cropped, torch.stack(expected), atol=1e-4, rtol=0)
    sigmas, kernel = np.array([0.1, 1.0, 2.0]), 2 * (size // 20) + 1
    expected = [reference.gaussian_blur(x, kernel, s) for x, s in zip(cropped, sigmas, strict=True)]
    blurred = Draws(mix(np.arange(3)), 0).apply(1, augment.blur, cropped, sigmas)
    torch.testing.assert_close(blurred, torch.stack(expected))


@pytest.mark.parametrize("size", [32, 224])
@pytest.mark.parametrize(
    "operation", [lambda x: x, lambda x: x.mT, lambda x: x[:, 1:2].expand_as(x), torch.Tensor.neg_]
)
def test_a_users_operation_may_return_a_view_or_work_in_place(operation, size):
    images = torch.rand(3, 3, size, size)
    expected = operation(images.clone())
    assert torch.equal(Draws(mix(np.arange(3)), 0).apply(1, operation, images), expected)


@pytest.mark.parametrize("size", [32, 224])
def test_normalisation_passes_gradients_on(size):
    images = torch.rand(3, 3, size, size, requires_grad=True)
    tensors.normalize(images, [0.5] * 3, [0.25] * 3).sum().backward()
    assert images.grad.unique().tolist() == [4]


@pytest.mark.parametrize("size", [(300, 300), (375, 500), (100, 900)])
def test_boxes_are_distributed_as_random_resized_crops(size):
    torch.manual_seed(0)
    image = torch.empty(1, *size)
    theirs = np.array(
        [RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(2000)]
    )
    ours = Draws(mix(np.arange(2000)), 0).boxes(np.array([size] * 2000), 0.08) * [*size, *size]
    assert (ours[:, :2] + ours[:, 2:] <= np.array(size) + 1e-6).all()
    for column in (2, 3):
        assert scipy.stats.ks_2samp(ours[:, column].round(), theirs[:, column]).pvalue > 0.001


def views(count, view, seeds=None, device="cpu", **settings):
    images = ImageBatch(
        PIXELS[:1].expand(count, -1, -1, -1).to(device), np.full((count, 2), 48), None, None
    )
    batch = script.Batch(images, mix(np.arange(count)) if seeds is None else seeds)
    return script.random_view(batch, view, filled_options(image_size=48, **settings))


def test_copies_of_one_image_all_get_different_views():
    both = torch.cat([views(256, 0), views(256, 1)])
    assert len(both.flatten(1).unique(dim=0)) == 512
    assert 0 <= both.min() <= both.max() <= 1 + 1e-6


def test_a_view_depends_on_its_own_seed_alone():
    torch.testing.assert_close(views(3, 1, mix(np.arange(5, 8))), views(16, 1)[5:8])


@pytest.mark.parametrize(
    ("name", "view", "rate"),
    [
        ("flip_probability", 0, 0.5),
        ("jitter_probability", 0, 0.8),
        ("grey_probability", 1, 0.2),
        ("blur_probability", 0, 1.0),
        ("blur_probability", 1, 0.1),
        ("solarize_probability", 0, 0.0),
        ("solarize_probability", 1, 0.2),
    ],
)
def test_the_default_rates_are_the_papers(name, view, rate):
    off = dict.fromkeys(["flip_probability", "jitter_probability", "grey_probability"], 0)
    off |= dict.fromkeys(["blur_probability", "solarize_probability"], (0, 0)) | {
        "blur_sigma": (1, 2)
    }
    only = {key: value for key, value in off.items() if key != name}
    changed = (views(600, view, **only) != views(600, view, **off)).flatten(1).any(1)
    assert changed.float().mean().item() == pytest.approx(rate, abs=0.05)


def test_each_image_gets_every_jitter_once_in_its_own_order():
    def appending(digit):
        return lambda images, _: images * 10 + digit

    operations = {appending(digit): np.zeros(500) for digit in (1, 2, 3)}
    orders = Draws(mix(np.arange(500)), 0).apply_shuffled(1, operations, torch.zeros(500))
    assert orders.unique().tolist() == [123, 132, 213, 231, 312, 321]


def test_a_step_on_the_meta_device_reads_no_value_and_mixes_no_devices():
    from byolkit.vision.backbones import build_backbone

    options = filled_options(image_size=48, head_hidden_size=8)
    meta = SimpleNamespace(device=torch.device("meta"), num_processes=1, autocast=nullcontext)
    method = script.TwoViews(build_backbone("small_cnn", 48), options, meta)
    optimizer = script.build_optimizer(method.online, options)
    settings = {"device": "meta", "vertical_flip_probability": 0.5, "quarter_turn_probability": 0.5}
    both = [tensors.normalize(views(32, view, **settings), [0] * 3, [1] * 3) for view in (0, 1)]
    loss = method.loss(method.online(both)[1], method.targets(None, both)).mean()
    loss.backward()
    optimizer.step()
    method.after_step(0.9)
    assert loss.is_meta
    # Only a CPU and CUDA get the channels last: MPS's BatchNorm would give wrong gradients.
    assert both[0].is_contiguous()
    assert tensors.memory_format(torch.device("mps")) == torch.contiguous_format
    assert not tensors.normalize(IMAGES, [0] * 3, [1] * 3).is_contiguous()


def test_a_torchvision_transform_gets_a_draw_for_each_image_from_its_seed():
    from torchvision.transforms import ColorJitter

    from byolkit.core.data.randomness import mix

    images, seeds = torch.full((4, 3, 8, 8), 0.5), mix([1, 2, 3, 1])
    levels = Draws(seeds, 0).each(ColorJitter(0.5), images).mean((1, 2, 3)).tolist()
    assert (len(set(levels)), levels[0]) == (3, levels[3])
