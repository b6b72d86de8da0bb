"""Finding the text, the label and the id among a table's columns."""

import json
from pathlib import Path

import pytest
from support.tables import FORMS, A, B, C, save

from byolkit.core.errors import UserError
from byolkit.core.options import parse_options
from byolkit.readers.inputs import read_texts
from byolkit.readers.labels import guarded, read_labels
from byolkit.readers.options import TextColumnOptions


def texts(name, **flags):
    return [(row.id, row.content) for row in read_texts(name, "--input", *flags.values())]


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    "table",
    [
        {"id": [7, 8, 9], "message": [A, B, C], "label": ["card", "refund", "card"]},
        {"ticket_id": [7, 8, 9], "created": ["2024-01-05 10:00"] * 3, "body": [A, B, C]},
        {"id": [7, 8, 9], "at": [f"Mon {n} May 2024 10:00 AM" for n in "123"], "x": [A, B, C]},
        {"Kunde": ["Jo Doe", "Al", "Li Na"], "Ticket No.": [7, 8, 9], "Anliegen": [A, B, C]},
        {"customer_id": [1, 1, 2], "ticketId": [7, 8, 9], "What went wrong?": [A, B, C]},
        {
            "id": [7, 8, 9],
            "mail": ["a@b.c", "d@e.f", "g@h.i"],
            "state": ["new"] * 3,
            "x": [A, B, C],
        },
    ],
    ids=lambda table: ",".join(table),
)
def test_the_only_column_that_can_be_the_text_needs_no_flag(name, table):
    save(name, [list(table), *zip(*table.values(), strict=True)])
    assert texts(name) == [("7", A), ("8", B), ("9", C)]


@pytest.mark.parametrize("name", FORMS)
def test_real_doubt_is_refused_and_the_named_flag_settles_it(name):
    save(name, [["subject", "body", "intent", "topic"], ["Card", A, "x", "y"], ["Hi", B, "z", "y"]])
    with pytest.raises(UserError, match=r"could be in 'subject' or 'body'. Choose with --text_col"):
        texts(name)
    with pytest.raises(
        UserError, match=r"could be in 'intent' or 'topic'. Choose with --label_col"
    ):
        read_labels(name, text_column="body")
    for text_column in ("body", "2"):
        rows = read_labels(name, text_column=text_column, label_column="intent")
        assert [(row.content, row.label) for row in rows] == [(A, "x"), (B, "z")]


@pytest.mark.parametrize(
    "content",
    [
        "id,label\n1,card\n2,refund\n",
        "id,label\nfirst,card\nsecond,refund\n",
        "ticket,label\nT-1,card\nT-2,refund\n",
        "label,ticket_id\ncard,1\nrefund,2\n",
        "path,label\ncats/a.jpg,cat\ndogs/b.jpg,dog\n",
        "1,card\n2,refund\n",
        "Ticket,label\nabc,card\ndef,refund\n",
        "id,label,annotator\n1,card,Ann\n2,refund,Ann\n",
        "id,label,comment\n1,card,Not sure of this one\n2,refund,\n3,card,\n",
    ],
)
def test_ids_are_never_taken_for_texts(content):
    Path("a.csv").write_text(content)
    with pytest.raises(UserError, match="--text_column"):
        read_labels("a.csv")


@pytest.mark.parametrize(
    "content",
    [
        f"{A};card\n{B};refund\n",
        f"card\t{A}\nrefund\t{B}\n",
        f"Nachricht;Team\n{A};card\n{B};refund\n",
        f"id;message;created;team\n1;{A};2024-01-05;card\n2;{B};2024-01-05;refund\n",
        f";text;label\n0;{A};card\n1;{B};refund\n",
        f"Tickets;March\nmessage;label\n{A};card\n{B};refund\n",
        f"text;score;intent\n{A};1;card\n{B};1;refund\n",
    ],
)
def test_the_label_is_found_by_the_same_rule(content):
    Path("a.csv").write_text(content)
    assert [(r.content, r.label) for r in read_labels("a.csv")] == [(A, "card"), (B, "refund")]


@pytest.mark.parametrize("header", ["id,body", "nr,inhalt", ",body", "Export,\n\nid,body"])
@pytest.mark.parametrize("word", ["text", "Question", "body"])
def test_a_cell_of_data_never_becomes_the_header(header, word):
    Path("a.csv").write_text(f"{header}\n1,first\n2,{word}\n3,third\n")
    assert texts("a.csv") == [("1", "first"), ("2", word), ("3", "third")]


def test_no_header_follows_a_numbered_row_and_texts_may_repeat():
    Path("a.csv").write_text("nr,inhalt\n1,first\nid,text\n3,third\n")
    with pytest.raises(UserError, match="line 1: cannot tell whether"):
        texts("a.csv")
    Path("a.csv").write_text("id,complaint\n" + f"1,{A}\n" * 3)
    assert texts("a.csv") == [("1", A)] * 3


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_a_partly_filled_table_of_rows_to_label_reads_back(name):
    rows = [["=x", "-A text", "+1 card", "fit"], ["007", A, "", "fit"], ["9", B, "b", "check"]]
    save(name, [["id", "text", "label", "purpose"], *([*map(guarded, row)] for row in rows)])
    found = read_labels(name, text_column="3", id_column="ticket")
    assert [[row.id, row.content, row.label, row.purpose] for row in found] == rows


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize("last", [["Total", "", 2], ["", "Grand total:", 2], ["SUM", 2, 2]])
def test_a_closing_total_is_no_example(name, last, capsys):
    rows = read_labels(save(name, [["id", "text", "label"], [7, A, "card"], [8, B, "fee"], last]))
    assert [(row.content, row.label) for row in rows] == [(A, "card"), (B, "fee")]
    assert "took the last row for a total" in capsys.readouterr().err


@pytest.mark.parametrize(
    "rows", [[[A, 1], ["total", 1]], [["total", 2], [A, 1]], [[A, "card"], ["total 5", "fee"]]]
)
def test_a_text_may_be_the_word_total(rows):
    found = read_labels(save("a.csv", [["text", "label"], *rows]))
    assert [[row.content, row.label] for row in found] == [list(map(str, row)) for row in rows]


@pytest.mark.parametrize(
    ("table", "flag"),
    [
        ({"name": ["Jo Doe", "Al Li", "Li Na"], "comment": [A, "", ""], "label": "xyx"}, "text"),
        ({"subject": ["Contact form"] * 3, "body": ["", B, ""], "label": "xyx"}, "text"),
        ({"question": ["How can we improve?"] * 3, "response": [A, B, C], "label": "xyx"}, "text"),
        ({"message": [A, B, C], "review": ["done", "open", "done"], "label": "xyx"}, "text"),
        ({"text": [A, B, C], "category": "xyx", "quality": ["good", "bad", "bad"]}, "label"),
        ({"text": [A, B, C], "team": "xyx", "score": [0.5, 0.6, 0.7]}, "label"),
    ],
)
def test_a_name_does_not_outweigh_another_columns_cells(table, flag):
    with pytest.raises(UserError, match=f"could be in .* Choose with --{flag}_column"):
        read_labels(save("a.csv", [list(table), *zip(*table.values(), strict=True)]))


@pytest.mark.parametrize("flag", ["1", "2", "3", "4", "9", "purpose", "message"])
def test_the_corpuss_text_column_does_not_mislead_in_a_sheet_to_label(flag):
    rows = [["id", "text", "label", "purpose"], ["T-1", A, "x", "fit"], ["T-2", B, "y", "check"]]
    assert [row.content for row in read_labels(save("a.csv", rows), text_column=flag)] == [A, B]


def test_a_number_that_names_other_texts_is_not_passed_over():
    save("a.csv", [["text", "details", "label"], ["Phone call", A, "x"], ["Letter", B, "y"]])
    with pytest.raises(UserError, match="Give the column's name"):
        read_labels("a.csv", text_column="2")
    assert [row.content for row in read_labels("a.csv", text_column="details")] == [A, B]


def test_labels_as_labelling_tools_export_them():
    rows = [{"text": A, "label": ["x"]}, {"text": B, "label": []}, {"text": C}]
    Path("a.json").write_text(json.dumps(rows))
    assert [row.label for row in read_labels("a.json")] == ["x", "", ""]
    Path("a.json").write_text(json.dumps([*rows, {"text": A, "label": ["x", "y"]}]))
    with pytest.raises(UserError, match="holds several labels"):
        read_labels("a.json")


@pytest.mark.parametrize(
    "wrapper",
    [
        {"message": "Success", "data": {"items": [{"text": A}, {"text": B}]}},
        {"title": "Tickets", "texts": [A, B]},
        {"schema": {"fields": [{"name": "text"}]}, "data": [{"text": A}, {"text": B}]},
    ],
)
def test_a_wrapper_is_no_row(wrapper):
    Path("a.json").write_text(json.dumps(wrapper))
    assert texts("a.json") == [("1", A), ("2", B)]
    Path("a.json").write_text(json.dumps({"title": "Tickets", "train": [A], "test": [B]}))
    with pytest.raises(UserError, match="several lists"):
        texts("a.json")


def test_excels_unicode_text_is_a_table_and_other_tabs_are_text():
    Path("a.txt").write_text(f"id\ttext\r\n7\t{A}\r\n8\t{B}\r\n", "utf-16")
    assert texts("a.txt") == [("7", A), ("8", B)]
    Path("a.txt").write_text(f"{A}\t{B}\n")
    assert texts("a.txt") == [("1", f"{A}\t{B}")]


@pytest.mark.parametrize("title", ["", "Export of March\n"])
@pytest.mark.parametrize("separator", "\t,;|")
def test_a_table_that_is_saved_as_txt_keeps_its_other_columns_out_of_the_text(separator, title):
    long = "Hello\nthe card\nis late\nagain"
    rows = [("card number", "id", "text"), ("4929", "7", f'"{long}"'), ("4930", "8", f'"{B}"')]
    Path("a.txt").write_text(title + "\n".join(map(separator.join, rows)), "utf-16")
    assert texts("a.txt") == [("7", long), ("8", B)]


def test_prose_that_begins_with_a_columns_name_stays_text():
    lines = ["Text, and nothing else", A, "Well, it is late", B]
    Path("a.txt").write_text("\n".join(lines))
    assert [text for _, text in texts("a.txt")] == lines


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("flag", [("subject", "body"), ("2", "3")])
def test_several_columns_are_joined(name, flag):
    rows = [[7, "Card", A, "x"], [8, None, B, "y"], [9, "Hi", None, "y"], [10, None, None, None]]
    save(name, [["id", "subject", "body", "label"], *rows])
    expected = [f"Card\n{A}", B, "Hi", None]
    assert [text for _, text in texts(name, text_column=flag)] == expected
    assert [row.content for row in read_labels(name, text_column=flag)] == expected


@pytest.mark.parametrize(
    ("flags", "config", "key"),
    [
        ([], "text_column: null", None),
        (["--text_column", "What went wrong, and why?"], "", "What went wrong, and why?"),
        ([], "text_column: Ticket body", "Ticket body"),
        (["--text_column", "subject", "body"], "text_column: old", ("subject", "body")),
    ],
)
def test_the_option_keeps_each_name_whole(flags, config, key):
    Path("a.yaml").write_text(config)
    assert parse_options(TextColumnOptions, ["--config", "a.yaml", *flags]).text_column_key == key


def test_a_json_row_without_the_texts_key_is_blank_and_borrows_no_other():
    rows = [{"id": 1}, {"id": 2, "text": A, "question": B}, {"id": 3, "question": C}]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for flag in (None, "text", "2"):
        assert texts("a.jsonl", text_column=flag) == [("1", None), ("2", A), ("3", None)]
