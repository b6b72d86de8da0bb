"""configs/text_adapt.yaml on one corpus: every score before and after, and the time that it takes.

    python benchmarks/adapt_quality.py --train_file train.csv --test_file test.csv --output_dir a

The test rows are only scored. k-means is told the number of classes, and its accuracy on the test
rows is the mean of ten starts. A run that has finished is kept.
"""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import yaml
from equal_time import ROOT, run_script
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.metrics.cluster import contingency_matrix
from sklearn.preprocessing import normalize

from byolkit.core.console import format_table
from byolkit.core.options import option, parse_options
from byolkit.core.runs.hardware import keep_freed_memory
from byolkit.readers.labels import read_labels
from byolkit.text.encoder import load_for_embedding

_COLUMNS = {
    "1-shot": "eval_1shot_accuracy",
    "5-shot": "eval_5shot_accuracy",
    "MAP": "eval_map",
    "1-NN": "eval_1nn_accuracy",
    "kNN": "eval_knn_accuracy",
    "STS-B": "eval_sts_spearman",
    "k-means": "k_means",
    "seconds": "seconds",
}


@dataclass(frozen=True)
class Options:
    """The corpus."""

    train_file: str = option(..., "Texts. Their labels are not read.")
    test_file: str = option(..., "Labelled texts.")
    output_dir: Path = option(..., "For the runs.")
    sts_file: str | None = option(None, "STS-B's test pairs, to show what adapting costs.")
    model: str | None = option(None, "Default: the config's.")
    max_train_samples: int | None = option(None, "Of the corpus.", at_least=1)
    seeds: tuple[int, ...] = option((42, 43), "One run for each.", at_least=0)
    num_threads: int = option(2, "For each run.", at_least=1)


def k_means_accuracy(model: str, test_file: str) -> float:
    rows = sorted(read_labels(test_file), key=lambda row: len(row.content))
    texts, labels = [row.content for row in rows], [row.label for row in rows]
    embed = load_for_embedding(model, torch.device("cpu")).embed
    vectors = normalize(torch.cat([embed(texts[at : at + 32]) for at in range(0, len(texts), 32)]))
    found = []
    for seed in range(10):
        groups = KMeans(len(set(labels)), n_init=1, random_state=seed).fit_predict(vectors)
        counts = contingency_matrix(labels, groups)
        found.append(counts[linear_sum_assignment(-counts)].sum() / len(labels))
    return float(np.mean(found))


def adapt(options: Options, seed: int) -> Path:
    folder = options.output_dir / str(seed)
    run_script(
        "pretrain_roberta_byol.py",
        config=ROOT / "configs/text_adapt.yaml",
        model_name_or_path=options.model,
        train_file=options.train_file,
        labels_file=options.test_file,
        sts_file=options.sts_file,
        max_train_samples=options.max_train_samples,
        num_threads=options.num_threads,
        seed=seed,
        output_dir=folder,
    )
    return folder


def main(options: Options) -> None:
    keep_freed_memory()
    torch.set_num_threads(options.num_threads)
    rows: dict[str, dict[str, float]] = {}
    for seed in options.seeds:
        began = time.monotonic()
        folder = adapt(options, seed)
        after = {"seconds": time.monotonic() - began}
        if not rows:
            start = yaml.safe_load((folder / "config.yaml").read_text())["model_name_or_path"]
            rows["untouched"] = json.loads((folder / "metrics.jsonl").read_text().split("\n")[0])
            rows["untouched"]["k_means"] = k_means_accuracy(start, options.test_file)
        after["k_means"] = k_means_accuracy(str(folder / "model"), options.test_file)
        rows[f"seed {seed}"] = after | json.loads((folder / "results.json").read_text())
    cells = [
        [name, *(f"{row[key]:.3f}" if key in row else "" for key in _COLUMNS.values())]
        for name, row in rows.items()
    ]
    print(format_table([["", *_COLUMNS], *cells]))


if __name__ == "__main__":
    main(parse_options(Options, description=__doc__))
