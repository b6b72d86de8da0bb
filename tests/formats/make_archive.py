"""Writes a release's archive: `python tests/formats/make_archive.py COMMIT`.

It holds toy data, one stored thing of each kind that is new or changed since the last archive, and
what this version made of them. Runs stop after two steps. Edit `store` and `USES` for each release.
An archive that was released is never written again.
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

from PIL import Image
from safetensors.torch import save_file
from support import formats, workspace
from support.encoders import save_sentence_encoder, save_vision_model
from support.models import sentences
from support.routing import CLASSIFY, EXPLORE, fill_in, off_topic, save_topical_encoder
from support.scripts import SEARCH, run_here
from support.text import table_of, topical_rows

from byolkit.retrieval import Index
from byolkit.vision.backbones import build_backbone

USES = [
    *("sentence-model", "wide-image-model", "static-model", "document-index", "filtered-index"),
    *("calibrated", "no-threshold", "static-classifier", "picture-classifier"),
    *("explored-folder", "filled-sheet"),
]


def save_base_models():
    # All but four channels start dead, and stay so, which lets the archive compress.
    backbone = build_backbone("small_cnn", 16)
    for weight in backbone.parameters():
        weight.data[4:] = 0
        if weight.ndim > 1:
            weight.data[:, 4:] = 0
    save_file(backbone.state_dict(), "backbone.safetensors")
    save_sentence_encoder("sentence-start", "start")
    save_topical_encoder("topical")
    save_vision_model("teacher", "dinov2")
    save_vision_model("student", "resnet")


def save_more_data():
    Path("topics.csv").write_text(table_of(topical_rows(24)))
    tickets = [(f"T{number}", text) for number, (text, _) in enumerate(topical_rows(60, seed=1))]
    Path("tickets.csv").write_text(table_of(tickets, "ticket_id,text"))
    mixed = [text for text, _ in topical_rows(8, seed=2)] + off_topic(4)
    Path("mixed.txt").write_text("\n".join(mixed))
    Path("long.txt").write_text("\n".join(sentences(12, 2, 5, 70)))
    for folder in ("wide", "docs"):
        Path(folder).mkdir()
    for number, path in enumerate(sorted(Path("pictures").rglob("*.png"))[:4]):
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
    static = {"teacher": "sentence-start", "train_file": "corpus.txt", "dim": 8}
    static |= {"per_device_train_batch_size": 8, "num_lone_words": 20}
    static |= {"logging_steps": 1, "num_threads": 1, "report_to": "none"}
    return jobs | {
        "text-two-views": jobs["text"] | two_views | {"contrastive_weight": 0.5},
        "text-sentences": jobs["text"] | labels | {"model_name_or_path": "sentence-start"},
        "image": jobs["image"] | backbone,
        "image-teacher": one_view | {"teacher": "teacher", "labels_file": "pictures"},
        "image-neighbors": one_view | {"num_neighbors": 3},
        "static": static | labels,
    }


def store():
    workspace.save_toy_data()
    save_base_models()
    save_more_data()
    for name, options in runs().items():
        options |= {"output_dir": name, "max_steps": 2, "save_total_limit": 0}
        assert run_here(formats.RUNS[name], **options) == 0
        Path(name, formats.RUNS[name].name).unlink()
    documents = {"index_dir": "document-index", "docs_dir": "docs", "model": "sentence-start"}
    assert run_here(SEARCH, "index", **documents) == 0
    Index("document-index").add([{"id": "added", "text": "w1 w5 w7", "team": "red"}])

    exploring = {"input": "tickets.csv", "output_dir": "seen", "num_groups": 4}
    assert run_here(EXPLORE, model="topical", num_to_label=8, num_to_check=12, **exploring) == 0
    fill_in("seen/to_label.csv", lambda row: f"topic {int(row['id'][1:]) % 4}")
    from_the_sheet = {"labels_file": "seen/to_label.csv", "unlabelled_file": "tickets.csv"}
    for name, options in {
        "calibrated": {"model": "topical", "precision": 0.9} | from_the_sheet,
        "no-threshold": {"model": "text-sentences", "labels_file": "topics.csv"},
        "static-classifier": {"model": "static", "labels_file": "topics.csv", "threshold": 0.3},
        "sorter": {"model": "image-teacher/model", "labels_file": "pictures"},
    }.items():
        assert run_here(CLASSIFY, save_classifier=f"{name}.safetensors", **options) == 0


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
        uses = [*USES, *(f"{name}-checkpoint" for name in runs())]
        expected = {name: formats.USES[name]() for name in uses}
    Path("stored/expected.json").write_text(json.dumps(expected))
    with tarfile.open(formats.archive_path(sys.argv[1]), "x:xz") as file:
        file.add("stored", ".")
