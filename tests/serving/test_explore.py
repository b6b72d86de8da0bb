import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize
from support.encoders import save_vision_model
from support.routing import CLASSIFY, EXPLORE, fill_in, off_topic, read_table, write_table
from support.scripts import import_script, refusal, run_here
from support.text import topical_rows

from byolkit.neighbors import search as neighbors

MARKUP = "</script><img src=x onerror=\"document.title='run'\"><!-- w60 w61 w62 w63"
PILE = list(topical_rows(120))
ODD = [PILE[3][0].upper().replace("W", "w") + " !", "", f"={PILE[8][0]} é", MARKUP, off_topic(1)[0]]


def explored(model, folder="seen", **options):
    assert run_here(EXPLORE, model=model, **{"input": "pile.csv"} | options, output_dir=folder) == 0
    return [read_table(f"{folder}/{name}.csv") for name in ("rows", "groups", "to_label")]


@pytest.fixture(scope="module")
def seen(topical, tmp_path_factory):
    folder = tmp_path_factory.mktemp("explored")
    texts = [text for text, _ in PILE] + ODD
    write_table(folder / "pile.csv", "ticket_id,body", [(f"t{n}", t) for n, t in enumerate(texts)])
    explored(topical, folder / "seen", input=folder / "pile.csv", num_to_label=8, num_to_check=12)
    return folder


@pytest.fixture
def here(seen):
    shutil.copytree(seen, ".", dirs_exist_ok=True)


def test_it_finds_the_topics_their_names_and_the_copies(here):
    rows, groups, sheet = (read_table(f"seen/{n}.csv") for n in ("rows", "groups", "to_label"))
    assert list(rows[0]) == ["id", "group", "x", "y", "duplicate_of", "text"]
    assert [row["id"] for row in rows] == [f"t{n}" for n in range(125)]
    topics = [label for _, label in PILE]
    assert adjusted_rand_score(topics, [row["group"] for row in rows[:120]]) == 1
    places = np.array([[row["x"], row["y"]] for row in rows[:120]], float)
    beside = NearestNeighbors(n_neighbors=1).fit(places).kneighbors()[1][:, 0]
    assert [topics[row] for row in beside] == topics
    copies = {row["id"]: row["duplicate_of"] for row in rows if row["duplicate_of"]}
    assert copies == {"t120": "t3", "t122": "t8"}
    assert list(rows[121].values()) == ["t121", "", "", "", "", ""]
    assert rows[122]["text"].startswith("'=")

    assert list(groups[0]) == ["group", "size", "name", "examples"]
    sizes = [sum(row["group"] == group["group"] for row in rows) for group in groups]
    assert [int(group["size"]) for group in groups] == sizes == sorted(sizes, reverse=True)
    assert list(sheet[0]) == ["id", "text", "label", "purpose"]
    assert [row["purpose"] for row in sheet] == ["fit"] * 8 + ["check"] * 12
    assert len({row["id"] for row in sheet} - set(copies)) == 20
    assert {topics[int(row["id"][1:])] for row in sheet[:8]} == set(topics)


def test_names_are_the_telling_words_in_any_script():
    groups = [
        ["My top up failed", "the top-ups failed again"],
        ["信用卡丢了", "我的信用卡"],
        ["my 7 didn't"],
    ]
    names = import_script(EXPLORE).names_of(groups)
    assert names == ["failed, top, ups", "信用, 用卡, 丢了, 卡丢", "group 3"]


def test_it_repeats_and_never_overwrites_someones_work(here, topical, capsys):
    before = {path.name: path.read_bytes() for path in Path("seen").iterdir()}
    explored(topical, num_to_label=8, num_to_check=12)
    assert {path.name: path.read_bytes() for path in Path("seen").iterdir()} == before
    assert "has a label" in refusal(
        capsys, EXPLORE, model=topical, input="pile.csv", output_dir="seen", labels_file="seen/to*"
    )

    def label_of(row):
        return dict(PILE).get(row["text"], "") * (row["purpose"] == "fit")

    first = fill_in("seen/to_label.csv", label_of)
    Path("seen/groups.csv").write_text("my own notes")
    explored(topical, labels_file="seen/to_label.csv", num_to_label=6, num_to_check=0)
    assert read_table("seen/to_label.csv") == first
    assert Path("seen/groups.csv").read_text() == "my own notes"
    second = fill_in("seen/to_label-2.csv", label_of)
    assert len({row["id"] for row in second} - {row["id"] for row in first if row["label"]}) == 6
    files = {"labels_file": "seen/to_label*.csv", "input": "pile.csv", "output": "out.csv"}
    assert run_here(CLASSIFY, model=topical, **files) == 0
    assert [row["label"] for row in read_table()[:120]] == [label for _, label in PILE]


@pytest.mark.parametrize("flag", ["labels_file", "classifier"])
def test_a_class_that_last_month_lacked_is_new_and_comes_first(here, topical, flag):
    known = write_table("labels_file", "text,label", topical_rows(30, seed=5, topics=3))
    assert run_here(CLASSIFY, model=topical, labels_file=known, save_classifier="classifier") == 0
    rows, groups, sheet = explored(topical, "next", num_to_label=2, num_to_check=0, **{flag: flag})
    new = {group["group"] for group in groups if group["new"] == "true"}
    assert [row["group"] in new for row in rows[:120]] == [t == "topic 3" for _, t in PILE]
    assert dict(PILE)[sheet[0]["text"]] == "topic 3"


@pytest.mark.parametrize("texts", [["w1"], ["w1"] * 9, ["w1", "w2"], [f"x{n}y" for n in range(30)]])
def test_a_pile_with_next_to_nothing_in_it(topical, texts):
    Path("pile.txt").write_text("\n".join(texts))
    rows, groups, _ = explored(topical, input="pile.txt")
    assert all(row["group"] and np.isfinite(float(row["x"])) for row in rows)
    assert sum(int(group["size"]) for group in groups) == len(rows) == len(texts)


def test_a_large_pile_is_searched_in_cells(monkeypatch):
    rng = np.random.default_rng(0)
    vectors = normalize(rng.normal(size=(3000, 6))).astype(np.float32)
    monkeypatch.setattr(neighbors, "_COMPARED_WITH_ALL", 100)
    monkeypatch.setattr(neighbors, "_CELL", 100)
    exact = NearestNeighbors(n_neighbors=5).fit(vectors).kneighbors(vectors)[1]
    assert (neighbors.neighbors(vectors, 5)[:, None] == exact[..., None]).any(2).mean() > 0.95


@pytest.fixture(scope="module")
def page():
    program = shutil.which("chromium") or pytest.skip("there is no chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser.new_context(offline=True).new_page()
        browser.close()


def test_the_report_works_offline_and_shows_text_as_text(here, page):
    faults, requests = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address := Path("seen/report.html").resolve().as_uri())
    assert page.locator("#counts").inner_text() == "124 rows, 4 groups, 2 near-duplicates"
    x, y = page.evaluate("place(points.find((point) => point.id === 't123'))")
    page.locator("#map").hover(position={"x": x, "y": y})
    assert MARKUP in page.locator("#tip").inner_text()
    page.locator("#map").click(position={"x": x, "y": y})
    shown = page.locator("details[open] .row").all_inner_texts()
    assert len(shown) == 12
    assert all(int(line.split("w")[0][1:]) % 4 == 0 or MARKUP in line for line in shown)
    for tab, expected in (("Duplicates", "t120"), ("Outliers", "t124")):
        page.get_by_role("button", name=tab).click()
        assert expected in page.locator("section:visible").inner_text()
    assert (page.title(), faults, requests) == ("What is in the corpus", [], [address])


def test_pictures_have_copies_thumbnails_and_a_sheet(pictures, request):
    save_vision_model("start", "timm/test_resnet")
    shutil.copytree(pictures, "pile")
    original = min(Path("pile/cross").iterdir())
    Image.open(original).resize((50, 50)).save("pile/smaller.jpg", quality=80)
    Path("pile/broken.png").write_text("no")
    rows, groups, sheet = explored("start", input="pile", num_groups=3, num_to_label=20)
    copies = {row["path"]: row["duplicate_of"] for row in rows if row["duplicate_of"]}
    assert (copies, len(groups)) == ({"pile/smaller.jpg": str(original)}, 3)
    sheet = fill_in("seen/to_label.csv", lambda row: Path(row["path"]).parent.name)
    files = {"labels_file": "seen/to_*.csv", "input": "pile", "output": "out.csv"}
    assert run_here(CLASSIFY, model="start", **files) == 0
    labels = {row["path"]: row["label"] for row in read_table()}
    assert all(labels[row["path"]] == row["label"] for row in sheet)

    page = request.getfixturevalue("page")
    page.goto(Path("seen/report.html").resolve().as_uri())
    page.locator("summary").first.click()
    assert page.locator("details[open] img").first.evaluate("(i) => i.naturalWidth") > 0
