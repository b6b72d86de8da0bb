"""The sheets that explore.py offers for labelling, as they come back."""

import os
from pathlib import Path

import pytest
from support.tables import A, B, C, save

from byolkit.core.errors import UserError
from byolkit.readers.labels import NO_CLASS, read_labels

HEADER = ["id", "text", "label", "purpose"]


def labels(pattern, **settings):
    return [row.label for row in read_labels(pattern, **settings)]


def check_sheet(cells):
    checks = [[n, f"Message number {n}", cell, "check"] for n, cell in enumerate(cells)]
    return save("a.csv", [HEADER, ["a", A, "x", "fit"], ["b", B, "", "fit"], *checks])


@pytest.mark.parametrize(
    "cells",
    [["x", "", "y", "?", "x", ""], ["x"] * 10 + ["y"] * 10 + [""] * 10, ["", "", "", "x"] * 3],
    ids=["scattered", "sorted by label", "mostly blank"],
)
def test_a_blank_check_row_among_labelled_ones_has_no_class(cells):
    expected = [cell.strip("?") or NO_CLASS for cell in cells]
    assert labels(check_sheet(cells)) == ["x", "", *expected]


@pytest.mark.parametrize("done", [[], ["x", "y"] * 10])
def test_check_rows_that_were_never_reached_say_nothing(done):
    cells = done + [""] * 20
    assert labels(check_sheet(cells)) == ["x", "", *cells]


def test_a_folder_of_explore_means_its_sheets_and_the_newest_label_wins():
    Path("seen").mkdir()
    Path("seen/report.html").write_text("<html>")
    save("seen/rows.csv", [["id", "group", "text"], [1, 0, A]])
    sheets = {
        "to_label.csv": [[1, A, "", "fit"], [2, B, "", "check"], [3, C, "", "check"]],
        "to_label (1).csv": [[1, A, "refnud", "fit"], [2, B, "x", "check"], [4, "Hi", "x", "bulk"]],
        "to_label (2).csv": [[1, A, "refund", "fit"], [2, B, "", "check"], [4, "Hi", "", "bulk"]],
        "to_label-2.xlsx": [[5, "Hello", "refund", "bulk"]],
    }
    for minute, (name, rows) in enumerate(sheets.items()):
        os.utime(save(f"seen/{name}", [HEADER, *rows]), (0, 60 * minute))
    assert [(row.id, row.label, row.purpose) for row in read_labels("seen")] == [
        ("1", "refund", "fit"),
        ("2", "x", "check"),
        ("3", "", "check"),
        ("4", "", "bulk"),
        ("5", "refund", "bulk"),
    ]


def test_a_note_under_a_table_is_no_class_but_a_class_may_be_named():
    rows = [HEADER, [1, A, "card", "fit"], [2, B, "fee", "fit"], ["", "", "done", ""]]
    assert labels(save("a.csv", rows)) == ["card", "fee"]
    rows = [["text", "label"], [A, "card"], ["", "lost pin"], ["", "done up to here"]]
    assert labels(save("b.csv", rows)) == ["card", "lost pin"]


@pytest.mark.parametrize("flag", [("subject", "body"), ("title", "text"), ("2", "3"), ("Texte",)])
@pytest.mark.parametrize("header", [HEADER, HEADER[:3]], ids=["sheet", "table"])
def test_one_text_column_is_read_when_the_flag_names_the_corpuss(flag, header):
    rows = [["T-1", A, "x", "fit"], ["T-2", B, "y", "check"]]
    save("a.csv", [header, *(row[: len(header)] for row in rows)])
    found = read_labels("a.csv", text_column=flag)
    assert [(row.content, row.label) for row in found] == [(A, "x"), (B, "y")]


def test_a_mistyped_text_column_is_refused():
    save("a.csv", [["text", "details", "label"], ["Phone call", A, "x"], ["Letter", B, "y"]])
    with pytest.raises(UserError, match=r"no column 'detials'.*Did you mean details"):
        read_labels("a.csv", text_column="detials")
    with pytest.raises(UserError, match="no column 'body'"):
        read_labels("a.csv", text_column="body", has_corpus=False)
    with pytest.raises(UserError, match="no column 'ticket'"):
        read_labels("a.csv", id_column="ticket", has_corpus=False)
