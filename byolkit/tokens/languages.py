"""Whether a model can read the user's texts, as far as its tokenizer tells."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from tokenizers import Tokenizer

from byolkit.core.console import say
from byolkit.core.errors import UserError

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

_SAMPLE, _CHARACTERS = 500, 500  # so many texts are looked at, and so much of each
_LOST, _SPELLED_OUT = 0.25, 0.75  # of a text's letters; beyond either, it is unread
_UNREAD_TEXTS = 0.25  # fewer are a few foreign rows
_NAMES = {"CJK": "Chinese", "HANGUL": "Korean", "LATIN": "accented Latin"}
_NAMES |= {"HIRAGANA": "Japanese", "KATAKANA": "Japanese"}


def unread_script(tokenizer: Tokenizer, texts: Sequence[str]) -> str | None:
    """The script, such as "Thai", that keeps the tokenizer from reading many of the texts."""
    count = min(len(texts), _SAMPLE)  # evenly spread, since a file may be sorted by language
    sample = [texts[i * len(texts) // count][:_CHARACTERS] for i in range(count)]
    sample = [text for text in sample if any(map(str.isalpha, text))]
    foreign = [text for text in sample if not text.isascii()]
    if len(foreign) < max(1, _UNREAD_TEXTS * len(sample)):
        return None
    scripts = Counter(filter(None, (_unread_script(tokenizer, text) for text in foreign)))
    if scripts.total() < _UNREAD_TEXTS * len(sample):
        return None
    [(script, _)] = scripts.most_common(1)
    return _NAMES.get(script, script.capitalize())


def model_that_reads(tokenizer: Tokenizer, texts: Sequence[str], usual: str) -> str:
    """Where the user names no model: `usual` if it reads the texts, or else a multilingual one."""
    if script := unread_script(tokenizer, texts):
        say(f"{usual} cannot read {script} writing, so the model is {MULTILINGUAL}.")
    return MULTILINGUAL if script else usual


def check_reads(tokenizer: Tokenizer, texts: Sequence[str], name: str, flag: str) -> None:
    """Refuse the model that the user gave to `flag`, if it cannot read the texts."""
    if script := unread_script(tokenizer, texts):
        other = "a model that was trained on it" if name == MULTILINGUAL else MULTILINGUAL
        raise UserError(
            f"{flag}: {name} cannot read these texts: their {script} writing becomes unknown "
            f"tokens or single letters. Use {other}."
        )


def _unread_script(tokenizer: Tokenizer, text: str) -> str | None:
    encoding = tokenizer.encode(text, add_special_tokens=False)
    owners: list[list[int]] = [[] for _ in text]  # for each character, the widths of its tokens
    for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
        piece = tokenizer.id_to_token(token) or ""
        for place in range(start, stop) if piece != "▁" else ():  # it only marks a word's start
            is_unknown = piece.lower() in ("[unk]", "<unk>")
            owners[place].append(0 if is_unknown else len(text[start:stop].strip()))
    # Beyond a length that is built into the tokenizer, letters have no tokens.
    letters = [
        (c, widths) for c, widths in zip(text, owners, strict=True) if c.isalpha() and widths
    ]
    foreign = [(c, widths) for c, widths in letters if not c.isascii()]
    lost = [c for c, widths in foreign if len(widths) > 1 or widths == [0]]  # in bytes, or unknown
    # A Chinese or Korean character is a word or a syllable, and may well be a token.
    alone = [c for c, widths in foreign if widths == [1] and _script(c) not in ("CJK", "HANGUL")]
    if len(lost) <= _LOST * len(letters) and len(lost + alone) <= _SPELLED_OUT * len(letters):
        return None
    return Counter(map(_script, lost + alone)).most_common(1)[0][0]


def _script(letter: str) -> str:
    return unicodedata.name(letter, "unusual").split()[0]
