"""Which languages texts are in, and whether a model can read them."""

from __future__ import annotations

import random
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import regex
from tokenizers import Tokenizer

from byolkit.core.console import say, warn
from byolkit.core.errors import UserError
from byolkit.tokens.default_models import MULTILINGUAL as MULTILINGUAL

if TYPE_CHECKING:
    from py3langid.langid import LanguageIdentifier

_SAMPLED_TEXTS = 500
_SAMPLED_CHARACTERS = 500  # of each text

# Fractions of the texts. Below the first, they are a few foreign rows in an English corpus.
_FOREIGN_TEXTS = 0.1  # we choose the multilingual model, or warn of the user's
_UNREAD_TEXTS_TO_REFUSE = 0.25
_TEXTS_OF_A_LANGUAGE = 0.04  # guesses on jargon scatter over many languages, and stay below this

# Fractions of a text's letters, beyond either of which it is unread.
_LOST_LETTERS = 0.25  # they become unknown tokens, or bytes
_SPELLED_OUT_LETTERS = 0.75  # they are lost, or are tokens one by one

# Of 300 StackOverflow titles, 17 have another language first, but none by these odds.
_ODDS_AGAINST_ENGLISH = 10
# What the detector calls code, placeholder text and informal English.
_LIKE_ENGLISH = ("en", "zxx", "la", "pcm")
_LATIN_WORD = regex.compile(r"\p{Latin}{4,}")
_KNOWN_WORDS = 0.7  # a vocabulary that has more of a text's words whole knows its language
_MULTILINGUAL_VOCABULARY = 100_000  # tokens; English encoders have 30,000 to 50,000

_LATIN = "accented Latin"
_SCRIPT_NAMES = {
    "CJK": "Chinese",
    "HANGUL": "Korean",
    "HIRAGANA": "Japanese",
    "KATAKANA": "Japanese",
    "LATIN": _LATIN,
}


def main_languages(texts: Sequence[str]) -> list[str]:
    """The ISO 639 codes of the languages that many of the texts are in, the commonest first."""
    sample = _sample(texts)
    return list(_common_languages(sample, len(sample))) or ["en"]


def knows_texts(tokenizer: Tokenizer, texts: Sequence[str]) -> bool:
    """Whether the tokenizer's model reads the texts' script and knows their language."""
    return not (unread_script(tokenizer, texts) or _unknown_languages(tokenizer, _sample(texts)))


def model_that_reads(tokenizer: Tokenizer, texts: Sequence[str], usual: str) -> str:
    """Where the user names no model: `usual`, or the multilingual one if the texts need it.

    `tokenizer` is the usual model's.
    """
    if usual == MULTILINGUAL:
        return usual
    if script := unread_script(tokenizer, texts):
        say(f"{usual} cannot read {script} writing, so the model is {MULTILINGUAL}.")
        return MULTILINGUAL
    if languages := _unknown_languages(tokenizer, _sample(texts)):
        say(
            f"Many of the texts are not in English (detected: {', '.join(languages)}), so the "
            f"model is {MULTILINGUAL} instead of {usual}."
        )
        return MULTILINGUAL
    return usual


def check_reads(tokenizer: Tokenizer, texts: Sequence[str], name: str, flag: str) -> None:
    """Refuse the model that the user gave to `flag` if it cannot read the texts' writing.

    A minority of such texts gets a warning. So does Latin writing, which any model reads in part.
    """
    script, fraction = _unread(tokenizer, _sample(texts))
    if fraction < _FOREIGN_TEXTS:
        return
    other = "a model that was trained on it" if name == MULTILINGUAL else MULTILINGUAL
    cause = f"their {script} writing becomes unknown tokens or single letters. Use {other}."
    if fraction >= _UNREAD_TEXTS_TO_REFUSE and script != _LATIN:
        raise UserError(f"{flag}: {name} cannot read these texts: {cause}")
    warn(f"{flag}: {name} cannot read about {fraction:.0%} of the texts: {cause}")


def unread_script(tokenizer: Tokenizer, texts: Sequence[str]) -> str | None:
    """The script, such as "Thai", that keeps the tokenizer from reading many of the texts."""
    script, fraction = _unread(tokenizer, _sample(texts))
    return script if fraction >= _FOREIGN_TEXTS else None


def _sample(texts: Sequence[str]) -> list[str]:
    """A fixed random sample, since a file may be ordered by language. Each text has letters."""
    rows = random.Random(0).sample(range(len(texts)), min(len(texts), _SAMPLED_TEXTS))
    sample = (texts[row][:_SAMPLED_CHARACTERS] for row in rows)
    return [text for text in sample if any(map(str.isalpha, text))]


def _unknown_languages(tokenizer: Tokenizer, sample: list[str]) -> list[str]:
    """The languages other than English whose words the tokenizer lacks, if they are common."""
    if tokenizer.get_vocab_size() >= _MULTILINGUAL_VOCABULARY:
        return []
    unfamiliar = [text for text in sample if _known_word_fraction(tokenizer, text) < _KNOWN_WORDS]
    if len(unfamiliar) < _FOREIGN_TEXTS * len(sample):  # which saves loading the detector
        return []
    languages = _common_languages(unfamiliar, len(sample))
    languages.pop("en", None)
    return list(languages) if sum(languages.values()) >= _FOREIGN_TEXTS * len(sample) else []


def _known_word_fraction(tokenizer: Tokenizer, text: str) -> float:
    """Of the text's longer Latin words, those that are single tokens. 1 if it has none."""
    words = [word.span() for word in _LATIN_WORD.finditer(text)]
    encoding = tokenizer.encode(text, add_special_tokens=False)
    starts = {
        stop: start
        for (start, stop), token in zip(encoding.offsets, encoding.ids, strict=True)
        if not _is_unknown(tokenizer.id_to_token(token))
    }
    # A token may begin with the space before its word. Truncation leaves later words without any.
    end = max((stop for _, stop in encoding.offsets), default=0)
    is_whole = [starts.get(stop, stop) <= start for start, stop in words if stop <= end]
    return sum(is_whole) / len(is_whole) if is_whole else 1.0


def _common_languages(texts: list[str], total: int) -> dict[str, int]:
    """The number of texts in each language that is common among `total` texts."""
    counts = Counter(map(_language, texts))
    least = max(_TEXTS_OF_A_LANGUAGE * total, min(2, total))  # one text may be a quotation
    return {code: count for code, count in counts.most_common() if count >= least}


def _language(text: str) -> str:
    """English, unless another language is far likelier."""
    ranking = _detector().rank(text)
    language, probability = ranking[0]
    if language in _LIKE_ENGLISH or probability < _ODDS_AGAINST_ENGLISH * dict(ranking)["en"]:
        return "en"
    return language


@cache
def _detector() -> LanguageIdentifier:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def _unread(tokenizer: Tokenizer, sample: list[str]) -> tuple[str | None, float]:
    """The commonest script of the texts that the tokenizer cannot read, and their fraction."""
    scripts = Counter(_unread_script(tokenizer, text) for text in sample if not text.isascii())
    del scripts[None]
    if not scripts:
        return None, 0.0
    [(script, _)] = scripts.most_common(1)
    return script, scripts.total() / len(sample)


def _unread_script(tokenizer: Tokenizer, text: str) -> str | None:
    """The script that keeps the tokenizer from reading one text, if any does."""
    encoding = tokenizer.encode(text, add_special_tokens=False)
    # For each character, the widths of the tokens that cover it. An unknown token has width 0.
    token_widths: list[list[int]] = [[] for _ in text]
    for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
        piece = tokenizer.id_to_token(token)
        if piece == "▁":  # it only marks a word's start
            continue
        for position in range(start, stop):
            token_widths[position].append(
                0 if _is_unknown(piece) else len(text[start:stop].strip())
            )

    letters = 0
    lost = []
    spelled_out = []
    for character, widths in zip(text, token_widths, strict=True):
        if not (character.isalpha() and widths):  # truncation leaves later letters without tokens
            continue
        letters += 1
        if character.isascii():
            continue
        script = _script(character)
        if len(widths) > 1 or widths == [0]:
            lost.append(script)
        # A Chinese or Korean character is a word or a syllable, and may well be a token.
        elif widths == [1] and script not in ("CJK", "HANGUL"):
            spelled_out.append(script)
    unread = lost + spelled_out
    if len(lost) <= _LOST_LETTERS * letters and len(unread) <= _SPELLED_OUT_LETTERS * letters:
        return None
    [(script, _)] = Counter(unread).most_common(1)
    return _SCRIPT_NAMES.get(script, script.capitalize())


def _is_unknown(piece: str | None) -> bool:
    return (piece or "").lower() in ("[unk]", "<unk>")


def _script(letter: str) -> str:
    return unicodedata.name(letter, "unusual").split()[0]
