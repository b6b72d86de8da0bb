"""classify.py on a labelled set, whose labels are looked up only for the rows of a sheet.

    python benchmarks/classify_quality.py --model runs/a --train_file train.csv \\
        --test_file test.csv --tables precision --num_to_label 154 --num_seeds 30
    python benchmarks/classify_quality.py --model runs/a --train_file train.csv \\
        --test_file test.csv --tables labels scores --off_topic_file other.csv --budgets 154 385

It embeds the rows once, draws each sheet as explore.py does, and calls classify.py's own functions.
To try a setting, leave --test_file out and give --skip_rows and --first_seed, so that no reported
row or seed takes part. The table `setfit` needs that package.
"""

import contextlib
import io
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from byolkit.core import pt
from byolkit.core.console import format_table
from byolkit.core.options import option, parse_options
from byolkit.embedding.calibration import Calibrated
from byolkit.embedding.classifier import Classifier, Mask
from byolkit.embedding.duplicates import first_duplicates
from byolkit.embedding.embedders import ImageEmbedder, load_models
from byolkit.embedding.labelled import LabelledVectors
from byolkit.embedding.options import InputOptions
from byolkit.jobs.classify.precision import PrecisionEstimate
from byolkit.jobs.explore.corpus import Corpus
from byolkit.jobs.explore.selection import draw_sheet
from byolkit.neighbors.search import Floats, sample
from byolkit.readers.inputs import Input
from byolkit.readers.labels import CHECK, NO_CLASS, read_labels
from byolkit.vision.labelled import image_labels

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
import classify

Figures = Iterator[tuple[str, str, float]]  # a table's row, its column, and one seed's value
Sheet = dict[int, str]  # rows of the corpus, and their purposes
Table = Literal["precision", "labels", "scores", "setfit"]


@dataclass(frozen=True)
class Options(InputOptions):
    """The data."""

    train_file: str = option(..., "The corpus: labelled texts, or a folder of images a class.")
    test_file: str | None = option(None, "New rows. Default: a quarter of the corpus, held out.")
    corpus_rows: int = option(20_000, "Take at most this many rows of the corpus.", at_least=1)
    test_rows: int = option(5000, "Take at most this many new rows.", at_least=1)
    skip_rows: int = option(0, "Pass over so many rows of the shuffled corpus.", at_least=0)
    tables: tuple[Table, ...] = option(("precision", "labels", "scores"), "The tables to make.")
    first_seed: int = option(0, "The seed of the first sheet.", at_least=0)
    num_seeds: int = option(3, "Each figure is a mean over so many sheets.", at_least=1)

    num_to_label: int = option(100, "The fit rows, in the table `precision`.", at_least=2)
    num_to_check: tuple[int, ...] = option((100, 200), "Its numbers of check rows.", at_least=0)
    precisions: tuple[float, ...] = option((0.9, 0.95), "What it asks for.", above=0, below=1)
    label_noise: float = option(0.0, "This fraction of a sheet's labels is drawn at random.")
    blank_classes: int = option(0, "The user leaves the rows of so many classes blank.")

    budgets: tuple[int, ...] = option((154, 385), "The labels, in `labels`.", at_least=2)
    off_topic_file: str | None = option(None, "Rows of no class, for `scores`. 1,000 are used.")
    left_out: int = option(20, "The classes without any label, in `scores`.", at_least=1)
    setfit_model: str = option("sentence-transformers/all-MiniLM-L6-v2", "What SetFit trains.")
    setfit_steps: int = option(200, "SetFit's steps, of 16 pairs each.", at_least=1)


class Split(NamedTuple):
    items: list[Input]
    vectors: Floats
    labels: NDArray[np.str_]

    def take(self, rows: Sequence[int] | NDArray[np.int64]) -> "Split":
        return Split([self.items[row] for row in rows], self.vectors[rows], self.labels[rows])

    def judge(self, classifier: Classifier) -> tuple[Floats, Mask]:
        """Each row's score, and whether its guess is right."""
        scores = classifier.scores(self.vectors)
        return scores.max(1), np.array(classifier.labels)[scores.argmax(1)] == self.labels


class Bench:
    def __init__(self, options: Options, device: torch.device) -> None:
        self.options = options
        self._embedder, _ = load_models(options, device, "classify", None)
        self.train = self._read(options.train_file, options.skip_rows, options.corpus_rows)
        if options.test_file:
            self.test = self._read(options.test_file, 0, options.test_rows)
        else:
            rows = np.arange(len(self.train.items))
            held_out = sample(len(rows), len(rows) // 4)
            self.test = self.train.take(held_out)
            self.train = self.train.take(np.delete(rows, held_out))
        self.unrelated = self._embedder.unrelated_vectors()
        self.off_topic = None
        if options.off_topic_file:
            items = list(self._embedder.inputs(options.off_topic_file, "--off_topic_file"))
            self.off_topic = self._embedder.encode([items[n] for n in sample(len(items), 1000)])[1]
        firsts = first_duplicates(self._embedder, self.train.items, self.train.vectors)
        self.corpus = Corpus(self.train.vectors, firsts)

    def chosen_rows(self, seed: int, count: int, num_to_check: int = 0) -> Sheet:
        return draw_sheet(self.corpus, count, num_to_check, seed)

    def random_rows(self, seed: int, count: int) -> Sheet:
        rows = np.random.default_rng(seed).permutation(self.corpus.originals)[:count]
        return dict.fromkeys(rows.tolist(), "")

    def rows_of_each_class(self, seed: int, count: int, without: Sequence[str] = ()) -> Sheet:
        shuffled = np.random.default_rng(seed).permutation(self.corpus.originals)
        labels = self.train.labels[shuffled]
        rows = [shuffled[labels == name][:count] for name in np.setdiff1d(labels, without)]
        return dict.fromkeys(np.concatenate(rows).tolist(), "")

    def filled_in(self, sheet: Sheet, seed: int) -> LabelledVectors:
        """As `read_labels` reads it: a blank check row is of no class, and a blank fit row lost."""
        rng = np.random.default_rng([seed, 1])
        classes = rng.permutation(np.unique(self.train.labels))
        blank, named = np.split(classes, [self.options.blank_classes])
        labels = {}
        for row, purpose in sheet.items():
            if self.train.labels[row] not in blank:
                is_slip = rng.random() < self.options.label_noise
                labels[row] = str(rng.choice(named) if is_slip else self.train.labels[row])
            elif purpose == CHECK:
                labels[row] = NO_CLASS
        purposes = [sheet[row] for row in labels]
        vectors = self.train.vectors[list(labels)]
        return LabelledVectors.of(list(labels.values()), vectors, purposes=purposes)

    def rest(self, sheet: Sheet) -> Split:
        """The rows of the corpus that are not in the sheet, and repeat none that is."""
        distinct = self.corpus.distinct_of
        return self.train.take(np.flatnonzero(~np.isin(distinct, distinct[list(sheet)])))

    def fit(self, labelled: LabelledVectors, unlabelled: Split | None = None) -> Calibrated:
        with contextlib.redirect_stdout(io.StringIO()):
            return classify.fit(labelled, self.unrelated, unlabelled and unlabelled.vectors)

    def _read(self, name: str, skip: int, count: int) -> Split:
        if isinstance(self._embedder, ImageEmbedder):
            items = [row._replace(content=row.name) for row in image_labels(name, None)]
        else:
            items = read_labels(name, exact=True)
        rows = np.sort(np.random.default_rng(0).permutation(len(items))[skip : skip + count])
        items, vectors = self._embedder.encode([items[row] for row in rows])
        return Split(items, vectors, np.array([item.label for item in items]))


def precision(bench: Bench, seed: int) -> Figures:
    """How often the asked precision is kept. A run that labels nothing keeps it."""
    for num_to_check in bench.options.num_to_check:
        sheet = bench.chosen_rows(seed, bench.options.num_to_label, num_to_check)
        labelled = bench.filled_in(sheet, seed)
        rest = bench.rest(sheet)
        for note, unlabelled in (("", None), (", --unlabelled_file", rest)):
            classifier, held_out = bench.fit(labelled, unlabelled)
            rows = labelled.is_random
            estimate = PrecisionEstimate(classifier, held_out[rows], labelled.truth[rows])
            judged = {"corpus": rest.judge(classifier), "new": bench.test.judge(classifier)}
            for asked in bench.options.precisions:
                row = f"{asked:g}, {num_to_check} check rows{note}"
                threshold = estimate.threshold_for(asked)
                for name, (scores, is_right) in judged.items():
                    given = is_right[scores >= threshold]
                    yield row, f"{name}: kept", given.sum() >= asked * len(given)
                    yield row, f"{name}: labelled", len(given) / len(scores)
                    yield row, f"{name}: hindsight", best_coverage(scores, is_right, asked)
                yield row, "runs without a label", not estimate.at(threshold).coverage


def best_coverage(scores: Floats, is_right: Mask, asked: float) -> float:
    """The fraction of rows that the best threshold in hindsight labels."""
    counts = np.arange(1, len(scores) + 1)
    is_kept = is_right[np.argsort(-scores)].cumsum() >= asked * counts
    return counts[is_kept].max(initial=0) / len(scores)


def labels(bench: Bench, seed: int) -> Figures:
    """The accuracy from random and from chosen rows."""
    for count in bench.options.budgets:
        for name, draw in (("random", bench.random_rows), ("chosen", bench.chosen_rows)):
            sheet = draw(seed, count)
            labelled = bench.filled_in(sheet, seed)
            row = f"{count} {name} rows"
            for note, unlabelled in (("", None), (", with the corpus", bench.rest(sheet))):
                scores, is_right = bench.test.judge(bench.fit(labelled, unlabelled).classifier)
                yield row, f"accuracy{note}", is_right.mean()
                yield row, f"calibration error{note}", calibration_error(scores, is_right)


def scores(bench: Bench, seed: int) -> Figures:
    """How the score and the default threshold treat rows of no class, and of a missing class."""
    missing = np.random.default_rng(seed).permutation(np.unique(bench.train.labels))
    missing = missing[: bench.options.left_out].tolist()
    for count in (2, 5, 10, 20):
        row = f"{count} random rows a class"
        labelled = bench.filled_in(bench.rows_of_each_class(seed, count), seed)
        classifier = bench.fit(labelled).classifier
        found, is_right = bench.test.judge(classifier)
        yield row, "accuracy", is_right.mean()
        yield row, "calibration error", calibration_error(found, is_right)
        yield row, "labelled", (found >= classifier.threshold).mean()
        if bench.off_topic is not None:
            off_topic = classifier.scores(bench.off_topic).max(1)
            yield row, "off-topic labelled", (off_topic >= classifier.threshold).mean()
            yield row, "off-topic AUROC", auroc(found, off_topic)
        labelled = bench.filled_in(bench.rows_of_each_class(seed, count, missing), seed)
        found, _ = bench.test.judge(bench.fit(labelled).classifier)
        is_missing = np.isin(bench.test.labels, missing)
        yield row, "left-out AUROC", auroc(found[~is_missing], found[is_missing])


def calibration_error(scores: Floats, is_right: Mask) -> float:
    """The expected calibration error, in ten bins."""
    bins = np.minimum(10 * scores, 9).astype(int)
    return abs(np.bincount(bins, scores - is_right)).sum() / len(scores)


def auroc(positives: Floats, negatives: Floats) -> float:
    is_positive = np.arange(len(positives) + len(negatives)) < len(positives)
    return roc_auc_score(is_positive, np.append(positives, negatives))


def setfit(bench: Bench, seed: int) -> Figures:
    """Its default head favours the classes that got most labels, so a balanced one is tried too."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    usual = {"save_strategy": "no", "report_to": "none", "max_steps": bench.options.setfit_steps}
    for count in bench.options.budgets:
        for name, draw in (("random", bench.random_rows), ("chosen", bench.chosen_rows)):
            train = bench.train.take(list(draw(seed, count)))
            texts = [item.content for item in train.items]
            data = Dataset.from_dict({"text": texts, "label": train.labels.tolist()})
            model = SetFitModel.from_pretrained(bench.options.setfit_model)
            with tempfile.TemporaryDirectory() as folder:
                Trainer(model, TrainingArguments(folder, seed=seed, **usual), data).train()
            vectors = model.encode(texts)
            test_vectors = model.encode([item.content for item in bench.test.items])
            for head, weights in (("default", None), ("balanced", "balanced")):
                model.model_head.set_params(class_weight=weights)
                guesses = model.model_head.fit(vectors, train.labels).predict(test_vectors)
                yield f"{count} {name} rows", f"{head} head", (guesses == bench.test.labels).mean()


def report(bench: Bench, table: Table) -> None:
    """Print the mean over the seeds of each figure."""
    measure = {"precision": precision, "labels": labels, "scores": scores, "setfit": setfit}[table]
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for seed in range(bench.options.num_seeds):
        for row, column, value in measure(bench, bench.options.first_seed + seed):
            values[row][column].append(value)
    columns = list(next(iter(values.values())))
    rows = [
        [row, *(f"{np.mean(cells[column]):.3f}" for column in columns)]
        for row, cells in values.items()
    ]
    print(format_table([[table, *columns], *rows]), end="\n\n", flush=True)


if __name__ == "__main__":
    OPTIONS = parse_options(Options, description=__doc__)
    with pt.launch_job(num_threads=OPTIONS.num_threads) as accelerator:
        BENCH = Bench(OPTIONS, accelerator.device)
        for name in OPTIONS.tables:
            report(BENCH, name)
