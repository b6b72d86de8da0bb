import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors
from support.encoders import save_vision_model
from support.routing import (
    CLASSIFY,
    EXPLORE,
    fill_in,
    off_topic,
    read_table,
    save_topical_encoder,
    write_table,
)
from support.scripts import refusal, run_here
from support.text import topical_rows

from byolkit.jobs.explore import outputs

CORPUS = list(topical_rows(120))
TOPIC_OF = dict(CORPUS)
PURPOSES = ("fit", "check")
ODD = [f"Fwd: {CORPUS[3][0]} !", "", f"- {CORPUS[8][0]}", off_topic(1)[0], "😡 👍"]


def explored(model, folder="seen", **options):
    options = {"input": "corpus.csv", "output_dir": folder} | options
    assert run_here(EXPLORE, model=model, **options) == 0
    return tables(folder)


def tables(folder="seen"):
    return [read_table(f"{folder}/{name}.csv") for name in ("rows", "groups", "to_label")]


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


@pytest.fixture(scope="module")
def topical(tmp_path_factory):
    return save_topical_encoder(tmp_path_factory.mktemp("topical"))


@pytest.fixture(scope="module")
def seen(topical, tmp_path_factory):
    folder = tmp_path_factory.mktemp("explored")
    texts = [text for text, _ in CORPUS] + ODD
    rows = [(f"4539148803436{n:03}", f"-t{n}", text) for n, text in enumerate(texts)]
    corpus = write_table(folder / "corpus.csv", "card number,ticket_id,body", rows)
    explored(topical, folder / "seen", input=corpus, num_to_label=8, num_to_check=12)
    return folder


@pytest.fixture
def here(seen):
    shutil.copytree(seen, ".", dirs_exist_ok=True)


@pytest.fixture
def reports(monkeypatch):
    """What each run hands to the page."""
    handed = []
    write_report = outputs.write_report

    def record(path, report):
        handed.append(report)
        write_report(path, report)

    monkeypatch.setattr(outputs, "write_report", record)
    return handed


def test_it_finds_the_topics_and_the_duplicates(here):
    rows, groups, sheet = tables()
    assert list(rows[0]) == ["id", "group", "x", "y", "duplicate_of", "text"]
    assert [row["id"] for row in rows] == [f"-t{n}" for n in range(125)]
    topics = [label for _, label in CORPUS]
    assert adjusted_rand_score(topics, [row["group"] for row in rows[:120]]) == 1
    places = np.array([[row["x"], row["y"]] for row in rows[:120]], float)
    beside = NearestNeighbors(n_neighbors=1).fit(places).kneighbors()[1][:, 0]
    assert [topics[row] for row in beside] == topics
    copies = {row["id"]: row["duplicate_of"] for row in rows if row["duplicate_of"]}
    assert copies == {"-t120": "-t3", "-t122": "-t8"}
    assert list(rows[121].values()) == ["-t121", "", "", "", "", ""]
    assert rows[122]["text"].startswith("'-")

    assert list(groups[0]) == ["group", "size", "name", "examples"]
    sizes = [sum(row["group"] == group["group"] for row in rows) for group in groups]
    assert [int(group["size"]) for group in groups] == sizes == sorted(sizes, reverse=True)
    assert list(sheet[0]) == ["id", "text", "label", "purpose"]
    assert [row["purpose"] for row in sheet] == ["fit"] * 8 + ["check"] * 12
    assert len({row["text"] for row in sheet}) == 20
    assert {TOPIC_OF.get(row["text"]) for row in sheet[:8]} >= set(topics)
    assert not any(b"4539148803436" in data for data in files_in("seen").values())


def test_several_columns_are_joined_and_no_other_leaves_the_table(topical, reports):
    cells = [(f"secret{n}", text[:7], text[7:], "w70") for n, (text, _) in enumerate(CORPUS[:20])]
    write_table("corpus.csv", "api_key,subject,body,notes", cells)
    rows, _, _ = explored(topical, text_column=["subject", "body"])
    assert [row["text"].split() for row in rows] == [f"{a} {b}".split() for _, a, b, _ in cells]
    assert [row["id"] for row in rows] == [str(number) for number in range(1, 21)]
    assert "secret" not in repr(reports)


def test_it_repeats_and_never_overwrites_someones_work(here, topical, capsys):
    before = files_in("seen")
    _, _, sheet = explored(topical, num_to_label=200, num_to_check=12)
    assert len(sheet) == 121  # all but the duplicates, the blank row and the emoji
    explored(topical, num_to_label=8, num_to_check=12)
    assert files_in("seen") == before
    options = {"model": topical, "input": "corpus.csv", "output_dir": "seen"}
    assert "has a label" in refusal(capsys, EXPLORE, labels_file="seen", **options)

    filled = fill_in("seen/to_label.csv")
    Path("seen/groups.csv").write_text("my own notes")
    explored(topical)
    assert read_table("seen/to_label.csv") == filled
    assert Path("seen/groups.csv").read_text() == "my own notes"
    assert files_in("seen").keys() - before.keys() == {"groups-2.csv", "to_label-2.csv"}


@pytest.mark.parametrize("folder", ["seen", "next"])
def test_a_second_round_reaches_classify_with_the_first(here, topical, reports, folder):
    def label_of(row):
        return TOPIC_OF.get(row["text"], "(none)")

    first = fill_in("seen/to_label.csv", label_of)
    slips = [
        next(r for r in first if r["purpose"] == p and r["text"] in TOPIC_OF) for p in PURPOSES
    ]
    for row in slips:
        row["label"] = f"topic {(int(row['label'][-1]) + 1) % 4}"
    write_table("seen/to_label.csv", "id,text,label,purpose", [row.values() for row in first])

    explored(topical, folder, labels_file="seen", num_to_label=6, num_to_check=5)
    [report] = reports
    assert [f"'{report.items[known.row].id}" for known in report.known] == [r["id"] for r in first]
    suspects = {known.item.content: known.suspected for known in report.known if known.suspected}
    assert suspects[slips[0]["text"]] == TOPIC_OF[slips[0]["text"]]
    assert slips[1]["text"] not in suspects
    checks = [row for row, purpose in report.sheet.items() if purpose == "check"]
    assert [report.guesses[row] for row in checks] == [""] * 5
    assert np.mean([report.guesses[row] == CORPUS[row][1] for row in range(120)]) > 0.8

    second = fill_in(f"{folder}/{report.sheet_name}", label_of)
    assert len({row["text"] for row in first + second}) == 31
    files = {"labels_file": folder, "input": "corpus.csv", "output": "out.csv"}
    assert run_here(CLASSIFY, model=topical, **files) == 0
    labels = {row["text"]: row["label"] or "(none)" for row in read_table()}
    assert all(labels[row["text"]] == row["label"] for row in first + second)


@pytest.mark.parametrize("flag", ["labels_file", "classifier"])
def test_a_class_that_last_month_lacked_is_new_and_comes_first(here, topical, flag):
    known = write_table("labels_file", "text,label", topical_rows(30, seed=5, topics=3))
    if flag == "classifier":
        files = {"labels_file": known, "unlabelled_file": "corpus.csv", "save_classifier": flag}
        assert run_here(CLASSIFY, model=topical, **files) == 0
    rows, groups, sheet = explored(topical, "next", num_to_label=2, num_to_check=9, **{flag: flag})
    new = {group["group"] for group in groups if group["new"] == "true"}
    assert [row["group"] in new for row in rows[:120]] == [t == "topic 3" for _, t in CORPUS]
    assert TOPIC_OF[sheet[0]["text"]] == "topic 3"
    assert len(sheet) == 11


@pytest.mark.parametrize("texts", [["w1"], ["w1"] * 9, ["w1", "w2"], [f"x{n}y" for n in range(30)]])
def test_a_corpus_with_next_to_nothing_in_it(topical, texts):
    Path("corpus.txt").write_text("\n".join(texts))
    rows, groups, _ = explored(topical, input="corpus.txt")
    assert all(row["group"] and np.isfinite(float(row["x"])) for row in rows)
    assert [group["size"] for group in groups] == [str(len(texts))]


def test_images_have_duplicates_and_rounds(pictures, reports):
    save_vision_model("base", "timm/test_resnet")
    shutil.copytree(pictures, "corpus")
    original = min(Path("corpus/cross").iterdir())
    Image.open(original).resize((50, 50)).save("corpus/smaller.jpg", quality=80)
    Path("corpus/broken.png").write_text("no")
    rows, groups, _ = explored("base", input="corpus", num_groups=3, num_to_label=20)
    copies = {row["path"]: row["duplicate_of"] for row in rows if row["duplicate_of"]}
    assert (copies, len(groups)) == ({"corpus/smaller.jpg": str(original)}, 3)

    sheet = fill_in("seen/to_label.csv", lambda row: Path(row["path"]).parent.name)
    explored("base", "next", input="corpus", labels_file="seen")
    assert all(known.row is not None for known in reports[-1].known)
    files = {"labels_file": "next", "input": "corpus", "output": "out.csv"}
    assert run_here(CLASSIFY, model="base", **files) == 0
    labels = {row["path"]: row["label"] for row in read_table()}
    assert all(labels[row["path"]] == row["label"] for row in sheet)
