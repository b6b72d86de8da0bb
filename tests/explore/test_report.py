"""report.html in a real browser. Most tests write it from a small Report, without a model."""

import csv
import io
import random
import shutil
import string
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support.routing import CLASSIFY, EXPLORE, read_table, save_topical_encoder
from support.scripts import run_here
from support.text import topical_rows

from byolkit.jobs.explore import report as report_module
from byolkit.jobs.explore.report import Boilerplate, Cluster, KnownLabel, Report, write_report
from byolkit.readers.inputs import Input
from byolkit.readers.labels import guarded, read_labels

TEXTS = [f"{('parcel', 'invoice', 'password')[row % 3]} question {row}" for row in range(30)]
SHEET = {0: "fit", 1: "fit", 2: "fit", 3: "fit", 6: "check", 7: "check", 8: "check"}
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


def small_report(texts=TEXTS, sheet=SHEET, ids=None, **changes):
    """Row n is in cluster n % 3. The clusters lie side by side on the map."""
    rows = np.arange(len(texts))
    ids = ids or [f"t{row}" for row in rows]
    names = ("parcel", "invoice", "password")
    report = Report(
        items=[Input("", text, id=name) for name, text in zip(ids, texts, strict=True)],
        positions=np.column_stack([rows % 3, rows // 3]).astype(np.float32),
        cluster_of=rows % 3,
        first_duplicate=rows,
        clusters=[Cluster(name, rows[number::3]) for number, name in enumerate(names)],
        outliers=rows[-2:],
        sheet=sheet,
    )
    return replace(report, **changes)


class Tab:
    """A browser tab, used as a person would."""

    def __init__(self, context):
        self.page = context.new_page()
        self.page.set_default_timeout(30_000)
        self.faults = []
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.on("console", lambda message: self.faults.append(message.text))
        self.page.on("request", self._note_request)
        self.page.on("dialog", lambda dialog: dialog.accept())
        self.at = self.page.locator

    def _note_request(self, request):
        if not (request.is_navigation_request() or request.url.startswith("blob:")):
            self.faults.append(request.url)

    def open(self, report=None, folder="seen", view="Label"):
        path = Path(folder, "report.html")
        if report is not None:
            path.parent.mkdir(exist_ok=True)
            write_report(path, report)
        self.page.goto("about:blank")
        self.page.goto(path.resolve().as_uri())
        self.view(view)

    def view(self, name):
        self.page.get_by_role("tab", name=name).click()

    def click(self, name):
        self.page.get_by_role("button", name=name).first.click()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def enter(self, *names):
        for name in names:
            self.page.keyboard.type(name)
            self.press("Enter")

    def search(self, phrase, count):
        self.at("#search").fill(phrase)
        expect(self.at("#selection-title")).to_contain_text(phrase.strip())
        expect(self.at("#selection-count")).to_have_text(count)

    def shown_text(self):
        return self.at("#card .full").text_content()

    def classes(self):
        return self.at("#label .classes bdi").all_text_contents()

    def download(self, button, path):
        with self.page.expect_download() as download:
            self.click(button)
        download.value.save_as(path or Path("seen", download.value.suggested_filename))

    def save(self, path="saved.csv"):
        """Each row's label and purpose by its id, as Python's csv module reads them."""
        self.download("Save sheet", path)
        self.click("Close")
        return path and {row["id"]: (row["label"], row["purpose"]) for row in read_table(path)}

    def open_sheet(self, content):
        file = {"name": "sheet.csv", "mimeType": "text/csv", "buffer": content}
        self.at("#sheet-file").set_input_files(file)
        message = self.at("dialog").text_content()
        self.click("Close")
        return message

    def on_map(self, x, y):
        """The page's coordinates of a point, given in fractions of the map."""
        box = self.at("#map").bounding_box()
        return box["x"] + x * box["width"], box["y"] + y * box["height"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or pytest.skip("it needs Chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=program) as chromium:
        yield chromium


@pytest.fixture(scope="module")
def desktop(browser):
    """All tests share one browser profile, as all of a user's reports do."""
    return Tab(browser.new_context(offline=True, viewport={"width": 1000, "height": 600}))


@pytest.fixture
def tab(desktop):
    desktop.faults.clear()
    yield desktop
    assert desktop.faults == []


def test_two_rounds_from_the_first_keystroke_to_classify(tab):
    model = save_topical_encoder(Path("model"))
    truth = dict(topical_rows(120))
    Path("corpus.txt").write_text("\n".join(text for text in truth if truth[text] != "topic 3"))
    options = {"model": model, "input": "corpus.txt"}

    def label_every_row():
        tab.open()
        while tab.at("#card .full").count():
            name = truth[tab.shown_text()]
            if name in tab.classes():
                tab.press(str(tab.classes().index(name) + 1))
            else:
                tab.enter(name)
        tab.save(path=None)  # into the folder, under the name that the page gives it

    assert run_here(EXPLORE, **options, output_dir="seen", num_to_label=9, num_to_check=6) == 0
    label_every_row()

    Path("corpus.txt").write_text("\n".join(truth))
    options["labels_file"] = "seen"
    assert run_here(EXPLORE, **options, output_dir="seen", num_to_label=6, num_to_check=3) == 0
    tab.open(view="Explore")
    tab.at("#list .entry", has=tab.at(".badge.new")).first.click()
    listed = tab.at("#selection-rows .text").all_text_contents()
    assert {truth[text] for text in listed} == {"topic 3"}
    label_every_row()

    assert len(read_table("seen/to_label-2.csv")) == 15 + 9
    assert len(read_labels("seen")) == 15 + 9
    assert run_here(CLASSIFY, **options, output="out.csv") == 0
    assert [row["guess"] for row in read_table("out.csv")] == list(truth.values())


def test_keys_skip_none_and_undo(tab):
    tab.open(small_report())
    tab.enter("shipping", "billing")
    tab.press("-")
    expect(tab.at("#label .accept")).to_contain_text("shipping")  # as its neighbour, row 0
    tab.press("2", "Control+z")
    assert tab.shown_text() == TEXTS[3]
    tab.press("Enter")

    expect(tab.at("#card")).to_contain_text("check row")
    expect(tab.at("#label .accept")).to_have_text("No suggestion")
    tab.press("Enter")
    assert tab.shown_text() == TEXTS[6]
    tab.press("ArrowRight", "2")
    expect(tab.at("#save-state")).to_have_text("5 labels not saved yet")
    assert tab.save() == {
        "t0": ("shipping", "fit"),
        "t1": ("billing", "fit"),
        "t2": ("(none)", "fit"),
        "t3": ("shipping", "fit"),
        "t6": ("", "check"),
        "t7": ("billing", "check"),
    }  # t8 was not reached, and a blank would count against the classifier
    expect(tab.at("#save-state")).to_have_text("All labels are saved")


def test_a_slip_becomes_no_class_unasked(tab):
    tab.open(small_report(sheet=dict.fromkeys(range(12), "fit")))
    tab.enter("card arrival", "Card_Arrival", "car", "not spam")
    for typed in ("crad arrival", "card arrival?", "n/a", "none", "spam"):
        tab.enter(typed)
        expect(tab.at("#label .question")).not_to_be_empty()
        assert tab.shown_text() == TEXTS[4]
        tab.press("Escape")
    tab.enter("crad arrival")
    tab.press("Enter")  # yes, that was meant
    tab.enter("spam")
    tab.press("ArrowUp", "Enter")  # no, it is a class of its own
    tab.enter("5", "oops")
    tab.press("Control+z", "5")
    assert tab.classes() == ["card arrival", "not spam", "spam", "5"]

    tab.click("Edit classes")
    tab.page.get_by_label("Name of spam").fill("Not Spam")
    tab.press("Enter", "Escape")
    labels = [label for label, _ in tab.save().values() if label]
    assert labels == [*["card arrival"] * 3, "not spam", "card arrival", "not spam", "5", "5"]


def test_several_labels_and_letter_keys(tab):
    classes = [f"class {letter * 3}" for letter in string.ascii_lowercase[:12]]
    tab.open(small_report(classes=classes))
    tab.page.get_by_label("Several labels a row").check()
    tab.press("3", "2", "1", "2", "Enter")
    tab.enter("urgent|CLASS AAA")
    tab.press("Enter")
    tab.page.get_by_label("Letters as keys").check()
    tab.press("b", "Enter")
    tab.save()
    labels = [row.label for row in read_labels("saved.csv", multi_label=True, exact=True)]
    assert labels == ["class aaa|class ccc", "class aaa|urgent", "class lll", ""]


def test_texts_and_ids_stay_text_in_the_page_and_the_sheet(tab):
    texts = [
        "</script><img src=x onerror=\"console.log('ran')\"><!-- $script ${data}",
        '=HYPERLINK("x"), "quoted"\r\nnext line\rlast',
        " @SUM(A1) é 漢字 😀",
        "'-already marked",
        "-1,5",
        "\tbegins with a tab",
        "long " * 5000 + "end",
        "iPhone لا يعمل منذ يوم أمس",
    ]
    ids = ["<b>1</b>", "-kX9a", "007", "=1+1", "+49", "a,b", "x" * 300, "رقم"]
    tab.open(small_report(texts, dict.fromkeys(range(8), "fit"), ids))
    tab.enter("=<i>class</i>")
    for text in texts[1:]:
        assert tab.shown_text() == text
        assert tab.at("#card .full").get_attribute("dir") == ("rtl" if "iPhone" in text else "ltr")
        tab.press("1")
    tab.save()
    assert Path("saved.csv").read_bytes().startswith(b"\xef\xbb\xbfid,text,label,purpose\r\n")
    assert [list(row.values()) for row in read_table("saved.csv")] == [
        [guarded(name), guarded(text), "'=<i>class</i>", "fit"]
        for name, text in zip(ids, texts, strict=True)
    ]
    rows = read_labels("saved.csv")
    assert [(row.id, row.label) for row in rows] == [(name, "=<i>class</i>") for name in ids]

    tab.open(small_report(texts, {}, ids), folder="elsewhere")
    assert "Took 8 labels" in tab.open_sheet(Path("saved.csv").read_bytes())
    tab.view("Explore")
    tab.search("<", "1 row")
    assert tab.at("body img, body i").count() == 0


def test_bulk_labels_leave_out_check_rows_and_unticked_ones(tab):
    first_duplicate = np.arange(30)
    first_duplicate[9] = 6  # a copy of a check row would give its answer away
    tab.open(small_report(first_duplicate=first_duplicate))
    tab.enter("other")
    tab.view("Explore")
    tab.click("1 parcel")
    for name in ("t6", "t9"):
        expect(tab.page.get_by_label(f"Include row {name}")).to_be_disabled()
    tab.page.get_by_label("Include row t21").click()
    tab.page.get_by_label("Include row t27").click(modifiers=["Shift"])
    tab.click("Label 4 rows")
    tab.enter("shipping")

    tab.search("invoice", "10 rows")
    tab.click("Label 9 rows")
    tab.enter("billing")
    saved = tab.save("seen/to_label.csv")
    assert saved["t0"] == ("other", "fit")
    shipping = {name for name, cells in saved.items() if cells == ("shipping", "bulk")}
    assert shipping == {"t3", "t12", "t15", "t18"}
    assert [label for label, _ in saved.values()].count("billing") == 9

    tab.press("Control+z")  # what the older sheet says of those rows must not come back
    tab.save("seen/to_label (1).csv")
    assert {row.label for row in read_labels("seen")} == {"", "other", "shipping"}


def test_work_outlives_a_reload_a_second_tab_and_a_new_run(tab):
    tab.open(small_report())
    tab.enter("shipping")
    tab.page.reload()
    expect(tab.at("#card .full")).to_have_text(TEXTS[1])

    second = Tab(tab.page.context)
    second.open()
    second.enter("billing")
    expect(tab.at("#card .full")).to_have_text(TEXTS[2])
    second.page.close()
    tab.press("2")

    # In the new run, the corpus has grown, and row 1 is drawn as a check row.
    Path("seen").rename("moved")
    tab.open(small_report([*TEXTS, "one more"], {1: "check", 30: "fit"}), folder="moved")
    assert tab.classes() == ["shipping", "billing"]
    tab.press("1")
    assert tab.shown_text() == TEXTS[1]
    expect(tab.at("#card")).not_to_contain_text("billing")
    tab.press("1")
    assert tab.save() == {
        "t0": ("shipping", "fit"),
        "t1": ("shipping", "check"),
        "t2": ("billing", "fit"),
        "t30": ("shipping", "fit"),
    }


def test_work_never_reaches_another_corpus_or_folder(tab):
    tab.open(small_report())
    tab.enter("shipping", "billing")
    tab.open(small_report(), folder="another task")
    assert tab.classes() == []

    tab.open(small_report([text.upper() for text in TEXTS]))  # the same folder and ids
    assert tab.classes() == []
    assert not any(label for label, _ in tab.save().values())
    expect(tab.at("#notices")).to_contain_text("2 unsaved labels")
    tab.download("Save them separately", "earlier.csv")
    assert [row["text"] for row in read_table("earlier.csv")] == TEXTS[:2]
    expect(tab.at("#notices")).to_be_empty()
    assert "another corpus" in tab.open_sheet(Path("earlier.csv").read_bytes())


def test_a_browser_that_keeps_nothing_is_reported(tab):
    private = Tab(tab.page.context)
    private.page.add_init_script("indexedDB.open = () => { throw new Error('refused'); }")
    private.open(small_report())
    private.enter("shipping")
    expect(private.at("#notices")).to_contain_text("does not keep your labels")
    assert private.save()["t0"] == ("shipping", "fit")
    private.page.close()


def test_it_opens_sheets_as_spreadsheets_save_them(tab):
    texts = ["mine", "café; crème", "包裹在哪里", "two\r\nlines", *TEXTS[4:]]
    tab.open(small_report(texts))
    tab.enter("shipping")

    def sheet(rows, separator, encoding):
        file = io.StringIO()
        csv.writer(file, delimiter=separator).writerows([["id", "text", "Label"], *rows])
        return file.getvalue().encode(encoding, errors="replace")

    rows = [[f"t{row}", texts[row].replace("\r", ""), "Billing"] for row in range(4)]
    message = tab.open_sheet(sheet([*rows, ["t4", "another text", "Billing"]], ";", "cp1252"))
    assert "Took 3 labels" in message
    assert "unsaved label instead for 1 row" in message
    assert "Left out 1 labelled row" in message
    assert "Took 1 label" in tab.open_sheet(sheet([["5", texts[5], "SHIPPING "]], "\t", "utf-16"))
    assert "no CSV file with the columns" in tab.open_sheet(b"PK\x03\x04\xff")
    expect(tab.at("#save-state")).to_have_text("1 label not saved yet")
    labels = {name: label for name, (label, _) in tab.save().items()}
    assert labels == {"t0": "shipping", "t5": "shipping"} | {f"t{n}": "Billing" for n in (1, 2, 3)}


def test_the_next_round_has_suspects_guesses_and_new_clusters(tab):
    def known(row, label, purpose, suspected=""):
        item = Input("", TEXTS[row], id=f"old {row}", label=label, purpose=purpose)
        return KnownLabel(item, row, suspected)

    outside = Input("", "not in the corpus", id="x", label="billing", purpose="fit")
    report = small_report(
        sheet={1: "fit", 4: "check"},
        classes=["billing", "shipping"],
        guesses=["billing"] * 30,
        known=[
            known(9, "billing", "bulk", suspected="shipping"),
            known(12, "billing", "check", suspected="shipping"),
            KnownLabel(outside, None, suspected="shipping"),
        ],
        boilerplate=[Boilerplate("invoice question", 10)],
    )
    clusters = [*report.clusters[:2], report.clusters[2]._replace(is_new=True)]
    tab.open(replace(report, clusters=clusters))
    expect(tab.at("#card")).to_contain_text("labelled billing, but looks like shipping")
    assert tab.shown_text() == TEXTS[9]
    tab.click("Change it")
    assert tab.shown_text() == outside.content
    tab.press("Enter", "Enter")  # keeps that label, and accepts the next row's guess
    expect(tab.at("#label .accept")).to_have_text("No suggestion")
    assert tab.save() == {
        "t1": ("billing", "fit"),
        "old 9": ("shipping", "fit"),
        "old 12": ("billing", "check"),
        "x": ("billing", "fit"),
    }

    tab.view("Explore")
    expect(tab.at("#list .cluster-title:has(.new)")).to_have_text(["3 password new"])
    tab.view("Boilerplate")
    tab.click("invoice question")
    expect(tab.at("#selection-count")).to_have_text("10 rows")

    # A label that was saved, and then mended in the file, follows the file.
    tab.open(replace(report, known=[known(1, "shipping", "fit")], sheet={}))
    assert tab.save()["old 1"] == ("shipping", "fit")


def test_search_and_the_map(tab):
    texts = [f"{text} {'filler ' * 60}" for text in TEXTS * 8]
    texts[200] += "Cafe\u0301  (closed)"
    tab.open(small_report(texts), view="Explore")
    tab.search("café (CLOSED) ", "1 row")
    expect(tab.at("#selection-rows mark")).to_be_visible()
    tab.search("t23", "11 rows")
    expect(tab.at("#selection-rows .id").first).to_have_text("id t23")

    tab.search("parcel", "80 rows")
    tab.page.mouse.move(*tab.on_map(0.05, 0.5))
    expect(tab.at("#map-tip")).to_contain_text("parcel")
    tab.page.mouse.move(*tab.on_map(0.5, 0.5))
    expect(tab.at("#map-tip")).to_be_hidden()  # the rows there do not match
    tab.click("Back to the lists")
    tab.page.mouse.click(*tab.on_map(0.54, 0.025))  # the end of a name, away from any row
    expect(tab.at("#selection-title")).to_have_text("2 invoice")

    tab.click("Select")
    tab.page.mouse.move(*tab.on_map(0.4, 0.01))
    tab.page.mouse.down()
    tab.page.mouse.move(*tab.on_map(0.99, 0.99))
    tab.page.mouse.up()
    expect(tab.at("#selection-count")).to_have_text("160 rows")

    # By keyboard alone: zoom in on the middle cluster, reset, and read the very last row.
    tab.at("#map").focus()
    tab.press("+", "Enter")
    assert all("invoice" in text for text in tab.at("#selection-rows .text").all_text_contents())
    tab.at("#map").focus()
    tab.press("0", "Enter")
    expect(tab.at("#selection-count")).to_have_text("240 rows")
    for _ in range(2):
        tab.at("#page-on").press("Enter")
    tab.at("#selection-rows .entry").nth(38).press("Enter")
    tab.press("ArrowRight")
    assert tab.at("dialog .full").text_content() == texts[-1]
    tab.press("Escape")
    tab.page.get_by_role("tab", name="Explore", selected=True).press("ArrowRight")
    expect(tab.page.get_by_role("tab", name="Label", selected=True)).to_be_focused()


def test_a_sampled_corpus_says_so_and_keeps_labels_outside_the_sample(tab, monkeypatch):
    monkeypatch.setattr(report_module, "MAX_DATA_BYTES", 300_000)
    rng = random.Random(0)
    texts = [f"row {rng.randbytes(500).hex()}" for _ in range(2000)]
    shown = set(np.random.default_rng(0).permutation(2000)[:1000])
    rare = [row for row in range(100, 2000) if row not in shown][:2]  # in no random sample
    tab.open(small_report(texts, {rare[0]: "fit"}))
    assert Path("seen/report.html").stat().st_size < 650_000
    tab.enter("first")

    tab.open(small_report(texts, {rare[1]: "fit"}))
    tab.enter("second")
    tab.save()
    saved = {row["text"]: row["label"] for row in read_table("saved.csv")}
    assert saved == {texts[rare[0]]: "first", texts[rare[1]]: "second"}

    tab.view("Explore")
    held = int(tab.at(".sampled").text_content().split("holds ")[1].split()[0])
    assert 400 < held < 800
    tab.search("row", f"{held} rows among the {held} in this page")
    tab.search(texts[rare[0]][:30], f"0 rows among the {held} in this page")
    tab.click("Back to the lists")
    tab.click("1 parcel")
    expect(tab.at("#selection-count")).to_contain_text("of its 667 rows are in this page")


def test_100_000_rows_stay_under_10_mb():
    rng = random.Random(0)
    texts = [rng.randbytes(100).hex() for _ in range(100_000)]  # 10 MB at the very least
    write_report(Path("report.html"), small_report(texts))
    assert 9_000_000 < Path("report.html").stat().st_size < 10_000_000


def test_images_on_a_dark_phone(browser):
    paths = [f"image {number}.png" for number in range(6)]
    for number, path in enumerate(paths):
        Image.new("RGB", (900, 600), (40 * number, 90, 90)).save(path)
    sheet = dict.fromkeys(range(3), "fit")
    report = small_report(paths, sheet, paths, load_image=lambda path, side: Image.open(path))
    phone = Tab(browser.new_context(offline=True, color_scheme="dark", **PHONE))
    phone.open(report, view="Explore")
    expect(phone.at("body")).to_have_css("background-color", "rgb(18, 21, 27)")
    assert phone.at("#list img").count() == 6

    def fits_the_screen():
        return phone.page.evaluate("document.documentElement.scrollWidth") <= 360

    assert fits_the_screen()
    phone.page.touchscreen.tap(*phone.on_map(0.5, 0.78))
    expect(phone.at("dialog img")).to_have_attribute("alt", paths[4])
    phone.page.get_by_role("button", name="Close").tap()

    phone.view("Label")
    assert phone.at("#card img").evaluate("image => image.naturalWidth") == 768
    assert phone.at("#card img").bounding_box()["width"] > 280
    phone.page.get_by_role("combobox").fill("dark")
    phone.page.get_by_role("option").tap()
    phone.at("#label .classes button").tap()
    assert fits_the_screen()

    # Another image under the same path does not inherit the label.
    Image.new("RGB", (900, 600), "white").save(paths[1])
    phone.open(report)
    phone.save()
    assert [(row["path"], row["label"]) for row in read_table("saved.csv")] == [
        (paths[0], "dark"),
        (paths[1], ""),
        (paths[2], ""),
    ]
    assert phone.faults == []
