"""A static student beside its teacher, the base model and model2vec: scores, size and speed.

    python benchmarks/static_quality.py --teacher runs/a --train_file train.csv \\
        --test_file test.csv --output_dir runs/static --distil --public minishlab/potion-base-8M

--distil needs `pip install skeletoken`. Speeds include tokenizing, and are medians
of alternating turns; the teacher gets one in 200 of the texts. What has finished is kept.
"""

import itertools
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from equal_time import run_script
from model2vec import StaticModel
from numpy.typing import ArrayLike

from byolkit.core.console import format_bytes, format_table
from byolkit.core.options import option, parse_options
from byolkit.encoders.static import StaticEncoder
from byolkit.formats.models import model_folder
from byolkit.metrics import labelled
from byolkit.metrics.embeddings import unit_length
from byolkit.readers.labels import read_labels
from byolkit.text.encoder import load_for_embedding
from byolkit.tokens.default_models import SENTENCE_ENCODER

Embed = Callable[[list[str]], ArrayLike]
SHOWN = ["eval_1shot_accuracy", "eval_5shot_accuracy", "eval_map"]
NEGATION = r"\b(not|no|never|cannot)\b|n\Wt\b"


@dataclass(frozen=True)
class Options:
    """The models and the data."""

    teacher: str = option(..., "A text run on the training file's texts.")
    train_file: str = option(..., "The corpus. Its labels are not used.")
    test_file: str = option(..., "Labelled texts to score.")
    output_dir: Path = option(..., "The folder for the students' runs.")
    base_model: str = option(SENTENCE_ENCODER, "The model that the teacher was adapted from.")
    public: str | None = option(None, "A static model on the Hub, to score too.")
    distil: bool = option(False, "Score model2vec's own distillation of the teacher too.")
    seeds: tuple[int, ...] = option((1, 2), "A student is trained with each.", at_least=0)
    timed_texts: int = option(100_000, "Texts in a timed turn; 0 times nothing.", at_least=0)


def in_batches(embed: Embed, size: int, texts: list[str]) -> ArrayLike:
    return np.concatenate([embed(texts[i : i + size]) for i in range(0, len(texts), size)])


def transformer(name: str) -> Embed:
    return partial(in_batches, load_for_embedding(name, torch.device("cpu")).embed, 64)


def centred(embed: Embed, texts: list[str]) -> ArrayLike:
    """As a student's vectors are, and as classify.py makes them."""
    vectors = unit_length(embed(texts))
    return vectors - vectors.mean(0)


def distilled(teacher: str, folder: Path) -> Embed:
    if not folder.exists():
        from model2vec.distill import distill

        distill(teacher, device="cpu").save_pretrained(folder)
    return StaticModel.from_pretrained(folder).encode


def speeds(models: dict[str, Embed], texts: list[str]) -> list[list[str]]:
    turns: dict[str, list[tuple[float, float]]] = {name: [] for name in models}
    for _, (name, embed) in itertools.product(range(3), models.items()):
        some = texts[: len(texts) // 200] if name == "teacher" else texts
        wall_began = time.perf_counter()
        cpu_began = time.process_time()
        embed(some)
        wall_rate = len(some) / (time.perf_counter() - wall_began)
        turns[name].append((wall_rate, len(some) / (time.process_time() - cpu_began)))
    medians = {
        name: map(statistics.median, zip(*rates, strict=True)) for name, rates in turns.items()
    }
    rows = [[name, *(f"{speed:,.0f}" for speed in both)] for name, both in medians.items()]
    return [["", "texts a second", "texts a CPU second"], *rows]


def main(options: Options) -> None:
    teacher = model_folder(options.teacher, "--teacher", "embed")
    rows = read_labels(options.test_file)
    texts = [row.content for row in rows]
    labels = np.unique([row.label for row in rows], return_inverse=True)[1]
    models = (
        {"base model": transformer(options.base_model)} if teacher != options.base_model else {}
    )
    models["teacher"] = transformer(teacher)
    models["teacher, centred"] = partial(centred, models["teacher"])
    for seed in options.seeds:
        run = options.output_dir / f"seed-{seed}"
        job = {"teacher": teacher, "train_file": options.train_file, "output_dir": run}
        run_script("train_static.py", **job, seed=seed, report_to="none")
        student = partial(in_batches, StaticEncoder(str(run / "model")).embed, 4096)
        models[f"student, seed {seed}"] = student
    if options.distil:
        models["model2vec's distillation"] = distilled(teacher, options.output_dir / "distilled")
    if options.public:
        models[options.public] = StaticModel.from_pretrained(options.public).encode
    table = [["", *SHOWN, "5-shot, with a negation"]]
    is_negated = np.array([bool(re.search(NEGATION, text, re.I)) for text in texts])
    for name, embed in models.items():
        scores = labelled.score_examples(embed(texts), labels)
        figures = [*(scores[metric] for metric in SHOWN), scores[SHOWN[1]][:, is_negated]]
        table.append([name, *(f"{np.nanmean(figure):.3f}" for figure in figures)])
    size = sum(path.stat().st_size for path in (run / "model").iterdir())
    print(format_table(table), f"The student's folder: {format_bytes(size)}", sep="\n\n")
    if options.timed_texts:
        timed: dict[str, Embed] = {"teacher": models["teacher"], "student": student}
        timed["the student in model2vec"] = StaticModel.from_pretrained(run / "model").encode
        many = list(itertools.islice(itertools.cycle(texts), options.timed_texts))
        print(format_table(speeds(timed, many)))


if __name__ == "__main__":
    main(parse_options(Options, description=__doc__))
