"""Teach an image backbone from your own pictures, with BYOL. It needs no labels.

    accelerate launch scripts/pretrain_image_byol.py                      # a short demo
    accelerate launch scripts/pretrain_image_byol.py --train_dir photos/ --output_dir runs/b
    accelerate launch scripts/pretrain_image_byol.py --config configs/image_cpu.yaml --train_dir d/

The online network predicts, from one random view of a picture, what a slowly moving copy of
itself, the target, makes of another view. Run the same command again to resume.
"""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from byolkit.console.errors import UserError
from byolkit.options import (
    AdamOptions,
    ImageDataOptions,
    RunOptions,
    TorchOptions,
    option,
    parse_options,
)

# Sized for two CPU cores. These apply only when no data is given.
DEMO = {
    "arch": "small_cnn",
    "image_size": 32,
    "num_train_epochs": 10,
    "per_device_train_batch_size": 64,
    "optimizer": "adamw",
    "learning_rate": 1e-3,
    "predictor_rate_factor": 10,
    "ema_decay": 0.7,
    "head_hidden_size": 1024,
    "logging_steps": 50,
    "crop_min_area": 0.5,
    "max_eval_samples": 600,
}
# These apply with --init_from. The recipe for random weights would undo what the backbone knows.
PRETRAINED = {
    "freeze_batch_norm": True,
    "backbone_rate_factor": 0.03,
    "head_hidden_size": 1024,
    "crop_min_area": 0.3,
    "per_device_train_batch_size": 32,
    "num_train_epochs": 10,
}
LEARNING_RATES = {"lars": 0.45, "sgd": 0.1, "adamw": 1e-3}


def chance(default: Any, help: str) -> Any:
    return option(default, help, at_least=0, at_most=1)


@dataclass
class Options(ImageDataOptions, RunOptions, AdamOptions, TorchOptions):
    """BYOL on images."""

    arch: str = option("resnet18", "Any torchvision classification model, or small_cnn for CPUs.")
    small_stem: bool = option(False, "A ResNet's 3x3 stem without pooling, for pictures to 64 px.")
    init_from: str | None = option(
        None, "An earlier run, a weights file, a Hub name, or DEFAULT for torchvision's weights."
    )
    freeze_batch_norm: bool = option(False, "Keep the backbone's statistics, and use no dropout.")
    head_hidden_size: int = option(4096, "Inside the projector and the predictor.", at_least=1)
    projection_size: int = option(256, "Their output, where BYOL compares views.", at_least=1)
    ema_decay: float = chance(0.99, "The target's inertia: 0.9 for minutes, 0.996 for days.")
    ema_schedule: Literal["cosine", "constant"] = option("cosine", "cosine raises it to 1.")
    optimizer: Literal["lars", "sgd", "adamw"] | None = option(
        None,
        "Default: lars, or adamw with --init_from. lars and sgd scale the rate by batch / 256.",
    )
    backbone_rate_factor: float = option(1.0, "The backbone's rate over the projector's.", above=0)
    predictor_rate_factor: float = option(1.0, "Likewise. 10 speeds up short runs.", above=0)
    momentum: float = option(0.9, "For lars and sgd.", at_least=0, below=1)
    lars_trust: float = option(1e-3, "A step's length beside its weight's, at rate 1.", above=0)

    crop_min_area: float = option(0.08, "The smallest crop's share.", above=0, at_most=1)
    crop_max_ratio: float = option(4 / 3, "A crop's longer side over its shorter.", at_least=1)
    flip_probability: float = chance(0.5, "Left to right.")
    vertical_flip_probability: float = chance(0.0, "0.5 suits pictures that have no up.")
    quarter_turn_probability: float = chance(0.0, "By 1 to 3 right angles; 0.75 evens all four.")
    jitter_probability: float = chance(0.8, "Of the four colour changes below, in random order.")
    brightness: float = option(0.4, "Factors range from 1 - this to 1 + this.", at_least=0)
    contrast: float = option(0.4, "Likewise.", at_least=0)
    saturation: float = option(0.2, "Likewise.", at_least=0)
    hue: float = option(0.1, "The largest turn of the colour wheel.", at_least=0, at_most=0.5)
    grey_probability: float = chance(0.2, "Lower it and --hue where colour tells classes apart.")
    blur_probability: tuple[float, ...] = chance((1.0, 0.1), "For view 1 and view 2.")
    blur_sigma: tuple[float, ...] = option((0.1, 2.0), "From and to, in pixels.", above=0)
    solarize_probability: tuple[float, ...] = chance((0.0, 0.2), "For view 1 and view 2.")
    solarize_threshold: float = chance(0.5, "Brighter values are inverted.")
    image_mean: tuple[float, ...] = option((0.485, 0.456, 0.406), "Red, green and blue.")
    image_std: tuple[float, ...] = option((0.229, 0.224, 0.225), "Likewise.", above=0)

    num_train_epochs: float = 100.0
    per_device_train_batch_size: int = 128
    per_device_eval_batch_size: int = 128
    learning_rate: float = LEARNING_RATES["lars"]
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "cosine"
    warmup_ratio: float = 0.1
    weight_decay: float = 1e-6
    max_grad_norm: float = 0.0

    def fallbacks(self) -> dict[str, Any]:
        optimizer = self.optimizer or ("adamw" if self.init_from else "lars")
        rate = LEARNING_RATES[optimizer]
        recipe = {"optimizer": optimizer, "learning_rate": rate} if self.has_data else DEMO
        return recipe | (PRETRAINED if self.init_from else {}) | super().fallbacks()

    def check(self) -> None:
        super().check()
        counts = {"blur_probability": 2, "blur_sigma": 2, "solarize_probability": 2}
        for name, count in (counts | {"image_mean": 3, "image_std": 3}).items():
            if len(getattr(self, name)) != count:
                raise UserError(f"--{name} takes {count} numbers, with spaces between them.")


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    parse_options(Options, description=__doc__)

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from byolkit import Evaluator, byol_loss, pt, update_ema, vision
from byolkit.metrics.embeddings import collapse_metrics, match_accuracy, warn_of_collapse
from byolkit.runs import Run
from byolkit.runs.schedules import ema_schedule, learning_rate_schedule
from byolkit.vision import augment


class Batch(NamedTuple):
    pictures: vision.Pictures
    seeds: Any


def random_view(batch: Batch, view: int, options: Options) -> Tensor:
    """View 0 or 1 of every picture, made on the device. Each picture has its own draws."""
    draw = vision.Draws(batch.seeds, view)
    boxes = draw.boxes(batch.pictures.sizes, options.crop_min_area, options.crop_max_ratio)
    x = augment.resized_crop(batch.pictures.pixels, boxes, options.image_size)
    x = draw.apply(options.flip_probability, augment.flip_horizontally, x)
    x = draw.apply(options.vertical_flip_probability, augment.flip_vertically, x)
    x = draw.apply(options.quarter_turn_probability, augment.quarter_turn, x, draw.uniform(1, 4))
    jitter = {
        augment.brightness: draw.factor(options.brightness),
        augment.contrast: draw.factor(options.contrast),
        augment.saturation: draw.factor(options.saturation),
        augment.hue: draw.uniform(-options.hue, options.hue),
    }
    x = draw.apply_shuffled(options.jitter_probability, jitter, x)
    x = draw.apply(options.grey_probability, augment.grey, x)
    x = draw.apply(
        options.blur_probability[view], augment.blur, x, draw.uniform(*options.blur_sigma)
    )
    threshold = options.solarize_threshold
    return draw.apply(options.solarize_probability[view], augment.solarize, x, threshold)


def two_views(batch: Batch, options: Options) -> list[Tensor]:
    views = [random_view(batch, view, options) for view in (0, 1)]
    return [augment.normalize(view, options.image_mean, options.image_std) for view in views]


class Online(nn.Module):
    def __init__(self, backbone: nn.Module, options: Options) -> None:
        super().__init__()
        sizes = options.head_hidden_size, options.projection_size, "batch"
        self.backbone = backbone
        self.projector = pt.mlp_head(vision.feature_size(backbone, options.image_size), *sizes)
        self.predictor = pt.mlp_head(options.projection_size, *sizes)

    def forward(self, views: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Features and predictions. BatchNorm sees each view by itself."""
        features = [self.backbone(view) for view in views]
        return features, [self.predictor(self.projector(view)) for view in features]


class Target(nn.Module):
    """The online backbone and projector, averaged over time. It takes no gradient."""

    def __init__(self, online: Online) -> None:
        super().__init__()
        self.backbone = copy.deepcopy(online.backbone)
        self.projector = copy.deepcopy(online.projector)
        self.requires_grad_(False)

    def forward(self, views: list[Tensor]) -> list[Tensor]:
        return [self.projector(self.backbone(view)) for view in views]


def symmetric_byol_loss(predictions: list[Tensor], projections: list[Tensor]) -> Tensor:
    """For each picture: each view's prediction against the target's projection of the other."""
    forward = byol_loss(predictions[0], projections[1], reduction="none")
    return forward + byol_loss(predictions[1], projections[0], reduction="none")


def embed(backbone: nn.Module, batch: Batch, options: Options) -> dict[str, Tensor]:
    """The features of each picture's central square."""
    pixels, sizes, labels = batch.pictures
    images = augment.centre_crop(pixels, sizes, options.image_size)
    features = backbone(augment.normalize(images, options.image_mean, options.image_std))
    return {"features": features, "labels": labels}


def predict(online: Online, batch: Batch, target: Target, options: Options) -> dict[str, Tensor]:
    """What the evaluator gathers, with one row for each held-out picture."""
    views = two_views(batch, options)
    features, predictions = online(views)
    with pt.evaluation_mode(target):
        loss = symmetric_byol_loss(predictions, target(views))
    outputs = {"byol_loss": loss, "view_1": features[0], "view_2": features[1]}
    return outputs | embed(online.backbone, batch, options)


def build_optimizer(model: Online, options: Options) -> torch.optim.Optimizer:
    rates = {
        model.backbone: options.learning_rate * options.backbone_rate_factor,
        model.predictor: options.learning_rate * options.predictor_rate_factor,
    }
    if options.optimizer == "adamw":
        return pt.adamw(model, options, own_rates=rates)
    groups = pt.parameter_groups(model, options.learning_rate, options.weight_decay, rates)
    if options.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=options.momentum)
    return pt.LARS(groups, momentum=options.momentum, trust=options.lars_trust)


def train(options: Options, accelerator: Accelerator, run: Run) -> None:
    backbone = vision.build_backbone(
        options.arch, options.image_size, small_stem=options.small_stem
    )
    vision.load_backbone_weights(backbone, run.checkpoint or options.init_from, options.arch)
    model = Online(backbone.train(not options.freeze_batch_norm), options)
    model.to(accelerator.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    pt.share_batch_norm(model, accelerator, options.per_device_train_batch_size)
    target = Target(model)
    if options.torch_compile:
        backbone.compile()
        target.backbone.compile()
    online, optimizer = accelerator.prepare(model, build_optimizer(model, options))
    state = pt.TrainingState(
        accelerator, exported=backbone, online=online, target=target, optimizer=optimizer
    )
    state.load(run.checkpoint)
    export = partial(vision.export_image_model, backbone=backbone, options=options)

    data = run.processes.main_first(lambda: vision.load_images(options, accelerator.device))
    loader = pt.StepLoader(data.train, Batch, options, accelerator)

    def compute_metrics(outputs: dict[str, Tensor], fitting: Any, step: int) -> dict[str, float]:
        sheet = vision.neighbour_sheet(data.evaluation, outputs["features"], options.image_size)
        run.log_image(step, "nearest_neighbours", sheet)
        return {
            **(vision.probe_metrics(outputs, fitting) if data.has_labels else {}),
            "view_accuracy": match_accuracy(outputs["view_1"], outputs["view_2"]),
            **collapse_metrics(outputs["features"]),
        }

    def evaluate(step: int) -> None:
        fitting = None
        if data.probe is not None:
            labelled = pt.evaluation_loader(data.probe, Batch, options, accelerator)
            embedder = Evaluator(labelled, accelerator=accelerator)
            fitting = embedder.outputs(backbone, partial(embed, options=options))
        held_out = pt.evaluation_loader(data.evaluation, Batch, options, accelerator)
        scoring = partial(compute_metrics, fitting=fitting, step=step)
        evaluator = Evaluator(held_out, compute_metrics=scoring, accelerator=accelerator)
        metrics = evaluator.evaluate(model, partial(predict, target=target, options=options))
        if run.log_evaluation(step, metrics):
            run.save_best(export)
        warn_of_collapse(metrics, run.first_evaluation)

    weights = sum(weight.numel() for weight in backbone.parameters())
    run.start(
        loader,
        summary={"model": f"{options.arch} ({weights / 1e6:.1f}M weights)", **data.summary},
        evaluation_data=data.evaluation.fingerprint,
        checkpoint_bytes=state.size_in_bytes(),
        default_metric="eval_knn_accuracy" if data.has_labels else "eval_view_accuracy",
    )
    scale = 1 if options.optimizer == "adamw" else loader.order.global_batch / 256
    learning_rate = learning_rate_schedule(
        options, run.total_steps, peak=options.learning_rate * scale
    )
    ema_decay = ema_schedule(options.ema_decay, run.total_steps, options.ema_schedule)

    if run.should_evaluate(run.step):
        evaluate(run.step)
    for step, batches in run.steps(loader):
        if step == 1:
            shown = [random_view(batches[0], view, options)[:12] for view in (0, 1)]
            run.log_image(0, "views", vision.contact_sheet(shown))
        state.mark()
        for batch in pt.accumulate(batches, online):
            views = two_views(batch, options)
            _, predictions = online(views)
            with torch.no_grad(), accelerator.autocast():
                projections = target(views)
            loss = symmetric_byol_loss(predictions, projections).mean() / len(batches)
            accelerator.backward(loss)
            run.measure(loss=loss)

        grad_norm = pt.clip_gradients(accelerator, online, options.max_grad_norm)
        if run.agree(grad_norm=grad_norm):  # finite, on every process
            pt.set_learning_rate(optimizer, learning_rate(step))
            optimizer.step()
            update_ema(target, online, decay=ema_decay(step))
        else:
            state.roll_back()
        optimizer.zero_grad()

        run.log(step, learning_rate=learning_rate(step), ema_decay=ema_decay(step))
        if run.should_save(step):
            run.save_checkpoint(step, export, state.save)
        if run.should_evaluate(step):
            evaluate(step)
    run.finish(export)


def main() -> None:
    options = parse_options(Options)
    with pt.launch(options, __file__) as (accelerator, run):
        train(options, accelerator, run)


if __name__ == "__main__":
    main()
