"""explore.py's clusters against the labels of a data set, which the clustering never sees.

    python benchmarks/cluster_quality.py --model runs/a --labels_file train.csv

It reports the number of clusters that explore.py chooses, and the clustering accuracy at the true
number, beside that of plain k-means on the same vectors. `--bertopic` needs that package.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.metrics.cluster import contingency_matrix

from byolkit.core import pt
from byolkit.core.console import format_table
from byolkit.core.options import option, parse_options
from byolkit.embedding.duplicates import first_duplicates
from byolkit.embedding.embedders import load_models
from byolkit.embedding.labels_file import load_labels
from byolkit.embedding.options import InputOptions
from byolkit.jobs.explore.clusters import cluster
from byolkit.jobs.explore.corpus import Corpus
from byolkit.neighbors.search import Floats, Rows


@dataclass(frozen=True)
class Options(InputOptions):
    """The benchmark."""

    labels_file: str = option(..., "Labelled texts, or a folder of images for each class.")
    seeds: tuple[int, ...] = option((0, 1, 2), "The seeds to average over.", at_least=0)
    bertopic: bool = option(False, "Also run BERTopic with its defaults, on the same vectors.")


def clustering_accuracy(classes: Rows, clusters: Rows) -> float:
    """Accuracy under the best one-to-one pairing. A row in cluster -1 counts as wrong."""
    is_assigned = clusters >= 0
    counts = contingency_matrix(classes[is_assigned], clusters[is_assigned])
    return counts[linear_sum_assignment(-counts)].sum() / len(classes)


def bertopic_clusters(texts: list[str], vectors: Floats, count: int, seed: int) -> Rows:
    from bertopic import BERTopic
    from umap import UMAP

    reducer = UMAP(15, 5, metric="cosine", min_dist=0.0, low_memory=False, random_state=seed)
    model = BERTopic(umap_model=reducer, nr_topics=count + 1)  # One "topic" is the unassigned rows.
    return np.array(model.fit_transform(texts, vectors)[0])


def main(options: Options, device: torch.device) -> None:
    embedder, _ = load_models(options, device, "classify", None)
    items, vectors = embedder.encode(load_labels(options, embedder).all_items, np.float16)
    names, classes = np.unique([item.label for item in items], return_inverse=True)
    count = len(names)
    firsts = first_duplicates(embedder, items, vectors)
    corpus = Corpus(vectors, firsts)
    told = Corpus(vectors, firsts, count)  # as with --num_groups

    texts = [item.content for item in items]
    methods = {
        "explore.py": lambda seed: cluster(told, count, seed)[told.distinct_of],
        "k-means, best of 4": lambda s: KMeans(count, n_init=4, random_state=s).fit_predict(
            vectors
        ),
    }
    if options.bertopic:
        methods["BERTopic"] = lambda seed: bertopic_clusters(texts, vectors, count, seed)

    chosen = [str(cluster(corpus, None, seed).max() + 1) for seed in options.seeds]
    print(f"{len(items):,} rows in {count} classes. Clusters chosen: {', '.join(chosen)}.")
    table = [[f"accuracy with {count} clusters", "mean", "lowest", "highest"]]
    for name, method in methods.items():
        scores = [clustering_accuracy(classes, method(seed)) for seed in options.seeds]
        table.append([name, *(f"{x:.3f}" for x in (np.mean(scores), min(scores), max(scores)))])
    print(format_table(table))


if __name__ == "__main__":
    OPTIONS = parse_options(Options, description=__doc__)
    with pt.launch_job(num_threads=OPTIONS.num_threads) as accelerator:
        main(OPTIONS, accelerator.device)
