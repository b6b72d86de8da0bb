"""Views and image training, beside lightly."""

import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from report import Settings, fastest, speed_row
from turns import (
    ROOT,
    Clock,
    Contender,
    run_script,
    script_options,
    take_turns,
    timed_steps,
)

from byolkit.core.runs.hardware import threads_per_process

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

    from byolkit.core import pt
    from byolkit.core.pt.launching import start_accelerator
    from byolkit.jobs.image.datasets import load_images

    options, accelerator = _filled_options(flags), start_accelerator(1)
    data = load_images(options, accelerator.device)
    steps = pt.StepLoader(data.train, script.Batch, options, accelerator).after(0)
    for _, (_, _, [batch]) in zip(clock.forever(), steps, strict=False):
        script.make_views(batch, options)


def their_views(flags: Mapping[str, Any], clock: Clock) -> None:
    import torch

    torch.set_num_threads(1)
    batches = _lightly_batches(_filled_options(flags), workers=0)
    for _ in clock.forever():
        next(batches)


def on_ready_views(options: Mapping[str, Any], clock: Clock) -> None:
    """Our script with its first views used over and over, to show what making them costs."""
    import pretrain_image_byol as script

    from byolkit.core import pt

    make = script.make_views
    made: list[Any] = []

    def first_views(batch: Any, options: Any, count: int = 2) -> Any:
        if not made:
            made.append(make(batch, options))
        return made[0]

    script.make_views = first_views
    parsed = script_options(script, options)
    with timed_steps(clock), pt.launch(parsed, script.__file__) as (accelerator, run):
        script.train(parsed, accelerator, run)


def their_training(flags: Mapping[str, Any], workers: int, clock: Clock) -> None:
    """With our network, views and sizes, and fused AdamW."""
    import torch
    from lightly_peer import Learner

    options = _filled_options(flags)
    sizes = options.head_hidden_size, options.projection_size
    learner = Learner(options.arch, options.image_size, *sizes)
    weights = [weight for weight in learner.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, options.learning_rate, fused=True)
    for _, views in zip(clock.forever(), _lightly_batches(options, workers), strict=False):
        learner.step(views, optimizer, options.ema_decay)


def _filled_options(flags: Mapping[str, Any]) -> Any:
    """As a run from random weights has them."""
    import pretrain_image_byol as script

    from byolkit.core.options import fill
    from byolkit.vision.backbones import USUAL

    return fill(script_options(script, flags), **USUAL, **script.RECIPES["scratch"])


def _lightly_batches(options: Any, workers: int) -> Iterator[list[Any]]:
    """An epoch is a turn, so that no worker runs ahead during another contender's."""
    from lightly_peer import view_batches

    chances = zip(options.blur_probability, options.solarize_probability, strict=True)
    settings = [
        {"min_scale": options.crop_min_area, "gaussian_blur": blur, "solarization_prob": solarize}
        for blur, solarize in chances
    ]
    return view_batches(
        options.train_dir,
        options.image_size,
        settings,
        options.per_device_train_batch_size,
        workers=workers,
        epoch_steps=_TRAINING_STEPS,
    )
