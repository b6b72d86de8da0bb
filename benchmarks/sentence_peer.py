"""sentence-transformers' own trainer, by default with in-batch negatives, as a contender."""

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from datasets import Dataset
from equal_time import Job, write_log
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import TrainerCallback

from byolkit.core.runs.hardware import keep_freed_memory

Validate = Callable[[SentenceTransformer], dict[str, float]]


class _Stopwatch(TrainerCallback):
    """Times each step with its loading, and validates off the clock."""

    def __init__(self, encoder: SentenceTransformer, job: Job, validate: Validate) -> None:
        self._encoder, self._job, self._validate = encoder, job, validate
        self.records: list[dict[str, Any]] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._between_steps(0)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        seconds = time.monotonic() - self._began
        self.records.append({"step": state.global_step, "step_seconds": seconds})
        self._between_steps(state.global_step)

    def _between_steps(self, step: int) -> None:
        if self._job.evaluates_after(step):
            self.records.append({"step": step, **self._validate(self._encoder)})
        self._began = time.monotonic()


def fit(
    encoder: SentenceTransformer,
    columns: Mapping[str, Sequence[str]],
    job: Job,
    validate: Validate,
    loss: Any = None,
    **settings: Any,
) -> None:
    """`columns` are anchors, positives and any negatives. `settings` are training arguments."""
    keep_freed_memory()  # as the scripts do
    stopwatch = _Stopwatch(encoder, job, validate)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = SentenceTransformerTrainingArguments(
            scratch,
            max_steps=job.steps,
            seed=job.seed,
            warmup_steps=job.steps // 10,
            dataloader_pin_memory=False,
            save_strategy="no",
            report_to="none",
            **settings,
        )
        loss, data = loss or MultipleNegativesRankingLoss(encoder), Dataset.from_dict(dict(columns))
        SentenceTransformerTrainer(
            encoder, arguments, train_dataset=data, loss=loss, callbacks=[stopwatch]
        ).train()
    write_log(job.folder, stopwatch.records)
