"""The data options of finetune_text.py, and those whose defaults differ there."""

from dataclasses import dataclass

from byolkit.core.options import (
    AdamOptions,
    TorchOptions,
    UserError,
    adjustable,
    check_files,
    option,
)
from byolkit.readers.options import TextColumnOptions
from byolkit.text.options import EncoderOptions
from byolkit.tokens.default_models import E5_ENCODER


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

    target_share: float = option(
        None,
        "After training, move the weights this fraction of the way back to the base model. "
        "Default: 0.25, or 0 with many rows a class.",
        at_least=0,
        at_most=1,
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
