"""The defaults of finetune_text.py that follow from the model and the data."""

import math
from typing import TypeVar

from byolkit.core.options import fill
from byolkit.jobs.finetune.data import FinetuningData
from byolkit.jobs.finetune.options import FinetuningOptions
from byolkit.text.encoder import TextEncoder

_TEXTS_IN_A_STEP = 32
_PEAK_RATE = 1e-4
_ROWS_FOR_THE_PEAK_RATE = 256  # with fewer, so high a rate forgets what the base model knew
_FULL_RATE_SIZE = 12 * 384  # layers x width of the largest model that bears that rate
_ADAPTED_RATE_FACTOR = 0.35  # an adapted encoder has clusters that a few labels would only blur
_TARGET_SHARE = 0.25  # few labels teach noise too, and this undoes much of it
_RELIABLE_CLASS_SIZE = 40  # rows a class, on average, from which that would undo more than noise
_MIN_STEPS = 40
_USUAL_EPOCHS = 40  # on a few dozen rows, more only learn them by heart
_PSEUDO_LABEL_STEPS = 100  # a corpus keeps further steps useful
_TOKEN_BUDGET = 120_000  # what two CPU cores train e5-small-v2 on in about two minutes
_TARGET_COST = 1 / 6  # a forward without gradients, on half of a step's texts


Options = TypeVar("Options", bound=FinetuningOptions)


def with_defaults(
    options: Options, base_model: TextEncoder, data: FinetuningData, num_processes: int
) -> Options:
    """The options with a value for each that the user left open."""
    has_few_labels = len(data.train) < _RELIABLE_CLASS_SIZE * len(data.classes)
    texts_per_example = 2 if data.corpus else 1
    options = fill(
        options,
        per_device_train_batch_size=_TEXTS_IN_A_STEP // texts_per_example,
        learning_rate=_learning_rate(base_model, len(data.train)),
        target_share=_TARGET_SHARE if has_few_labels else 0.0,
    )
    batch = (
        options.per_device_train_batch_size * options.gradient_accumulation_steps * num_processes
    )
    steps_per_epoch = math.ceil(len(data.balanced) / batch)
    epochs = max(1, _steps(data, batch * texts_per_example) / steps_per_epoch)
    return fill(options, num_train_epochs=round(epochs, 3))


def _learning_rate(base_model: TextEncoder, rows: int) -> float:
    config = base_model.model.config
    size_factor = min(1, _FULL_RATE_SIZE / (config.hidden_size * config.num_hidden_layers))
    rate = _PEAK_RATE * size_factor * min(1, rows / _ROWS_FOR_THE_PEAK_RATE) ** 0.5
    return rate * _ADAPTED_RATE_FACTOR if base_model.origin.trained_folder else rate


def _steps(data: FinetuningData, texts_in_a_step: int) -> float:
    """As many as help, within the budget. That counts tokens, so all machines take the same."""
    useful = max(_MIN_STEPS, _USUAL_EPOCHS * len(data.train) / texts_in_a_step)
    cost = texts_in_a_step * data.mean_tokens
    if data.corpus:
        useful += _PSEUDO_LABEL_STEPS
        cost *= 1 + _TARGET_COST
    return max(_MIN_STEPS, min(useful, _TOKEN_BUDGET / cost))
