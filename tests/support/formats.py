"""Each use that a user makes of stored runs, models and indexes, as numbers to compare."""

import csv
import json
import tarfile
from functools import partial
from pathlib import Path

import numpy as np

from support.scripts import (
    COIL,
    EMBED,
    IMAGE,
    ROOT,
    SCRIPTS,
    SEARCH,
    TEXT,
    TF,
    logged,
    run_here,
)

# Each stored run, and the script that wrote it. An archive holds those that were new or changed.
RUNS = {"text": TEXT, "image": IMAGE, "coil": COIL, "tf": TF}
RUNS |= {"text-two-views": TEXT, "text-sentences": TEXT, "coil-bm25": COIL}
RUNS |= {"image-teacher": IMAGE, "image-neighbors": IMAGE, "image-deep": IMAGE}
RUNS |= {"static": SCRIPTS / "train_static.py"}


def archive_path(release):
    return ROOT / "tests/formats" / f"{release}.tar.xz"


def expected_of(release):
    """What the release itself made of each thing that it stored."""
    with tarfile.open(archive_path(release)) as archive:
        return json.load(archive.extractfile("./expected.json"))


def unpack(release):
    with tarfile.open(archive_path(release)) as archive:
        archive.extractall(filter="data")


def continued(name):
    """The second new step's loss depends on the optimizer's and the target's state too."""
    options = {"config": f"{name}/config.yaml", "output_dir": name, "max_steps": 4}
    assert run_here(RUNS[name], **options) == 0
    assert "2" in {path.name.partition("-")[2] for path in Path(name).glob("checkpoint-*")}
    return list(logged(name, "loss").values())


def embedded(name, source):
    assert run_here(EMBED, model=f"{name}/model", input=source, output="vectors.npy") == 0
    return np.load("vectors.npy")[:3, :4].flatten().tolist()


def searched():
    from byolkit.retrieval import Index

    return [value for hit in Index("index").search("w1 w5 w9") for value in (hit.row, hit.score)]


def found(name, **filters):
    from byolkit.retrieval import Index

    hits = Index(name).search("w1 w5 w9", **filters)
    return [value for hit in hits for value in (hit.id, hit.score)]


def reranked(name):
    Path("in.trec").write_text("q1 Q0 001 1 2 x\nq1 Q0 007 2 1 x\n")
    files = {"corpus_file": "beir/corpus.jsonl", "queries_file": "beir/queries.jsonl"}
    files |= {"model": f"{name}/model", "run_file": "in.trec", "output": "out"}
    assert run_here(SEARCH, "rerank", **files) == 0
    return [float(line.split()[4]) for line in Path("out").read_text().splitlines()]


def predicted():
    options = {"model_name_or_path": "tf/model", "predict_file": "texts.csv", "output_dir": "new"}
    assert run_here(TF, do_train=False, **options) == 0
    return [
        json.loads(line)["score"] for line in Path("new/predictions.jsonl").read_text().splitlines()
    ]


def classified(name, model, source):
    files = {"classifier": f"{name}.safetensors", "input": source, "output": "labels.csv"}
    assert run_here(SCRIPTS / "classify.py", model=model, **files) == 0
    with open("labels.csv", newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))[:12]
    return [value for row in rows for value in (row["label"], float(row["score"]))]


def explored_again():
    """explore.py still knows its own files from the sheet that the user has filled in."""
    filled_in = Path("seen/to_label.csv").read_bytes()
    options = {"model": "topical", "input": "tickets.csv", "output_dir": "seen", "num_groups": 4}
    assert run_here(SCRIPTS / "explore.py", num_to_label=8, num_to_check=8, **options) == 0
    assert Path("seen/to_label.csv").read_bytes() == filled_in
    return sorted(path.name for path in Path("seen").glob("[!.]*"))


def classified_from_the_sheet():
    files = {"labels_file": "seen/to_label.csv", "input": "tickets.csv", "output": "labels.csv"}
    assert run_here(SCRIPTS / "classify.py", model="topical", **files) == 0
    with open("labels.csv", newline="", encoding="utf-8-sig") as file:
        return [value for row in csv.DictReader(file) for value in (row["id"], row["guess"])]


USES = {
    "text-model": partial(embedded, "text", "corpus.txt"),
    "sentence-model": partial(embedded, "text-sentences", "corpus.txt"),
    "image-model": partial(embedded, "image", "pictures"),
    "deep-image-model": partial(embedded, "image-deep", "deep"),
    "wide-image-model": partial(embedded, "image-teacher", "wide"),
    "coil-model": partial(reranked, "coil"),
    "bm25-model": partial(reranked, "coil-bm25"),
    "tf-model": predicted,
    "index": searched,
    "bm25-index": partial(found, "bm25-index"),
    "document-index": partial(found, "document-index"),
    "filtered-index": partial(found, "document-index", where={"team": "red"}),
    "class-means": partial(classified, "class-means", "text-sentences/model", "long.txt"),
    "regression": partial(classified, "regression", "text/model", "corpus.txt"),
    "picture-classifier": partial(classified, "sorter", "image-teacher/model", "wide"),
    "static-model": partial(embedded, "static", "corpus.txt"),
    "calibrated": partial(classified, "calibrated", "topical", "mixed.txt"),
    "no-threshold": partial(classified, "no-threshold", "text-sentences", "long.txt"),
    "static-classifier": partial(classified, "static-classifier", "static", "corpus.txt"),
    "explored-folder": explored_again,
    "filled-sheet": classified_from_the_sheet,
    **{f"{name}-checkpoint": partial(continued, name) for name in RUNS},
}
