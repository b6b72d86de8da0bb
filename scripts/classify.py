"""Label texts or images from a few labelled rows, or from the names of the classes alone.

    python scripts/classify.py --model runs/a --labels_file seen --unlabelled_file corpus.csv \\
        --input corpus.csv --output labelled.csv --precision 0.95 \\
        --save_classifier classifier.safetensors
    python scripts/classify.py --model runs/a --classifier classifier.safetensors \\
        --input new.csv --output new-labelled.csv

The output has one row for each input, in order: id, label, score, guess, runner_up, and the text
or path. The score is the probability that the guess is right. Below the threshold, the label is
empty. A row that you have labelled keeps your label.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from byolkit.core.options import UserError, check_files, check_outputs, option, parse_options
from byolkit.core.outputs import OutputKind, check_outside_inputs, output_file
from byolkit.embedding.options import InputOptions
from byolkit.formats.outputs import CLASSIFIER, LABEL_TABLE
from byolkit.readers.labels import labels_pattern

METRICS = OutputKind("classifier metrics")

INPUTS = ("labels_file", "unlabelled_file", "classifier", "input")


@dataclass(frozen=True)
class Options(InputOptions):
    """Classifying."""

    usual_options = (
        *("model", "labels_file", "unlabelled_file", "input", "output", "precision"),
        *("save_classifier", "classifier", "multi_label", "text_column", "keep_columns"),
    )

    unlabelled_file: str | None = option(
        None, "Unlabelled rows to learn from too. They help most where labels are few."
    )
    precision: float | None = option(
        None,
        "Set the threshold so that, in at least 9 runs of 10, at least this fraction of the labels "
        "is right. It is measured on the check rows.",
        above=0,
        below=1,
    )
    threshold: float | None = option(
        None,
        "Give a label only from this score on. Default: a stored classifier's threshold, or else "
        "one that stops only the rows that belong to no class.",
        at_least=0,
        at_most=1,
    )
    output: str | None = option(None, "The CSV file to write, with a row for each input.")
    keep_columns: tuple[str, ...] = option(
        (),
        "Copy these columns of the input into the output, or all of them with 'all'.",
        verbatim=True,
    )
    output_dir: str | None = option(None, "A new folder, to copy the images into by their labels.")
    save_classifier: str | None = option(
        None, "Write the classifier and its threshold to this file."
    )
    metrics_file: str | None = option(None, "Write the printed figures to this JSON file too.")

    def check(self) -> None:
        super().check()
        self._check_combination()
        if self.output_dir and any(Path(self.output_dir).glob("*")):
            raise UserError(f"--output_dir: {self.output_dir} holds files. Choose a new folder.")
        if Path(self.output or "").suffix.lower() in (".xlsx", ".parquet", ".json", ".jsonl"):
            raise UserError(f"--output: the labels are a CSV file. Do not call it {self.output}.")
        check_files(self, *INPUTS)
        outputs = {"output": LABEL_TABLE, "save_classifier": CLASSIFIER, "metrics_file": METRICS}
        patterns = {f"--{name}": getattr(self, name) for name in INPUTS}
        if self.labels_file:
            patterns["--labels_file"] = labels_pattern(self.labels_file)
        check_outputs(self, outputs, inputs=patterns)
        if self.output_dir:
            check_outside_inputs(Path(self.output_dir, "labels.csv"), "--output_dir", patterns)

    def _check_combination(self) -> None:
        if not (self.labels_file or self.classifier):
            raise UserError("give either --labels_file, to fit a classifier, or --classifier.")
        has_output = bool(self.output or self.output_dir)
        wants_labels = has_output or self.input or self.classifier or self.keep_columns
        if wants_labels and not (self.input and has_output):
            raise UserError("to label new rows, give both --input and --output.")
        if self.classifier and (self.precision or self.unlabelled_file):
            raise UserError("--precision and --unlabelled_file need --labels_file, to fit anew.")
        if self.precision and self.threshold is not None:
            raise UserError("--precision sets the threshold. Leave it or --threshold out.")


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__)

import torch

from byolkit.core import pt
from byolkit.core.console import counted, listing, say
from byolkit.embedding.calibration import Calibrated, fit_calibrated
from byolkit.embedding.classifier import Classifier
from byolkit.embedding.embedders import Embedder, ImageEmbedder, load_models
from byolkit.embedding.labelled import LabelledVectors
from byolkit.embedding.labels_file import UserLabels, load_labels
from byolkit.jobs.classify.figures import Figures, measure, print_figures, to_json
from byolkit.jobs.classify.output import (
    KeptColumns,
    RowCounts,
    draining,
    predict,
    with_copies,
    write_table,
)
from byolkit.jobs.classify.precision import PrecisionEstimate
from byolkit.jobs.classify.self_training import SelfTraining, is_clearly_worse, unlabelled_vectors
from byolkit.neighbors.search import Floats
from byolkit.readers.inputs import Input

MAX_CORPUS_ROWS = 10_000  # to learn from. More would add time and memory, and little else.
TYPICAL_ROWS = 300  # enough for the few quantiles that are taken of them


def fit(
    labelled: LabelledVectors,
    unrelated: Floats,
    unlabelled: Floats | None = None,
    typical: Floats | None = None,
) -> Calibrated:
    """Fit on the labelled rows, and then on the unlabelled ones too, unless they do harm.

    The other arguments are unit vectors (rows, size). `unrelated` belong to no class, and `typical`
    are a few of the rows that are to be labelled. Both help to tell what is out of domain.
    """
    supervised = fit_calibrated(labelled, unrelated, typical=typical)
    if unlabelled is None:
        return supervised
    if len(unlabelled) <= len(labelled.labels):
        say("The unlabelled rows are too few to learn from.")
        return supervised
    learn = SelfTraining(labelled, unlabelled, supervised.classifier)
    self_trained = fit_calibrated(labelled, unrelated, learn, typical)
    if is_clearly_worse(labelled, self_trained, supervised):
        say("The unlabelled rows made the held-out guesses worse, and are left out.")
        return supervised
    say(f"Learned from {counted(len(unlabelled), 'unlabelled row')} too.")
    return self_trained


def train(
    options: Options,
    embedder: Embedder,
    user_labels: UserLabels,
    inputs: Sequence[Input],
    corpus: Sequence[Input],
) -> tuple[Classifier, Figures]:
    """Fit a classifier, choose its threshold, and measure it on held-out rows."""
    labelled = user_labels.labelled
    if labelled.targets.shape[1] < 2 and labelled.truth.all():
        raise UserError(
            f"--labels_file: every usable row has the label {listing(labelled.labels)}. Label rows "
            "of a second class, or some as (none), or check --label_column."
        )
    classes = counted(len(labelled.labels), "class", "classes")
    say(f"Fitting on {counted(len(labelled), 'row')} in {classes}.")
    unlabelled = None
    if corpus and labelled.multi_label:
        say("With --multi_label, only finetune_text.py learns from --unlabelled_file.")
    elif corpus:
        unlabelled = unlabelled_vectors(corpus, user_labels.items, embedder, MAX_CORPUS_ROWS)
    typical = unlabelled_vectors(corpus or inputs, user_labels.items, embedder, TYPICAL_ROWS)
    fitted = fit(labelled, embedder.unrelated_vectors(), unlabelled, typical)
    classifier = fitted.classifier

    # Only rows that were drawn at random, and that the encoder has not seen, stand for new ones.
    rows = labelled.is_random
    estimate = PrecisionEstimate(classifier, fitted.held_out[rows], labelled.truth[rows])
    if options.precision:
        threshold = estimate.threshold_for(options.precision)
    elif options.threshold is not None:
        threshold = options.threshold
    else:
        threshold = classifier.threshold

    ids = [item.id or item.name for item in user_labels.items]
    figures = measure(labelled, ids, fitted, estimate, threshold, options.precision)
    classifier.threshold = threshold
    classifier.encoder = embedder.fingerprint
    return classifier, figures


def classify(options: Options, device: torch.device) -> None:
    embedder, classifier = load_models(options, device, "classify", options.classifier)
    has_images = isinstance(embedder, ImageEmbedder)
    if options.output_dir and not has_images:
        raise UserError("--output_dir sorts images into folders. For texts, give --output.")
    if options.keep_columns and has_images:
        raise UserError("--keep_columns is for tables of texts, and this model takes images.")
    if options.multi_label and classifier and not classifier.multi_label:
        raise UserError(
            f"--multi_label: {options.classifier} gives one label a row. Fit a new classifier with "
            "--labels_file, or leave the flag out."
        )
    kept_columns = KeptColumns(options.keep_columns, options)

    def read(pattern: str | None, flag: str) -> Iterable[Input]:
        if not pattern:
            return []
        return embedder.inputs(pattern, flag, options.text_column, options.id_column)

    inputs = read(options.input, "--input")  # a stored classifier streams through them
    label_of: dict[int, str] = {}
    figures = None
    if classifier is None:
        inputs = list(inputs)
        corpus = inputs
        if options.unlabelled_file != options.input:
            corpus = list(read(options.unlabelled_file, "--unlabelled_file"))
        user_labels = load_labels(options, embedder, inputs, corpus)
        label_of = user_labels.label_of
        classifier, figures = train(options, embedder, user_labels, inputs, corpus)
        print_figures(figures)
        inputs = draining(inputs)
    elif options.threshold is not None:
        classifier.threshold = options.threshold

    if options.save_classifier:
        classifier.save(Path(options.save_classifier))
        say(f"The classifier is in {options.save_classifier}")

    counts = None
    if options.input:
        counts = RowCounts()
        predictions = predict(inputs, embedder, classifier, label_of, counts)
        if options.output_dir:
            folder = Path(options.output_dir)
            predictions = with_copies(predictions, folder, multi_label=classifier.multi_label)
        table = Path(options.output or f"{options.output_dir}/labels.csv")
        write_table(table, predictions, embedder.column, kept_columns)
        say(counts.describe())
    if options.metrics_file:
        with output_file(Path(options.metrics_file), METRICS) as staging:
            staging.write_text(to_json(figures, counts), encoding="utf-8")


if __name__ == "__main__":
    with pt.launch_job(num_threads=OPTIONS.num_threads) as accelerator:
        classify(OPTIONS, accelerator.device)
