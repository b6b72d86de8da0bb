"""Views and image training, beside lightly."""

import copy
import itertools
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from report import Settings, fastest, speed_row
from turns import (
    ROOT,
    Clock,
    Contender,
    best_device,
    run_script,
    script_options,
    take_turns,
    timed_steps,
)

from byolkit.hardware import threads_per_process

_SMALL_IMAGES = "cifar10/test.tar.gz"
_TRAINING_STEPS = 16  # in a turn


def small_views(settings: Settings) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        options = {"train_dir": settings.unpacked(_SMALL_IMAGES, scratch), "image_size": 32}
        options |= {"per_device_train_batch_size": 256}
        contenders = {"ours": partial(our_views, options), "theirs": partial(their_views, options)}
        records = take_turns(contenders, settings.turns, 4)
    yield speed_row("two views, 32 px", "lightly", records["ours"], records["theirs"], 5)


def large_views(settings: Settings) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        options = {"train_dir": settings.unpacked("photos/photos.tar", scratch), "image_size": 224}
        options |= {"per_device_train_batch_size": 64}
        contenders = {
            "ours": partial(our_views, options),
            "files": partial(our_views, options | {"image_storage": "files"}),
            "theirs": partial(their_views, options),
        }
        records = take_turns(contenders, settings.turns, 2)
    yield speed_row("two views, 224 px", "lightly", records["ours"], records["theirs"], 1.5)
    yield speed_row("the same, decoding anew", "lightly", records["files"], records["theirs"], 1.5)


def training(settings: Settings) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        options = {"config": ROOT / "configs/image_cpu.yaml"}
        options |= {"train_dir": settings.unpacked(_SMALL_IMAGES, scratch)}
        contenders: dict[str, Contender] = {
            "ours": partial(run_script, "pretrain_image_byol.py", options),
            "ready": partial(on_ready_views, options),
            "alone": partial(their_training, options, 0),
            "workers": partial(their_training, options, threads_per_process()),
        }
        records = take_turns(contenders, settings.turns, _TRAINING_STEPS)
    theirs = fastest(records["alone"], records["workers"])
    yield speed_row("image training", "lightly", records["ours"], theirs, 1.5)
    yield speed_row("image training", "ready-made views", records["ours"], records["ready"], None)


def our_views(flags: Mapping[str, Any], clock: Clock) -> None:
    """On one thread, as a loader's worker has."""
    import pretrain_image_byol as script

    from byolkit import pt, vision
    from byolkit.pt.launching import start_accelerator

    options, accelerator = script_options(script, flags), start_accelerator(1)
    data = vision.load_images(options, accelerator.device)
    steps = pt.StepLoader(data.train, script.Batch, options, accelerator).after(0)
    for _, (_, _, [batch]) in zip(clock.forever(), steps, strict=False):
        script.two_views(batch, options)


def their_views(flags: Mapping[str, Any], clock: Clock) -> None:
    import pretrain_image_byol as script
    import torch

    torch.set_num_threads(1)
    batches = _lightly_batches(script_options(script, flags), workers=0)
    for _ in clock.forever():
        next(batches)


def on_ready_views(options: Mapping[str, Any], clock: Clock) -> None:
    """Our script with its first views used over and over, to show what making them costs."""
    import pretrain_image_byol as script

    from byolkit import pt

    make = script.two_views
    made: list[Any] = []

    def first_views(batch: Any, options: Any) -> Any:
        if not made:
            made.append(make(batch, options))
        return made[0]

    script.two_views = first_views
    parsed = script_options(script, options)
    with timed_steps(clock), pt.launch(parsed, script.__file__) as (accelerator, run):
        script.train(parsed, accelerator, run)


def their_training(flags: Mapping[str, Any], workers: int, clock: Clock) -> None:
    """lightly's BYOL example, with our network, views and sizes, channels-last and fused AdamW."""
    import pretrain_image_byol as script
    import torch
    from lightly.loss import NegativeCosineSimilarity
    from lightly.models.modules import BYOLPredictionHead, BYOLProjectionHead
    from lightly.models.utils import deactivate_requires_grad, update_momentum

    from byolkit import vision

    options = script_options(script, flags)
    backbone = vision.build_backbone(options.arch, options.image_size)
    sizes = options.head_hidden_size, options.projection_size
    projector = BYOLProjectionHead(vision.feature_size(backbone, options.image_size), *sizes)
    online: Any = torch.nn.Sequential(backbone, projector)
    online.to(best_device(), memory_format=torch.channels_last)
    predictor = BYOLPredictionHead(options.projection_size, *sizes).to(best_device())
    target, distance = copy.deepcopy(online), NegativeCosineSimilarity()
    deactivate_requires_grad(target)
    weights = [*online.parameters(), *predictor.parameters()]
    optimizer = torch.optim.AdamW(weights, options.learning_rate, fused=True)
    for _, views in zip(clock.forever(), _lightly_batches(options, workers), strict=False):
        update_momentum(online, target, options.ema_decay)
        pairs = itertools.permutations(views)
        first, second = (distance(predictor(online(one)), target(other)) for one, other in pairs)
        (first + second).backward()
        optimizer.step()
        optimizer.zero_grad()


def _lightly_batches(options: Any, workers: int) -> Iterator[list[Any]]:
    """An epoch is a turn, so that no worker runs ahead during another contender's."""
    import torch
    from lightly import transforms
    from torch.utils.data import DataLoader, RandomSampler
    from torchvision.datasets import ImageFolder

    classes = transforms.BYOLView1Transform, transforms.BYOLView2Transform
    chains: list[Any] = [
        chain(
            options.image_size,
            min_scale=options.crop_min_area,
            gaussian_blur=options.blur_probability[view],
            solarization_prob=options.solarize_probability[view],
        )
        for view, chain in enumerate(classes)
    ]
    pictures = ImageFolder(options.train_dir, transforms.BYOLTransform(*chains))
    if options.image_size <= 64:  # small sets are held decoded, as torchvision's CIFAR is
        decoded = {path: pictures.loader(path) for path, _ in pictures.samples}
        pictures.loader = decoded.__getitem__
    size = options.per_device_train_batch_size
    loader = DataLoader(
        pictures,
        size,
        sampler=RandomSampler(pictures, num_samples=size * _TRAINING_STEPS),
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context="fork" if workers else None,
    )
    while True:
        for views, _ in loader:
            yield [view.to(best_device(), memory_format=torch.channels_last) for view in views]
