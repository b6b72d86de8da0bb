"""Which column is a row's id, and that an id comes back as it was."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.tables import FORMS, A, B, C, save

from byolkit.readers.inputs import read_texts
from byolkit.readers.labels import guarded, guarded_id, read_labels, unguarded


def ids(pattern, **flags):
    return [row.id for row in read_texts(pattern, "--input", **flags)]


@pytest.mark.parametrize(
    "private",
    [
        *("card number", "api_key", "phone_number", "passport no", "customer_id", "National ID"),
        *("number", "key", "email_id", "session_uuid", "Kunden-Nr.", "medical record number"),
    ],
)
def test_a_private_column_is_never_the_id(private, capsys):
    save("a.csv", [[private, "message", "label"], ["4111", A, "x"], ["4222", B, "y"]])
    assert ids("a.csv") == ["1", "2"]
    assert [row.id for row in read_labels("a.csv")] == [None, None]
    assert ids("a.csv", id_column=private) == ["4111", "4222"]
    save("b.csv", [[private, "ticket_id", "message"], ["4111", "T-1", A], ["4222", "T-2", B]])
    assert ids("b.csv") == ["T-1", "T-2"]
    assert "the ids come from the column ticket_id" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["ID", "#", "Nr.", "Ticket #", "Issue key", "messageId", "uuid"])
def test_a_column_that_names_the_row_is_the_id(name):
    assert ids(save("a.csv", [[name, "text"], ["7", A], ["9", B]])) == ["7", "9"]


def test_a_uid_that_repeats_is_a_users():
    assert ids(save("a.csv", [["uid", "text"], ["ann", A], ["ann", B]])) == ["1", "2"]


@pytest.mark.parametrize("name", FORMS)
def test_a_missing_id_is_never_another_rows(name):
    save(name, [["id", "text"], [2, A], [None, B], [1, C]])
    assert ids(name) == ["2", "row-2", "1"]


def test_a_file_without_ids_beside_one_with_them():
    Path("d").mkdir()
    save("d/a.csv", [["text"], [A]])
    save("d/b.csv", [["id", "text"], [1, B]])
    assert ids("d") == ["row-1", "1"]


@given(st.text("'=+-@ \t1a(", max_size=5))
def test_the_guard_is_undone_exactly_and_leaves_no_formula(cell):
    assert unguarded(guarded(cell)) == cell
    if "(" in cell:
        assert not guarded(cell).lstrip().startswith(tuple("=+-@"))


def test_an_id_is_guarded_only_if_it_could_run():
    for harmless in ("-kX9a", "@ann_b", "+44-20", "7"):
        assert guarded_id(harmless) == harmless
    for formula in ("=A1", "-2+3", "@SUM(A1)", "+cmd|x!A0"):
        assert guarded_id(formula) == f"'{formula}"
