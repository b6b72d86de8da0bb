"""Train COIL on a BEIR set, index and search it, and score its test split beside two baselines.

    python benchmarks/retrieval_quality.py --beir_dir scifact --output_dir runs/scifact

The baselines are BM25, and the starting encoder's own dense score through sentence-transformers.
"""

import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import yaml
from sentence_transformers import SentenceTransformer

from byolkit.console import format_table
from byolkit.metrics.ranking import ranking_metrics
from byolkit.options import option, parse_options
from byolkit.readers.trec import read_qrels, read_run
from byolkit.retrieval.bm25 import BM25
from byolkit.retrieval.texts import read_passages, read_queries

ROOT = Path(__file__).parents[1]
DEPTH = 100


@dataclass
class Options:
    """The benchmark."""

    beir_dir: Path = option(..., "With corpus.jsonl, queries.jsonl and qrels/{train,test}.tsv.")
    output_dir: Path = option(..., "For the run, the index and the ranking.")
    recipe: Path = option(ROOT / "configs/coil_cpu.yaml", "The training config.")


def run_script(name: str, *words: object) -> None:
    began = time.monotonic()
    subprocess.run([sys.executable, ROOT / "scripts" / name, *map(str, words)], check=True)
    print(f"{name} {words[0]} took {(time.monotonic() - began) / 60:.1f} minutes\n", flush=True)


def compare(options: Options) -> None:
    data, out = options.beir_dir, options.output_dir
    corpus_file, queries_file = data / "corpus.jsonl", data / "queries.jsonl"
    run_script(
        "train_coil.py", "--config", options.recipe, "--beir_dir", data, "--output_dir", out / "run"
    )
    index = "--index_dir", out / "index"
    run_script(
        "search_coil.py",
        "index",
        *index,
        "--model",
        out / "run/model",
        "--corpus_file",
        corpus_file,
    )
    ranking = "--queries_file", queries_file, "--output", out / "run.trec", "--top_k", DEPTH
    run_script("search_coil.py", "search", *index, *ranking)

    qrels = read_qrels(str(data / "qrels/test.tsv"), "--beir_dir")
    queries = {
        name: text for name, text in read_queries(str(queries_file)).items() if name in qrels
    }
    names, passages = zip(*read_passages([corpus_file]), strict=True)
    bm25 = BM25(passages)
    encoder = SentenceTransformer(
        yaml.safe_load((out / "run/config.yaml").read_text())["model_name_or_path"]
    )
    dense = encoder.similarity(
        encoder.encode(list(queries.values())), encoder.encode(list(passages))
    ).topk(DEPTH)
    found = {
        "BM25": [bm25.search(text, DEPTH) for text in queries.values()],
        "starting encoder": list(zip(dense.indices.tolist(), dense.values.tolist(), strict=True)),
    }
    runs = {
        system: {
            query: {names[row]: score for row, score in zip(*hits, strict=True)}
            for query, hits in zip(queries, rankings, strict=True)
        }
        for system, rankings in found.items()
    }
    runs["COIL"] = read_run(str(out / "run.trec"), "--output")
    metrics = {system: ranking_metrics(run, qrels) for system, run in runs.items()}
    rows = [
        [system, *(f"{value:.3f}" for value in own.values())] for system, own in metrics.items()
    ]
    print(format_table([["test", *metrics["COIL"]], *rows]))


if __name__ == "__main__":
    compare(parse_options(Options, description=__doc__))
