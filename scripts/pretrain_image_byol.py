"""Train an image backbone on your own images, without labels.

    accelerate launch scripts/pretrain_image_byol.py                      # a short demo
    accelerate launch scripts/pretrain_image_byol.py --config configs/image_adapt.yaml \\
        --train_dir photos/ --labels_file labelled.csv --output_dir runs/b

There are three methods, and each is one class below:

    TwoViews    BYOL as published (Grill et al. 2020). It is the default.
    Teacher     With --teacher: distillation of a better, frozen model's features.
    Neighbors   With --num_neighbors: nearest-neighbour self-distillation.

Labels are only used to score the model. Run the same command again to resume.
"""

import copy
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple, Protocol

from byolkit.core.options import (
    AdamOptions,
    TorchOptions,
    UserError,
    fill,
    option,
    parse_options,
    refuse_changed,
)
from byolkit.jobs.image import recipes
from byolkit.jobs.image.options import ImageDataOptions

probability = partial(option, at_least=0, at_most=1)


@dataclass(frozen=True)
class Options(ImageDataOptions, AdamOptions, TorchOptions):
    """The backbone, the method, the optimizer and the views."""

    # A default of None comes from the base model, or else from byolkit/jobs/image/recipes.py.
    init_from: str | None = option(
        None, "The base model: from timm or transformers, a run, a weights file, or DEFAULT."
    )
    arch: str = option(None, "A torchvision model, timm/NAME or small_cnn. Default: resnet18.")
    small_stem: bool = option(None, "Give a ResNet a 3x3 first layer, for images up to 64 px.")
    image_mean: tuple[float, ...] = option(
        None, "Each channel's mean, for normalising. Default: the model's own, or ImageNet's."
    )
    image_std: tuple[float, ...] = option(None, "Each channel's standard deviation.", above=0)
    recipe: Literal["scratch", "pretrained", "vit"] = option(
        None, "The set of tuned defaults. Default: the one that suits the backbone."
    )
    baseline: Literal["own", "same"] = option(
        "own", "Score the base model at its own image size, or at the same size as this run."
    )
    freeze_batch_norm: bool = option(None, "Keep the backbone's statistics, and use no dropout.")

    head_hidden_size: int = option(None, "The width of the projector and predictor.", at_least=1)
    projection_size: int = option(256, "The size of the vectors that BYOL compares.", at_least=1)
    ema_decay: float = probability(
        None, "The decay of the target network's average: 0.9 suits minutes, and 0.996 days."
    )
    ema_schedule: Literal["cosine", "constant"] = option(
        "cosine", "With cosine, that decay rises to 1 over the run."
    )
    teacher: str | None = option(None, "A better model to distil, such as facebook/dinov2-small.")
    teacher_image_size: int | None = option(
        None, "The teacher's image size. Smaller is quicker. Default: its own.", at_least=8
    )
    teacher_smoothing: int = option(
        0, "Rounds of diffusion of the teacher's vectors on their kNN graph. Try 20.", at_least=0
    )
    int8: bool = option(False, "On a CPU, run the teacher in 8 bits.")
    num_neighbors: int = option(
        0, "Learn to find this many nearest neighbours, in place of BYOL. Try 10.", at_least=0
    )
    neighbor_temperature: float = option(
        0.1, "The temperature of that loss. A lower one keeps finer differences.", above=0
    )

    optimizer: Literal["lars", "sgd", "adamw"] = option(
        None, "With lars and sgd, the learning rate is multiplied by the global batch / 256."
    )
    backbone_rate_factor: float = option(None, "Scales the backbone's learning rate.", above=0)
    predictor_rate_factor: float = option(
        None, "Scales the predictor's learning rate. 10 speeds up short runs.", above=0
    )
    momentum: float = option(0.9, "The momentum of lars and sgd.", at_least=0, below=1)
    lars_trust: float = option(1e-3, "The trust coefficient of lars.", above=0)

    crop_min_area: float = option(None, "The smallest crop's area fraction.", above=0, at_most=1)
    crop_max_ratio: float = option(4 / 3, "A crop's largest aspect ratio.", at_least=1)
    flip_probability: float = probability(0.5, "How often a view is flipped left to right.")
    vertical_flip_probability: float = probability(0.0, "0.5 suits images that have no up.")
    quarter_turn_probability: float = probability(
        0.0, "How often a view turns by 1 to 3 right angles. 0.75 makes all four equally likely."
    )
    jitter_probability: float = probability(None, "How often the next four changes are made.")
    brightness: float = option(0.4, "Scale the brightness by 1 - this to 1 + this.", at_least=0)
    contrast: float = option(0.4, "Scale the contrast by 1 - this to 1 + this.", at_least=0)
    saturation: float = option(0.2, "Scale the saturation by 1 - this to 1 + this.", at_least=0)
    hue: float = option(0.1, "Shift the hue by up to this much of a turn.", at_least=0, at_most=0.5)
    grey_probability: float = probability(
        None, "How often a view turns grey. Lower it and --hue if colour tells classes apart."
    )
    blur_probability: tuple[float, ...] = probability(None, "How often views 1 and 2 are blurred.")
    blur_sigma: tuple[float, ...] = option((0.1, 2.0), "The blur's range, in pixels.", above=0)
    solarize_probability: tuple[float, ...] = probability(
        None, "How often views 1 and 2 are solarized."
    )
    solarize_threshold: float = probability(0.5, "Solarizing inverts values above this.")

    # Other defaults for options that all training scripts have.
    num_train_epochs: float = option(None)
    per_device_train_batch_size: int = option(None)
    per_device_eval_batch_size: int = 128
    learning_rate: float = option(None)
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "cosine"
    warmup_ratio: float = 0.1
    weight_decay: float = 1e-6
    max_grad_norm: float = 0.0

    usual_options = (
        *("train_dir", "labels_file", "output_dir", "init_from", "image_size", "image_fit"),
        *("teacher", "teacher_image_size", "num_neighbors", "num_train_epochs", "max_steps"),
        *("per_device_train_batch_size", "learning_rate", "eval_dir", "do_train"),
    )

    def check(self) -> None:
        super().check()
        if self.teacher and self.num_neighbors:
            raise UserError("--teacher and --num_neighbors are two methods. Choose one.")
        lengths = dict.fromkeys(("blur_probability", "blur_sigma", "solarize_probability"), 2)
        for name, length in (lengths | {"image_mean": 3, "image_std": 3}).items():
            if (given := getattr(self, name)) is not None and len(given) != length:
                raise UserError(f"--{name} takes {length} numbers, with spaces between them.")

    def check_all_are_used(self, defaults: recipes.Recipe) -> None:
        """Refuse a changed option that would do nothing. Call it once the recipe is filled in."""

        def refuse(when: str, *names: str) -> None:
            cure = f"does nothing {when}. Leave it out, or give it {{default}}."
            refuse_changed(self, names, cure, defaults)

        if self.teacher:
            refuse("with --teacher", "head_hidden_size", "projection_size")
            refuse("with --teacher", "ema_decay", "ema_schedule")
        else:
            refuse("without --teacher", "teacher_image_size", "teacher_smoothing", "int8")
        if self.num_neighbors:
            refuse("with --num_neighbors", "head_hidden_size", "projection_size")
            refuse("with --num_neighbors", "predictor_rate_factor")
        else:
            refuse("without --num_neighbors", "neighbor_temperature")
        if self.optimizer == "adamw":
            refuse("with --optimizer adamw", "momentum")
        else:
            refuse(f"with --optimizer {self.optimizer}", "adam_beta1", "adam_beta2", "adam_epsilon")
        if self.optimizer != "lars":
            refuse(f"with --optimizer {self.optimizer}", "lars_trust")
        if not self.jitter_probability:
            strengths = "brightness", "contrast", "saturation", "hue"
            refuse("while --jitter_probability is 0", *(s for s in strengths if getattr(self, s)))
        if not any(self.blur_probability):
            refuse("while --blur_probability is 0 0", "blur_sigma")
        if not any(self.solarize_probability):
            refuse("while --solarize_probability is 0 0", "solarize_threshold")


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(
        Options, description=__doc__, demo=recipes.DEMO_LOGGING, recipes=recipes.RECIPES
    )

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import normalize

from byolkit import Evaluator, byol_loss, update_ema
from byolkit.core import pt
from byolkit.core.data.examples import at_most
from byolkit.core.data.randomness import Seeds
from byolkit.core.runs import Run, ema_schedule, learning_rate_schedule
from byolkit.jobs.image import augment
from byolkit.jobs.image.datasets import load_images
from byolkit.jobs.image.draws import Draws
from byolkit.jobs.image.export import ImageModel
from byolkit.jobs.image.features import FeatureExtractor, features_of
from byolkit.jobs.image.scoring import Scorer, contact_sheet
from byolkit.jobs.image.store import ImageBatch, Images
from byolkit.losses import symmetric_byol_loss
from byolkit.metrics.embeddings import match_accuracy
from byolkit.neighbors.bank import Bank, Entries
from byolkit.vision import backbones, tensors
from byolkit.vision.embedding import ImageEncoder
from byolkit.vision.labelled import find_metadata
from byolkit.vision.settings import ImageSettings

# The views. The loader only gathers pixels, and views are made from those on the device.


class Batch(NamedTuple):
    images: ImageBatch
    seeds: Seeds  # one for each image


def random_view(batch: Batch, view: int, options: Options) -> Tensor:
    """Return view 0 or 1 of every image, as (batch, 3, size, size) from 0 to 1."""
    draw = Draws(batch.seeds, view)  # each image has its own
    boxes = draw.boxes(batch.images.sizes, options.crop_min_area, options.crop_max_ratio)
    x = augment.resized_crop(batch.images.pixels, boxes, options.image_size)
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
    sigma = draw.uniform(*options.blur_sigma)
    x = draw.apply(options.blur_probability[view], augment.blur, x, sigma)
    threshold = options.solarize_threshold
    return draw.apply(options.solarize_probability[view], augment.solarize, x, threshold)


def make_views(batch: Batch, options: Options, count: int) -> list[Tensor]:
    views = [random_view(batch, view, options) for view in range(count)]
    return [tensors.normalize(view, options.image_mean, options.image_std) for view in views]


# The two networks.


class Online(nn.Module):
    """The network that is trained. Only its backbone is scored and exported."""

    def __init__(self, backbone: nn.Module, projector: nn.Module, predictor: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.projector = projector
        self.predictor = predictor

    def forward(self, views: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return each view's features and predictions. BatchNorm sees each view by itself."""
        features = [self.backbone(view) for view in views]
        return features, [self.predictor(self.projector(view)) for view in features]


class Target(nn.Module):
    """A moving average of the online backbone and projector. It takes no gradient."""

    def __init__(self, online: Online, options: Options) -> None:
        super().__init__()
        self.backbone = copy.deepcopy(online.backbone)
        self.projector = copy.deepcopy(online.projector)
        self.requires_grad_(False)
        if options.torch_compile:
            self.backbone.compile()

    def forward(self, views: list[Tensor]) -> list[Tensor]:
        return [self.projector(self.backbone(view)) for view in views]


def set_up(online: Online, options: Options, accelerator: Accelerator) -> Online:
    """Move the network to the device, and give it BatchNorm over all processes."""
    online.backbone.train(not options.freeze_batch_norm)
    layout = tensors.memory_format(accelerator.device)
    online.to(accelerator.device, memory_format=layout)  # type: ignore[call-overload]
    pt.sync_batch_norm(online, accelerator, options.per_device_train_batch_size)
    if options.torch_compile:
        online.backbone.compile()
    return online


# The methods. To add one, write a class with these members, and name it in choose_method.


class Method(Protocol):
    """What the loop asks of a training method. It adds its own heads to the backbone."""

    name: str
    num_views: int
    online: Online
    state: Mapping[str, pt.Stateful]  # whatever else a checkpoint must hold
    fingerprints: Mapping[str, str]  # of other inputs, which a resume must have the same
    min_stored_size: int  # if something looks at the images at more than --image_size

    def before_first_step(self, images: Images, extractor: FeatureExtractor, resumed: bool) -> None:
        """It is called once in each launch, also in one that resumes."""

    def before_step(self, batches: Sequence[Batch], step: int) -> None:
        """Do what needs all of a step's micro-batches at once."""

    def targets(self, batch: Batch, views: list[Tensor]) -> Tensor:
        """Return what one micro-batch's predictions are compared with."""

    def loss(self, predictions: list[Tensor], targets: Tensor) -> Tensor:
        """Return each image's loss, as (batch,). `predictions` has one tensor for each view."""

    def after_step(self, ema_decay: float) -> None:
        """Follow the optimizer's update."""

    def eval_losses(self, predictions: list[Tensor], views: list[Tensor]) -> dict[str, Tensor]:
        """Return any losses to report for two views of held-out images, each as (batch,)."""


class TwoViews:
    """BYOL: from each of two strong views, predict the target network's projection of the other."""

    name = "BYOL on two views"
    num_views = 2
    min_stored_size = 0

    def __init__(self, backbone: nn.Module, options: Options, accelerator: Accelerator) -> None:
        features = backbones.feature_size(backbone, options.image_size)
        sizes = options.head_hidden_size, options.projection_size
        projector = pt.mlp_head(features, *sizes, "batch")
        predictor = pt.mlp_head(options.projection_size, *sizes, "batch")
        self.online = set_up(Online(backbone, projector, predictor), options, accelerator)
        self.target = Target(self.online, options)
        self.state: Mapping[str, pt.Stateful] = {"target": self.target}
        self.fingerprints: Mapping[str, str] = {}
        self.accelerator = accelerator

    def before_first_step(self, images: Images, extractor: FeatureExtractor, resumed: bool) -> None:
        pass

    def before_step(self, batches: Sequence[Batch], step: int) -> None:
        pass

    def targets(self, batch: Batch, views: list[Tensor]) -> Tensor:
        with self.accelerator.autocast():
            return torch.stack(self.target(views))  # (2, batch, projection_size)

    def loss(self, predictions: list[Tensor], targets: Tensor) -> Tensor:
        return symmetric_byol_loss(predictions, targets.unbind(), reduction="none")

    def after_step(self, ema_decay: float) -> None:
        update_ema(self.target, self.online, decay=ema_decay)

    def eval_losses(self, predictions: list[Tensor], views: list[Tensor]) -> dict[str, Tensor]:
        with pt.evaluation_mode(self.target):
            return {"byol_loss": self.loss(predictions, torch.stack(self.target(views)))}


class Teacher:
    """From one mild view, predict a frozen model's centred vector of the whole image."""

    name = "distillation from a teacher"
    num_views = 1

    def __init__(self, backbone: nn.Module, options: Options, accelerator: Accelerator) -> None:
        self.teacher = ImageEncoder(
            str(options.teacher),
            "--teacher",
            image_size=options.teacher_image_size,
            image_fit=options.image_fit,
        )
        features = backbones.feature_size(backbone, options.image_size)
        predictor = nn.Sequential(nn.Linear(features, self.teacher.size))
        self.online = set_up(Online(backbone, nn.Identity(), predictor), options, accelerator)
        self.state: Mapping[str, pt.Stateful] = {}
        self.fingerprints: Mapping[str, str] = {"teacher's": self.teacher.weights_fingerprint}
        self.min_stored_size = self.teacher.settings.image_size
        self.options = options

    def before_first_step(self, images: Images, extractor: FeatureExtractor, resumed: bool) -> None:
        """Run the teacher once over all images. After that only its vectors are needed."""
        options = self.options
        vectors = normalize(
            extractor.teacher_vectors(self.teacher, images, options.int8, options.cache_dir)
        )
        del self.teacher  # to free its memory
        self.vectors = normalize(vectors - vectors.mean(0))  # (images, the teacher's features)
        if options.teacher_smoothing:
            bank = Bank(vectors.device, smoothing=options.teacher_smoothing)
            bank.fill(bank_entries(torch.arange(len(vectors)), vectors))
            self.vectors = bank.vectors

    def before_step(self, batches: Sequence[Batch], step: int) -> None:
        pass

    def targets(self, batch: Batch, views: list[Tensor]) -> Tensor:
        return self.vectors[batch.images.rows]

    def loss(self, predictions: list[Tensor], targets: Tensor) -> Tensor:
        return byol_loss(predictions[0], targets, reduction="none")

    def after_step(self, ema_decay: float) -> None:
        pass

    def eval_losses(self, predictions: list[Tensor], views: list[Tensor]) -> dict[str, Tensor]:
        return {}


class Neighbors:
    """From one mild view, pick out of a memory bank the images that the target finds nearest."""

    name = "nearest-neighbour self-distillation"
    num_views = 1
    min_stored_size = 0

    def __init__(self, backbone: nn.Module, options: Options, accelerator: Accelerator) -> None:
        self.online = set_up(Online(backbone, nn.Identity(), nn.Identity()), options, accelerator)
        self.target = Target(self.online, options)
        self.bank = Bank(accelerator.device)
        self.state: Mapping[str, pt.Stateful] = {"target": self.target, "bank": self.bank}
        self.fingerprints: Mapping[str, str] = {}
        self.queries: deque[Entries] = deque()  # of this step's remaining micro-batches
        self.settings = ImageSettings.from_options(options)
        self.options = options
        self.accelerator = accelerator

    def before_first_step(self, images: Images, extractor: FeatureExtractor, resumed: bool) -> None:
        if not resumed:
            sample = at_most(images, recipes.MAX_BANK_SIZE)
            features = extractor.targets("target", self.target.backbone, self.settings, sample)
            self.bank.fill(bank_entries(features.rows, features.vectors))

    def before_step(self, batches: Sequence[Batch], step: int) -> None:
        """Refresh the bank once a step, so that gradient accumulation changes nothing."""
        for batch in batches:
            with self.accelerator.autocast():
                features = features_of(self.target.backbone, self.settings, batch.images)
            self.queries.append(bank_entries(batch.images.rows, features))
        self.bank.refresh(self.queries, step)

    def targets(self, batch: Batch, views: list[Tensor]) -> Tensor:
        """Return rows of the bank, as (batch, num_neighbors)."""
        return self.bank.neighbors(self.queries.popleft(), self.options.num_neighbors)

    def loss(self, predictions: list[Tensor], targets: Tensor) -> Tensor:
        """InfoNCE over the whole bank, averaged over each image's neighbours."""
        logits = normalize(predictions[0]) @ self.bank.vectors.T / self.options.neighbor_temperature
        return -logits.float().log_softmax(1).gather(1, targets).mean(1)

    def after_step(self, ema_decay: float) -> None:
        update_ema(self.target, self.online, decay=ema_decay)

    def eval_losses(self, predictions: list[Tensor], views: list[Tensor]) -> dict[str, Tensor]:
        return {}


def bank_entries(rows: Tensor, features: Tensor) -> Entries:
    """The bank also serves texts, and images have no words."""
    return Entries(rows, features, words=torch.zeros_like(rows)[:, None])


def choose_method(backbone: nn.Module, options: Options, accelerator: Accelerator) -> Method:
    if options.teacher:
        return Teacher(backbone, options, accelerator)
    if options.num_neighbors:
        return Neighbors(backbone, options, accelerator)
    return TwoViews(backbone, options, accelerator)


# Set-up and the loop.


def find_source(options: Options, run: Run) -> backbones.ModelSource:
    """Choose what the backbone is built from: a checkpoint if there is one, or the base model."""
    job = "train" if options.do_train else "score"
    source = backbones.find_model(run.checkpoint or options.init_from, "--init_from", job)
    if run.checkpoint and "arch" not in source.stated:
        # An edit has wrapped or replaced the backbone. It is built as at first, and then restored.
        return backbones.find_model(options.init_from, "--init_from", job)
    return source


def with_model_settings(options: Options, source: backbones.ModelSource, is_new: bool) -> Options:
    """Fill the architecture, the image size and their like: first from the model's own files."""
    if is_new:  # the scale of new images is found from them, and not from the base model
        options = fill(options, pixel_range=())
    options = fill(options, **source.stated)
    if options.is_demo:
        options = fill(options, **recipes.DEMO_MODEL)
    return fill(options, **ImageSettings().as_dict())


def with_recipe(options: Options, backbone: nn.Module) -> Options:
    """Fill the options that are still open with the defaults for this backbone and method."""
    has_batch_norm = backbones.has_batch_norm(backbone)
    is_trained = bool(options.init_from) or backbones.looks_trained(backbone)
    options = fill(options, recipe=recipes.choose_recipe(options.arch, is_trained, has_batch_norm))
    defaults = recipes.defaults(
        options.recipe,
        has_one_view=bool(options.teacher or options.num_neighbors),
        has_batch_norm=has_batch_norm,
        is_demo=options.is_demo,
    )
    options = fill(options, **defaults)
    options = fill(options, learning_rate=recipes.LEARNING_RATES[options.optimizer])
    if not options.fallbacks():  # a stored run goes on as it began
        options.check_all_are_used(defaults)
    return options


def build_optimizer(online: Online, options: Options) -> torch.optim.Optimizer:
    rates = {
        online.backbone: options.learning_rate * options.backbone_rate_factor,
        online.predictor: options.learning_rate * options.predictor_rate_factor,
    }
    if options.optimizer == "adamw":
        return pt.adamw(online, options, module_rates=rates)
    groups = pt.parameter_groups(online, options.learning_rate, options.weight_decay, rates)
    if options.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=options.momentum)
    return pt.LARS(groups, momentum=options.momentum, trust=options.lars_trust)


def view_accuracy(outputs: Mapping[str, Tensor]) -> dict[str, float]:
    """How often the features of an image's first view are nearest to those of its second."""
    return {"view_accuracy": match_accuracy(*outputs["features"].unbind(1))}


def train(options: Options, accelerator: Accelerator, run: Run) -> None:
    """Load the backbone and the images, train, and export the backbone to the run's folder."""
    is_new_run = options.do_train and not run.checkpoint
    source = find_source(options, run)
    options = with_model_settings(options, source, is_new_run)
    backbone = source.load(ImageSettings.from_options(options))
    options = with_recipe(options, backbone)

    method = choose_method(backbone, options, accelerator)
    online, optimizer = accelerator.prepare(method.online, build_optimizer(method.online, options))

    # A run that began without labels has no score from before training, and so never gains any.
    if is_new_run or not options.do_train or "eval_map" in run.first_evaluation:
        options = fill(options, labels_file=find_metadata(options.eval_dir, options.train_dir))
    data = run.processes.main_first(
        partial(load_images, options, accelerator.device, method.min_stored_size)
    )
    options = replace(options, pixel_range=data.pixel_range)
    loader = pt.StepLoader(data.train, Batch, options, accelerator)

    state = pt.TrainingState(
        accelerator,
        exported=backbone,
        online=online,
        optimizer=optimizer,
        proof=data.before_after if options.do_train else None,  # the scores before training
        **method.state,
    )
    state.load(run.checkpoint)

    settings = ImageSettings.from_options(options)
    model = ImageModel(backbone, settings, run, options.init_from, options.teacher)
    extractor = FeatureExtractor(accelerator, run.processes, options)
    scorer = Scorer(model, data, extractor, run)
    # The baseline is what the user had without this run: the base model, as embed.py would use it.
    baseline_settings = settings
    if is_new_run and options.baseline == "own":
        baseline_settings = source.baseline_settings(settings)

    def predict(online: Online, batch: Batch) -> dict[str, Tensor]:
        views = make_views(batch, options, 2)
        features, predictions = online(views)
        return {"features": torch.stack(features, 1), **method.eval_losses(predictions, views)}

    def evaluate(step: int) -> None:
        scored = model
        if step == 0 and baseline_settings != settings:
            scored = model.loaded_from(source, baseline_settings)
        held_out = extractor.loader(data.evaluation, Batch)
        evaluator = Evaluator(held_out, compute_metrics=view_accuracy, accelerator=accelerator)
        metrics = scorer.score(scored, step, evaluator.evaluate(method.online, predict))
        if run.log_evaluation(step, metrics, may_be_best=scorer.may_be_best):
            is_judge = bool(options.metric_for_best_model) or data.can_judge(metrics)
            run.save_best(scored.export, is_judge=is_judge)

    summary = {"model": model.describe(), "method": f"{method.name}, recipe {options.recipe}"}
    if baseline_settings != settings:
        summary["baseline"] = f"the base model at {baseline_settings.describe()}"
    run.start(
        loader,
        summary=summary | data.summary,
        evaluation_data=data.fingerprint,
        checkpoint_bytes=state.size_in_bytes(),
        default_metric=data.default_metric,
        options=options,
        fingerprints=method.fingerprints,
    )
    peak = recipes.peak_rate(options.learning_rate, options.optimizer, loader.order.global_batch)
    learning_rate = learning_rate_schedule(options, run.total_steps, peak=peak)
    ema_decay = ema_schedule(options.ema_decay, run.total_steps, options.ema_schedule)
    if options.do_train:
        method.before_first_step(data.train, extractor, resumed=not is_new_run)
    else:
        scorer.score_base_model_of(source)

    if run.should_evaluate(run.step):
        evaluate(run.step)
    for step, batches in run.steps(loader):
        state.snapshot()
        if step == 1:
            rows = [random_view(batches[0], view, options) for view in (0, 1)]
            run.log_image(0, "views", contact_sheet(rows))

        method.before_step(batches, step)
        for batch in pt.accumulate(batches, online):
            views = make_views(batch, options, method.num_views)
            _, predictions = online(views)
            loss = method.loss(predictions, method.targets(batch, views)).mean() / len(batches)
            accelerator.backward(loss)
            run.measure(loss=loss)

        grad_norm = pt.clip_gradients(accelerator, online, options.max_grad_norm)
        if run.all_finite(grad_norm=grad_norm):  # on every process
            pt.set_learning_rate(optimizer, learning_rate(step), options.learning_rate)
            optimizer.step()
            method.after_step(ema_decay(step))
        else:
            state.roll_back()
        optimizer.zero_grad()

        run.log(step, learning_rate=learning_rate(step), ema_decay=ema_decay(step))
        if run.should_save(step):
            run.save_checkpoint(step, model.export, state.save)
        if run.should_evaluate(step):
            evaluate(step)

    run.conclude(scorer.conclusion())
    run.finish(model.export, scorer.check_export)


if __name__ == "__main__":
    with pt.launch(OPTIONS, __file__) as (accelerator, run):
        train(OPTIONS, accelerator, run)
