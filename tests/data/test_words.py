"""Scripts without spaces, and with vowel marks, wherever words are split or compared."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from byolkit.metrics.answers import answer_metrics
from byolkit.tokens.words import characters, join_words, search_terms, split_words

FAQS = [
    {
        "怎样重置密码": "请在设置页面重置密码",
        "运费是多少": "每单运费为八元",
        "能开发票吗": "付款后可以开发票",
    },
    {"パスワードを忘れた": "設定でパスワードを変更します", "送料はいくら": "送料は八百円です"},
    {"ลืมรหัสผ่าน": "เปลี่ยนรหัสผ่านได้ที่การตั้งค่า", "ค่าส่งเท่าไร": "ค่าส่งแปดบาท"},
    {"किला": "पुराना किला", "काला": "काला घोड़ा", "कील": "लोहे की कील"},
]


@pytest.mark.parametrize("faq", FAQS)
def test_bm25_finds_each_answer(faq):
    from byolkit.jobs.coil.bm25 import BM25

    index = BM25(faq.values())
    for row, question in enumerate(faq):
        rows, scores = index.search(question, 2)
        assert (rows[0], scores[0] > scores[1]) == (row, True)


@given(st.text("abZ9_é² .,-'\n"))
def test_latin_text_is_split_as_python_splits_it(text):
    assert search_terms(text) == re.findall(r"\w+", text.lower())
    assert split_words(text) == text.split()


@pytest.mark.parametrize(
    "text", ["请在设置页面重置密码", "เปลี่ยนรหัสผ่าน", "पुराना किला", "用 GPU 训练"]
)
def test_words_join_to_their_text(text):
    assert len(split_words(text, 2)) > 1
    assert join_words(split_words(text, 2)) == text


def test_a_vowel_mark_stays_with_its_letter():
    assert characters("किला") == ["कि", "ला"]


def test_answers_without_spaces_are_scored_by_character():
    assert answer_metrics(["北京大学。"], [["北京"]]) == {
        "exact_match": 0,
        "f1": pytest.approx(2 / 3),
    }
    assert answer_metrics(["पुराना किला।"], [["पुराना किला"]])["exact_match"] == 1


@pytest.mark.parametrize("kind", ["delete", "swap", "typo", "spacing"])
def test_noise_changes_a_part_of_a_text_without_spaces(kind):
    from byolkit.text.noise import WordNoise

    text = "".join(map(chr, range(0x4E00, 0x4E00 + 200)))
    noisy = WordNoise(None, 0.3, [kind]).noisy(text, 1)
    kept = [text[at : at + 4] in noisy for at in range(0, 200, 4)]
    assert 0.2 < sum(kept) / len(kept) < 0.9
