"""From labels as people type them to classes."""

import json
import random
from pathlib import Path

import pytest
from support.scripts import real_data
from support.tables import FORMS, A, B, C, save

from byolkit.core.errors import UserError
from byolkit.readers.labels import NO_CLASS, read_labels, rows_to_score, split_labels, unify_labels


def classes(labels, **settings):
    return unify_labels([(f"row {n}", label) for n, label in enumerate(labels, 1)], **settings)


@pytest.mark.parametrize(
    "spelling", ["card arrival", "Card-Arrival", "cardArrival", "card_arrival,"]
)
def test_separators_make_no_other_class(spelling):
    assert classes(["card_arrival", spelling, "card_arrival"]) == ["card_arrival"] * 3


@pytest.mark.parametrize(
    ("slip", "meant", "rows"),
    [
        ("pla_music", "play_music", 2),
        ("play_muisc", "play_music", 2),
        ("refunds", "refund", 2),
        ("biling", "billing", 3),
        ("billing?", "billing", 1),
        ("card/arrival", "card_arrival", 2),
        ("maybe billing", "billing", 2),
        ("cafe", "café", 3),
        ("neg", "negative", 8),
        ("music_play", "play_music", 8),
    ],
)
def test_a_slip_is_refused_with_the_class_that_was_meant(slip, meant, rows):
    labels = [meant] * rows + ["other", slip]
    with pytest.raises(UserError) as error:
        classes(labels)
    assert f"row {rows + 2}: the label {slip!r} looks like a slip. Did you mean {meant!r}?" in str(
        error.value
    )
    assert classes(labels, exact=True) == classes(labels, known=[slip, meant]) == labels


@pytest.mark.parametrize(
    ("common", "rare"),
    [
        *(("A1", "A2"), ("1-2", "12"), ("A", "A-"), ("+", "-"), ("EU", "NA"), ("NUM", "HUM")),
        *(("class_10", "class_11"), ("stage II", "stage III"), ("category_a", "category_b")),
        *(("female", "male"), ("relevant", "irrelevant"), ("import", "export"), ("C", "C#")),
        *(("iot_hue_lighton", "iot_hue_lightoff"), ("calendar_update", "calendar")),
        *(("已发货", "未发货"), ("affirm", "dont_know"), ("hate", "none")),
    ],
)
def test_classes_that_are_alike_pass_however_rare(common, rare):
    labels = [common] * 30 + [rare]
    assert classes(labels) == labels


def test_a_slip_that_autocomplete_has_repeated_is_refused():
    with pytest.raises(UserError, match="Did you mean 'play_music'"):
        classes(["play_music"] * 15 + ["pla_music"] * 5)


def test_a_word_of_the_rows_own_text_is_no_slip():
    labels = ["time"] * 4 + ["timer"]
    assert classes(labels, texts=["What time is it?"] * 4 + ["Set a timer."]) == labels


@pytest.mark.parametrize("name", ["banking77/train.csv", "goemotions/train.tsv"])
def test_samples_of_real_sets_pass_as_they_are(name):
    labels = [row.label for row in read_labels(str(real_data(name)), multi_label=True)]
    for count in (30, 100, 400):
        sample = random.Random(count).sample(labels, count)
        assert classes(sample, multi_label=True) == sample


@pytest.mark.parametrize("cell", ["?", "??", "n/a", "N/A", "don't know", "Not sure", "-", "#N/A"])
def test_a_non_answer_is_no_label(cell, capsys):
    assert classes(["card", "refund", cell]) == ["card", "refund", ""]
    assert "for no label, in 1 row such as row 3" in capsys.readouterr().err


def test_a_common_non_answer_may_be_a_class():
    with pytest.raises(UserError, match="is the label of 9 rows"):
        classes(["yes", "no", "don't know"] * 9)


def test_no_class_is_never_scored_as_one():
    rows = [["text", "label"], [A, "x"], [B, "x"], [C, "y"], ["Hello there", "(None)"]]
    inputs = read_labels(save("a.csv", rows))
    assert inputs[-1].label == NO_CLASS
    assert rows_to_score(inputs, "a.csv")[0] == [(A, "x"), (B, "x"), (C, "y")]


def test_numbers_in_json_are_labels_as_they_are_written():
    lines = [f'{{"text": "{A}", "label": {label}}}' for label in ("1.1", "1.10", "2")]
    Path("a.jsonl").write_text("\n".join(lines))
    assert [row.label for row in read_labels("a.jsonl")] == ["1.1", "1.10", "2"]


@pytest.mark.parametrize(
    "cell", ["fee|card", " Card | fee|fee", '["fee", "card"]', "['fee' 'card']", "[fee, card]"]
)
def test_several_labels_come_sorted(cell):
    labels = classes(["card", "card", cell, "", "[]", "(none)"], multi_label=True)
    assert labels == ["card", "card", "card|fee", "", NO_CLASS, NO_CLASS]
    assert list(map(split_labels, labels[2:])) == [["card", "fee"], [], [], []]


@pytest.mark.parametrize("name", [name for name in FORMS if "json" in name or "parquet" in name])
def test_lists_of_labels_in_a_file(name):
    save(name, [["text", "labels"], [A, ["für", 'it\'s "so"']], [B, ["für"]], [C, []]])
    labels = [row.label for row in read_labels(name, multi_label=True)]
    assert labels == ['für|it\'s "so"', "für", NO_CLASS]
    with pytest.raises(UserError, match=r"holds several labels.*--multi_label"):
        read_labels(name)


@pytest.mark.parametrize(
    ("cell", "expected"), [("card, fee", r"with \|"), (json.dumps([0, 1, 0]), "not a list of")]
)
def test_other_ways_to_list_labels_are_refused(cell, expected):
    with pytest.raises(UserError, match=expected):
        classes(["card", "fee", cell], multi_label=True)


@pytest.mark.parametrize(
    "labels",
    [
        ["001.0", "003.1", "008.0", "008.00", "1", "8", "250.0", "250.00", "1.1", "1.10", ""],
        ["1.0", "2.0"],
        ["Sci/Tech", "Paris, France", "Lyon, France", "billing", "billing/refund", "C", "C++"],
        ["a|x", "a|y", "b|x", "Terms and conditions"],
    ],
)
def test_other_classes_stay_as_they_are_written(labels):
    assert classes(labels) == labels


def test_one_class_comes_back_in_its_commonest_spelling(capsys):
    assert classes(["card", "Card", "CARD", "Card", "card."]) == ["Card"] * 5
    assert classes(["top  up", "top\xa0up", "top up", "top up\u200b"]) == ["top up"] * 4
    assert (
        classes(["1", "1.0", "1", "1,0", "cafe\u0301", "café", "café"]) == ["1"] * 4 + ["café"] * 3
    )
    assert "--exact_labels" in capsys.readouterr().err
    assert classes(["US", "us"], exact=True) == ["US", "us"]
    assert classes(["us", "US", "1.0", "CARD"], known=["US", "us", "1", "card"]) == [
        "us",
        "US",
        "1",
        "card",
    ]


@pytest.mark.parametrize(
    "cell",
    [
        "card, refund",
        "Card;fee",
        "fee|card",
        "card\nrefund",
        "card / refund",
        "card and refund",
        "['a', 'b']",
    ],
)
def test_a_cell_of_several_labels_is_refused(cell):
    with pytest.raises(UserError, match=r"(?s)row 3: .* holds several labels.*--exact_labels"):
        classes(["card", "refund", cell])
    assert classes(["card", "refund", cell], exact=True)[2] == cell


def test_with_several_labels_a_row_a_few_blank_rows_have_none():
    def read(*cells):
        save("a.csv", [["text", "label"], *([f"Text {n}", cell] for n, cell in enumerate(cells))])
        return [row.label for row in read_labels("a.csv", multi_label=True)]

    assert read("a|b", "", "b") == ["a|b", NO_CLASS, "b"]
    assert read("", "a|b", "", "", "b") == ["", "a|b", "", "", "b"]


def test_labels_that_excel_has_garbled_are_refused():
    with pytest.raises(UserError, match="Save the sheet as CSV UTF-8"):
        classes(["??", "????", "??", "VIP"])
