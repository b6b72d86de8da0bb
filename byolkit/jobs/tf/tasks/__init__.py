"""The three tasks' data, predictions and metrics. Examples are held in memory."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tokenizers import Tokenizer

from byolkit.core.atomic import unused_path, whole_file
from byolkit.core.console import listing, say, warn
from byolkit.core.data.cache import digest
from byolkit.core.data.examples import hold_out
from byolkit.core.errors import UserError
from byolkit.jobs.tf.options import LabelledDataOptions
from byolkit.jobs.tf.pretrained import Pretrained
from byolkit.jobs.tf.tasks.base import Example, Logits, Prediction, Task
from byolkit.jobs.tf.tasks.spans import QuestionAnswering
from byolkit.jobs.tf.tasks.texts import TextClassification, demo_examples
from byolkit.jobs.tf.tasks.tokens import TokenClassification
from byolkit.readers import python_reference
from byolkit.readers.columns import as_number
from byolkit.readers.sources import Source, dataset_sources, file_source
from byolkit.tokens.languages import MULTILINGUAL, check_reads, model_that_reads

_TASKS: dict[str, type[Task]] = {
    "text-classification": TextClassification,
    "token-classification": TokenClassification,
    "question-answering": QuestionAnswering,
}


class Split:
    """Examples, and the windows that the model sees of them."""

    def __init__(self, task: Task, examples: list[Example], tokenizer: Tokenizer) -> None:
        self.task, self.examples = task, examples
        self._windows_of = [task.windows(example, tokenizer) for example in examples]
        self.windows = [window for own in self._windows_of for window in own]
        self.fingerprint = digest(task.labels, [[w.ids, w.labels] for w in self.windows])
        labels = [example.label for example in examples if any(example.inputs)]
        self.is_labelled = bool(labels) and None not in labels

    def predictions(self, logits: Sequence[Logits]) -> list[Prediction]:
        """One for each example, in order, from the logits of all windows."""
        remaining = iter(logits)
        return [
            self.task.predict(example, windows, [next(remaining).astype(float) for _ in windows])
            for example, windows in zip(self.examples, self._windows_of, strict=True)
        ]


@dataclass
class TaskData:
    task: Task
    pretrained: Pretrained  # the model that the texts were tokenized for
    train: Split
    evaluation: Split  # empty if a run only predicts
    to_predict: Split | None
    summary: dict[str, str]


def load_task_data(
    options: LabelledDataOptions, pretrained: Pretrained, *, is_new: bool = False
) -> TaskData:
    """With no data named, the demo's. The start of a run that `is_new` must read the texts."""
    task = _TASKS[options.task](options)
    first = file_source(options.train_file, "--train_file")
    second = file_source(options.eval_file, "--eval_file")
    if options.dataset_name:
        first, validation = dataset_sources(options.dataset_name, options.dataset_config_name)
        second = second or validation
    training = _read(task, first) if options.has_data else demo_examples()
    evaluation = _read(task, second)
    asked = _read(task, file_source(options.predict_file, "--predict_file"), needs_labels=False)
    if is_new:
        pretrained = _able_to_read(pretrained, [" ".join(filter(None, e.inputs)) for e in training])
    if options.max_seq_length > pretrained.max_length:
        raise UserError(
            f"--max_seq_length is {options.max_seq_length}, but the model has "
            f"{pretrained.max_length} positions. Lower it."
        )
    known = pretrained.labels if pretrained.is_tuned_for(options.task) else None
    if known is None and not options.do_train:
        raise UserError(
            f"--do_train false: {pretrained.name} is not fine-tuned for {options.task}. "
            "Give a run of this script or a checkpoint, and its --task."
        )
    task.learn_labels(([training] if training else []) + [evaluation, asked], known or [])
    # In the test files of GLUE and `datasets`, every label is -1.
    numbers = {as_number(example.label) for example in asked if example.label}
    if numbers == {-1} and -1 not in map(as_number, task.labels):
        asked = [replace(example, label=None) for example in asked]

    given = evaluation if evaluation or not training else None
    limits = {"max_train": options.max_train_samples, "max_eval": options.max_eval_samples}
    parts = (*hold_out(training, given, **limits), asked)
    train, held_out, to_predict = (Split(task, part, pretrained.tokenizer) for part in parts)
    if given is None:
        held_out = _without_copies(held_out, train, pretrained.tokenizer)
    labels = "regression" if task.is_regression else listing(task.labels)
    summary = {"task": options.task + f": {labels}" * (options.task != "question-answering")}
    if options.do_train:
        demo = f"a demo on {python_reference.DESCRIPTION} (give --train_file to use your own data)"
        sizes = f"{len(train.examples):,} examples in {len(train.windows):,} sequences"
        summary["data"] = f"{first.name if first else demo}: {sizes}"
    if held_out.examples:
        where = second.name if second else "held out from the training data"
        summary["evaluation"] = f"{len(held_out.examples):,} examples, {where}"
    return TaskData(task, pretrained, train, held_out, to_predict if asked else None, summary)


def write_predictions(folder: Path, predictions: Sequence[Prediction], *, overwrite: bool) -> None:
    path = folder / "predictions.jsonl"
    if path.exists() and not overwrite:
        path = unused_path(folder, "predictions-{}.jsonl")
    with whole_file(path) as staging, staging.open("w", encoding="utf-8") as file:
        for number, prediction in enumerate(predictions, 1):
            file.write(json.dumps({"row": number, **prediction}) + "\n")
    say(f"{len(predictions):,} predictions are in {path}")


def _without_copies(held_out: Split, train: Split, tokenizer: Tokenizer) -> Split:
    """A text that is also trained on would flatter the scores."""
    seen = {tuple(example.inputs) for example in train.examples}
    if not (unseen := [e for e in held_out.examples if tuple(e.inputs) not in seen]):
        warn("every held-out text is also trained on. Remove repeats, or give an --eval_file.")
    split = Split(held_out.task, unseen or held_out.examples, tokenizer)
    split.fingerprint = held_out.fingerprint  # as checkpoints know it
    return split


def _able_to_read(pretrained: Pretrained, texts: list[str]) -> Pretrained:
    usual = pretrained.name
    if pretrained.is_our_choice and model_that_reads(pretrained.tokenizer, texts, usual) != usual:
        pretrained = Pretrained(MULTILINGUAL)
    check_reads(pretrained.tokenizer, texts, pretrained.name, "--model_name_or_path")
    return pretrained


def _read(task: Task, source: Source | None, *, needs_labels: bool = True) -> list[Example]:
    examples = list(task.read(source, needs_labels=needs_labels)) if source else []
    if blank := [example.place for example in examples if not any(example.inputs)]:
        warn(f"{len(blank):,} rows have no text, such as {blank[0]}. Their predictions are empty.")
    if source and len(blank) == len(examples):
        raise UserError(f"{source.name} holds no examples. Check the file.")
    if needs_labels and (bare := next((e for e in examples if e.label is None), None)):
        raise UserError(
            f"{bare.place}: no label. Add one, or name the labels' column with --label_column."
        )
    return examples
