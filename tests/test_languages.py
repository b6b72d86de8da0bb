"""Tokenizers of the three usual kinds, each trained on some languages and asked about others."""

import pytest
import tokenizers
import transformers

from byolkit.core.errors import UserError
from byolkit.encoders import choose_model
from byolkit.tokens.languages import (
    MULTILINGUAL,
    check_reads,
    knows_texts,
    main_languages,
    model_that_reads,
    unread_script,
)

ENGLISH = ["The quick brown fox jumps over a lazy dog.", "My card has not arrived, what now?"]
FOREIGN = {
    "Thai": ["บัตรของฉันหายต้องทำอย่างไร", "พัสดุมาถึงช้าสองวัน และแก้วแตกหนึ่งใบ"],
    "Chinese": ["我的银行卡丢了怎么办", "包裹晚到了两天"],
    "Japanese": ["カードをなくしました", "パスワードをわすれました"],
    "Cyrillic": ["Я потерял свою карту", "Посылка пришла на два дня позже"],
}
READABLE = [
    "Größere Überweisungen müssen bestätigt werden",
    "x = f(y)[0]  # π",
    "love it 😍😍",
    "42",
]
KINDS = [
    tokenizers.BertWordPieceTokenizer,
    tokenizers.ByteLevelBPETokenizer,
    tokenizers.SentencePieceBPETokenizer,
]


def trained(kind, texts):
    learner = kind()
    learner.train_from_iterator(texts * 5, 2000, show_progress=False)
    return tokenizers.Tokenizer.from_str(learner.to_str())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("script", FOREIGN)
def test_a_script_is_read_only_by_a_tokenizer_that_has_seen_it(kind, script):
    english, texts = trained(kind, ENGLISH), FOREIGN[script]
    assert unread_script(english, texts) == script
    assert unread_script(trained(kind, ENGLISH + texts), texts) is None
    assert unread_script(english, ENGLISH * 1000 + texts * 500) == script  # a sorted file
    assert unread_script(english, texts * 50 + ENGLISH * 1000) is None
    assert unread_script(english, READABLE) is unread_script(english, []) is None


def test_knowing_the_letters_is_not_reading():
    texts = FOREIGN["Cyrillic"]
    letters = {c for text in texts for c in text.lower()}
    tokens = ["[UNK]", "[CLS]", "[SEP]", *letters, *(f"##{letter}" for letter in letters)]
    tokenizer = tokenizers.BertWordPieceTokenizer({t: n for n, t in enumerate(tokens)})
    assert "[UNK]" not in tokenizer.encode(texts[0]).tokens
    with pytest.raises(UserError, match=f"--model: mine cannot read .* Cyrillic .* {MULTILINGUAL}"):
        check_reads(tokenizer, texts, "mine", "--model")


def test_our_choice_of_model_reads_the_texts():
    tokenizer = trained(tokenizers.BertWordPieceTokenizer, ENGLISH)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("usual")
    assert choose_model("usual", READABLE) == "usual"
    assert choose_model("usual", FOREIGN["Thai"]) == MULTILINGUAL


LATIN = {
    "de": ["Meine Karte ist noch nicht angekommen", "Ich habe mein Passwort vergessen"],
    "fr": ["Je voudrais annuler ma commande", "Je ne peux pas me connecter avec mon compte"],
    "es": ["Mi tarjeta no ha llegado", "Quiero cancelar el pedido que hice ayer"],
}
JARGON = [
    "NullPointerException in HibernateTemplate.saveOrUpdate",
    "PPM1D suppresses p53 in glioblastoma xenografts",
    "for (auto kv : hashmap) printf(fmt, kv.first);",
    "w12 w7 w33 w4",
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("language", LATIN)
def test_another_language_gets_the_multilingual_model_unless_one_is_named(kind, language):
    english = trained(kind, ENGLISH)
    texts = LATIN[language]
    assert main_languages(texts) == [language]
    assert knows_texts(english, ENGLISH)
    assert not knows_texts(english, texts)
    assert model_that_reads(english, texts, "usual") == MULTILINGUAL
    assert model_that_reads(english, (ENGLISH * 4 + texts) * 9, "usual") == MULTILINGUAL
    assert model_that_reads(english, ENGLISH * 50 + texts, "usual") == "usual"
    assert model_that_reads(english, JARGON * 9, "usual") == "usual"
    assert model_that_reads(trained(kind, texts), texts, "usual") == "usual"
    check_reads(english, [*texts, *["Thẻ của tôi bị mất ở đâu đó"] * 9], "mine", "--model")


def test_one_text_in_five_is_noticed_however_the_file_is_ordered(capsys):
    english = trained(tokenizers.BertWordPieceTokenizer, ENGLISH)
    texts = [*ENGLISH, *ENGLISH, FOREIGN["Thai"][0]] * 500
    assert model_that_reads(english, texts, "usual") == MULTILINGUAL
    check_reads(english, texts, "mine", "--model")
    assert "of the texts: their Thai writing" in capsys.readouterr().err
