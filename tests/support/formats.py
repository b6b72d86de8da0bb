"""Each use that a user makes of stored runs, models and indexes, as numbers to compare.

A use takes the folder of the scripts to run.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np

from support.scripts import COIL, EMBED, IMAGE, SEARCH, TEXT, TF, logged, run_here


def continued(script, name, scripts):
    """The second new step's loss depends on the optimizer's and the target's state too."""
    options = {"config": f"{name}/config.yaml", "output_dir": name, "max_steps": 4}
    assert run_here(scripts / script.name, **options) == 0
    assert "2" in {path.name.partition("-")[2] for path in Path(name).glob("checkpoint-*")}
    return list(logged(name, "loss").values())


def embedded(name, source, scripts):
    options = {"model": f"{name}/model", "input": source, "output": "vectors.npy"}
    assert run_here(scripts / EMBED.name, **options) == 0
    return np.load("vectors.npy")[:3, :4].flatten().tolist()


def searched(scripts):
    from byolkit.retrieval import Index

    return [value for hit in Index("index").search("w1 w5 w9") for value in (hit.row, hit.score)]


def reranked(scripts):
    Path("in.trec").write_text("q1 Q0 001 1 2 x\nq1 Q0 007 2 1 x\n")
    files = {"corpus_file": "beir/corpus.jsonl", "queries_file": "beir/queries.jsonl"}
    files |= {"model": "coil/model", "run_file": "in.trec", "output": "out"}
    assert run_here(scripts / SEARCH.name, "rerank", **files) == 0
    return [float(line.split()[4]) for line in Path("out").read_text().splitlines()]


def predicted(scripts):
    options = {"model_name_or_path": "tf/model", "predict_file": "texts.csv", "output_dir": "new"}
    assert run_here(scripts / TF.name, do_train=False, **options) == 0
    return [
        json.loads(line)["score"] for line in Path("new/predictions.jsonl").read_text().splitlines()
    ]


USES = {
    "text-model": partial(embedded, "text", "corpus.txt"),
    "image-model": partial(embedded, "image", "pictures"),
    "coil-model": reranked,
    "tf-model": predicted,
    "index": searched,
    "text-checkpoint": partial(continued, TEXT, "text"),
    "image-checkpoint": partial(continued, IMAGE, "image"),
    "coil-checkpoint": partial(continued, COIL, "coil"),
    "tf-checkpoint": partial(continued, TF, "tf"),
}
