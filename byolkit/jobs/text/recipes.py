"""The tuned defaults of pretrain_roberta_byol.py, and those that follow from the model and data.

A flag, a config or a stored run always wins over a default. docs/text.md explains the method.
"""

import math
from typing import TYPE_CHECKING, TypeVar

from byolkit.core.console import warn
from byolkit.core.options import UserError, fill
from byolkit.formats.models import base_model_name
from byolkit.jobs.text.options import Recipe, RecipeOptions
from byolkit.tokens.default_models import E5_ENCODER, SENTENCE_ENCODER

if TYPE_CHECKING:  # --help imports this module, and must not wait for torch
    from byolkit.text.corpus import CorpusStats
    from byolkit.text.encoder import TextEncoder

Options = TypeVar("Options", bound=RecipeOptions)
Defaults = dict[str, float | bool]

# A run without data.
DEMO = {
    "default_model": SENTENCE_ENCODER,
    "default_teacher": E5_ENCODER,
    "per_device_train_batch_size": 64,
    "max_eval_samples": 400,
    "save_total_limit": 1,
}

# Published BYOL with two views, and also masked LM alone.
_TWO_VIEWS: Defaults = {
    "learning_rate": 3e-5,
    "num_train_epochs": 3,
    "ema_decay": 0.99,
    "num_neighbors": 0,
}
# A sentence encoder's neighbours are good, so it stays frozen as the target. Diffusion then brings
# out the corpus's clusters, whatever their size.
_SENTENCES: Defaults = {
    "learning_rate": 4e-4,
    "dropout": 0.0,
    "freeze_tokens": True,
    "ema_decay": 1.0,
    "target_share": 0.2,
    "neighbor_temperature": 0.1,
    "pull_weight": 2.0,
    "crop_length": 64,
    "online_crop_share": 1.0,
    "bank_centering": True,
    "bank_whitening": 0.0,
    "bank_word_weight": 0.3,
    "bank_smoothing": 20,
}
# Longer texts show their topic plainly, so small steps on a short crop learn it.
_DOCUMENTS: Defaults = _SENTENCES | {
    "learning_rate": 1e-4,
    "target_share": 0.6,
    "pull_weight": 10.0,
    "crop_length": 128,
    "online_crop_share": 0.25,
}
# An adapted encoder's clusters are tight already, and drawing them tighter would merge them.
_ADAPTED: Defaults = _SENTENCES | {
    "target_share": 0.6,
    "neighbor_temperature": 0.07,
    "pull_weight": 0.0,
    "bank_smoothing": 2,
}
_MOVING_TARGET: Defaults = _SENTENCES | {
    "num_train_epochs": 3,
    "freeze_tokens": False,
    "target_share": 0.0,
    "pull_weight": 0.0,
    "bank_smoothing": 0,
}
# For search, texts must stay apart: a crop as short as a query finds a longer crop of its text.
_PASSAGES: Defaults = _MOVING_TARGET | {
    "learning_rate": 4e-5,
    "ema_decay": 0.995,
    "num_neighbors": 1,
    "neighbor_temperature": 0.05,
    "crop_length": 96,
    "online_crop_share": 0.25,
    "bank_centering": False,
    "bank_whitening": 0.2,
    "bank_word_weight": 0.0,
}
# A masked LM's neighbours are poor at first, so the target follows quickly, and TF-IDF helps.
_MASKED_LM: Defaults = _MOVING_TARGET | {
    "learning_rate": 3e-4,
    "ema_decay": 0.9,
    "bank_whitening": 0.5,
    "bank_word_weight": 0.5,
}
RECIPES: dict[str, Defaults] = {
    "two_views": _TWO_VIEWS,
    "sentences": _SENTENCES,
    "documents": _DOCUMENTS,
    "adapted": _ADAPTED,
    "passages": _PASSAGES,
    "masked_lm": _MASKED_LM,
}
# A teacher makes the bank better and further from the base model, so there is more to learn.
_WITH_TEACHERS: dict[str, Defaults] = {
    "sentences": {"learning_rate": 6e-4, "target_share": 0.3},
    "documents": {"online_crop_share": 0.5, "target_share": 0.45},
}
_EPOCHS_WITH_TEACHERS = {"sentences": 1.5}  # at least; many fine classes gain from the extra half

_LONGEST_SENTENCES = 32  # mean tokens; a corpus of longer texts holds documents
_FULL_RATE_SIZE = 8 * 384  # layers x width of the largest model that bears a recipe's rate
_MLM_RECOVERY_EXAMPLES = 2000  # neighbours first raise the masked-LM loss, for about this long
_MIN_BANK, _MAX_BANK = 256, 16_384  # a step compares each text with every row
_ENOUGH_STEPS = 100
_ENOUGH_EXAMPLES = 32_000
_MAX_EPOCHS = 5
_MAX_NEIGHBORHOOD_CORPUS = 10_000  # beyond this, more neighbours only cost time
_RARE_EVALUATIONS = 10_000  # steps


def with_recipe(
    options: Options, base_model: "TextEncoder", corpus: "CorpusStats", num_processes: int
) -> Options:
    """The options of a new run, with a value for each that the user left open."""
    batch = (
        options.per_device_train_batch_size * options.gradient_accumulation_steps * num_processes
    )
    examples_seen = options.max_steps * batch if options.max_steps else math.inf
    options = fill(options, max_eval_samples=_held_out_limit(options, corpus, examples_seen))
    if not options.uses_neighbors:
        return fill(options, recipe="two_views", byol_weight=1.0, **_TWO_VIEWS)

    name = options.recipe or _recipe_for(base_model, corpus)
    recipe = RECIPES[name] | _target_settings(options)
    min_epochs = 1.0
    if options.teachers:
        recipe |= _WITH_TEACHERS.get(name, {})
        min_epochs = _EPOCHS_WITH_TEACHERS.get(name, min_epochs)
    readiness = _mlm_readiness(options, examples_seen)
    derived = {
        "recipe": name,
        "learning_rate": _learning_rate(recipe["learning_rate"], base_model, readiness),
        "byol_weight": readiness**2,
        "bank_size": _bank_size(examples_seen),
    }
    options = fill(options, **recipe | derived)
    if options.teachers and options.has_moving_bank:
        raise UserError(
            "--teacher needs a frozen memory bank with diffusion, which this run does not have. "
            "Give --recipe sentences, without --ema_decay and --bank_smoothing 0."
        )

    # These follow from the values above. A recipe's own epochs or neighbours stay.
    texts = min(corpus.examples, options.max_train_samples or corpus.examples)
    return fill(
        options,
        num_train_epochs=_epochs(texts, batch, min_epochs),
        num_neighbors=_num_neighbors(options, texts),
        # No step before the interpolation can become best/, so scoring one only shows progress.
        eval_steps=_RARE_EVALUATIONS if options.target_share else None,
    )


def metric_without_labels(options: RecipeOptions) -> str:
    """What best/ follows. Nothing judges an encoder then, but its loss judges a masked LM."""
    if options.mlm_weight and not options.uses_neighbors:
        return "eval_mlm_loss"
    return "eval_step:max"


def warn_if_adapted(base_model: "TextEncoder") -> None:
    origin = base_model.origin
    if origin.trained_folder and origin.is_sentence_encoder:
        first = base_model_name(origin.trained_folder.parent) or "the model that it came from"
        warn(
            f"{origin.name} is adapted already, so this run moves it little. For new texts it is "
            f"better to start from {first} again, with old and new texts in --train_file."
        )


def _recipe_for(base_model: "TextEncoder", corpus: "CorpusStats") -> Recipe:
    if not base_model.origin.is_sentence_encoder:
        return "masked_lm"
    if base_model.origin.trained_folder:
        return "adapted"
    return "documents" if corpus.mean_tokens > _LONGEST_SENTENCES else "sentences"


def _target_settings(options: RecipeOptions) -> Defaults:
    """Diffusion needs a frozen target, so asking for it or for a moving target sets the other."""
    if options.bank_smoothing:
        return {"ema_decay": 1.0}
    if options.ema_decay not in (None, 1):
        return {"bank_smoothing": 0}
    return {}


def _held_out_limit(
    options: RecipeOptions, corpus: "CorpusStats", examples_seen: float
) -> int | None:
    """A short run should not spend its time on scoring the usual twentieth of a large corpus."""
    enough = max(32, examples_seen / 8)
    return int(enough) if corpus.examples / 20 > enough and not options.eval_file else None


def _mlm_readiness(options: RecipeOptions, examples_seen: float) -> float:
    """From 0 to 1: whether the run is long enough for a masked LM to recover from neighbours."""
    return min(1, examples_seen / _MLM_RECOVERY_EXAMPLES) if options.mlm_weight else 1


def _learning_rate(rate: float, base_model: "TextEncoder", readiness: float) -> float:
    """A larger model takes smaller steps, and so does a masked LM in a short run."""
    config = base_model.model.config
    size_factor = min(1, _FULL_RATE_SIZE / (config.hidden_size * config.num_hidden_layers))
    return rate * size_factor * max(0.2, readiness)


def _bank_size(examples_seen: float) -> int:
    """Filling the bank should not take longer than a short run's training."""
    return int(min(_MAX_BANK, max(_MIN_BANK, 2 * examples_seen)))


def _epochs(texts: int, batch: int, min_epochs: float) -> float:
    """A frozen target has taught what it knows after one pass, or enough steps or examples."""
    epochs = max(min_epochs, _ENOUGH_STEPS * batch / texts)
    return round(min(_MAX_EPOCHS, epochs, _ENOUGH_EXAMPLES / texts), 3)


def _num_neighbors(options: RecipeOptions, texts: int) -> int:
    """Diffusion keeps more of a text's neighbours in its class, so it bears twice as many."""
    fraction = 0.01 if options.bank_smoothing else 0.005
    return max(2, round(fraction * min(texts, options.bank_size, _MAX_NEIGHBORHOOD_CORPUS)))
