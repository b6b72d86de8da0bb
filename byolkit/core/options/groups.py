"""Options that several scripts share. A script inherits from the groups that it honours."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

from byolkit.core.errors import UserError
from byolkit.core.options.fields import adjustable, option, specs_of
from byolkit.core.options.monitored import parse_monitored
from byolkit.core.options.stored import options_for_evaluating, options_for_resuming
from byolkit.core.paths import check_exists


@dataclass(frozen=True)
class OptionGroup:
    def check(self) -> None:
        """Raise UserError for values that do not go together. Overrides call super()."""


@dataclass(frozen=True)
class SampleOptions(OptionGroup):
    """How much data is used."""

    do_train: bool = adjustable(
        True, "false only evaluates the model or checkpoint, and overwrites nothing."
    )
    max_train_samples: int | None = option(None, "Train on this many examples.", at_least=1)
    max_eval_samples: int | None = option(None, "Evaluate on this many examples.", at_least=1)


@dataclass(frozen=True)
class RunOptions(SampleOptions):
    """The run."""

    output_dir: str | None = adjustable(
        None, "The run folder; give the same one again to resume. Default: runs/<script>/<time>."
    )
    resume_from_checkpoint: str | None = adjustable(
        None, "Go back to this checkpoint, once. Later ones are set aside. Default: the newest."
    )
    seed: int = option(42, "Decides data order, views, dropout and new weights.", at_least=0)

    num_train_epochs: float = adjustable(3.0, "Passes over the data.", above=0)
    max_steps: int | None = adjustable(
        None, "Optimizer steps; wins over --num_train_epochs.", at_least=1
    )
    per_device_train_batch_size: int = adjustable(
        32, "Examples in one forward. Lower it if memory runs out.", at_least=1
    )
    gradient_accumulation_steps: int = adjustable(
        1, "Forwards in one step. Raise it to keep the global batch.", at_least=1
    )
    per_device_eval_batch_size: int = adjustable(
        64, "Examples in one forward of an evaluation.", at_least=1
    )
    dataloader_drop_last: bool = option(
        False, "Drop an epoch's short last batch, instead of filling it from the epoch's start."
    )

    learning_rate: float = option(5e-5, "The peak rate.", above=0)
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = option(
        "linear", "How the rate falls after the warm-up."
    )
    warmup_steps: int | None = option(None, "Wins over --warmup_ratio.", at_least=0)
    warmup_ratio: float = option(
        0.06, "The part of the run spent warming up.", at_least=0, at_most=1
    )
    weight_decay: float = option(0.01, "Never applied to biases and norms.", at_least=0)
    max_grad_norm: float = option(
        1.0, "Clip the gradient's norm to this; 0 does not clip.", at_least=0
    )

    logging_steps: int = adjustable(10, "Log this often.", at_least=1)
    eval_steps: int | None = adjustable(
        None, "Evaluate this often. Default: every epoch.", at_least=1
    )
    save_steps: int | None = adjustable(None, "Save this often. Default: every epoch.", at_least=1)
    save_minutes: float = adjustable(15.0, "Also save after this long; 0 turns it off.", at_least=0)
    save_total_limit: int = adjustable(2, "Checkpoints to keep; 0 keeps all.", at_least=0)
    metric_for_best_model: tuple[str, ...] = option(
        (),
        "Metrics to follow, each with :min or :max where its name does not tell. best/ follows "
        "the first.",
    )
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = adjustable(
        ("tensorboard",), "Or none. For any other tracker, metrics.jsonl has the numbers."
    )
    num_threads: int | None = adjustable(
        None, "CPU threads for each process. Default: its share of the cores.", at_least=1
    )
    profile: bool = adjustable(False, "Trace steps 3 to 5 of this launch into the run folder.")

    def fallbacks(self) -> dict[str, Any]:
        """What a stored run brings: to an evaluation all; to a resume what is fixed or was open."""
        if not self.do_train:
            return options_for_evaluating(self)
        specs, stored = specs_of(type(self)), options_for_resuming(self)
        return {n: v for n, v in stored.items() if specs[n].is_open or not specs[n].may_change}

    def check(self) -> None:
        super().check()
        parse_monitored(self.metric_for_best_model)
        if "wandb" in self.report_to and find_spec("wandb") is None:
            raise UserError("--report_to: wandb is not installed. Run: pip install wandb")


@dataclass(frozen=True)
class ScoringOptions(RunOptions):
    """The proof."""

    labels_file: str | None = adjustable(
        None, "Examples with labels, to prove the gain. Never trained on."
    )
    exact_labels: bool = adjustable(
        False, "Take labels as written: keep US beside us, and a,b as one class."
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

    adam_beta1: float = option(0.9, "Memory of the gradient.", at_least=0, below=1)
    adam_beta2: float = option(0.999, "Memory of the squared gradient.", at_least=0, below=1)
    adam_epsilon: float = option(1e-8, "Keeps the update's divisor above zero.", above=0)


@dataclass(frozen=True)
class TorchOptions(RunOptions):
    """Speed and memory."""

    dataloader_num_workers: int = adjustable(
        0, "Processes that prepare batches. Raise it if data_seconds is high.", at_least=0
    )
    torch_compile: bool = adjustable(
        False, "Compile the model: a slow start that pays in long runs."
    )
