"""A task's examples for training, evaluation and prediction. All are held in memory."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tokenizers import Tokenizer

from byolkit.core.atomic import unused_path, whole_file
from byolkit.core.console import counted, listing, say, warn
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
from byolkit.tokens.default_models import MULTILINGUAL
from byolkit.tokens.languages import check_reads, model_that_reads

TASKS: dict[str, type[Task]] = {
    "text-classification": TextClassification,
    "token-classification": TokenClassification,
    "question-answering": QuestionAnswering,
}


class Split:
    """Examples, and the windows that the model sees of them."""

    def __init__(
        self, task: Task, examples: list[Example], tokenizer: Tokenizer, fingerprint: str = ""
    ) -> None:
        self.task = task
        self.examples = examples
        self._windows_of = [task.windows(example, tokenizer) for example in examples]
        self.windows = [window for windows in self._windows_of for window in windows]
        self.fingerprint = fingerprint or digest(
            task.labels, [[window.ids, window.labels] for window in self.windows]
        )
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
    summary: dict[str, str]  # lines to show before the first step


def load_task_data(
    options: LabelledDataOptions, pretrained: Pretrained, *, is_new: bool = False
) -> TaskData:
    """Read and tokenize what the options name, or else the demo's examples.

    If the run `is_new`, its base model must be able to read the texts. Our default model then gives
    way to a multilingual one, so use the result's `pretrained`.
    """
    task = TASKS[options.task](options)
    train_source, eval_source = _sources(options)
    training = _read(task, train_source) if options.has_data else demo_examples()
    evaluation = _read(task, eval_source)
    to_predict = _read(
        task, file_source(options.predict_file, "--predict_file"), needs_labels=False
    )
    if is_new:
        pretrained = _able_to_read(pretrained, [" ".join(example.inputs) for example in training])
    _check_fits(options, pretrained)

    known = pretrained.labels if pretrained.is_tuned_for(options.task) else []
    parts = [training, evaluation, to_predict] if training else [evaluation, to_predict]
    task.learn_labels(parts, known)
    training = _with_a_class(training)
    evaluation = _with_a_class(evaluation)
    # In the test files of GLUE and `datasets`, every label is -1.
    numbers = {as_number(example.label) for example in to_predict if example.label}
    if numbers == {-1} and -1 not in map(as_number, task.labels):
        to_predict = [replace(example, label=None) for example in to_predict]

    holds_out = bool(training) and not evaluation
    training, evaluation = hold_out(
        training,
        None if holds_out else evaluation,
        max_train=options.max_train_samples,
        max_eval=options.max_eval_samples,
    )
    tokenizer = pretrained.tokenizer
    train_split = Split(task, training, tokenizer)
    eval_split = Split(task, evaluation, tokenizer)
    if holds_out:  # the fingerprint stays that of all held-out rows, as checkpoints store it
        eval_split = Split(task, _unseen(evaluation, training), tokenizer, eval_split.fingerprint)
    predict_split = Split(task, to_predict, tokenizer) if to_predict else None

    summary = {"task": _describe_task(options.task, task)}
    if options.do_train:
        demo = f"a demo on {python_reference.DESCRIPTION} (give --train_file to use your own data)"
        sizes = f"{len(training):,} examples in {len(train_split.windows):,} sequences"
        summary["data"] = f"{train_source.name if train_source else demo}: {sizes}"
    if eval_split.examples:
        where = eval_source.name if eval_source else "held out from the training data"
        summary["evaluation"] = f"{len(eval_split.examples):,} examples, {where}"
    return TaskData(task, pretrained, train_split, eval_split, predict_split, summary)


def write_predictions(folder: Path, predictions: Sequence[Prediction], *, overwrite: bool) -> None:
    """Write predictions.jsonl, or a numbered file beside one that must stay."""
    path = folder / "predictions.jsonl"
    if path.exists() and not overwrite:
        path = unused_path(folder, "predictions-{}.jsonl")
    with whole_file(path) as staging, staging.open("w", encoding="utf-8") as file:
        for number, prediction in enumerate(predictions, 1):
            file.write(json.dumps({"row": number, **prediction}) + "\n")
    say(f"{len(predictions):,} predictions are in {path}")


def _sources(options: LabelledDataOptions) -> tuple[Source | None, Source | None]:
    """Those of the training and the evaluation examples."""
    training = file_source(options.train_file, "--train_file")
    evaluation = file_source(options.eval_file, "--eval_file")
    if options.dataset_name:
        training, validation = dataset_sources(options.dataset_name, options.dataset_config_name)
        evaluation = evaluation or validation
    return training, evaluation


def _read(task: Task, source: Source | None, *, needs_labels: bool = True) -> list[Example]:
    if source is None:
        return []
    examples = list(task.read(source, needs_labels=needs_labels))
    blank = [example.place for example in examples if not any(example.inputs)]
    if len(blank) == len(examples):
        raise UserError(f"{source.name} holds no examples. Check the file.")
    if blank:
        warn(f"{len(blank):,} rows have no text, such as {blank[0]}. Their predictions are empty.")
    unlabelled = [example.place for example in examples if example.label is None]
    if needs_labels and unlabelled:
        raise UserError(
            f"{unlabelled[0]}: no label. Add one, or name the labels' column with --label_column."
        )
    return examples


def _able_to_read(pretrained: Pretrained, texts: list[str]) -> Pretrained:
    usual = pretrained.name
    if pretrained.is_default and model_that_reads(pretrained.tokenizer, texts, usual) != usual:
        pretrained = Pretrained(MULTILINGUAL)
    check_reads(pretrained.tokenizer, texts, pretrained.name, "--model_name_or_path")
    return pretrained


def _check_fits(options: LabelledDataOptions, pretrained: Pretrained) -> None:
    if options.max_seq_length > pretrained.max_length:
        raise UserError(
            f"--max_seq_length is {options.max_seq_length}, but the model has "
            f"{pretrained.max_length} positions. Lower it."
        )
    if not (options.do_train or pretrained.is_tuned_for(options.task)):
        raise UserError(
            f"--do_train false: {pretrained.name} is not fine-tuned for {options.task}. "
            "Give a run of this script or a checkpoint, and its --task."
        )


def _with_a_class(examples: list[Example]) -> list[Example]:
    """Leave out those whose label has turned out to name no class, such as `?` or `(none)`."""
    kept = [example for example in examples if example.label is not None]
    if len(kept) < len(examples):
        warn(f"left out {counted(len(examples) - len(kept), 'row')} with no class.")
    return kept


def _unseen(held_out: list[Example], training: list[Example]) -> list[Example]:
    """Leave out the texts that are also trained on, since they would flatter the scores."""
    seen = {example.inputs for example in training}
    unseen = [example for example in held_out if example.inputs not in seen]
    if not unseen:
        warn("every held-out text is also trained on. Remove repeats, or give an --eval_file.")
    return unseen or held_out


def _describe_task(name: str, task: Task) -> str:
    if isinstance(task, QuestionAnswering):
        return name
    return f"{name}: {'regression' if task.is_regression else listing(task.labels)}"
