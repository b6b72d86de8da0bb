"""See what is in a corpus of texts or images, and which of its rows are worth labelling.

    python scripts/explore.py --model runs/a --input corpus.csv --output_dir seen
    python scripts/explore.py --model runs/a --input corpus.csv --output_dir seen --labels_file seen

The first command finds duplicates, clusters and outliers, and chooses rows to label. Label them in
seen/report.html or in seen/to_label.csv, and give the folder to classify.py as its --labels_file.

The second command is the next round. Given labels or a classifier, the report also shows suspect
labels and new clusters, and offers the rows that the classifier is least sure of.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from byolkit.core.console import counted, say
from byolkit.core.options import UserError, check_files, option, parse_options
from byolkit.core.outputs import check_outside_inputs
from byolkit.embedding.options import InputOptions


@dataclass(frozen=True)
class Options(InputOptions):
    """Exploring."""

    input: str = option(..., "The corpus: a file, folder or glob of texts or of images.")
    output_dir: str = option(
        ..., "The folder for the report and the tables. Keep it for all rounds."
    )
    num_groups: int | None = option(
        None, "The number of clusters. Default: the number that fits the corpus best.", at_least=1
    )
    num_to_label: int = option(
        100, "The number of fit rows, chosen to teach a classifier. Take two a class.", at_least=0
    )
    num_to_check: int = option(
        100, "The number of check rows, drawn at random to measure the classifier.", at_least=0
    )
    seed: int = option(0, "Another seed gives other clusters and rows.", at_least=0, below=2**32)

    usual_options = (
        *("model", "input", "output_dir", "text_column", "id_column", "labels_file"),
        *("num_groups", "num_to_label", "num_to_check"),
    )

    def check(self) -> None:
        super().check()
        check_files(self, "input", "labels_file", "classifier")
        for name in ("rows.csv", "groups.csv", "to_label.csv", "report.html"):
            check_outside_inputs(
                Path(self.output_dir, name), "--output_dir", {"--input": self.input}
            )


if __name__ == "__main__":  # before the slow imports, so that --help and mistakes answer at once
    OPTIONS = parse_options(Options, description=__doc__)

import numpy as np
import torch
from PIL.Image import Image

from byolkit.core import pt
from byolkit.core.runs.hardware import release_freed_memory
from byolkit.embedding.classifier import Mask
from byolkit.embedding.duplicates import first_duplicates
from byolkit.embedding.embedders import ImageEmbedder, load_models
from byolkit.embedding.labels_file import load_labels
from byolkit.jobs.explore.boilerplate import find_boilerplate, print_boilerplate
from byolkit.jobs.explore.clusters import cluster, find_outliers
from byolkit.jobs.explore.corpus import Corpus, centrality
from byolkit.jobs.explore.layout import map_positions
from byolkit.jobs.explore.names import name_image_clusters, name_text_clusters
from byolkit.jobs.explore.outputs import keep_earlier_labels, write_outputs
from byolkit.jobs.explore.report import Cluster, Report
from byolkit.jobs.explore.rounds import Knowledge
from byolkit.jobs.explore.selection import draw_sheet
from byolkit.readers.inputs import Input
from byolkit.readers.labels import CHECK

NEW_FRACTION = 1 / 3  # A cluster is new if no known class explains this fraction of its rows.


class Encoded(NamedTuple):
    items: list[Input]  # the rows that have a vector
    corpus: Corpus  # the distinct ones among those
    is_readable: Mask  # (distinct rows,)
    known: Knowledge | None  # in a later round
    load_image: Callable[[str, int], Image] | None  # None for texts


def encode(options: Options, device: torch.device) -> tuple[list[Input], Encoded]:
    """Return every row of --input, and all that takes the encoder to find out."""
    embedder, classifier = load_models(options, device, "classify", options.classifier)
    if classifier is not None and classifier.version == 1:
        raise UserError("--classifier is of an older format, without examples. Give --labels_file.")
    inputs = list(embedder.inputs(options.input, "--input", options.text_column, options.id_column))
    # The labels come first, so that a mistake in them shows before the long work.
    user_labels = load_labels(options, embedder, inputs) if options.labels_file else None
    items, vectors = embedder.encode(inputs, np.float16)
    if not items:
        raise UserError("--input holds nothing that can be explored. Check the path.")

    # From here on, only the first of a row's duplicates takes part. The others follow it.
    firsts = first_duplicates(embedder, items, vectors)
    vectors = vectors[np.unique(firsts)]
    release_freed_memory()
    corpus = Corpus(vectors, firsts, options.num_groups)
    known = None
    if classifier is not None:
        known = Knowledge.from_classifier(classifier, corpus)
    elif user_labels is not None:
        known = Knowledge.from_labels(user_labels, embedder, items, corpus)
    is_readable = embedder.can_read([items[row] for row in corpus.originals])
    load_image = embedder.small if isinstance(embedder, ImageEmbedder) else None
    return inputs, Encoded(items, corpus, is_readable, known, load_image)


def analyse(encoded: Encoded, options: Options) -> Report:
    """Cluster and map the corpus, and choose the rows to label. The clusters have no names yet."""
    items, corpus, is_readable, known, load_image = encoded
    is_new = known.is_new(corpus, options.seed) if known else np.zeros(len(corpus), bool)
    cluster_of = cluster(corpus, options.num_groups, options.seed, is_new)
    typical_first = np.argsort(-centrality(corpus.centred, cluster_of), kind="stable")
    clusters = []
    for number in range(cluster_of.max() + 1):
        rows = typical_first[cluster_of[typical_first] == number]
        is_new_cluster = bool(is_new[rows].mean() > NEW_FRACTION)
        clusters.append(Cluster("", corpus.originals[rows], is_new_cluster))

    if num_unreadable := corpus.counts[~is_readable].sum():
        say(f"The model cannot read {counted(num_unreadable, 'row')}, which the sheet leaves out.")
    earlier = known.earlier if known else None
    sheet = draw_sheet(
        corpus, options.num_to_label, options.num_to_check, options.seed, earlier, is_readable
    )

    # The results are for distinct rows. Indexing with `distinct_of` gives them for all rows.
    report = Report(
        items=items,
        positions=map_positions(corpus.points, options.seed)[corpus.distinct_of],
        cluster_of=cluster_of[corpus.distinct_of],
        first_duplicate=corpus.originals[corpus.distinct_of],
        clusters=clusters,
        outliers=corpus.originals[find_outliers(corpus)],
        sheet=sheet,
        load_image=load_image,
    )
    if known is None:
        return report

    # A check row shows no guess, nor do its duplicates: a guess would sway the user's label.
    guesses = np.array(known.guesses(corpus), object)
    check_rows = [row for row, purpose in sheet.items() if purpose == CHECK]
    guesses[corpus.distinct_of[check_rows]] = ""
    guesses[~is_readable] = ""
    return replace(
        report,
        known=known.labels,
        classes=known.classifier.labels,
        guesses=guesses[corpus.distinct_of].tolist(),
        multi_label=known.classifier.multi_label,
    )


def describe(report: Report) -> Report:
    """Add the clusters' names, and the boilerplate that texts have in common."""
    contents = [item.content for item in report.items]
    members = [[contents[row] for row in found.rows] for found in report.clusters]
    if report.load_image:
        names = name_image_clusters(members)
    else:
        repeated = find_boilerplate(contents, [text for texts in members for text in texts])
        print_boilerplate(repeated)
        report = replace(report, boilerplate=repeated.passages)
        names = name_text_clusters(members, repeated.keys)
    pairs = zip(report.clusters, names, strict=True)
    return replace(report, clusters=[found._replace(name=name) for found, name in pairs])


def print_summary(report: Report) -> None:
    num_duplicates = len(report.items) - len(np.unique(report.first_duplicate))
    say(
        f"{counted(len(report.items), 'row')} in {counted(len(report.clusters), 'cluster')}. "
        f"Duplicates of an earlier row: {num_duplicates:,}. Outliers: {len(report.outliers):,}."
    )
    if report.classes:
        num_new = sum(found.is_new for found in report.clusters)
        say(f"Clusters that are far from every known class: {num_new:,}.")
    if num_suspects := sum(bool(known.suspected) for known in report.known):
        say(f"Labels that look wrong: {num_suspects:,}. The report lists them.")


def explore(options: Options, device: torch.device) -> None:
    # Each stage frees what the next does not need: first the encoder, and then the vectors.
    inputs, encoded = encode(options, device)
    gc.collect()  # A model holds reference cycles.
    release_freed_memory()
    report = analyse(encoded, options)
    del encoded
    release_freed_memory()
    report = describe(report)

    print_summary(report)
    folder = Path(options.output_dir)
    if options.labels_file:
        keep_earlier_labels(folder, report, options.labels_file)
    write_outputs(folder, report, inputs)


if __name__ == "__main__":
    with pt.launch_job(num_threads=OPTIONS.num_threads) as accelerator:
        explore(OPTIONS, accelerator.device)
