"""The data options of finetune_text.py, and the defaults that follow from the data."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from byolkit.core.options import (
    AdamOptions,
    TorchOptions,
    UserError,
    adjustable,
    check_files,
    fill,
    option,
)
from byolkit.readers.options import TextColumnOptions
from byolkit.text.options import EncoderOptions
from byolkit.tokens.default_models import E5_ENCODER

if TYPE_CHECKING:  # --help imports this module, and must not wait for torch
    from byolkit.jobs.finetune.data import FinetuningData
    from byolkit.text.encoder import TextEncoder

_TEXTS_IN_A_STEP = 32
_PEAK_RATE = 1e-4
_ROWS_FOR_THE_PEAK_RATE = 256  # with fewer, so high a rate forgets what the base model knew
_FULL_RATE_SIZE = 12 * 384  # layers x width of the largest model that bears that rate
_MIN_STEPS = 40
_USUAL_EPOCHS = 40  # on a few dozen rows, more only learn them by heart
_PSEUDO_LABEL_STEPS = 100  # a corpus keeps further steps useful
_TOKEN_BUDGET = 120_000  # what two CPU cores train e5-small-v2 on in about two minutes
_TARGET_COST = 1 / 6  # a forward without gradients, on half of a step's texts


@dataclass(frozen=True)
class FinetuningOptions(TextColumnOptions, EncoderOptions, AdamOptions, TorchOptions):
    """The labels and the corpus."""

    labels_file: str | None = adjustable(
        None, "The labelled texts: a table, a sheet of explore.py, or the folder of its sheets."
    )
    unlabelled_file: str | None = adjustable(
        None, "A corpus of such texts without labels, which the model labels and learns from too."
    )
    label_column: str | None = adjustable(
        None, "The column of --labels_file that holds the labels, by name or number."
    )
    exact_labels: bool = option(
        False, "Take labels exactly as written, so that US and us are two classes, and a,b is one."
    )
    multi_label: bool = option(False, "A row may have several labels, as in a|b, or none.")
    crop_length: int = option(
        128, "Train and score on so many tokens of a longer text.", at_least=1
    )

    default_model: str = E5_ENCODER
    dropout: float | None = 0.0
    warmup_ratio: float = 0.1
    weight_decay: float = 0.0
    eval_steps: int | None = adjustable(1000, "Evaluate every so many steps.", at_least=1)
    save_steps: int | None = adjustable(100, "Save a checkpoint every so many steps.", at_least=1)
    save_total_limit: int = 1
    learning_rate: float = option(
        None, "The peak learning rate. Default: 1e-4, or less with few labels.", above=0
    )
    num_train_epochs: float = adjustable(
        None, "Passes over the labelled rows. Default: one or more, as two minutes allow.", above=0
    )
    per_device_train_batch_size: int = adjustable(
        None,
        "Labelled rows in one forward pass. Default: 32, or 16 beside as many unlabelled ones.",
        at_least=1,
    )

    usual_options = (
        "labels_file", "unlabelled_file", "output_dir", "model_name_or_path", "multi_label",
        "text_column", "label_column", "max_steps", "num_train_epochs", "learning_rate",
    )  # fmt: skip

    @property
    def has_data(self) -> bool:
        return bool(self.labels_file or self.unlabelled_file)

    def check(self) -> None:
        super().check()
        if self.unlabelled_file and not self.labels_file:
            raise UserError(
                "--unlabelled_file needs --labels_file. Without any labels, use "
                "pretrain_roberta_byol.py."
            )
        check_files(self, "labels_file", "unlabelled_file")


Options = TypeVar("Options", bound=FinetuningOptions)


def with_defaults(
    options: Options, base_model: "TextEncoder", data: "FinetuningData", num_processes: int
) -> Options:
    """The options with a value for each that the user left open."""
    texts_per_example = 2 if data.corpus else 1
    options = fill(
        options,
        per_device_train_batch_size=_TEXTS_IN_A_STEP // texts_per_example,
        learning_rate=_learning_rate(base_model, len(data.train)),
    )
    batch = (
        options.per_device_train_batch_size * options.gradient_accumulation_steps * num_processes
    )
    steps_per_epoch = math.ceil(len(data.balanced) / batch)
    epochs = max(1, _steps(data, batch * texts_per_example) / steps_per_epoch)
    return fill(options, num_train_epochs=round(epochs, 3))


def _learning_rate(base_model: "TextEncoder", rows: int) -> float:
    config = base_model.model.config
    size_factor = min(1, _FULL_RATE_SIZE / (config.hidden_size * config.num_hidden_layers))
    return _PEAK_RATE * size_factor * min(1, rows / _ROWS_FOR_THE_PEAK_RATE) ** 0.5


def _steps(data: "FinetuningData", texts_in_a_step: int) -> float:
    """As many as help, within the budget. That counts tokens, so all machines take the same."""
    useful = max(_MIN_STEPS, _USUAL_EPOCHS * len(data.train) / texts_in_a_step)
    cost = texts_in_a_step * data.mean_tokens
    if data.corpus:
        useful += _PSEUDO_LABEL_STEPS
        cost *= 1 + _TARGET_COST
    return max(_MIN_STEPS, min(useful, _TOKEN_BUDGET / cost))
