"""explore.py and classify.py on a labelled set, whose labels are looked up only where they ask.

    python benchmarks/classify_quality.py --model runs/a --train_file train.csv \\
        --test_file test.csv --off_topic_file other.csv --budgets 154 385

The peers are optional: add setfit or bertopic to --tables, once they are installed.
It calls the scripts' own functions on cached vectors. Without --test_file, a fifth of the training
rows is held out, which is the way to try a setting. Each figure is a mean over the seeds.
"""

import contextlib
import io
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import roc_auc_score
from sklearn.metrics.cluster import contingency_matrix

from byolkit.core import pt
from byolkit.core.console import format_table
from byolkit.core.options import option, parse_options
from byolkit.embedding.classifier import Classifier
from byolkit.embedding.duplicates import first_duplicates
from byolkit.embedding.embedders import load_models
from byolkit.embedding.options import InputOptions
from byolkit.neighbors.search import Floats, Rows, SmoothedCorpus, sample

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
import classify
import explore

Figures = Iterator[tuple[str, str, float]]  # a row, a column and a value
Table = Literal["labels", "scores", "precision", "groups", "setfit", "bertopic"]


@dataclass(frozen=True)
class Options(InputOptions):
    """The data."""

    train_file: str = option(..., "Labelled texts, or class folders: the corpus.")
    test_file: str | None = option(None, "The same, to score.")
    off_topic_file: str | None = option(None, "Rows of no class. 1,000 are used.")
    budgets: tuple[int, ...] = option((154, 385), "Numbers of labels.", at_least=2)
    left_out: int = option(20, "Classes that get no label, in one test.", at_least=1)
    seeds: tuple[int, ...] = option((0, 1, 2), "Of the rows' choice.", at_least=0)
    tables: tuple[Table, ...] = option(("labels", "scores", "precision", "groups"), "To make.")
    setfit_start: str = option("sentence-transformers/all-MiniLM-L6-v2", "What SetFit trains.")
    setfit_steps: int = option(200, "Of 16 pairs.", at_least=1)


class Bench:
    def __init__(self, options: Options, device: Any) -> None:
        embedder, _ = load_models(options, device, "classify", None)
        items, vectors = embedder.encode(embedder.labelled(options.train_file))
        if options.test_file:
            asked, self.test = embedder.encode(embedder.labelled(options.test_file))
        else:
            held = sample(len(items), len(items) // 5)
            asked, self.test = [items[row] for row in held], vectors[held]
            kept = np.delete(np.arange(len(items)), held)
            items, vectors = [items[row] for row in kept], vectors[kept]
        self.options, self.unrelated_vectors, self.off_topic = (
            options,
            embedder.unrelated_vectors(),
            None,
        )
        if options.off_topic_file:
            rows = list(embedder.inputs(options.off_topic_file, "--off_topic_file"))
            self.off_topic = embedder.encode([rows[n] for n in sample(len(rows), 1000)])[1]
        originals, self.stand_in = np.unique(
            first_duplicates(embedder, items, vectors), return_inverse=True
        )
        self.all_labels = np.array([item.label for item in items])
        self.vectors, self.labels = vectors[originals], self.all_labels[originals]
        self.texts = [items[row].content for row in originals]
        self.test_texts, self.truth = [i.content for i in asked], np.array([i.label for i in asked])
        self.pile = SmoothedCorpus(self.vectors, 10)
        self.points = explore.main_axes(self.pile.smooth)

    def sheet(self, seed: int, to_label: int, to_check: int = 0, known: Any = None) -> dict:
        sizes: Any = {"num_to_label": to_label, "num_to_check": to_check, "seed": seed}
        options = explore.Options(model="", input="", output_dir="", **sizes)
        return explore.sheet_of(options, self.pile, self.points, self.stand_in, known)

    def drawn(self, seed: int, count: int) -> dict[int, str]:
        return dict.fromkeys(np.random.default_rng(seed).permutation(len(self.labels))[:count], "")

    def shots(self, seed: int, count: int, without: Any = ()) -> dict[int, str]:
        rng, names = np.random.default_rng(seed), np.setdiff1d(self.labels, without)
        rows = (rng.permutation(np.flatnonzero(self.labels == name))[:count] for name in names)
        return dict.fromkeys(np.concatenate(list(rows)), "")

    def fit(self, sheet: dict[int, str], *, with_pile: bool = False) -> tuple[Any, Floats, Any]:
        rows = list(sheet)
        names, classes = np.unique(self.labels[rows], return_inverse=True)
        purposes = np.array(list(sheet.values()))
        known = classify.Labelled(self.vectors[rows], classes, names.tolist(), purposes)
        pile = SmoothedCorpus(np.delete(self.vectors, rows, 0), len(names)) if with_pile else None
        with contextlib.redirect_stdout(io.StringIO()):
            return *classify.fit(known, self.unrelated_vectors, pile), known

    def marks(self, classifier: Classifier) -> tuple[Floats, np.ndarray]:
        """Each test row's score, and whether its guess is right."""
        scores = classifier.scores(self.test)
        return scores.max(1), np.array(classifier.labels)[scores.argmax(1)] == self.truth


def calibration_error(scores: Floats, is_right: np.ndarray) -> float:
    bins = np.minimum(10 * scores, 9).astype(int)
    return abs(np.bincount(bins, scores - is_right)).sum() / len(scores)


def auroc(own: Floats, others: Floats) -> float:
    return roc_auc_score(np.arange(len(own) + len(others)) < len(own), np.append(own, others))


def matched(labels: np.ndarray, groups: Rows) -> float:
    """Accuracy under the best pairing of groups with classes."""
    counts = contingency_matrix(labels, groups)
    return counts[linear_sum_assignment(-counts)].sum() / len(labels)


def labels(bench: Bench, seed: int) -> Figures:
    for count in bench.options.budgets:
        for name, sheet in (("random", bench.drawn), ("chosen", bench.sheet)):
            rows, row = sheet(seed, count), f"{count} {name} rows"
            for note, with_pile in (("", False), (", with the corpus", True)):
                scores, is_right = bench.marks(bench.fit(rows, with_pile=with_pile)[0])
                yield row, f"accuracy{note}", is_right.mean()
                yield row, f"calibration error{note}", calibration_error(scores, is_right)
    fewest, most = min(bench.options.budgets), max(bench.options.budgets)
    if fewest < most:
        rows = bench.sheet(seed, fewest)
        rows |= bench.sheet(seed, most - fewest, known=bench.fit(rows)[0])
        for note, with_pile in (("", False), (", with the corpus", True)):
            is_right = bench.marks(bench.fit(rows, with_pile=with_pile)[0])[1]
            yield f"{most} in two rounds", f"accuracy{note}", is_right.mean()


def scores(bench: Bench, seed: int) -> Figures:
    absent = np.random.default_rng(seed).permutation(np.unique(bench.labels))
    absent = absent[: bench.options.left_out]
    for count in (2, 5, 10, 20):
        classifier, row = bench.fit(bench.shots(seed, count))[0], f"{count} random rows a class"
        found, is_right = bench.marks(classifier)
        yield row, "accuracy", is_right.mean()
        yield row, "calibration error", calibration_error(found, is_right)
        if bench.off_topic is not None:
            theirs = classifier.scores(bench.off_topic).max(1)
            yield row, "off-topic AUROC", auroc(found, theirs)
            yield row, "off-topic above 0.5", (theirs >= 0.5).mean()
        found = bench.marks(bench.fit(bench.shots(seed, count, absent))[0])[0]
        is_absent = np.isin(bench.truth, absent)
        yield row, "left-out AUROC", auroc(found[~is_absent], found[is_absent])


def precision(bench: Bench, seed: int) -> Figures:
    for count in bench.options.budgets:
        rows = bench.sheet(seed, count, 100)
        for note, with_pile in (("", False), (", with the corpus", True)):
            classifier, held, known = bench.fit(rows, with_pile=with_pile)
            were_right = (held.argmax(1) == known.classes)[known.is_random]
            threshold = classify.threshold_for(0.95, held.max(1)[known.is_random], were_right)
            found, is_right = bench.marks(classifier)
            row = f"{count} + 100 check rows{note}"
            yield row, "precision, asked for 0.95", is_right[found >= threshold].mean()
            yield row, "routed", (found >= threshold).mean()
            yield row, "printed accuracy", were_right.mean()
            yield row, "test accuracy", is_right.mean()


def groups(bench: Bench, seed: int) -> Figures:
    count, is_new = len(np.unique(bench.labels)), np.zeros(len(bench.labels), bool)
    found = explore.grouped(bench.points, is_new, count, seed)[bench.stand_in]
    yield f"{count} groups", "clustering accuracy", matched(bench.all_labels, found)
    yield f"{count} groups", "its own number", explore.number_of_groups(bench.points, seed)


def bertopic(bench: Bench, seed: int) -> Figures:
    """With its defaults, on the same vectors. An unassigned row counts as wrong."""
    from bertopic import BERTopic
    from umap import UMAP

    reducer = UMAP(15, 5, metric="cosine", min_dist=0.0, low_memory=False, random_state=seed)
    model = BERTopic(umap_model=reducer, nr_topics=len(np.unique(bench.labels)) + 1)
    found = np.array(model.fit_transform(bench.texts, bench.vectors)[0])[bench.stand_in]
    has_topic = found >= 0
    accuracy = matched(bench.all_labels[has_topic], found[has_topic]) * has_topic.mean()
    yield "BERTopic", "clustering accuracy", accuracy
    yield "BERTopic", "unassigned", 1 - has_topic.mean()


def setfit(bench: Bench, seed: int) -> Figures:
    """Its default head favours the classes that got most labels, so a balanced one is tried too."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    usual = {"save_strategy": "no", "report_to": "none", "max_steps": bench.options.setfit_steps}
    for count in bench.options.budgets:
        for name, sheet in (("random", bench.drawn), ("chosen", bench.sheet)):
            rows = [{"text": bench.texts[n], "label": bench.labels[n]} for n in sheet(seed, count)]
            model = SetFitModel.from_pretrained(bench.options.setfit_start)
            with tempfile.TemporaryDirectory() as folder:
                settings = TrainingArguments(folder, seed=seed, **usual)
                Trainer(model, settings, Dataset.from_list(rows)).train()
            known, test = model.encode([r["text"] for r in rows]), model.encode(bench.test_texts)
            for head, weights in (("default", None), ("balanced", "balanced")):
                model.model_head.set_params(class_weight=weights)
                guesses = model.model_head.fit(known, [r["label"] for r in rows]).predict(test)
                yield f"{count} {name} rows", f"{head} head", (guesses == bench.truth).mean()


def report(bench: Bench, measure: Callable[[Bench, int], Figures]) -> None:
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for seed in bench.options.seeds:
        for row, column, value in measure(bench, seed):
            values[row][column].append(value)

    def cell(some: list[float]) -> str:
        return f"{np.mean(some):.3f} ({min(some):.3f} to {max(some):.3f})" if some else "-"

    columns = list(next(iter(values.values())))
    rows = [[row, *(cell(own[column]) for column in columns)] for row, own in values.items()]
    print(format_table([[measure.__name__, *columns], *rows]), end="\n\n", flush=True)


if __name__ == "__main__":
    OPTIONS = parse_options(Options, description=__doc__)
    with pt.launch_job(num_threads=OPTIONS.num_threads) as accelerator:
        BENCH = Bench(OPTIONS, accelerator.device)
        for table in OPTIONS.tables:
            report(BENCH, globals()[table])
