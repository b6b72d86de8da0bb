"""finetune_text.py beside the frozen base model and SetFit, on the same labelled rows.

    python benchmarks/finetune_quality.py --train_file train.tsv --test_file test.tsv \\
        --num_labels 32 --output_dir runs/reviews

For each seed it draws the labelled rows, and the rest of the training file is the corpus. Ours and
the frozen model are scored through classify.py. SetFit trains for 20 iterations, and has a balanced
head. Seconds are from launch to exit for ours, and for SetFit without its imports.
"""

import csv
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from equal_time import run_script
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from byolkit.core.console import format_table
from byolkit.core.options import option, parse_options
from byolkit.readers.labels import Rows, read_labels, split_labels
from byolkit.tokens.default_models import E5_ENCODER


@dataclass(frozen=True)
class Options:
    """The data and the contenders."""

    train_file: str = option(..., "Labelled texts. Only the drawn rows' labels are used.")
    output_dir: Path = option(..., "A new folder for the runs.")
    num_labels: int = option(..., "The number of labelled rows.", at_least=2)
    test_file: str | None = option(None, "Labelled texts to score. Default: a fifth is held out.")
    model: str = option(E5_ENCODER, "The base model.")
    multi_label: bool = option(False, "A row may have several labels.")
    chosen_rows: bool = option(False, "Label the rows that explore.py chooses, not random ones.")
    contenders: tuple[str, ...] = option(
        ("frozen", "ours"), "frozen, ours, or the name of a model from which SetFit trains."
    )
    seeds: tuple[int, ...] = option((0, 1, 2), "One draw of labels for each.", at_least=0)


class Task(NamedTuple):
    folder: Path  # with labels.csv, corpus.csv and test.csv
    labelled: Rows
    test: Rows
    seed: int


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_rows(file: str, options: Options) -> Rows:
    rows = read_labels(file, multi_label=options.multi_label)
    return [(row.content, row.label) for row in rows if row.content]


def draw_task(options: Options, seed: int) -> Task:
    folder = options.output_dir / str(seed)
    rows = read_rows(options.train_file, options)
    if options.test_file:
        test = read_rows(options.test_file, options)
    else:
        random.Random(0).shuffle(rows)
        test = rows[: len(rows) // 5]
        rows = rows[len(test) :]

    numbers = set(random.Random(seed).sample(range(len(rows)), options.num_labels))
    if options.chosen_rows:
        texts = write_csv(folder / "all.csv", ["text"], ([text] for text, _ in rows))
        sizes = {"num_to_label": options.num_labels, "num_to_check": 0, "seed": seed}
        run_script(
            "explore.py", model=options.model, input=texts, output_dir=folder / "seen", **sizes
        )
        numbers = {int(row["id"]) - 1 for row in read_csv(folder / "seen/to_label.csv")}
    labelled = [rows[number] for number in sorted(numbers)]
    corpus = ([text] for number, (text, _) in enumerate(rows) if number not in numbers)
    write_csv(folder / "labels.csv", ["text", "label"], labelled)
    write_csv(folder / "corpus.csv", ["text"], corpus)
    write_csv(folder / "test.csv", ["text"], ([text] for text, _ in test))
    return Task(folder, labelled, test, seed)


def classify(model: str | Path, task: Task, options: Options) -> list[str]:
    output = task.folder / f"{Path(model).name}.csv"
    files = {"labels_file": task.folder / "labels.csv", "input": task.folder / "test.csv"}
    run_script("classify.py", model=model, output=output, multi_label=options.multi_label, **files)
    return [row["label" if options.multi_label else "guess"] for row in read_csv(output)]


def finetune(task: Task, options: Options) -> Path:
    run_script(
        "finetune_text.py",
        model_name_or_path=options.model,
        labels_file=task.folder / "labels.csv",
        unlabelled_file=task.folder / "corpus.csv",
        multi_label=options.multi_label,
        seed=task.seed,
        output_dir=task.folder / "run",
    )
    return task.folder / "run"


def setfit(name: str, task: Task) -> tuple[list[str], float]:
    """Its guesses, and the seconds of its training. A model that needs a prompt gets it."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    from byolkit.encoders.prompts import default_prompts

    began = time.monotonic()
    prompt = default_prompts(name).text
    rows = [{"text": prompt + text, "label": label} for text, label in task.labelled]
    model = SetFitModel.from_pretrained(name, head_params={"class_weight": "balanced"})
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, num_iterations=20, seed=task.seed, save_strategy="no", report_to="none"
        )
        Trainer(model, arguments, Dataset.from_list(rows)).train()
    seconds = time.monotonic() - began
    return list(model.predict([prompt + text for text, _ in task.test], as_numpy=True)), seconds


def contend(task: Task, options: Options) -> Iterator[tuple[str, list[str], float]]:
    """Each contender's name, guesses and seconds of training."""
    for name in options.contenders:
        if name == "frozen":
            yield name, classify(options.model, task, options), 0.0
        elif name == "ours":
            began = time.monotonic()
            run = finetune(task, options)
            seconds = time.monotonic() - began
            yield name, classify(run, task, options), seconds
        else:
            yield f"SetFit from {Path(name).name}", *setfit(name, task)


def score(guesses: Sequence[str], test: Rows) -> list[float]:
    truth = [split_labels(label) for _, label in test]
    given = [split_labels(str(guess)) for guess in guesses]
    encode = MultiLabelBinarizer().fit(truth + given).transform
    tables = encode(truth), encode(given)
    macro = f1_score(*tables, average="macro", zero_division=0)
    return [accuracy_score(*tables), macro, f1_score(*tables, average="micro")]


def main(options: Options) -> None:
    figures = defaultdict(list)
    for seed in options.seeds:
        task = draw_task(options, seed)
        for name, guesses, seconds in contend(task, options):
            figures[name].append([*score(guesses, task.test), seconds])
    table = [["", "accuracy", "macro F1", "micro F1", "seconds"]]
    for name, runs in figures.items():
        table.append([name, *(f"{mean:.3f}" for mean in np.mean(runs, axis=0))])
    print(format_table(table))


if __name__ == "__main__":
    main(parse_options(Options, description=__doc__))
