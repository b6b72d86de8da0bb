"""The options of pretrain_roberta_byol.py whose defaults come from a recipe."""

from dataclasses import dataclass
from typing import Literal

from byolkit.core.options import (
    AdamOptions,
    TorchOptions,
    UserError,
    WrittenConfig,
    adjustable,
    check_files,
    option,
    refuse_changed,
)
from byolkit.formats.configs import upgrade_text_config
from byolkit.text.options import EncoderOptions, TextDataOptions

Recipe = Literal["sentences", "documents", "passages", "adapted", "masked_lm", "two_views"]
NO_TEACHER = "none"


@dataclass(frozen=True)
class NeighborOptions:
    """Nearest-neighbour self-distillation."""

    neighbor_temperature: float = option(
        None, "Temperature of the InfoNCE term. A lower one keeps finer differences.", above=0
    )
    pull_weight: float = option(
        None,
        "Weight of the alignment term, which draws a text to its own row of the memory bank. It "
        "keeps wide clusters together, and fades out if the clusters are tight.",
        at_least=0,
    )
    crop_length: int = option(
        None, "Length in tokens of the crop that the target sees of a longer text.", at_least=1
    )
    online_crop_share: float = option(
        None, "Length of the online network's crop, as a fraction of that.", above=0, at_most=1
    )
    bank_size: int = option(
        None,
        "Maximum number of texts in the memory bank. Default: 16,384, or fewer for a short run.",
        at_least=2,
    )
    bank_centering: bool = option(None, "Subtract the mean embedding from the bank's rows.")
    bank_whitening: float = option(
        None, "Whiten the bank's rows: 0 not at all, 1 fully.", at_least=0, at_most=1
    )
    bank_word_weight: float = option(
        None, "Weight of TF-IDF in the similarity that finds neighbours.", at_least=0, at_most=1
    )
    bank_smoothing: int = option(
        None, "Rounds of diffusion of the bank's rows on their mutual kNN graph.", at_least=0
    )
    target_share: float = option(
        None,
        "After training, move the weights this fraction of the way back to the target, which is "
        "the base model if it is frozen. They move further if the corpus has no clear clusters.",
        at_least=0,
        at_most=1,
    )
    freeze_tokens: bool = option(None, "Do not train the table of token embeddings.")
    int8: bool = option(False, "On a CPU, fill the bank with 8-bit arithmetic, which is quicker.")


@dataclass(frozen=True)
class RecipeOptions(EncoderOptions, TextDataOptions, AdamOptions, TorchOptions, NeighborOptions):
    """The method."""

    recipe: Recipe | None = option(
        None,
        "A named set of defaults; each option lists their values in brackets. Default: the one "
        "that suits the model and the length of the texts.",
    )
    num_neighbors: int = option(
        None,
        "Neighbours that each text is drawn towards. 0 trains the published two-view BYOL "
        "instead. Default: one for each 100 texts, or 200 without diffusion.",
        at_least=0,
    )
    mlm_weight: float = option(
        None,
        "Weight of the masked-LM loss. Default: 1, or 0 if the model lacks that head.",
        at_least=0,
    )
    byol_weight: float = option(
        None,
        "Weight of the two-view or the neighbour loss; 0 leaves it out. Default: 1, or less in a "
        "short run with masked LM.",
        at_least=0,
    )
    contrastive_weight: float = option(
        0.0, "Weight of an in-batch InfoNCE loss between the two views, as in SimCSE.", at_least=0
    )
    contrastive_temperature: float = option(0.05, "Temperature of that loss.", above=0)
    ema_decay: float = option(
        None,
        "Decay of the target's moving average. At 1 the target stays the base model.",
        at_least=0,
        at_most=1,
    )

    teacher: tuple[str, ...] = option(
        None,
        "Further sentence encoders whose embeddings join the memory bank, or none. Each "
        "embeds the corpus once, and is no part of the result. Default: --default_teacher.",
        verbatim=True,
    )
    default_teacher: str | None = adjustable(
        None, "The teacher if none is named, wherever it suits the recipe and knows the language."
    )
    sts_file: str | None = adjustable(
        None, "Sentence pairs with similarity scores, on which eval_sts_spearman is measured."
    )

    learning_rate: float = option(None)
    num_train_epochs: float = option(None)
    eval_steps: int = option(None)

    scored_files = ("sts_file",)
    usual_options = (
        "train_file", "labels_file", "output_dir", "model_name_or_path", "teacher", "text_column",
        "label_column", "recipe", "num_neighbors", "max_steps", "num_train_epochs", "learning_rate",
        "per_device_train_batch_size", "max_seq_length", "do_train",
    )  # fmt: skip

    @classmethod
    def migrate_config(cls, values: WrittenConfig, version: int) -> WrittenConfig:
        values = super().migrate_config(values, version)
        if version < 3:
            values = upgrade_text_config(values)
        weights = [values.get(name) for name in ("num_neighbors", "byol_weight")]
        if version < 4 and {"0", "0.0"} & set(map(str, weights)):
            # Without neighbours, a run took this recipe's values, whichever one it stored.
            values = {**values, "recipe": "two_views", "num_neighbors": "0"}
        if version < 4:
            values = {"teacher": [NO_TEACHER], **values}
        return values

    @property
    def teachers(self) -> list[str]:
        return [name for name in self.teacher or () if name.lower() != NO_TEACHER]

    @property
    def has_moving_bank(self) -> bool:
        """Whether the options rule out a frozen bank with diffusion."""
        return self.bank_smoothing == 0 or self.ema_decay not in (None, 1)

    @property
    def uses_neighbors(self) -> bool:
        is_off = self.num_neighbors == 0 or self.byol_weight == 0
        return not is_off and self.recipe != "two_views"

    def check(self) -> None:
        super().check()
        check_files(self, "sts_file")
        if self.recipe == "two_views" and self.num_neighbors:
            raise UserError("--recipe two_views has no neighbours. Leave --num_neighbors out.")
        if not self.uses_neighbors:
            if self.teachers:
                raise UserError("--teacher is for neighbours, which are off. Leave it out.")
            if self.recipe not in (None, "two_views"):
                raise UserError(
                    f"--recipe {self.recipe} is for neighbours, which --num_neighbors 0 and "
                    "--byol_weight 0 turn off. Leave it out."
                )
            refuse_changed(self, NeighborOptions, "is for neighbours, which are off. Leave it out.")
        elif self.bank_smoothing and self.ema_decay not in (None, 1):
            raise UserError("--bank_smoothing needs a frozen target. Leave --ema_decay out.")
