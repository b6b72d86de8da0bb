"""Teach an image backbone from your own pictures, with BYOL. It needs no labels.

    accelerate launch scripts/pretrain_image_byol.py                      # a short demo
    accelerate launch scripts/pretrain_image_byol.py --config configs/image_adapt.yaml \\
        --train_dir photos/ --labels_file labelled.csv --output_dir runs/b

The online network predicts, from one random view of a picture, what a slowly moving copy of
itself, the target, makes of another view. With --teacher it predicts a frozen model's vector of
the picture instead, and with --num_neighbors it picks the target's neighbours out of a bank.
Labels are only scored. Run the same command again to resume.
"""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from byolkit.options import (
    AdamOptions,
    ImageDataOptions,
    ProofOptions,
    TorchOptions,
    UserError,
    option,
    parse_options,
)

chance = partial(option, at_least=0, at_most=1)


# The recipe for random weights would undo what a backbone knows, so "pretrained" has gentle
# defaults. With "one_view", which a teacher and neighbours need, the view is mild.
@dataclass
class Options(ImageDataOptions, ProofOptions, AdamOptions, TorchOptions):
    """BYOL on images."""

    init_from: str | None = option(
        None, "A timm or transformers model, a run, a weights file, or torchvision's DEFAULT."
    )
    arch: str = option(
        "resnet18",
        "torchvision's, timm/NAME, or small_cnn. Default: that of --init_from, else resnet18.",
        when={"demo": "small_cnn"},
    )
    small_stem: bool = option(False, "A ResNet's 3x3 stem, for pictures to 64 px.", inferred=True)
    pretrained: bool = option(False, "Be gentle. Default: if the weights are.", inferred=True)
    freeze_batch_norm: bool = option(
        False,
        "Keep the backbone's statistics, and use no dropout.",
        when={"pretrained": True, "one_view": False},
    )
    teacher: str | None = option(None, "A better model to learn from: facebook/dinov2-small.")
    teacher_image_size: int | None = option(None, "Default: its own. Less is quicker.", at_least=8)
    int8: bool = option(False, "On a CPU, run the teacher in 8 bits.")
    num_neighbors: int = option(0, "Without a teacher, try 10. 0 is plain BYOL.", at_least=0)
    neighbor_temperature: float = option(0.1, "Lower keeps finer differences.", above=0)
    head_hidden_size: int = option(
        4096,
        "Inside the projector and the predictor.",
        at_least=1,
        when={"demo": 1024, "pretrained": 1024},
    )
    projection_size: int = option(256, "Their output, where BYOL compares views.", at_least=1)
    ema_decay: float = chance(
        0.99, "The target's inertia: 0.9 for minutes, 0.996 for days.", when={"demo": 0.7}
    )
    ema_schedule: Literal["cosine", "constant"] = option("cosine", "cosine raises it to 1.")
    optimizer: Literal["lars", "sgd", "adamw"] | None = option(
        "lars",
        "lars and sgd scale the rate by batch / 256.",
        when=dict.fromkeys(["demo", "pretrained", "one_view"], "adamw"),
    )
    backbone_rate_factor: float = option(
        1.0,
        "The backbone's rate over the heads'.",
        above=0,
        when={"pretrained": 0.03, "delicate": 0.003, "one_view_with_batch_norm": 1.0},
    )
    predictor_rate_factor: float = option(
        1.0, "Likewise. 10 speeds up short runs.", above=0, when={"demo": 10, "one_view": 1.0}
    )
    momentum: float = option(0.9, "For lars and sgd.", at_least=0, below=1)
    lars_trust: float = option(1e-3, "A step's length beside its weight's, at rate 1.", above=0)

    crop_min_area: float = option(
        0.08,
        "The smallest crop's share.",
        above=0,
        at_most=1,
        when={"demo": 0.5, "pretrained": 0.3, "one_view": 0.6},
    )
    crop_max_ratio: float = option(4 / 3, "A crop's longer side over its shorter.", at_least=1)
    flip_probability: float = chance(0.5, "Left to right.")
    vertical_flip_probability: float = chance(0.0, "0.5 suits pictures that have no up.")
    quarter_turn_probability: float = chance(0.0, "By 1 to 3 right angles; 0.75 evens all four.")
    jitter_probability: float = chance(0.8, "Of the four changes below.", when={"one_view": 0.0})
    brightness: float = option(0.4, "Factors range from 1 - this to 1 + this.", at_least=0)
    contrast: float = option(0.4, "Likewise.", at_least=0)
    saturation: float = option(0.2, "Likewise.", at_least=0)
    hue: float = option(0.1, "The largest turn of the colour wheel.", at_least=0, at_most=0.5)
    grey_probability: float = chance(
        0.2, "Lower it and --hue where colour tells classes apart.", when={"one_view": 0.0}
    )
    blur_probability: tuple[float, ...] = chance(
        (1.0, 0.1), "For view 1 and view 2.", when={"one_view": (0.0, 0.0)}
    )
    blur_sigma: tuple[float, ...] = option((0.1, 2.0), "From and to, in pixels.", above=0)
    solarize_probability: tuple[float, ...] = chance(
        (0.0, 0.2), "For view 1 and view 2.", when={"one_view": (0.0, 0.0)}
    )
    solarize_threshold: float = chance(0.5, "Brighter values are inverted.")
    image_mean: tuple[float, ...] = option(
        (0.485, 0.456, 0.406), "Default: the model's own, else ImageNet's.", inferred=True
    )
    image_std: tuple[float, ...] = option(
        (0.229, 0.224, 0.225), "Likewise.", above=0, inferred=True
    )

    image_size: int = option(224, when={"demo": 32})
    num_train_epochs: float = option(100.0, when={"demo": 10, "pretrained": 10})
    per_device_train_batch_size: int = option(128, when={"demo": 64, "pretrained": 32})
    per_device_eval_batch_size: int = 128
    max_eval_samples: int | None = option(None, when={"demo": 600})
    logging_steps: int = option(10, when={"demo": 50})
    learning_rate: float = option(0.45, when={"sgd": 0.1, "adamw": 1e-3, "demo": 1e-3})
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "cosine"
    warmup_ratio: float = 0.1
    weight_decay: float = 1e-6
    max_grad_norm: float = 0.0

    def cases(self) -> dict[str, bool]:
        is_said = "pretrained" in self.settled
        return super().cases() | {
            "pretrained": self.pretrained if is_said else bool(self.init_from),
            "one_view": bool(self.teacher or self.num_neighbors),
            self.optimizer or "lars": True,
        }

    def check(self) -> None:
        super().check()
        if self.teacher and self.num_neighbors:
            raise UserError("--teacher and --num_neighbors are two methods. Choose one.")
        counts = {"blur_probability": 2, "blur_sigma": 2, "solarize_probability": 2}
        for name, count in (counts | {"image_mean": 3, "image_std": 3}).items():
            if len(getattr(self, name)) != count:
                raise UserError(f"--{name} takes {count} numbers, with spaces between them.")


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    parse_options(Options, description=__doc__)

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import normalize

from byolkit import Evaluator, byol_loss, pt, update_ema, vision
from byolkit.metrics.embeddings import collapse_metrics, match_accuracy, warn_of_collapse
from byolkit.runs import Run, ema_schedule, learning_rate_schedule
from byolkit.vision import augment


class Batch(NamedTuple):
    pictures: Any  # pixels, sizes and labels; in training also rows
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


def make_views(batch: Batch, options: Options, count: int = 2) -> list[Tensor]:
    views = [random_view(batch, view, options) for view in range(count)]
    return [augment.normalize(view, options.image_mean, options.image_std) for view in views]


def features_of(backbone: nn.Module, pictures: Any, options: Options) -> Tensor:
    """Of the pictures as they are."""
    images = augment.centre_crop(pictures.pixels, pictures.sizes, options.image_size)
    with pt.evaluation_mode(backbone):
        return backbone(augment.normalize(images, options.image_mean, options.image_std))


class Online(nn.Module):
    def __init__(self, backbone: nn.Module, options: Options, teacher_size: int = 0) -> None:
        super().__init__()
        size = vision.feature_size(backbone, options.image_size)
        self.backbone, self.projector, self.predictor = backbone, nn.Sequential(), nn.Sequential()
        if options.teacher:
            self.predictor.append(nn.Linear(size, teacher_size))
        elif not options.num_neighbors:
            sizes = options.head_hidden_size, options.projection_size, "batch"
            self.projector = pt.mlp_head(size, *sizes)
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


def teacher_loss(predictions: Tensor, rows: Tensor, bank: vision.PictureBank) -> Tensor:
    """For each picture: BYOL's loss, with a target that never moves."""
    return byol_loss(predictions, bank.vectors[rows], reduction="none")


def neighbor_loss(
    features: Tensor, wanted: Any, bank: vision.PictureBank, options: Options
) -> Tensor:
    """For each picture: its view must pick the target's neighbours out of the bank."""
    neighbors = bank.neighbors(wanted, options.num_neighbors)
    logits = normalize(features) @ bank.vectors.T / options.neighbor_temperature
    return -logits.float().log_softmax(1).gather(1, neighbors).mean(1)


def losses_of(
    batch: Batch,
    online: nn.Module,
    target: Any,
    bank: Any,
    options: Options,
    step: int,
    autocast: Any,
) -> Tensor:
    views = make_views(batch, options, 1 if options.teacher or options.num_neighbors else 2)
    features, predictions = online(views)
    if options.teacher:
        return teacher_loss(predictions[0], batch.pictures.rows, bank)
    if options.num_neighbors:
        with autocast():
            clean = features_of(target.backbone, batch.pictures, options)
        wanted = bank.entries(batch.pictures.rows, clean)
        bank.refresh([wanted], step)
        return neighbor_loss(features[0], wanted, bank, options)
    with autocast():
        projections = target(views)
    return symmetric_byol_loss(predictions, projections)


def predict(online: Online, batch: Batch, target: Any, options: Options) -> dict[str, Tensor]:
    """What the evaluator gathers, with one row for each held-out picture."""
    views = make_views(batch, options)
    features, predictions = online(views)
    outputs = {"view_1": features[0], "view_2": features[1], "labels": batch.pictures.labels}
    if not (options.teacher or options.num_neighbors):
        with pt.evaluation_mode(target):
            outputs["byol_loss"] = symmetric_byol_loss(predictions, target(views))
    return outputs | {"features": features_of(online.backbone, batch.pictures, options)}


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


def suit_the_start(options: Options, backbone: nn.Module, is_resumed: bool) -> None:
    is_trained = bool(options.init_from) or (not is_resumed and vision.looks_trained(backbone))
    options.settle(pretrained=is_trained)
    has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in backbone.modules())
    options.suit(
        one_view_with_batch_norm=has_batch_norm and options.cases()["one_view"],
        # A few steps at a ResNet's rate undo a ViT from timm or transformers, such as DINOv2.
        delicate=options.pretrained and "/" in options.arch and not has_batch_norm,
    )


def train(options: Options, accelerator: Accelerator, run: Run) -> None:
    backbone = vision.start_backbone(options, run.checkpoint)
    suit_the_start(options, backbone, run.checkpoint is not None)
    bank = vision.PictureBank(options, accelerator)
    model = Online(backbone.train(not options.freeze_batch_norm), options, bank.size)
    model.to(accelerator.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    pt.share_batch_norm(model, accelerator, options.per_device_train_batch_size)
    target: Any = None if options.teacher else Target(model)
    if options.torch_compile:
        for network in filter(None, (model, target)):
            network.backbone.compile()
    online, optimizer = accelerator.prepare(model, build_optimizer(model, options))
    export = partial(vision.export_image_model, backbone=backbone, options=options, run=run)

    load = partial(vision.load_images, options, accelerator.device, bank.image_size)
    data = run.processes.main_first(load)
    pictures, proof = vision.Numbered(data.train), data.proof if options.do_train else None
    loader = pt.StepLoader(pictures, Batch, options, accelerator)
    parts = {"online": online, "target": target, "optimizer": optimizer, "proof": proof}
    moving_bank = bank if options.num_neighbors and options.do_train else None
    state = pt.TrainingState(accelerator, exported=backbone, bank=moving_bank, **parts)
    state.load(run.checkpoint)

    def embedded(examples: Any) -> dict[str, Tensor]:
        def embed(backbone: nn.Module, batch: Batch) -> dict[str, Tensor]:
            features = features_of(backbone, batch.pictures, options)
            return {"features": features, "labels": batch.pictures.labels}

        batches = pt.evaluation_loader(examples, Batch, options, accelerator)
        return Evaluator(batches, accelerator=accelerator).outputs(backbone, embed)

    def compute_metrics(outputs: dict[str, Tensor], fitting: Any, step: int) -> dict[str, float]:
        sheet = vision.neighbour_sheet(data.evaluation, outputs["features"], options.image_size)
        run.log_image(step, "nearest_neighbours", sheet)
        return {
            **(vision.probe_metrics(outputs, fitting) if data.has_labels else {}),
            "view_accuracy": match_accuracy(outputs["view_1"], outputs["view_2"]),
            **collapse_metrics(outputs["features"]),
        }

    def evaluate(step: int) -> None:
        fitting = embedded(data.probe) if data.probe else None
        held_out = pt.evaluation_loader(data.evaluation, Batch, options, accelerator)
        scoring = partial(compute_metrics, fitting=fitting, step=step)
        evaluator = Evaluator(held_out, compute_metrics=scoring, accelerator=accelerator)
        metrics = evaluator.evaluate(model, partial(predict, target=target, options=options))
        if data.proof:
            metrics |= data.proof.score(embedded(data.labelled)["features"], step)
        if run.log_evaluation(step, metrics):
            run.save_best(export)
        warn_of_collapse(metrics, run.first_evaluation)

    weights = sum(weight.numel() for weight in backbone.parameters())
    without_proof = "eval_knn_accuracy" if data.has_labels else "eval_view_accuracy"
    run.start(
        loader,
        summary={"model": f"{options.arch} ({weights / 1e6:.1f}M weights)", **data.summary},
        evaluation_data=data.fingerprint,
        checkpoint_bytes=state.size_in_bytes(),
        default_metric="eval_map" if data.proof else without_proof,
    )
    scale = 1 if options.optimizer == "adamw" else loader.order.global_batch / 256
    learning_rate = learning_rate_schedule(
        options, run.total_steps, peak=options.learning_rate * scale
    )
    ema_decay = ema_schedule(options.ema_decay, run.total_steps, options.ema_schedule)
    if options.teacher and options.do_train:
        bank.fill_from_teacher(pictures)
    elif moving_bank and not run.checkpoint:
        bank.fill_with(pictures, partial(features_of, target.backbone, options=options))

    if run.should_evaluate(run.step):
        evaluate(run.step)
    for step, batches in run.steps(loader):
        if step == 1:
            shown = [random_view(batches[0], view, options)[:12] for view in (0, 1)]
            run.log_image(0, "views", vision.contact_sheet(shown))
        state.mark()
        for batch in pt.accumulate(batches, online):
            losses = losses_of(batch, online, target, bank, options, step, accelerator.autocast)
            loss = losses.mean() / len(batches)
            accelerator.backward(loss)
            run.measure(loss=loss)

        grad_norm = pt.clip_gradients(accelerator, online, options.max_grad_norm)
        if run.agree(grad_norm=grad_norm):  # finite, on every process
            pt.set_learning_rate(optimizer, learning_rate(step))
            optimizer.step()
            if target is not None:
                update_ema(target, online, decay=ema_decay(step))
        else:
            state.roll_back()
        optimizer.zero_grad()

        run.log(step, learning_rate=learning_rate(step), ema_decay=ema_decay(step))
        if run.should_save(step):
            run.save_checkpoint(step, export, state.save)
        if run.should_evaluate(step):
            evaluate(step)
    if proof:
        run.conclude(proof.conclusion())
    run.finish(export)


def main() -> None:
    options = parse_options(Options)
    with pt.launch(options, __file__) as (accelerator, run):
        train(options, accelerator, run)


if __name__ == "__main__":
    main()
