"""Teach an image backbone from your own images. It needs no labels.

    accelerate launch scripts/pretrain_image_byol.py                      # a short demo
    accelerate launch scripts/pretrain_image_byol.py --config configs/image_adapt.yaml \\
        --train_dir photos/ --labels_file labelled.csv --output_dir runs/b

The method is BYOL on two views, unless you give --teacher or --num_neighbors. Each is one class
below. Labels are only scored. Run the same command again to resume.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from byolkit.core.errors import UserError
from byolkit.core.options import AdamOptions, TorchOptions, fill, option, parse_options
from byolkit.vision.options import ImageDataOptions

chance = partial(option, at_least=0, at_most=1)


@dataclass(frozen=True)
class Options(ImageDataOptions, AdamOptions, TorchOptions):
    """BYOL on images."""

    # None comes from the model, or else from RECIPES.
    init_from: str | None = option(None, "From timm or transformers, a run, a file, or DEFAULT.")
    arch: str = option(None, "torchvision's, timm/NAME, or small_cnn. Default: resnet18.")
    small_stem: bool = option(None, "A ResNet's 3x3 stem, for images to 64 px.")
    image_mean: tuple[float, ...] = option(None, "Default: the model's own, else ImageNet's.")
    image_std: tuple[float, ...] = option(None, "Likewise.", above=0)
    recipe: Literal["scratch", "pretrained", "vit"] = option(None, "Default: by the backbone.")
    baseline: Literal["own", "same"] = option("own", "Score the start at its own size, or at ours.")
    freeze_batch_norm: bool = option(None, "Keep the backbone's statistics, and use no dropout.")

    head_hidden_size: int = option(None, "Inside the projector and the predictor.", at_least=1)
    projection_size: int = option(256, "Their output, where BYOL compares views.", at_least=1)
    ema_decay: float = chance(None, "The target's inertia: 0.9 for minutes, 0.996 for days.")
    ema_schedule: Literal["cosine", "constant"] = option("cosine", "cosine raises it to 1.")
    teacher: str | None = option(None, "A better model to learn from: facebook/dinov2-small.")
    teacher_image_size: int | None = option(None, "Default: its own. Less is quicker.", at_least=8)
    teacher_smoothing: int = option(0, "Rounds that draw its groups together. Try 20.", at_least=0)
    int8: bool = option(False, "On a CPU, run the teacher in 8 bits.")
    num_neighbors: int = option(0, "Without a teacher, try 10. 0 is plain BYOL.", at_least=0)
    neighbor_temperature: float = option(0.1, "Lower keeps finer differences.", above=0)

    optimizer: Literal["lars", "sgd", "adamw"] = option(None, "The first two scale by batch / 256.")
    backbone_rate_factor: float = option(None, "The backbone's rate over the heads'.", above=0)
    predictor_rate_factor: float = option(None, "Likewise. 10 speeds up short runs.", above=0)
    momentum: float = option(0.9, "For lars and sgd.", at_least=0, below=1)
    lars_trust: float = option(1e-3, "A step's length beside its weight's, at rate 1.", above=0)

    crop_min_area: float = option(None, "The smallest crop's share.", above=0, at_most=1)
    crop_max_ratio: float = option(4 / 3, "A crop's longer side over its shorter.", at_least=1)
    flip_probability: float = chance(0.5, "Left to right.")
    vertical_flip_probability: float = chance(0.0, "0.5 suits images that have no up.")
    quarter_turn_probability: float = chance(0.0, "By 1 to 3 right angles; 0.75 evens all four.")
    jitter_probability: float = chance(None, "Of the four changes below.")
    brightness: float = option(0.4, "Factors range from 1 - this to 1 + this.", at_least=0)
    contrast: float = option(0.4, "Likewise.", at_least=0)
    saturation: float = option(0.2, "Likewise.", at_least=0)
    hue: float = option(0.1, "The largest turn of the colour wheel.", at_least=0, at_most=0.5)
    grey_probability: float = chance(None, "Lower it and --hue where colour tells classes apart.")
    blur_probability: tuple[float, ...] = chance(None, "For view 1 and view 2.")
    blur_sigma: tuple[float, ...] = option((0.1, 2.0), "From and to, in pixels.", above=0)
    solarize_probability: tuple[float, ...] = chance(None, "For view 1 and view 2.")
    solarize_threshold: float = chance(0.5, "Brighter values are inverted.")

    num_train_epochs: float = option(None)
    per_device_train_batch_size: int = option(None)
    per_device_eval_batch_size: int = 128
    learning_rate: float = option(None)
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "cosine"
    warmup_ratio: float = 0.1
    weight_decay: float = 1e-6
    max_grad_norm: float = 0.0

    def check(self) -> None:
        super().check()
        if self.teacher and self.num_neighbors:
            raise UserError("--teacher and --num_neighbors are two methods. Choose one.")
        counts = {"blur_probability": 2, "blur_sigma": 2, "solarize_probability": 2}
        for name, count in (counts | {"image_mean": 3, "image_std": 3}).items():
            if (given := getattr(self, name)) is not None and len(given) != count:
                raise UserError(f"--{name} takes {count} numbers, with spaces between them.")
        used = "teacher" if self.teacher else "neighbours" if self.num_neighbors else "two views"
        for name in sorted(" ".join(METHODS_OPTIONS.values()).split()):
            usual = [getattr(Options, name), *(r[name] for r in RECIPES.values() if name in r)]
            is_idle = name not in METHODS_OPTIONS[used] and getattr(self, name) not in usual
            if is_idle and not self.fallbacks():  # a stored run goes on as it began
                cure = f"Leave it out, or give it {str(usual[-1]).lower()}."
                raise UserError(f"--{name} does nothing when the method is {used}. {cure}")


METHODS_OPTIONS = {
    "two views": "head_hidden_size projection_size ema_decay ema_schedule predictor_rate_factor",
    "teacher": "teacher_image_size teacher_smoothing int8 predictor_rate_factor",
    "neighbours": "neighbor_temperature ema_decay ema_schedule",
}
DEMO = {"max_eval_samples": 600, "logging_steps": 50}

# `with_recipes` picks the rows that apply. The higher row wins.
RECIPES: dict[str, dict[str, Any]] = {
    # A teacher or neighbours need one mild view, under which a convnet can learn at the full rate.
    "one_view": {"optimizer": "adamw", "freeze_batch_norm": False, "predictor_rate_factor": 1.0,
        "crop_min_area": 0.6, "jitter_probability": 0.0, "grey_probability": 0.0,
        "blur_probability": (0.0, 0.0), "solarize_probability": (0.0, 0.0)},
    "one_view_with_batch_norm": {"backbone_rate_factor": 1.0},
    # A few steps at a ResNet's rate undo a pretrained ViT, such as DINOv2.
    "vit": {"backbone_rate_factor": 0.003},
    # The paper's recipe would undo what a backbone knows, and so would new statistics.
    "pretrained": {"optimizer": "adamw", "backbone_rate_factor": 0.03, "freeze_batch_norm": True,
        "head_hidden_size": 1024, "crop_min_area": 0.3, "num_train_epochs": 10.0,
        "per_device_train_batch_size": 32},
    # A minute on a CPU wants Adam, a quick target and a quick predictor.
    "demo": {"optimizer": "adamw", "learning_rate": 1e-3, "predictor_rate_factor": 10.0,
        "ema_decay": 0.7, "head_hidden_size": 1024, "crop_min_area": 0.5, "num_train_epochs": 10.0,
        "per_device_train_batch_size": 64},
    # BYOL as published, for random weights.
    "scratch": {"optimizer": "lars", "backbone_rate_factor": 1.0, "predictor_rate_factor": 1.0,
        "ema_decay": 0.99, "freeze_batch_norm": False, "head_hidden_size": 4096,
        "crop_min_area": 0.08, "jitter_probability": 0.8, "grey_probability": 0.2,
        "blur_probability": (1.0, 0.1), "solarize_probability": (0.0, 0.2),
        "num_train_epochs": 100.0, "per_device_train_batch_size": 128},
    "lars": {"learning_rate": 0.45},
    "sgd": {"learning_rate": 0.1},
    "adamw": {"learning_rate": 1e-3},
}  # fmt: skip

if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__, demo=DEMO, recipes=RECIPES)

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import normalize

from byolkit import Evaluator, byol_loss, update_ema
from byolkit.core import pt
from byolkit.core.data.examples import Examples, at_most
from byolkit.core.runs import Run, ema_schedule, learning_rate_schedule
from byolkit.jobs.image import augment
from byolkit.jobs.image.datasets import load_images
from byolkit.jobs.image.draws import Draws
from byolkit.jobs.image.export import export_image_model
from byolkit.jobs.image.features import Passes, contact_sheet, features_of
from byolkit.jobs.image.store import ImageBatch
from byolkit.losses import symmetric_byol_loss
from byolkit.metrics.embeddings import match_accuracy, warn_of_collapse
from byolkit.neighbors.bank import Bank, Entries
from byolkit.vision import tensors
from byolkit.vision.backbones import USUAL, feature_size, find_model, looks_trained
from byolkit.vision.embedding import ImageEncoder
from byolkit.vision.labelled import find_metadata


class Batch(NamedTuple):
    pictures: ImageBatch
    seeds: Any


def random_view(batch: Batch, view: int, options: Options) -> Tensor:
    """View 0 or 1 of every image, made on the device. Each image has its own draws."""
    draw = Draws(batch.seeds, view)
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
    sigma, threshold = draw.uniform(*options.blur_sigma), options.solarize_threshold
    x = draw.apply(options.blur_probability[view], augment.blur, x, sigma)
    return draw.apply(options.solarize_probability[view], augment.solarize, x, threshold)


def make_views(batch: Batch, options: Options, count: int = 2) -> list[Tensor]:
    views = [random_view(batch, view, options) for view in range(count)]
    return [tensors.normalize(view, options.image_mean, options.image_std) for view in views]


class Online(nn.Module):
    def __init__(self, backbone: nn.Module, projector: nn.Module, predictor: nn.Module) -> None:
        super().__init__()
        self.backbone, self.projector, self.predictor = backbone, projector, predictor

    def forward(self, views: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Features and predictions. BatchNorm sees each view by itself."""
        features = [self.backbone(view) for view in views]
        return features, [self.predictor(self.projector(view)) for view in features]


class Target(nn.Module):
    """The online backbone and projector, averaged over time. It takes no gradient."""

    def __init__(self, online: Online) -> None:
        super().__init__()
        self.backbone, self.projector = copy.deepcopy((online.backbone, online.projector))
        self.requires_grad_(False)

    def forward(self, views: list[Tensor]) -> list[Tensor]:
        return [self.projector(self.backbone(view)) for view in views]


def entries_of(rows: Tensor, features: Tensor) -> Entries:
    return Entries(rows, features, words=rows[:, None] * 0)


class Method:
    """What the loop asks of a method, beside `losses`: each image's, for each micro-batch."""

    has_target, largest_view, fingerprint = True, 0, ""
    bank: Any = None  # which a checkpoint holds

    def __init__(self, options: Options, accelerator: Accelerator) -> None:
        self.options, self.accelerator = options, accelerator

    def heads(self, size: int) -> tuple[nn.Module, nn.Module]:
        """The projector and the predictor, for features of this size."""
        return nn.Identity(), nn.Identity()

    def begin(self, target: Any, pictures: Examples, passes: Passes) -> None:
        """Before the first step of each launch."""

    def held_out(self, predictions: list[Tensor], target: Any, views: Any) -> dict[str, Tensor]:
        """Losses to report from an evaluation."""
        return {}


class TwoViews(Method):
    """BYOL: from each of two strong views, predict the target's projection of the other."""

    def heads(self, size: int) -> tuple[nn.Module, nn.Module]:
        sizes = self.options.head_hidden_size, self.options.projection_size
        return pt.mlp_head(size, *sizes, "batch"), pt.mlp_head(sizes[1], *sizes, "batch")

    def losses(self, online: nn.Module, target: Any, batches: Any, step: int) -> Iterator[Tensor]:
        for batch in pt.accumulate(batches, online):
            views = make_views(batch, self.options)
            _, predictions = online(views)
            with self.accelerator.autocast():
                projections = target(views)
            yield symmetric_byol_loss(predictions, projections, reduction="none")

    def held_out(self, predictions: list[Tensor], target: Any, views: Any) -> dict[str, Tensor]:
        with pt.evaluation_mode(target):
            return {"byol_loss": symmetric_byol_loss(predictions, target(views), reduction="none")}


class Teacher(Method):
    """From one mild view, predict a frozen model's centred vector of the image."""

    has_target = False

    def __init__(self, options: Options, accelerator: Accelerator) -> None:
        super().__init__(options, accelerator)
        look = {"image_size": options.teacher_image_size, "image_fit": options.image_fit}
        self.teacher = ImageEncoder(str(options.teacher), "--teacher", **look)
        self.largest_view = self.teacher.settings["image_size"]
        self.fingerprint = self.teacher.weights_fingerprint

    def heads(self, size: int) -> tuple[nn.Module, nn.Module]:
        return nn.Identity(), nn.Sequential(nn.Linear(size, self.teacher.size))

    def begin(self, target: Any, pictures: Examples, passes: Passes) -> None:
        int8, cache_dir = self.options.int8, self.options.cache_dir
        vectors = normalize(passes.teacher_vectors(self.teacher, pictures, int8, cache_dir))
        self.vectors = normalize(vectors - vectors.mean(0))
        if self.options.teacher_smoothing:
            bank = Bank(self.accelerator.device, smoothing=self.options.teacher_smoothing)
            bank.fill(entries_of(torch.arange(len(vectors)), vectors))
            self.vectors = bank.vectors
        del self.teacher  # to free its memory

    def losses(self, online: nn.Module, target: Any, batches: Any, step: int) -> Iterator[Tensor]:
        for batch in pt.accumulate(batches, online):
            _, [predictions] = online(make_views(batch, self.options, 1))
            yield byol_loss(predictions, self.vectors[batch.pictures.rows], reduction="none")


class Neighbors(Method):
    """One mild view must pick, out of a bank, the images that the target finds nearest."""

    def __init__(self, options: Options, accelerator: Accelerator) -> None:
        super().__init__(options, accelerator)
        self.bank, self.settings = Bank(accelerator.device), settings_of(options)

    def begin(self, target: Any, pictures: Examples, passes: Passes) -> None:
        if not passes.run.checkpoint:
            some = at_most(pictures, 16_384)
            seen = passes.targets("target", target.backbone, self.settings, some)
            self.bank.fill(entries_of(seen["rows"], seen["features"]))

    def losses(self, online: nn.Module, target: Any, batches: Any, step: int) -> Iterator[Tensor]:
        see = partial(features_of, target.backbone, settings=self.settings)
        with self.accelerator.autocast():
            wanted = [entries_of(batch.pictures.rows, see(batch.pictures)) for batch in batches]
        self.bank.refresh(wanted, step)  # once a step, so that accumulation changes nothing
        for batch, entries in zip(pt.accumulate(batches, online), wanted, strict=True):
            [features], _ = online(make_views(batch, self.options, 1))
            neighbors = self.bank.neighbors(entries, self.options.num_neighbors)
            logits = normalize(features) @ self.bank.vectors.T / self.options.neighbor_temperature
            yield -logits.float().log_softmax(1).gather(1, neighbors).mean(1)


def settings_of(options: Options) -> dict[str, Any]:
    """What a model stores: its architecture, and how an image is prepared for it."""
    return {name: getattr(options, name) for name in USUAL}


def with_recipes(options: Options, backbone: nn.Module, is_demo: bool) -> Options:
    has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in backbone.modules())
    guess = "vit" if "/" in options.arch and not has_batch_norm else "pretrained"
    is_trained = options.init_from or looks_trained(backbone)
    options = fill(options, recipe=guess if is_trained else "scratch")
    one_view = options.teacher or options.num_neighbors
    applies = {"one_view": one_view, "one_view_with_batch_norm": one_view and has_batch_norm}
    applies |= {"vit": options.recipe == "vit", "pretrained": options.recipe != "scratch"}
    for name, holds in (applies | {"demo": is_demo, "scratch": True}).items():
        options = fill(options, **RECIPES[name]) if holds else options
    return fill(options, **RECIPES[options.optimizer])


def build_optimizer(model: Online, options: Options) -> torch.optim.Optimizer:
    rates = {
        model.backbone: options.learning_rate * options.backbone_rate_factor,
        model.predictor: options.learning_rate * options.predictor_rate_factor,
    }
    if options.optimizer == "adamw":
        return pt.adamw(model, options, module_rates=rates)
    groups = pt.parameter_groups(model, options.learning_rate, options.weight_decay, rates)
    if options.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=options.momentum)
    return pt.LARS(groups, momentum=options.momentum, trust=options.lars_trust)


def train(options: Options, accelerator: Accelerator, run: Run) -> None:
    job = "train" if options.do_train else "score"
    start = find_model(run.checkpoint or options.init_from, "--init_from", job)
    is_demo = not (options.has_data or options.labels_file)
    is_new = options.do_train and not run.checkpoint
    small = {"arch": "small_cnn", "image_size": 32} if is_demo else {}
    own_scale = {"pixel_range": ()} if is_new else {}  # new images have their own
    options = fill(options, **USUAL | small | start.own | own_scale)
    backbone = start.load(settings_of(options))
    options = with_recipes(options, backbone, is_demo)
    if is_new or not options.do_train or "eval_map" in run.first_evaluation:
        metadata = find_metadata(options.eval_dir, options.train_dir)
        options = fill(options, labels_file=metadata)

    chosen = Teacher if options.teacher else Neighbors if options.num_neighbors else TwoViews
    method: Any = chosen(options, accelerator)
    heads = method.heads(feature_size(backbone, options.image_size))
    model = Online(backbone.train(not options.freeze_batch_norm), *heads).to(accelerator.device)
    model.to(memory_format=tensors.memory_format(accelerator.device))
    pt.sync_batch_norm(model, accelerator, options.per_device_train_batch_size)
    target: Any = Target(model) if method.has_target else None
    for network in filter(None, (model, target)) if options.torch_compile else ():
        network.backbone.compile()
    online, optimizer = accelerator.prepare(model, build_optimizer(model, options))

    load = partial(load_images, options, accelerator.device, method.largest_view)
    data = run.processes.main_first(load)
    options = replace(options, pixel_range=data.pixel_range)
    loader = pt.StepLoader(data.train, Batch, options, accelerator)
    batch_size, workers = options.per_device_eval_batch_size, options.dataloader_num_workers
    passes = Passes(accelerator, run, batch_size, workers)
    parts = {"bank": method.bank, "proof": data.before_after} if options.do_train else {}
    parts |= {"online": online, "target": target, "optimizer": optimizer}
    state = pt.TrainingState(accelerator, exported=backbone, **parts)
    state.load(run.checkpoint)
    settings = settings_of(options)
    untouched = start.untouched(settings) if is_new and options.baseline == "own" else settings
    card: Any = {"run": run, "start": options.init_from, "teacher": options.teacher}
    export = partial(export_image_model, backbone=backbone, settings=settings, **card)

    def predict(model: Online, batch: Batch) -> dict[str, Tensor]:
        features, predictions = model(views := make_views(batch, options))
        return {"views": torch.stack(features, 1), **method.held_out(predictions, target, views)}

    def view_accuracy(outputs: dict[str, Tensor]) -> dict[str, float]:
        return {"view_accuracy": match_accuracy(*outputs["views"].unbind(1))}

    def evaluate(step: int) -> None:
        scored, its, seen = backbone, settings, data
        if step == 0 and untouched != settings:  # "before" is what the user had without this run
            scored, its, seen = start.load(untouched), untouched, data.seen_with(untouched)
        held_out = passes.loader(data.evaluation, Batch)
        evaluator = Evaluator(held_out, compute_metrics=view_accuracy, accelerator=accelerator)
        metrics = passes.scores(scored, its, seen, step) | evaluator.evaluate(model, predict)
        if run.log_evaluation(
            step, metrics, may_be_best=not (data.before_after and data.before_after.is_worse)
        ):
            is_judge = bool(options.metric_for_best_model) or data.can_judge(metrics)
            run.save_best(partial(export, backbone=scored, settings=its), is_judge=is_judge)
        warn_of_collapse(metrics, run.first_evaluation)

    weights = sum(weight.numel() for weight in backbone.parameters())
    summary = {"model": f"{options.arch} ({weights / 1e6:.1f}M weights), recipe {options.recipe}"}
    if untouched != settings:
        summary["before"] = "the start as it is: {image_size} px, {image_fit}".format(**untouched)
    run.start(
        loader,
        summary=summary | data.summary,
        evaluation_data=data.fingerprint,
        checkpoint_bytes=state.size_in_bytes(),
        default_metric=data.metric,
        options=options,
        teacher=method.fingerprint,
    )
    scale = 1 if options.optimizer == "adamw" else loader.order.global_batch / 256
    peak = options.learning_rate * scale
    learning_rate = learning_rate_schedule(options, run.total_steps, peak=peak)
    ema_decay = ema_schedule(options.ema_decay, run.total_steps, options.ema_schedule)
    if options.do_train:
        method.begin(target, data.train, passes)
    else:
        passes.score_start(Path(start.source), settings, data, export)

    if run.should_evaluate(run.step):
        evaluate(run.step)
    for step, batches in run.steps(loader):
        if step == 1:
            shown = [random_view(batches[0], view, options)[:12] for view in (0, 1)]
            run.log_image(0, "views", contact_sheet(shown))
        state.snapshot()
        for losses in method.losses(online, target, batches, step):
            loss = losses.mean() / len(batches)
            accelerator.backward(loss)
            run.measure(loss=loss)

        grad_norm = pt.clip_gradients(accelerator, online, options.max_grad_norm)
        if run.all_finite(grad_norm=grad_norm):  # finite, on every process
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
    if data.before_after:
        run.conclude(data.before_after.conclusion())
    run.finish(export)


if __name__ == "__main__":
    with pt.launch(OPTIONS, __file__) as (accelerator, run):
        train(OPTIONS, accelerator, run)
