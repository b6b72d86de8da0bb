"""What an evaluation says of a model: whether it has learned anything, and how sure that is."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from byolkit.core.console import counted
from byolkit.core.options import RunOptions
from byolkit.core.runs.summary import Conclusion
from byolkit.jobs.tf.data import Split, TaskData
from byolkit.jobs.tf.tasks.base import Prediction
from byolkit.jobs.tf.tasks.texts import TextClassification

_ENOUGH_EXAMPLES = 30  # with fewer, an accuracy is uncertain by more than 0.15 either way
_TRIAL_STEPS = 10  # a --max_steps up to this only tries the set-up, and is not meant to learn
_PROBED_EXAMPLES = 256


class Assessment(NamedTuple):
    conclusion: Conclusion
    may_be_best: bool
    is_judge: bool  # there are enough examples to choose between the steps' models


def assess(
    options: RunOptions,
    data: TaskData,
    step: int,
    predictions: list[Prediction],
    predict: Callable[[Split], list[Prediction]],
) -> Assessment:
    """Judge the model by its `predictions` for the evaluation data.

    A few examples may rightly all get one answer, so such a model is also asked, through
    `predict`, about some of its training examples. All processes must call this together.
    """
    task = data.task
    examples = data.evaluation.examples
    is_judge = len(examples) >= _ENOUGH_EXAMPLES
    if not data.evaluation.is_labelled:
        return Assessment(Conclusion(""), may_be_best=True, is_judge=is_judge)
    is_trial = not options.do_train or (options.max_steps or math.inf) <= _TRIAL_STEPS
    if (
        options.do_train
        and step == 0
        and not data.pretrained.has_head(task.options.task, task.labels)
    ):
        return Assessment(Conclusion(""), may_be_best=is_trial, is_judge=is_judge)  # it is random

    answer = task.constant_answer(examples, predictions)
    if answer and options.do_train:
        probe = _training_sample(data)
        answer = task.constant_answer(probe.examples, predict(probe))
    elif not is_judge:
        answer = None
    if answer is None:
        conclusion = Conclusion(_describe_scores(data, predictions))
        return Assessment(conclusion, may_be_best=True, is_judge=is_judge)

    constant = f"gives {answer} for nearly every input, so its scores mean nothing."
    if is_trial:
        conclusion = Conclusion(f"This is no result: the model {constant} Train it for longer.")
        return Assessment(conclusion, may_be_best=True, is_judge=is_judge)
    failure = (
        f"after {counted(step, 'step')}, the model {constant} Train for a few hundred steps with a "
        "higher --num_train_epochs. If it had those, try a lower --learning_rate."
    )
    if isinstance(task, TextClassification) and not task.is_regression:
        failure += " With few labels, classify.py and finetune_text.py do better."
    return Assessment(Conclusion("", failure=failure), may_be_best=False, is_judge=is_judge)


def _training_sample(data: TaskData) -> Split:
    """Examples from all over the training data, and one of each class however rare it is."""
    examples = data.train.examples
    sample = examples[:: math.ceil(len(examples) / _PROBED_EXAMPLES)]
    if isinstance(data.task, TextClassification) and not data.task.is_regression:
        sample += {example.label: example for example in examples}.values()
    return Split(data.task, sample, data.pretrained.tokenizer)


def _describe_scores(data: TaskData, predictions: list[Prediction]) -> str:
    examples = data.evaluation.examples
    interval = baseline = ""
    if isinstance(data.task, TextClassification) and not data.task.is_regression:
        from scipy.stats import binomtest

        right = round(data.task.metrics(examples, predictions)["accuracy"] * len(examples))
        low, high = binomtest(right, len(examples)).proportion_ci(method="wilson")
        interval = f" The accuracy's 95% interval is {low:.2f} to {high:.2f}."
        [(label, count)] = Counter(example.label for example in examples).most_common(1)
        baseline = f" Always answering {label!r} would give {count / len(examples):.2f}."
    if len(examples) >= _ENOUGH_EXAMPLES:
        return f"The scores are from {len(examples):,} examples.{interval}{baseline}"
    return (
        f"The scores are from only {counted(len(examples), 'example')}, too few to judge the model "
        f"by.{interval} Give an --eval_file with a few hundred."
    )
