"""The three tasks' data, predictions and metrics. Examples are held in memory."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from byolkit.base.atomic import unused_path, whole_file
from byolkit.base.console import say, warn
from byolkit.base.errors import UserError
from byolkit.data import python_reference
from byolkit.data.cache import digest
from byolkit.data.examples import split_lists
from byolkit.options import LabelledDataOptions
from byolkit.readers.sources import Source, find_sources, named_source
from byolkit.tf.pretrained import Pretrained
from byolkit.tf.settings import TaskSettings
from byolkit.tf.tasks.base import Example, Logits, Prediction, Task, Window
from byolkit.tf.tasks.spans import QuestionAnswering
from byolkit.tf.tasks.texts import TextClassification, demo_examples
from byolkit.tf.tasks.tokens import TokenClassification

_TASKS: dict[str, type[Task]] = {
    "text-classification": TextClassification,
    "token-classification": TokenClassification,
    "question-answering": QuestionAnswering,
}


class Split:
    """Examples, and the windows that the model sees of them."""

    def __init__(self, task: Task, examples: Sequence[Example]) -> None:
        self.task, self.examples = task, examples
        self._windows_of = [task.windows(example) for example in examples]
        self.windows: list[Window] = [window for own in self._windows_of for window in own]
        self.fingerprint = digest(task.labels, [[w.ids, w.labels] for w in self.windows])

    @property
    def is_labelled(self) -> bool:
        labels = [example.label for example in self.examples if not example.is_blank]
        return bool(labels) and None not in labels

    def predictions(self, logits: Sequence[Logits]) -> list[Prediction]:
        """One for each example, in order, from the logits of all windows."""
        remaining = iter(logits)
        return [
            self.task.predict(example, windows, [next(remaining) for _ in windows])
            for example, windows in zip(self.examples, self._windows_of, strict=True)
        ]


@dataclass
class TaskData:
    task: Task
    train: Split
    evaluation: Split  # empty if a run only predicts
    to_predict: Split | None
    summary: dict[str, str]


def load_task_data(options: LabelledDataOptions, pretrained: Pretrained) -> TaskData:
    """With no data named, the demo's."""
    settings = cast(TaskSettings, options)
    if settings.max_seq_length > pretrained.max_length:
        raise UserError(
            f"--max_seq_length is {settings.max_seq_length}, but the model has "
            f"{pretrained.max_length} positions. Lower it."
        )
    task = _TASKS[settings.task](settings, pretrained.tokenizer)
    first, second = find_sources(options, "train_file", "eval_file")
    training, evaluation = (_read(task, source) if source else [] for source in (first, second))
    title = first.name if first else ""
    if not options.has_data:
        title = f"a demo on {python_reference.DESCRIPTION} (give --train_file to use your own data)"
        training = demo_examples()

    is_tuned = pretrained.is_tuned_for(settings.task)
    if not (is_tuned or options.do_train):
        raise UserError(
            f"--do_train false: {pretrained.name} is not fine-tuned for {settings.task}. "
            "Give a run's model/ or a checkpoint, and its --task."
        )
    task.learn_labels(training or evaluation, pretrained.labels if is_tuned else [])
    parts = split_lists(training, evaluation if evaluation or not training else None, options)
    train, held_out = (Split(task, part) for part in parts)
    to_predict = None
    if source := named_source(options, "predict_file"):
        examples = _read(task, source, needs_labels=False)
        to_predict = Split(task, _without_hidden_labels(examples, task))

    labels = "regression" if task.is_regression else ", ".join(task.labels[:8])
    labels += f" and {len(task.labels) - 8} more" if len(task.labels) > 8 else ""
    summary = {
        "task": settings.task
        if settings.task == "question-answering"
        else f"{settings.task}: {labels}"
    }
    if options.do_train:
        summary["data"] = (
            f"{title}: {len(train.examples):,} examples in {len(train.windows):,} sequences"
        )
    where = second.name if second else "held out from the training data"
    if held_out.examples:
        summary["evaluation"] = f"{len(held_out.examples):,} examples, {where}"
    return TaskData(task, train, held_out, to_predict, summary)


def write_predictions(folder: Path, predictions: Sequence[Prediction], *, overwrite: bool) -> None:
    path = folder / "predictions.jsonl"
    if path.exists() and not overwrite:
        path = unused_path(folder, "predictions-{}.jsonl")
    with whole_file(path) as staging, staging.open("w", encoding="utf-8") as file:
        for number, prediction in enumerate(predictions, 1):
            file.write(json.dumps({"row": number, **prediction}) + "\n")
    say(f"{len(predictions):,} predictions are in {path}")


def _without_hidden_labels(examples: list[Example], task: Task) -> list[Example]:
    """In the test files of GLUE and `datasets`, every label is -1."""
    labels = {str(example.label) for example in examples if example.label is not None}
    if labels == {"-1"} and "-1" not in task.labels:
        return [replace(example, label=None) for example in examples]
    return examples


def _read(task: Task, source: Source, *, needs_labels: bool = True) -> list[Example]:
    examples = list(task.read(source, needs_labels=needs_labels))
    if blank := [example.place for example in examples if example.is_blank]:
        warn(f"{len(blank):,} rows have no text, such as {blank[0]}. Their predictions are empty.")
    if len(blank) == len(examples):
        raise UserError(f"{source.name} holds no examples. Check the file.")
    if needs_labels and (bare := next((e for e in examples if e.label is None), None)):
        raise UserError(
            f"{bare.place}: no label. Add one, or name the labels' column with --label_column."
        )
    return examples
