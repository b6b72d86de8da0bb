"""Options that several scripts share. A script inherits from the groups that it honours."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import ClassVar, Literal

from byolkit.core.errors import UserError
from byolkit.core.options.config_file import WrittenConfig
from byolkit.core.options.fields import OptionValues, adjustable, option, specs_of
from byolkit.core.options.monitored import parse_monitored
from byolkit.core.options.stored import options_for_evaluating, options_for_resuming
from byolkit.core.paths import check_exists


@dataclass(frozen=True)
class OptionGroup:
    usual_options: ClassVar[tuple[str, ...]] = ()  # --help shows these first, in this order

    def check(self) -> None:
        """Raise UserError for values that do not go together. Overrides call super()."""

    @classmethod
    def migrate_config(cls, values: WrittenConfig, version: int) -> WrittenConfig:
        """A config that an earlier release stored, as this release would have written it.

        A job overrides this to give each new option the value that does what that release did.
        Values are still text. `version` is 2 for releases up to 0.2, and 3 for 0.3.
        """
        return values


@dataclass(frozen=True)
class SampleOptions(OptionGroup):
    """How much data is used."""

    do_train: bool = adjustable(
        True, "With false, only evaluate the model or checkpoint. Nothing is overwritten."
    )
    max_train_samples: int | None = option(None, "Train on at most this many examples.", at_least=1)
    max_eval_samples: int | None = option(
        None, "Evaluate on at most this many examples.", at_least=1
    )


@dataclass(frozen=True)
class RunOptions(SampleOptions):
    """The run."""

    # A job overrides these two where its options differ.
    model_option: ClassVar[str] = "model_name_or_path"  # the option that names the base model
    # The options that name files which are only scored or predicted. A finished run notes their
    # hashes, so that it does not seem to have read other ones.
    scored_files: ClassVar[tuple[str, ...]] = ()

    output_dir: str | None = adjustable(
        None, "The run's folder. Give the same one again to resume. Default: runs/<script>/<time>."
    )
    resume_from_checkpoint: str | None = adjustable(
        None, "Go back to this checkpoint, once. Later ones are set aside. Default: the newest."
    )
    seed: int = option(
        42, "The seed of the data order, the views, dropout and new weights.", at_least=0
    )

    num_train_epochs: float = adjustable(3.0, "The number of passes over the data.", above=0)
    max_steps: int | None = adjustable(
        None, "The number of optimizer steps. It overrides --num_train_epochs.", at_least=1
    )
    per_device_train_batch_size: int = adjustable(
        32, "The number of examples in one forward pass. Lower it if memory runs out.", at_least=1
    )
    gradient_accumulation_steps: int = adjustable(
        1, "The number of forward passes in a step. Raise it to keep the global batch.", at_least=1
    )
    per_device_eval_batch_size: int = adjustable(
        64, "The number of examples in one forward pass of an evaluation.", at_least=1
    )
    dataloader_drop_last: bool = option(
        False, "Drop an epoch's short last batch, instead of filling it from the epoch's start."
    )

    learning_rate: float = option(5e-5, "The peak learning rate.", above=0)
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = option(
        "linear", "How the learning rate falls after the warm-up."
    )
    warmup_steps: int | None = option(
        None, "The number of warm-up steps. It overrides --warmup_ratio.", at_least=0
    )
    warmup_ratio: float = option(
        0.06, "The fraction of the steps that warm up.", at_least=0, at_most=1
    )
    weight_decay: float = option(0.01, "The weight decay. Biases and norms get none.", at_least=0)
    max_grad_norm: float = option(
        1.0, "Clip the gradient's norm to this. 0 turns clipping off.", at_least=0
    )

    logging_steps: int = adjustable(10, "Log every so many steps.", at_least=1)
    eval_steps: int | None = adjustable(
        None, "Evaluate every so many steps. Default: every epoch.", at_least=1
    )
    save_steps: int | None = adjustable(
        None, "Save a checkpoint every so many steps. Default: every epoch.", at_least=1
    )
    save_minutes: float = adjustable(
        15.0, "Also save a checkpoint after this many minutes. 0 turns that off.", at_least=0
    )
    save_total_limit: int = adjustable(
        2, "The number of checkpoints to keep. 0 keeps all.", at_least=0
    )
    metric_for_best_model: tuple[str, ...] = option(
        (),
        "The metrics whose best values are recorded. Add :min or :max where a name does not tell "
        "which is better. best/ follows the first.",
    )
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = adjustable(
        ("tensorboard",), "The trackers to log to, or none. metrics.jsonl is always written."
    )
    num_threads: int | None = adjustable(
        None, "CPU threads for each process. Default: the cores, divided evenly.", at_least=1
    )
    profile: bool = adjustable(False, "Trace steps 3 to 5 of this launch into the run's folder.")

    @classmethod
    def migrate_config(cls, values: WrittenConfig, version: int) -> WrittenConfig:
        if version < 3 and "report_to" in values:  # any of Accelerate's trackers was taken then
            known = [name for name in values["report_to"] or () if name in ("tensorboard", "wandb")]
            values = {**values, "report_to": known}
        return super().migrate_config(values, version)

    def fallbacks(self) -> OptionValues:
        """The values that a stored run supplies where the command gives none.

        An evaluation takes them all. A resume takes those that are fixed, or that were filled in.
        """
        if not self.do_train:
            return options_for_evaluating(self)
        specs = specs_of(type(self))
        return {
            name: value
            for name, value in options_for_resuming(self).items()
            if specs[name].is_open or not specs[name].may_change
        }

    def check(self) -> None:
        super().check()
        parse_monitored(self.metric_for_best_model)
        if "wandb" in self.report_to and find_spec("wandb") is None:
            raise UserError("--report_to: wandb is not installed. Run: pip install wandb")


@dataclass(frozen=True)
class ScoringOptions(RunOptions):
    """The evaluation before and after training."""

    labels_file: str | None = adjustable(
        None, "Labelled examples on which the gain is measured. They are never trained on."
    )
    exact_labels: bool = adjustable(
        False, "Take labels exactly as written, so that US and us are two classes, and a,b is one."
    )

    def check(self) -> None:
        super().check()
        if not self.labels_file:
            return
        check_exists(self.labels_file, "--labels_file")
        if self.do_train and not getattr(self, "has_data", True):
            raise UserError("--labels_file is only scored. Add training data or --do_train false.")
        stored = options_for_resuming(self) if self.do_train else {}
        if stored and not stored.get("labels_file"):
            raise UserError(
                "this run began without --labels_file, so it has no score from before training. "
                "Leave it out. Once it has finished, add it with --do_train false."
            )


@dataclass(frozen=True)
class AdamOptions(RunOptions):
    """AdamW."""

    adam_beta1: float = option(0.9, "The decay of the gradient's mean.", at_least=0, below=1)
    adam_beta2: float = option(
        0.999, "The decay of the squared gradient's mean.", at_least=0, below=1
    )
    adam_epsilon: float = option(1e-8, "It is added to the update's divisor.", above=0)


@dataclass(frozen=True)
class LoaderOptions(RunOptions):
    """Loading data."""

    dataloader_num_workers: int = adjustable(
        0,
        "The number of processes that make batches. Raise it if data_seconds is high.",
        at_least=0,
    )


@dataclass(frozen=True)
class TorchOptions(LoaderOptions):
    """Compiling."""

    torch_compile: bool = adjustable(
        False, "Compile the model. That is slow to start, and pays in long runs."
    )
