"""classify.py from a few labelled rows a class, beside SetFit on the same rows.

    python benchmarks/classify_quality.py --adapted runs/a --train_file train.csv \\
        --test_file test.csv --output_dir runs/classify --minutes 6

Give SetFit the --minutes that adapting took. A seed chooses the labelled rows.
"""

import csv
import random
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from equal_time import Contest, run_script

from byolkit.base.console import format_table
from byolkit.options import option, parse_options
from byolkit.readers.labels import Rows, labelled_columns, read_labelled
from byolkit.runs.hardware import keep_freed_memory


@dataclass
class Options(Contest):
    """The models and the data."""

    adapted: Path = option(..., "A text run on the training file's texts.")
    train_file: str = option(..., "Labelled texts, to draw the examples from.")
    test_file: str = option(..., "Labelled texts to score.")
    start: str = option("sentence-transformers/all-MiniLM-L6-v2", "What that run began with.")
    shots: int = option(5, "Examples for each class.", at_least=1)


def classify(
    options: Options, model: object, int8: bool, examples: Rows, texts: list[str]
) -> list[str]:
    labels, output = options.output_dir / "labels.csv", options.output_dir / "predictions.csv"
    with labels.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *examples])
    run_script(
        "classify.py",
        model=model,
        labels_file=labels,
        input=options.test_file,
        output=output,
        int8=int8,
    )
    with output.open(newline="") as file:
        return [row["label"] for row in csv.DictReader(file)]


def setfit(options: Options, examples: Rows, texts: list[str]) -> list[str]:
    """With its defaults, for as many steps as fit."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    def trained(steps: int) -> SetFitModel:
        model, data = (
            SetFitModel.from_pretrained(options.start),
            [{"text": t, "label": c} for t, c in examples],
        )
        arguments = TrainingArguments(
            str(options.output_dir), max_steps=steps, save_strategy="no", report_to="none"
        )
        Trainer(model, arguments, Dataset.from_list(data)).train()
        return model

    keep_freed_memory()  # as the scripts do
    seconds = []
    for steps in (5, 5, 45):
        began = time.monotonic()
        trained(steps)
        seconds.append(time.monotonic() - began)
    steps, began = round(60 * options.minutes * 40 / (seconds[2] - seconds[1])), time.monotonic()
    model = trained(steps)
    print(f"SetFit took {steps} steps in {(time.monotonic() - began) / 60:.1f} minutes.")
    return list(model.predict(texts))


def main(options: Options) -> None:
    options.output_dir.mkdir(parents=True, exist_ok=True)
    train, test = (
        read_labelled(f, labelled_columns(None, None))[0]
        for f in (options.train_file, options.test_file)
    )
    contenders = {
        "untouched": partial(classify, options, options.start, False),
        "adapted": partial(classify, options, options.adapted, False),
        "adapted-int8": partial(classify, options, options.adapted, True),
        "setfit": partial(setfit, options),
    }
    table = [["test accuracy", *(f"seed {seed}" for seed in options.seeds)]]
    for name in options.rows or contenders:
        table.append([name])
        for seed in options.seeds:
            rng, classes = random.Random(seed), sorted({label for _, label in train})
            examples = [
                row
                for c in classes
                for row in rng.sample([r for r in train if r[1] == c], options.shots)
            ]
            guesses = contenders[name](examples, [text for text, _ in test])
            right = sum(guess == label for guess, (_, label) in zip(guesses, test, strict=True))
            table[-1].append(f"{right / len(test):.4f}")
    print(format_table(table))


if __name__ == "__main__":
    main(parse_options(Options, description=__doc__))
