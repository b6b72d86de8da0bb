"""Label texts or images from a few labelled rows, or from the names of the classes alone.

    python scripts/classify.py --model runs/a --labels_file seen/to_label.csv \\
        --unlabelled_file pile.csv --input pile.csv --output routed.csv --precision 0.95 \\
        --save_classifier router.safetensors
    python scripts/classify.py --model runs/a --classifier router.safetensors --input more.csv \\
        --output more-routed.csv

The output has one row for each input, in order: id, label, score, guess, runner_up, and the text
or path. The score is the chance that the guess is right. Below the threshold, the label is empty.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from byolkit.core.console import escaped, format_table, listing, say
from byolkit.core.options import UserError, check_files, option, parse_options
from byolkit.embedding.options import InputOptions


@dataclass(frozen=True)
class Options(InputOptions):
    """Classifying."""

    unlabelled_file: str | None = option(None, "A corpus to learn from, beside the labels.")
    save_classifier: str | None = option(None, "Write the classifier and its threshold here.")
    output: str | None = option(None, "The CSV file to write.")
    output_dir: str | None = option(None, "A new folder, for copies of the images by label.")
    precision: float | None = option(
        None, "Set the threshold so that this share of the labels is right.", above=0, below=1
    )
    threshold: float | None = option(
        None, "Or set it yourself. Default: the stored one, else 0.", at_least=0, at_most=1
    )

    def check(self) -> None:
        super().check()
        if not (self.labels_file or self.classifier):
            raise UserError("give either --labels_file, to fit a classifier, or --classifier.")
        has_output = bool(self.output or self.output_dir)
        if bool(self.input) != has_output or (self.classifier and not self.input):
            raise UserError("to label new rows, give both --input and --output.")
        if self.classifier and (self.precision or self.unlabelled_file):
            raise UserError("--precision and --unlabelled_file need --labels_file, to fit anew.")
        if self.precision and self.threshold is not None:
            raise UserError("--precision sets the threshold. Leave it or --threshold out.")
        if self.output_dir and any(Path(self.output_dir).glob("*")):
            raise UserError(f"--output_dir: {self.output_dir} holds files. Choose a new folder.")
        if Path(self.output or "").suffix.lower() in (".xlsx", ".parquet", ".json", ".jsonl"):
            raise UserError(f"--output: the labels are a CSV file. Do not call it {self.output}.")
        inputs = "labels_file", "unlabelled_file", "classifier", "input"
        check_files(self, *inputs, outputs=["save_classifier"])


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__)

import numpy as np
import torch
from scipy.stats import binomtest

from byolkit.core import pt
from byolkit.embedding import sheets
from byolkit.embedding.classifier import Classifier, one_hot
from byolkit.embedding.duplicates import first_duplicates
from byolkit.embedding.embedders import Embedder, load_labelled, load_models
from byolkit.neighbors.search import Floats, Rows, SmoothedCorpus, condensed, mean_of, sample
from byolkit.readers.inputs import Input

FOLDS = 10
SHARPNESS, SHARPNESS_WITH_A_PILE = 8.0, 6.5  # about the best on most sets
PILE_ROWS, PILE_ANCHORS = 20_000, 1000  # more would add time, and little else


class Labelled(NamedTuple):
    vectors: Floats
    classes: Rows  # each row's place in `labels`
    labels: list[str]
    purposes: np.ndarray  # "fit" or "check" in explore.py's sheet, "name" for a class's, else ""

    @property
    def is_telling(self) -> np.ndarray:
        """The rows whose held-out guesses say something. A class's only row cannot be guessed,
        but if it was drawn at random it shows how often a class is missing."""
        has_kin = np.bincount(self.classes)[self.classes] > 1
        return (has_kin & (self.purposes != "name")) | (self.purposes == "check")

    @property
    def is_random(self) -> np.ndarray:
        """The rows that may stand for new data. Chosen rows are central, and so too easy."""
        if np.isin(self.purposes, ["fit", "check"]).any():
            return self.purposes == "check"
        return (self.purposes != "name") & (self.is_telling.mean() > 0.5)


Learner = Callable[[Floats, Floats], Classifier]  # from vectors and their one-hot targets


def with_the_pile(
    pile: SmoothedCorpus, plain: Classifier, vectors: Floats, targets: Floats
) -> Classifier:
    """Guess the corpus's labels, and learn from those too. `plain` lends its calibration."""
    # Rows are easier to tell apart when each is replaced by its neighbourhood.
    teacher = Classifier.fit(plain.labels, pile.around(vectors), targets)
    guesses = teacher.scores(mean_of(pile.smooth, pile.neighbors))
    # A region that no label explains must stay unsure: it may be a class that nobody has named.
    judge = Classifier.fit(plain.labels, vectors, targets)
    judge.calibration = plain.calibration
    trust = judge.scores(pile.vectors).max(1)[pile.neighbors].mean(1, keepdims=True)
    anchors, guesses = condensed(pile.vectors, trust * guesses, PILE_ANCHORS)
    return Classifier.fit(
        plain.labels, np.vstack([vectors, anchors]), np.vstack([targets, guesses])
    )


def edge_of_the_classes(own: Floats, unrelated_vectors: Floats) -> tuple[float, float]:
    """The nearness at which a row is as likely off-topic as not, and the width of that doubt.

    It lies a third of the way from the strangers to the held-out rows, and below nearly all these.
    """
    far = float(np.median(unrelated_vectors))
    own = np.append(own, [far + (1 - far) / 4] * 5)  # usual values stand in where rows are few
    fringe, middle = np.quantile(own, [0.05, 0.5]).tolist()
    edge = min(far + (middle - far) / 3, fringe)
    return edge, max((middle - edge) / 6, 1e-3)


def calibrated(
    learn: Learner, known: Labelled, unrelated_vectors: Floats, usual: float
) -> tuple[Classifier, Floats]:
    """The classifier, and each labelled row's scores from one that has not seen the row."""
    targets = one_hot(known.classes, len(known.labels))
    logits, nearness = torch.zeros(targets.shape), torch.zeros(len(targets))
    folds = known.classes.argsort(kind="stable").argsort() % FOLDS  # each class is spread over all
    for out in (folds == fold for fold in np.unique(folds) if known.is_telling.any()):
        trial = learn(known.vectors[~out], targets[~out])
        held = torch.tensor(known.vectors[out])
        logits[out], nearness[out] = trial.logits(held), trial.similarity(held)

    classifier, telling = learn(known.vectors, targets), known.is_telling
    far = classifier.similarity(torch.tensor(unrelated_vectors)).numpy()
    classifier.calibration[1:] = torch.tensor(edge_of_the_classes(nearness[telling].numpy(), far))
    # The sharpness under which the held-out scores best foretell which guesses are right.
    is_right, costs = logits.argmax(1).numpy() == known.classes, {}
    for sharpness in usual * np.geomspace(1 / 8, 4, 51):
        classifier.calibration[0] = sharpness
        scores = 0.005 + 0.99 * classifier.probabilities(logits, nearness).amax(1).numpy()
        surprise = -np.log(np.where(is_right, scores, 1 - scores))[telling].sum()
        # It takes many rows to move it, and more to raise it: a few are easily all right.
        costs[sharpness] = (
            surprise + (12 if sharpness > usual else 3) * np.log(sharpness / usual) ** 2
        )
    classifier.calibration[0] = min(costs, key=costs.__getitem__)
    return classifier, classifier.probabilities(logits, nearness).numpy()


def fit(
    known: Labelled, unrelated_vectors: Floats, pile: SmoothedCorpus | None
) -> tuple[Classifier, Floats]:
    plain = calibrated(partial(Classifier.fit, known.labels), known, unrelated_vectors, SHARPNESS)
    if pile is None:
        return plain
    taught = calibrated(
        partial(with_the_pile, pile, plain[0]), known, unrelated_vectors, SHARPNESS_WITH_A_PILE
    )
    was, now = (held.argmax(1) == known.classes for _, held in (plain, taught))
    gains = (now.astype(int) - was)[known.is_telling]
    if gains.sum() < -np.sqrt(abs(gains).sum()):  # worse, by more than a standard error
        say("The unlabelled rows made the held-out guesses worse, and are left out.")
        return plain
    say(f"Learned from {len(pile.vectors):,} unlabelled rows too.")
    return taught


def threshold_for(precision: float, scores: Floats, is_right: np.ndarray) -> float:
    """The lowest at which both the random rows and their own scores promise the precision.

    With no rows to ask, it is the precision itself: then every routed row has that chance.
    """
    for threshold in np.arange(round(min(precision, 0.5) * 1000), 1000) / 1000:
        routed = scores >= threshold
        if not routed.any():
            return max(float(threshold), precision)
        # Half a mistake is added, since a few rows are often all right by luck.
        observed = is_right[routed].sum() / (routed.sum() + 0.5 * (threshold < precision))
        if min(observed, scores[routed].mean()) >= precision:
            return float(threshold)
    return 1.0


def review(known: Labelled, held: Floats, ids: list[str], threshold: float) -> None:
    """Print what the held-out rows say of the classifier, and of the labels."""
    names, guesses, scores = np.array(known.labels, object), held.argmax(1), held.max(1)
    is_right, asked = guesses == known.classes, known.is_random
    if not asked.any():
        say(
            "Its accuracy is unknown: no labelled row was drawn at random. Label some of "
            "explore.py's --num_to_check rows, or a few random rows of each class."
        )
    else:
        sheets.print_classes(names[known.classes], names[guesses], asked)
        low, high = binomtest(is_right[asked].sum(), asked.sum()).proportion_ci(method="wilson")
        which = "check rows" if "check" in known.purposes else "rows, if they are a fair sample"
        say(
            f"Accuracy {is_right[asked].mean():.3f} (95% interval {low:.3f} to {high:.3f}), "
            f"cross-validated on {asked.sum():,} {which}."
        )
        table = [["threshold", "routed", "precision"]]
        for least in sorted({0.5, 0.7, 0.9, threshold} - {0}):
            routed = is_right[asked & (scores >= least)]
            precision = f"{routed.mean():.3f}" if len(routed) else "-"
            table.append([f"{least:g}", f"{len(routed) / asked.sum():.0%}", precision])
        say(format_table(table))

    # A slip leaves its own class no chance at all, where a hard row has it as the runner-up.
    odds = scores / (held[np.arange(len(held)), known.classes] + 1e-30)
    odds *= known.is_telling & (np.bincount(known.classes)[known.classes] > 1)
    most = np.clip(len(odds) // 20, 10, 30)
    suspects = [row for row in np.argsort(-odds, kind="stable")[:most] if odds[row] > 3]
    if suspects:
        say("Suspect labels, the likeliest mistake first:")
    for row in suspects:
        given, guess = names[known.classes[row]], names[guesses[row]]
        say(escaped(f"  {ids[row]}: labelled {given}, but looks like {guess} ({scores[row]:.2f})"))


def train(options: Options, embedder: Embedder, items: list[Input], vectors: Floats) -> Classifier:
    labels = sorted({item.label for item in items})
    if len(labels) < 2:
        raise UserError(
            f"--labels_file has {len(items):,} usable rows in {len(labels)} classes "
            f"({listing(labels)}). Label rows of two classes at least, or check --label_column."
        )
    # A row and its copy would vouch for each other, so they count once.
    classes = np.searchsorted(np.array(labels, object), [item.label for item in items])
    pairs = np.c_[first_duplicates(embedder, items, vectors), classes]
    kept = np.sort(np.unique(pairs, axis=0, return_index=True)[1])
    purposes = np.array([items[row].purpose for row in kept])
    known = Labelled(vectors[kept], classes[kept], labels, purposes)
    repeats = f"; {len(items) - len(kept):,} more repeat one of them" * (len(kept) < len(items))
    say(f"Fitting on {len(kept):,} rows in {len(labels):,} classes{repeats}.")

    pile = None
    if options.unlabelled_file:
        columns = options.text_column, options.id_column
        rows = embedder.inputs(options.unlabelled_file, "--unlabelled_file", *columns)
        seen = set(map(embedder.key, items))  # held-out rows must be as new to it as later ones
        new = [row for key, row in {embedder.key(r): r for r in rows}.items() if key not in seen]
        _, unlabelled = embedder.encode([new[row] for row in sample(len(new), PILE_ROWS)])
        pile = SmoothedCorpus(unlabelled, len(labels)) if len(unlabelled) > len(labels) else None

    classifier, held = fit(known, embedder.unrelated_vectors(), pile)
    classifier.encoder, classifier.threshold = embedder.fingerprint, options.threshold or 0.0
    if options.precision:
        scores, is_right = held.max(1), held.argmax(1) == known.classes
        asked = known.is_random
        classifier.threshold = threshold_for(options.precision, scores[asked], is_right[asked])
    review(known, held, [items[row].id or items[row].name for row in kept], classifier.threshold)
    if options.precision:
        basis = "" if known.is_random.any() else ", by the scores alone"
        say(
            f"The threshold for precision {options.precision:g} is {classifier.threshold:g}{basis}."
        )
    return classifier


def predictions(
    options: Options, embedder: Embedder, classifier: Classifier, labelled: list[Input]
) -> Iterator[list[Any]]:
    # The user's own label stays. The id decides only among equal rows with different labels.
    own: dict[bytes, dict[str | None, str]] = {}
    for item in labelled:
        own.setdefault(embedder.key(item), {})[item.id] = item.label
    inputs = embedder.inputs(options.input or "", "--input", options.text_column, options.id_column)
    counts = Counter[str]()
    for items, vectors in embedder.batches(inputs):
        for item, scores in zip(items, classifier.scores(vectors), strict=True):
            if np.isnan(scores[0]):
                counts["unusable"] += 1
                yield [item.id, "", "", "", "", item.content]
                continue
            guess, runner_up = (classifier.labels[n] for n in (-scores).argsort(kind="stable")[:2])
            label = guess if scores.max() >= classifier.threshold else ""
            if given := own and own.get(embedder.key(item)):
                label = given.get(item.id) or next(iter(given.values()))
            counts["labelled by you" if given else "labelled" if label else "below threshold"] += 1
            if options.output_dir:
                sheets.copy_into(Path(options.output_dir), label, item.content)
            yield [item.id, label, f"{scores.max():.6f}", guess, runner_up, item.content]
    if counts.total() == counts["unusable"]:
        raise UserError("--input holds nothing that can be classified. Check the path.")
    say(f"{counts.total():,} rows: " + ", ".join(f"{n:,} {what}" for what, n in counts.items()))


def classify(options: Options, device: torch.device) -> None:
    embedder, classifier = load_models(options, device, "classify", options.classifier)
    if options.output_dir and embedder.column != "path":
        raise UserError("--output_dir sorts images into folders. For texts, give --output.")
    labelled, vectors = load_labelled(options, embedder)
    if classifier is None:
        classifier = train(options, embedder, labelled, vectors)
    elif options.threshold is not None:
        classifier.threshold = options.threshold
    if options.save_classifier:
        classifier.save(Path(options.save_classifier))
        say(f"The classifier is in {options.save_classifier}")
    if options.input:
        rows = predictions(options, embedder, classifier, labelled)
        table = options.output or f"{options.output_dir}/labels.csv"
        header = ["id", "label", "score", "guess", "runner_up", embedder.column]
        sheets.write_sheet(Path(table), header, rows)
        say(f"The labels are in {table}")


if __name__ == "__main__":
    with pt.launch_job(num_threads=OPTIONS.num_threads) as accelerator:
        classify(OPTIONS, accelerator.device)
