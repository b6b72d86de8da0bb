"""A row keeps the user's label, however the sheet was saved, and no other row gets it."""

import pytest

from byolkit.embedding.matching import match_labels
from byolkit.readers.inputs import Input

CHINESE = [
    "我的包裹在哪里",
    "请帮我退款",
    "密码忘记了怎么办",
    "如何修改地址呢",
    "你好 😡 发票",
    "取消订单",
]


def table(texts, ids=None, labels=None, file="sheet.csv"):
    ids = [None] * len(texts) if ids is None else ids
    rows = zip(texts, ids, labels or [""] * len(texts), strict=True)
    return [
        Input(f"{file}, line {number}", text, id=key, label=label)
        for number, (text, key, label) in enumerate(rows, 2)
    ]


def numbered(texts):
    return table(texts, [str(number) for number in range(1, len(texts) + 1)])


SAVINGS = {
    "one mark a character": lambda text: text.encode("cp1252", "replace").decode("cp1252"),
    "one mark a UTF-16 unit": lambda text: (
        text.replace("😡", "??").encode("ascii", "replace").decode()
    ),
    "read as Latin-1": lambda text: (
        text.encode().decode("latin-1").replace("\x85", "?").replace("\xa0", "?")
    ),
}


@pytest.mark.parametrize("saved", SAVINGS.values(), ids=SAVINGS)
def test_lost_letters_are_restored_by_id(saved):
    sheet = table([saved(text) for text in CHINESE[:0:-1]], "65432", "edcba")
    matches = match_labels(sheet, numbered(CHINESE))
    assert matches.label_of == dict(enumerate("abcde", 1))
    assert [row.content for row in matches.labelled] == CHINESE[:0:-1]


@pytest.mark.parametrize("texts", [CHINESE, ["?" * len(text) for text in CHINESE]])
def test_row_numbers_do_not_match_another_file(texts):
    other = ["今天天气很不错", "谢谢", "再见了朋友", "明天", "早上好", "晚安大家"]
    matches = match_labels(table(texts, "123456", "abcdef"), numbered(other))
    assert matches.label_of == {}
    assert len(matches.unmatched) == 6


@pytest.mark.parametrize("joined_side", ["sheet", "corpus"])
def test_labels_stay_when_one_side_has_the_subject_too(joined_side):
    bodies = ["it is late", "send it back", "which fee", "hello", "no pin"]
    joined = [f"Subject {number}\n{body}" for number, body in enumerate(bodies)]
    saved, texts = (joined, bodies) if joined_side == "sheet" else (bodies, joined)
    matches = match_labels(table(saved, "12345", "abcde"), numbered(texts))
    assert matches.label_of == dict(enumerate("abcde"))
    assert [row.content for row in matches.labelled] == texts


def test_rows_that_have_moved_are_found_by_their_texts():
    texts = [
        f"message {word}"
        for word in ["alpha", "beta", "gamma", "delta", "epsilon", "zeta", "eta", "a", "b", "c"]
    ]
    sheet = table(texts, map(str, range(1, 11)), "abcdefghij")
    moved = numbered([*texts[:8], texts[9], texts[8]])
    assert "".join(map(match_labels(sheet, moved).label_of.get, range(10))) == "abcdefghji"


def test_each_sheets_ids_are_judged_by_themselves():
    earlier = table(["one", "two", "three"], "123", "xyz", file="january.csv")
    later = table(["?" * len(text) for text in CHINESE[:3]], "123", "abc")
    assert match_labels(earlier + later, numbered(CHINESE)).label_of == dict(enumerate("abc"))


def test_line_ends_apostrophes_and_zeros_lose_no_label():
    corpus = table(["a\r\nb", "'-c", "'tis d", "e  f", "żółw"], ["1", "2", "3", "4", "007"])
    sheet = table(["a\nb", "-c", "tis d", "e f", "z?lw"], [None, None, None, None, "7"], "vwxyz")
    assert match_labels(sheet, corpus).label_of == dict(enumerate("vwxyz"))


def test_an_edited_or_computed_text_keeps_its_label_by_its_id():
    texts = [f"request number {n}" for n in range(8)] + ["- call me", "my crad is lost"]
    for saved in ([*texts[:8], "#NAME?", "my card is lost"], ["my own words", None, *texts[2:]]):
        sheet = table(saved, map(str, range(1, 11)), "abcdefghij")
        assert match_labels(sheet, numbered(texts)).label_of == dict(enumerate("abcdefghij"))
    shifted = numbered([*texts[:9], "a row that came after the deleted one"])
    assert 9 not in match_labels(table(texts, map(str, range(1, 11)), "a" * 10), shifted).label_of


def test_equal_texts_keep_their_own_labels_and_a_further_copy_gets_the_commonest():
    labels = ["billing", "", *["shipping"] * 18]
    sheet = table(["where is my parcel"] * 20, labels=labels)
    same_file = match_labels(sheet, numbered(["where is my parcel"] * 20))
    assert [same_file.label_of[row] for row in range(20)] == ["billing", *["shipping"] * 19]
    assert match_labels(sheet, numbered(["where is my parcel"])).label_of == {0: "shipping"}
    by_id = table(["hello"] * 2, "31", "ab")
    assert match_labels(by_id, numbered(["hello"] * 3)).label_of == {0: "b", 2: "a"}
