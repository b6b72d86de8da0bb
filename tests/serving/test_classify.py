import csv
from pathlib import Path

import numpy as np
import pytest
from sklearn.preprocessing import normalize
from support.encoders import save_sentence_encoder, save_vision_model
from support.scripts import SCRIPTS, refusal, run_here
from support.text import table_of, topical_rows

from byolkit.retrieval import Index
from byolkit.serving import Classifier

CLASSIFY = SCRIPTS / "classify.py"


def predicted(name="out.csv"):
    with open(name, newline="") as file:
        return list(csv.DictReader(file))


def test_one_example_a_class_gives_the_nearest_and_every_row_keeps_its_place(tiny_model, capsys):
    encoder = save_sentence_encoder("encoder", tiny_model())
    known = {"w1 w2": "=1+1", "w60 w61 w62": "-1", "w90": "two\nlines"}
    with open("labels.csv", "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *known.items()])
    texts = [text for text, _ in topical_rows(9)]
    Path("new.csv").write_text(
        "id,text\n@a,\n" + "".join(f"00{n},{t}\n" for n, t in enumerate(texts))
    )
    files = {"model": "encoder", "input": "new.csv", "output": "out.csv"}
    assert run_here(CLASSIFY, labels_file="labels.csv", save_classifier="saved", **files) == 0
    assert "new.csv, line 2: blank" in capsys.readouterr().err
    blank, *rows = predicted()
    assert blank == {"id": "'@a", "label": "", "score": ""}
    cosines = normalize(encoder.encode(texts)) @ normalize(encoder.encode(list(known))).T
    assert [row["label"] for row in rows] == [
        ["'=1+1", "-1", "two\nlines"][n] for n in cosines.argmax(1)
    ]
    assert [row["id"] for row in rows] == [f"00{n}" for n in range(9)]

    middle = np.median([float(row["score"]) for row in rows]) + 1e-5
    assert run_here(CLASSIFY, classifier="saved", threshold=middle, **files) == 0
    assert predicted()[1:] == [
        r | {"label": r["label"] * bool(float(r["score"]) > middle)} for r in rows
    ]
    assert "another model's vectors" in refusal(
        capsys, CLASSIFY, classifier="saved", **files | {"model": tiny_model("bert")}
    )
    assert "not one that" in refusal(capsys, CLASSIFY, classifier="labels.csv", **files)
    assert "would overwrite" in refusal(
        capsys, CLASSIFY, labels_file="labels.csv", save_classifier="labels.csv", **files
    )
    Index.build("index", {"a": "w1"}, model="encoder")
    assert "search_coil.py search" in refusal(
        capsys, CLASSIFY, classifier="saved", **files | {"model": "index"}
    )


def test_the_report_is_cross_validated(tiny_model, capsys):
    Path("labels.csv").write_text(table_of([*topical_rows(40), ("w1", "alone")]))
    assert run_here(CLASSIFY, model=tiny_model(), labels_file="labels.csv") == 0
    printed = capsys.readouterr().out
    assert ["alone", "1", "-"] in [line.split() for line in printed.splitlines()]
    assert "taken for topic" in printed

    rng = np.random.default_rng(0)
    Classifier.fit(rng.normal(size=(200, 300)), ["a", "b"] * 100, "")
    [accuracy] = [
        line.split()[-1]
        for line in capsys.readouterr().out.splitlines()
        if line.startswith("  all")
    ]
    assert 0.35 < float(accuracy) < 0.65


@pytest.mark.parametrize(("noise", "gain"), [(1, 0), (8, 0.1)])
def test_it_is_never_worse_than_class_means_and_beats_them_on_uneven_noise(noise, gain):
    rng = np.random.default_rng(0)
    labels = np.arange(1200) % 4
    vectors = normalize(
        2 * np.eye(4, 20)[labels]
        + rng.normal(size=(1200, 20))
        + noise * rng.normal(size=(1200, 1)) * np.eye(20)[0]
    )
    means = normalize([vectors[:120][labels[:120] == n].mean(0) for n in range(4)])
    theirs = ((vectors[120:] @ means.T).argmax(1) == labels[120:]).mean()
    classifier = Classifier.fit(vectors[:120], labels[:120].astype(str).tolist(), "")
    assert (classifier.scores(vectors[120:]).argmax(1) == labels[120:]).mean() >= theirs + gain


@pytest.mark.parametrize(
    ("count", "rows", "method"),
    [(20, 400, "logistic regression"), (5, 400, "class mean"), (20, 200, "class mean")],
)
def test_a_small_lead_counts_only_with_many_rows_and_classes(capsys, count, rows, method):
    labels = np.arange(rows) % count
    vectors = np.eye(count, count + 1)[labels]
    # Two rows lie nearer to another class's mean, and only their last number gives them away.
    vectors[[0, count]] = 0.5 * vectors[0] + 0.7 * vectors[1] + np.eye(count + 1)[count]
    Classifier.fit(vectors, labels.astype(str).tolist(), "")
    assert method in capsys.readouterr().out.splitlines()[0]


def test_pictures_are_labelled_from_class_folders(pictures, capsys):
    save_vision_model("start", "timm/test_resnet")
    Path("new").mkdir()
    Path("new/broken.png").write_text("no")
    for name in ("cross", "ring"):
        Path("known", name).mkdir(parents=True)
        content = next((pictures / name).iterdir()).read_bytes()
        (
            Path("known", name, "a.png").write_bytes(content),
            Path(f"new/{name}.png").write_bytes(content),
        )
    assert (
        run_here(CLASSIFY, model="start", labels_file="known", input="new", output="out.csv") == 0
    )
    assert [(row["id"], row["label"]) for row in predicted()] == [
        ("new/broken.png", ""),
        ("new/cross.png", "cross"),
        ("new/ring.png", "ring"),
    ]


def test_labels_that_look_alike_stay_apart_and_are_named(capsys):
    labels = ["card", "Card.", "fee", "-1", "1"]
    assert Classifier.fit(list(np.eye(5)), labels, "").labels == sorted(labels)
    [warning] = capsys.readouterr().err.splitlines()
    assert "'Card.' and 'card' count as two classes" in warning
