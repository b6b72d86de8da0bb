"""Label texts or pictures from a few labelled examples. One for each class is enough.

    python scripts/classify.py --model runs/a --labels_file labelled.csv --input new.csv \\
        --output predictions.csv --save_classifier router.safetensors
    python scripts/classify.py --model runs/a --classifier router.safetensors --input more.csv \\
        --output more-predictions.csv

It prints each class's cross-validated accuracy and the commonest confusions. The output has one
row for each input, in order: its id, its label, and a score from 0 to 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from byolkit.base.console import say, warn
from byolkit.options import EmbeddingOptions, UserError, check_files, option, parse_options


@dataclass
class Options(EmbeddingOptions):
    """Classifying."""

    labels_file: str | None = option(None, "Texts or picture paths with labels; or class folders.")
    classifier: str | None = option(None, "In its place: one that was saved earlier.")
    save_classifier: str | None = option(None, "Write the fitted classifier to this file.")
    input: str | None = option(None, "A file, folder or glob of texts or of images to label.")
    output: str | None = option(None, "The CSV file to write.")
    threshold: float = option(0.0, "A lower score leaves the label empty.", at_least=0, at_most=1)
    text_column: str | None = option(None, "By name or number. Default: a usual name.")
    label_column: str | None = option(None, "Likewise.")
    id_column: str | None = option(None, "Likewise; without one, a row's number is its id.")
    batch_size: int = option(64, "The most inputs in one forward.", at_least=1)

    def check(self) -> None:
        super().check()
        if bool(self.labels_file) == bool(self.classifier):
            raise UserError("give either --labels_file, to fit a classifier, or --classifier.")
        if bool(self.input) != bool(self.output) or (self.classifier and not self.input):
            raise UserError("to label new rows, give both --input and --output.")
        check_files(self, "labels_file", "classifier", "input", outputs=["save_classifier"])


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__)

from byolkit import pt, serving


def fit(embedder: Any, options: Options) -> serving.Classifier:
    vectors, labels = [], []
    rows = embedder.labelled(options.labels_file, options.text_column, options.label_column)
    for item, vector in embedder.vectors(rows, options.batch_size):
        if vector is not None and item.label:
            vectors.append(vector)
            labels.append(item.label)
        elif vector is not None:
            warn(f"{item.name} has no label, and is skipped.")
    return serving.Classifier.fit(vectors, labels, embedder.fingerprint)


def predictions(embedder: Any, classifier: serving.Classifier, options: Options) -> Iterator[Any]:
    inputs = embedder.inputs(options.input, options.text_column, options.id_column)
    for item, vector in embedder.vectors(inputs, options.batch_size):
        if vector is None:
            yield item, "", None
            continue
        [scores] = classifier.scores([vector])
        is_sure = scores.max() >= options.threshold
        yield item, classifier.labels[scores.argmax()] if is_sure else "", scores.max()


def classify(options: Options, device: Any) -> None:
    embedder = serving.load_embedder(options, device, "classify")
    if options.classifier:
        classifier = serving.Classifier.load(Path(options.classifier), embedder.fingerprint)
    else:
        classifier = fit(embedder, options)
    if options.save_classifier:
        classifier.save(Path(options.save_classifier))
        say(f"The classifier is in {options.save_classifier}")
    if options.output:
        serving.write_labels(Path(options.output), predictions(embedder, classifier, options))


if __name__ == "__main__":
    with pt.launch_job(num_threads=OPTIONS.num_threads) as accelerator:
        classify(OPTIONS, accelerator.device)
