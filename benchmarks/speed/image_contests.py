"""Views and image training beside lightly, and embedding photos beside timm."""

import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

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

from byolkit.core.runs.hardware import threads_per_process

if TYPE_CHECKING:
    from pretrain_image_byol import Batch, Options
    from torch import Tensor

Flags = Mapping[str, object]

_PHOTOS = "photos/photos.tar"
_PHOTO_MODEL = "timm/resnet18.a1_in1k"
_PHOTOS_IN_A_TURN = 32
_CAMERA_SIZE = 4032, 3024  # a phone's 12 megapixels
_TILES = 8  # along each side of a mosaic, so that each has about the size of its photo
_SMALL_IMAGES = "cifar10/test.tar.gz"
_TRAINING_STEPS = 16  # in a turn


def small_views(settings: Settings) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = settings.unpacked(_SMALL_IMAGES, scratch)
        options = {"train_dir": folder, "image_size": 32, "per_device_train_batch_size": 256}
        contenders = {"ours": partial(our_views, options), "theirs": partial(their_views, options)}
        records = take_turns(contenders, settings.turns, 4)
    yield speed_row("two views, 32 px", "lightly", records["ours"], records["theirs"], 5)


def large_views(settings: Settings) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = settings.unpacked(_PHOTOS, scratch)
        options = {"train_dir": folder, "image_size": 224, "per_device_train_batch_size": 64}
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
        folder = settings.unpacked(_SMALL_IMAGES, scratch)
        options = {"config": ROOT / "configs/image_cpu.yaml", "train_dir": folder}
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


def photo_embedding(settings: Settings) -> Iterator[list[str]]:
    """On ImageNet's photos the network takes most of the time, and on a camera's the decoding."""
    with tempfile.TemporaryDirectory() as scratch:
        photos = sorted(settings.unpacked(_PHOTOS, scratch).rglob("*.JPEG"))
        sets = {
            "embedding photos of 12 megapixels": camera_photos(photos, Path(scratch)),
            "embedding ImageNet's photos": photos[:_PHOTOS_IN_A_TURN],
        }
        for work, paths in sets.items():
            contenders = {
                "ours": partial(our_embedding, paths),
                "plain": partial(their_embedding, paths, False),
                "channels last": partial(their_embedding, paths, True),
            }
            records = take_turns(contenders, settings.turns)
            theirs = fastest(records["plain"], records["channels last"])
            yield speed_row(work, "timm with workers", records["ours"], theirs, 2)


def camera_photos(photos: list[Path], folder: Path) -> list[Path]:
    """Mosaics of small photos. An enlarged one would lack detail, and decode too quickly."""
    from PIL import Image

    width, height = (side // _TILES for side in _CAMERA_SIZE)
    tiles = [Image.open(path).convert("RGB").resize((width, height)) for path in photos]
    paths = [folder / f"camera-{number}.jpg" for number in range(_PHOTOS_IN_A_TURN)]
    for number, path in enumerate(paths):
        mosaic = Image.new("RGB", _CAMERA_SIZE)
        for place in range(_TILES**2):
            row, column = divmod(place, _TILES)
            mosaic.paste(tiles[(7 * number + place) % len(tiles)], (column * width, row * height))
        mosaic.save(path, quality=90)
    return paths


def our_embedding(paths: list[Path], clock: Clock) -> None:
    """What embed.py does, which keeps no vectors from one turn to the next."""
    from byolkit.core.pt.launching import start_accelerator
    from byolkit.embedding.embedders import load_embedder
    from byolkit.embedding.options import EmbeddingOptions
    from byolkit.readers.inputs import Input

    device = start_accelerator(None).device
    embedder = load_embedder(EmbeddingOptions(model=_PHOTO_MODEL), device, "embed")
    for _ in clock.forever():
        list(embedder.batches([Input(str(path), str(path)) for path in paths]))


def their_embedding(paths: list[Path], channels_last: bool, clock: Clock) -> None:
    """As in timm's inference script: the model's own transform, in a DataLoader with workers."""
    import timm
    import torch
    from PIL import Image
    from torch.utils.data import DataLoader

    device = best_device()
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = timm.create_model(f"hf-hub:{_PHOTO_MODEL}", pretrained=True, num_classes=0)
    model.eval().to(device, memory_format=layout)  # type: ignore[call-overload]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def load(batch: list[Path]) -> "Tensor":
        return torch.stack([transform(Image.open(path).convert("RGB")) for path in batch])

    loader: DataLoader[Path] = DataLoader(
        paths,  # type: ignore[arg-type]
        batch_size=8,  # so that every worker has some of a turn
        collate_fn=load,
        num_workers=threads_per_process(),
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    with torch.inference_mode():
        for _ in clock.forever():
            for images in loader:
                model(images.to(device, memory_format=layout)).cpu()


def our_views(flags: Flags, clock: Clock) -> None:
    """On one thread, as a loader's worker has."""
    import pretrain_image_byol as script

    from byolkit.core import pt
    from byolkit.core.pt.launching import start_accelerator
    from byolkit.jobs.image.datasets import load_images

    options = _filled_options(flags)
    accelerator = start_accelerator(1)
    data = load_images(options, accelerator.device)
    steps = pt.StepLoader(data.train, script.Batch, options, accelerator).after(0)
    for _, (_, _, [batch]) in zip(clock.forever(), steps, strict=False):
        script.make_views(batch, options, 2)


def their_views(flags: Flags, clock: Clock) -> None:
    import torch

    torch.set_num_threads(1)
    batches = _lightly_batches(_filled_options(flags), workers=0)
    for _ in clock.forever():
        next(batches)


def on_ready_views(options: Flags, clock: Clock) -> None:
    """Our script with its first views used over and over, to show what making them costs."""
    import pretrain_image_byol as script

    from byolkit.core import pt

    make = script.make_views
    made: list[list[Tensor]] = []

    def first_views(batch: "Batch", options: "Options", count: int) -> "list[Tensor]":
        if not made:
            made.append(make(batch, options, count))
        return made[0]

    script.make_views = first_views
    parsed = script_options(script, options)
    with timed_steps(clock), pt.launch(parsed, script.__file__) as (accelerator, run):
        script.train(parsed, accelerator, run)


def their_training(flags: Flags, workers: int, clock: Clock) -> None:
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


def _filled_options(flags: Flags) -> "Options":
    """As a run from random weights has them."""
    import pretrain_image_byol as script

    from byolkit.core.options import fill
    from byolkit.jobs.image import recipes
    from byolkit.vision.settings import ImageSettings

    return fill(script_options(script, flags), **ImageSettings().as_dict(), **recipes.SCRATCH)


def _lightly_batches(options: "Options", workers: int) -> "Iterator[list[Tensor]]":
    """An epoch is a turn, so that no worker runs ahead during another contender's."""
    from lightly_peer import view_batches

    probabilities = zip(options.blur_probability, options.solarize_probability, strict=True)
    settings = [
        {"min_scale": options.crop_min_area, "gaussian_blur": blur, "solarization_prob": solarize}
        for blur, solarize in probabilities
    ]
    return view_batches(
        str(options.train_dir),
        options.image_size,
        settings,
        options.per_device_train_batch_size,
        workers=workers,
        epoch_steps=_TRAINING_STEPS,
    )
