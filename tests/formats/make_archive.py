"""Writes a release's archive: `python tests/formats/make_archive.py COMMIT`.

It holds toy data, a run of each method that stopped after two steps, indexes and classifiers, and
what this version made of them. An archive that was released is never written again.
"""

import contextlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
from PIL import Image
from safetensors.torch import save_file
from support import formats, workspace
from support.encoders import save_sentence_encoder, save_vision_model
from support.models import sentences
from support.scripts import SCRIPTS, SEARCH, run_here
from support.text import table_of, topical_rows

from byolkit.retrieval import Index
from byolkit.vision import build_backbone


def save_starts():
    # All but four channels start dead, and stay so, which lets the archive compress.
    backbone = build_backbone("small_cnn", 16)
    for weight in backbone.parameters():
        weight.data[4:] = 0
        if weight.ndim > 1:
            weight.data[:, 4:] = 0
    save_file(backbone.state_dict(), "backbone.safetensors")
    save_sentence_encoder("sentence-start", "start")
    save_vision_model("teacher", "dinov2")
    save_vision_model("student", "resnet")


def save_more_data():
    Path("topics.csv").write_text(table_of(topical_rows(24)))
    rows = [(text, f"class {len(text) % 12}") for text in sentences(400, 1)]
    Path("many.csv").write_text(table_of(rows))
    Path("long.txt").write_text("\n".join(sentences(12, 2, 5, 70)))
    for folder in ("deep", "wide", "docs"):
        Path(folder).mkdir()
    for number, path in enumerate(sorted(Path("pictures").rglob("*.png"))):
        grey = np.asarray(Image.open(path).convert("L").resize((16, 16)), np.uint16)
        Image.fromarray(grey * (1 + number % 16)).save(f"deep/{number:02d}.png")
        if number < 4:
            Image.open(path).resize((40, 20)).save(f"wide/{number}.png")
    for number, text in enumerate(sentences(6, 3, 20, 40)):
        Path(f"docs/{number}.md").write_text(f"# w{number}\n\n{text}\n")
    Path("docs/page.html").write_text("<nav>w9</nav><h1>w5</h1><p>w1 <b>w2</b> w9</p>")


def runs():
    jobs = {name: options for name, (_, options) in workspace.jobs_here().items()}
    labels = {"labels_file": "topics.csv"}
    student = jobs["image"] | {"init_from": "student", "arch": None}
    one_view = student | {"head_hidden_size": None, "projection_size": None}
    backbone = {"init_from": "backbone.safetensors", "optimizer": "lars"}
    backbone |= {"freeze_batch_norm": False, "backbone_rate_factor": 1}
    two_views = {"num_neighbors": 0, "head_hidden_size": 16, "projection_size": 8}
    return jobs | {
        "text-two-views": jobs["text"] | two_views | {"contrastive_weight": 0.5},
        "text-sentences": jobs["text"] | labels | {"model_name_or_path": "sentence-start"},
        "image": jobs["image"] | backbone,
        "image-teacher": one_view | {"teacher": "teacher", "labels_file": "pictures"},
        "image-neighbors": one_view | {"num_neighbors": 3},
        "image-deep": student | {"train_dir": "deep"},
        "coil-bm25": jobs["coil"] | {"bm25_weight": 20},
    }


def store():
    workspace.save_toy_data()
    save_starts()
    save_more_data()
    for name, options in runs().items():
        options |= {"output_dir": name, "max_steps": 2, "save_total_limit": 0}
        assert run_here(formats.RUNS[name], **options) == 0
        Path(name, formats.RUNS[name].name).unlink()
    corpus = {"corpus_file": "beir/corpus.jsonl", "shard_size": 25}
    for name, options in {
        "index": corpus | {"model": "coil/model"},
        "bm25-index": corpus | {"model": "coil-bm25/model"},
        "document-index": {"docs_dir": "docs", "model": "sentence-start"},
    }.items():
        assert run_here(SEARCH, "index", index_dir=name, **options) == 0
    Index("document-index").add([{"id": "added", "text": "w1 w5 w7", "team": "red"}])
    for name, (model, labels) in {
        "class-means": ("text-sentences/model", "topics.csv"),
        "regression": ("text/model", "many.csv"),
        "sorter": ("image-teacher/model", "pictures"),
    }.items():
        files = {"labels_file": labels, "save_classifier": f"{name}.safetensors"}
        assert run_here(SCRIPTS / "classify.py", model=model, **files) == 0


with (
    tempfile.TemporaryDirectory() as scratch,
    tempfile.TemporaryDirectory() as cache,
    contextlib.chdir(scratch),
):
    os.environ["XDG_CACHE_HOME"] = cache
    Path("stored").mkdir()
    with contextlib.chdir("stored"):
        store()
    shutil.copytree("stored", "used")
    with contextlib.chdir("used"):
        expected = {name: use() for name, use in formats.USES.items()}
    Path("stored/expected.json").write_text(json.dumps(expected))
    with tarfile.open(formats.archive_path(sys.argv[1]), "x:xz") as file:
        file.add("stored", ".")
