"""The image script's tuned defaults. An option that the user gives always wins over them.

This module imports no framework, because `--help` shows its values.
"""

from collections.abc import Mapping

Recipe = Mapping[str, object]  # values of options, by name

# BYOL as published (Grill et al. 2020), for random weights. It also fills what others leave open.
SCRATCH: Recipe = {
    "optimizer": "lars",
    "backbone_rate_factor": 1.0,
    "predictor_rate_factor": 1.0,
    "ema_decay": 0.99,  # the paper's for runs of up to 300 epochs
    "freeze_batch_norm": False,
    "head_hidden_size": 4096,
    "crop_min_area": 0.08,
    "jitter_probability": 0.8,
    "grey_probability": 0.2,
    "blur_probability": (1.0, 0.1),
    "solarize_probability": (0.0, 0.2),
    "num_train_epochs": 100.0,
    "per_device_train_batch_size": 128,
}

# The paper's recipe would undo what a trained backbone knows.
PRETRAINED: Recipe = {
    "optimizer": "adamw",
    "backbone_rate_factor": 0.03,  # the new heads must learn, and the backbone only adapt
    "freeze_batch_norm": True,  # the statistics of strong views do not suit plain images
    "head_hidden_size": 1024,  # a few thousand images cannot train a larger head
    "crop_min_area": 0.3,
    "num_train_epochs": 10.0,
    "per_device_train_batch_size": 32,
}

# A few steps at a ResNet's rate undo a pretrained ViT, such as DINOv2.
VIT: Recipe = {"backbone_rate_factor": 0.003}

# A teacher's or the neighbours' targets describe the whole image, so the one view must be mild.
ONE_VIEW: Recipe = {
    "optimizer": "adamw",
    "freeze_batch_norm": False,  # mild views have the statistics of plain images
    "predictor_rate_factor": 1.0,
    "crop_min_area": 0.6,
    "jitter_probability": 0.0,
    "grey_probability": 0.0,
    "blur_probability": (0.0, 0.0),
    "solarize_probability": (0.0, 0.0),
}

# Under mild views, a convnet with BatchNorm can learn at the full rate. A transformer cannot.
ONE_VIEW_WITH_BATCH_NORM: Recipe = {"backbone_rate_factor": 1.0}

# To learn anything in a minute on a CPU, a run needs Adam, a quick target and a quick predictor.
DEMO: Recipe = {
    "optimizer": "adamw",
    "learning_rate": 1e-3,
    "predictor_rate_factor": 10.0,
    "ema_decay": 0.7,
    "head_hidden_size": 1024,
    "crop_min_area": 0.5,
    "num_train_epochs": 10.0,
    "per_device_train_batch_size": 64,
}
DEMO_MODEL: Recipe = {"arch": "small_cnn", "image_size": 32}  # the generated shapes have 32 px
DEMO_LOGGING: Recipe = {"max_eval_samples": 600, "logging_steps": 50}

# Those of lars and sgd are for a global batch of `REFERENCE_BATCH`.
LEARNING_RATES = {"lars": 0.45, "sgd": 0.1, "adamw": 1e-3}
REFERENCE_BATCH = 256

# Every step compares its images with the whole bank, which is cheap up to about this size.
MAX_BANK_SIZE = 16_384

# For --help, in the order in which they win.
RECIPES: Mapping[str, Recipe] = {
    "one view": ONE_VIEW,
    "one view with BatchNorm": ONE_VIEW_WITH_BATCH_NORM,
    "vit": VIT,
    "pretrained": PRETRAINED,
    "demo": DEMO,
    "scratch": SCRATCH,
    **{optimizer: {"learning_rate": rate} for optimizer, rate in LEARNING_RATES.items()},
}


def choose_recipe(arch: str, is_trained: bool, has_batch_norm: bool) -> str:
    """Return the default of `--recipe`."""
    if not is_trained:
        return "scratch"
    is_from_library = arch.startswith(("timm/", "transformers/"))
    return "vit" if is_from_library and not has_batch_norm else "pretrained"


def defaults(recipe: str, *, has_one_view: bool, has_batch_norm: bool, is_demo: bool) -> Recipe:
    """Merge the recipes that apply. A later one wins."""
    values = dict(SCRATCH)
    if is_demo:
        values |= DEMO
    if recipe != "scratch":
        values |= PRETRAINED
    if recipe == "vit":
        values |= VIT
    if has_one_view:
        values |= ONE_VIEW
    if has_one_view and has_batch_norm:
        values |= ONE_VIEW_WITH_BATCH_NORM
    return values


def peak_rate(learning_rate: float, optimizer: str, global_batch: int) -> float:
    """Apply the linear scaling rule (Goyal et al. 2017), which does not hold for Adam."""
    if optimizer == "adamw":
        return learning_rate
    return learning_rate * (global_batch / REFERENCE_BATCH)
