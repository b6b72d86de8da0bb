"""A stored student beside its teacher: their scores, their sizes and their speeds."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from byolkit.core.console import format_bytes, format_number, format_table
from byolkit.core.data.examples import iterate
from byolkit.core.runs import Conclusion, Run
from byolkit.encoders.static import StaticEncoder
from byolkit.metrics.before_after import BeforeAfter
from byolkit.metrics.embeddings import collapse_metrics, describe_collapse
from byolkit.text.corpus import TextData
from byolkit.text.encoder import TextEncoder

Embed = Callable[[Sequence[str]], Tensor]

_BATCH_SIZE = 64
_TIMED_TEXTS = 256
_TEXTS_FOR_COLLAPSE = 500
_WITHOUT_LABELS = (
    "To see what the student loses on your task, run this command again with --do_train false "
    "--labels_file FILE."
)
_OVERFLOW = (
    "the student's weights have grown beyond what 16 bits hold. Train again into a new "
    "--output_dir, with a lower --learning_rate."
)


class Comparison(NamedTuple):
    conclusion: Conclusion
    scores: dict[str, float]  # the student's, and the teacher's as teacher_eval_map and so on
    table: str


def held_out_words(teacher: TextEncoder, data: TextData) -> list[list[int]]:
    """The token ids of enough held-out texts to show a collapse."""
    examples = itertools.islice(iterate(data.evaluation), _TEXTS_FOR_COLLAPSE)
    return [teacher.tokenize.unframed(example["first"]) for example in examples]


def spread_metrics(vectors: Tensor) -> dict[str, float]:
    """`eval_spread` and `eval_effective_rank`, which show a collapse."""
    return {f"eval_{name}": value for name, value in collapse_metrics(vectors).items()}


def compare(checkpoint: Path, teacher: TextEncoder, data: TextData, run: Run) -> Comparison:
    """The verdict is on the change from teacher to student, if the data has labels."""
    student = StaticEncoder(str(checkpoint))
    held_out = [
        teacher.tokenizer.backend_tokenizer.decode(ids) for ids in held_out_words(teacher, data)
    ]
    labelled = [text for text, _ in data.labelled]
    conclusion = Conclusion(_WITHOUT_LABELS)
    scores: dict[str, float] = {}
    rows = [["", "teacher", "student", ""]]
    if failure := _failure(student, held_out, run):
        return Comparison(Conclusion("", failure=failure), scores, "")

    if labelled:
        trained_on = _count_training_texts(labelled, teacher, data) if run.options.do_train else 0
        labels = [label for _, label in data.labelled]
        before_after = BeforeAfter(labels, trained_on, "texts", labelled)
        # The student's vectors are centred, and that alone would pass for a gain.
        vectors = normalize(_in_batches(teacher.embed, labelled))
        teacher_scores = before_after.score_baseline(vectors - vectors.mean(0))
        scores = before_after.score(_in_batches(student.embed, labelled))
        change = before_after.conclusion()
        sentence = f"From teacher to student: {change.sentence[:1].lower()}{change.sentence[1:]}"
        conclusion = Conclusion(sentence, change.verdict, note=change.note)
        rows[0][-1] = "change, 95% interval"
        for name, teacher_score in teacher_scores.items():
            interval = "{:+.3f} to {:+.3f}".format(*change.intervals[name])
            rows.append([name, format_number(teacher_score), format_number(scores[name]), interval])
            scores[f"teacher_{name}"] = teacher_score

    teacher_bytes = sum(weight.nbytes for weight in teacher.model.parameters())
    student_bytes = (checkpoint / "model.safetensors").stat().st_size
    rows.append(["weights", format_bytes(teacher_bytes), format_bytes(student_bytes), ""])
    timed = list(itertools.islice(itertools.cycle(labelled or held_out), _TIMED_TEXTS))
    speeds = [f"{_texts_a_second(model.embed, timed):,.0f}" for model in (teacher, student)]
    rows.append(["texts a second, roughly", *speeds, ""])
    return Comparison(conclusion, scores, format_table(rows))


def _failure(student: StaticEncoder, held_out: list[str], run: Run) -> str:
    """Why the student is useless as it is stored, if it is."""
    if not student.table.weight.isfinite().all():
        return _OVERFLOW
    return describe_collapse(spread_metrics(student.embed(held_out)), run.first_evaluation)


def _count_training_texts(texts: list[str], teacher: TextEncoder, data: TextData) -> int:
    """How many of these texts are in the training data too."""
    unseen = Counter(map(tuple, teacher.tokenize(texts)))
    return sum(unseen.pop(tuple(example["first"]), 0) for example in iterate(data.train))


def _in_batches(embed: Embed, texts: list[str]) -> Tensor:
    starts = range(0, len(texts), _BATCH_SIZE)
    return torch.cat([embed(texts[start : start + _BATCH_SIZE]).cpu() for start in starts])


def _texts_a_second(embed: Embed, texts: list[str]) -> float:
    embed(texts[:1])  # to warm up
    began = time.perf_counter()
    _in_batches(embed, texts)
    return len(texts) / (time.perf_counter() - began)
