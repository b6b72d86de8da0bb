"""Names for clusters: the words that set each apart from the others, as its rows write them."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import PurePath

import regex
import stopwordsiso

from byolkit.embedding.passages import passage_key, passages_of, quote_start
from byolkit.neighbors.search import sample
from byolkit.tokens.languages import main_languages

_WORDS_IN_A_NAME = 4
_SAMPLED_ROWS = 300  # of each cluster
_READ_CHARACTERS = 2000  # of each text
_LEAST_WEIGHT = 0.02  # A word that is about as common in all clusters weighs less than this.
# File names are mostly accidents, so a word must stand in this fraction of a cluster's paths.
_LEAST_FRACTION_OF_PATHS = 0.3
_STEM_LETTERS = 5  # Words that begin with so many equal letters are forms of one word.

# The published lists hold some words that may well be a topic.
_TOPICAL = {"amount", "bill", "call", "fire", "interest", "system", "top", "name", "move"}
_TOPICAL |= {"cuenta", "trabajo", "empleo", "valor", "valeur", "pièce", "retour", "registrazione"}
_TOPICAL |= {"lavoro", "viagem", "trabalho", "número", "sistema", "recht", "zeit"}
_COURTESIES = {"hi", "hello", "dear", "thanks", "thank", "regards", "hallo", "bitte", "danke"}
_COURTESIES |= {"bonjour", "merci", "hola", "gracias", "does", "did", "just"}

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Line_Break=SA}"
_LETTER = rf"[[\p{{L}}\p{{M}}]--[{_UNSPACED}]]"
_PART = rf"{_LETTER}(?:{_LETTER}|\d)*+"
# A whole word such as "top-up", "mp3" or "C#", or a run of katakana; not a half of "didn't".
_WORD = regex.compile(
    rf"(?V1)(?<!{_LETTER}|\d){_PART}(?:-{_PART})*+(?:\+\+|#)?+(?!['\u2019]t\b)"
    r"|[\p{Katakana}\u30fc]{2,}"
)
_ADDRESS = regex.compile(r"(?:https?://|www\.)\S+|(?<!\S)[^\s@]++@\S+\.\S+|['\u2019](?:ve|ll|re)\b")
_PATH_WORD = regex.compile(r"[\p{L}\p{M}]{2,}")

# Chinese characters but the commonest particles, or Thai and its neighbours, between other signs.
_RUN = regex.compile(r"(?V1)[\p{Han}--[的了吗呢我你]]{2,}|\p{Line_Break=SA}{2,}")
_CHARACTER = regex.compile(r"[\u0e40-\u0e44\u0ec0-\u0ec4]?\X[\u0e30\u0e32\u0eb0\u0eb2]?")
_RUN_CHARACTERS = 200  # of each text
_LONGEST_WORD = 10  # characters
_ALMOST_ALWAYS = 0.8


def name_text_clusters(
    clusters: Sequence[Sequence[str]], boilerplate: Collection[int]
) -> list[str]:
    """`boilerplate` holds the `passage_key`s of what is to be ignored, as quoted replies are."""
    samples = [[_message(text, boilerplate) for text in _sample(texts)] for texts in clusters]
    ignored = _stop_words([text for texts in samples for text in texts])

    def count_words(texts: Sequence[str]) -> Counter[str]:
        counts = _count_words(texts, _WORD.findall) + _count_unspaced_words(texts)
        return Counter({w: n for w, n in counts.items() if len(w) > 1 and w.lower() not in ignored})

    return _names([count_words(texts) for texts in samples], [len(s) for s in samples], 0)


def name_image_clusters(clusters: Sequence[Sequence[str]]) -> list[str]:
    """From the words in the images' paths, below the folder that holds them all."""
    samples = [[PurePath(os.path.abspath(path)) for path in _sample(paths)] for paths in clusters]
    root = os.path.commonpath([path.parent for paths in samples for path in paths])
    counts = []
    for paths in samples:
        names = [str(path.relative_to(root).with_suffix("")) for path in paths]
        counts.append(_count_words(names, _PATH_WORD.findall))
    return _names(counts, [len(paths) for paths in samples], _LEAST_FRACTION_OF_PATHS)


def _sample(rows: Sequence[str]) -> list[str]:
    return [rows[row] for row in sample(len(rows), _SAMPLED_ROWS)]


def _message(text: str, boilerplate: Collection[int]) -> str:
    """What the writer wrote. If that leaves nothing, the whole text."""
    text = text[:_READ_CHARACTERS]
    passages = passages_of(text[: quote_start(text)])
    written = "\n".join(passage for passage in passages if passage_key(passage) not in boilerplate)
    return _ADDRESS.sub(" ", written or text)


def _stop_words(texts: Sequence[str]) -> set[str]:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    # Stopwords ISO's English list has 1,300 words, many of them topics, so scikit-learn's is used.
    others = [language for language in main_languages(texts) if language != "en"]
    return (stopwordsiso.stopwords(others) | ENGLISH_STOP_WORDS | _COURTESIES) - _TOPICAL


def _count_words(texts: Iterable[str], find: Callable[[str], list[str]]) -> Counter[str]:
    """In how many texts each word stands. Its spelling is in lower case if any text's is."""
    counts = Counter[str]()
    spellings = defaultdict[str, Counter[str]](Counter)
    for text in texts:
        words = {word.casefold(): word for word in find(text)}
        counts.update(words.keys())
        for key, word in words.items():
            spellings[key][word] += 1

    def spelling(key: str) -> str:
        return max(spellings[key], key=lambda word: (word.islower(), spellings[key][word]))

    return Counter({spelling(key): count for key, count in counts.items()})


def _count_unspaced_words(texts: Sequence[str]) -> Counter[str]:
    """Words of scripts without spaces, found without a dictionary.

    A sequence of characters that recurs is taken for a word, unless the same character almost
    always precedes or follows it: then it is only a part of one.
    """
    counts = Counter[tuple[str, ...]]()
    for text in texts:
        counts.update(dict.fromkeys(_sequences(text[:_RUN_CHARACTERS])).keys())
    repeated = {sequence: count for sequence, count in counts.items() if count > 1}
    fragments = {
        part
        for sequence, count in repeated.items()
        for part in (sequence[1:], sequence[:-1])
        if count >= _ALMOST_ALWAYS * counts[part]
    }
    return Counter(
        {
            "".join(sequence): count
            for sequence, count in repeated.items()
            if sequence not in fragments and len(sequence) <= _LONGEST_WORD
        }
    )


def _sequences(text: str) -> Iterator[tuple[str, ...]]:
    for run in _RUN.findall(text):
        characters = _CHARACTER.findall(run)
        for length in range(2, _LONGEST_WORD + 2):
            for start in range(len(characters) - length + 1):
                yield tuple(characters[start : start + length])


def _names(counts: list[Counter[str]], sizes: list[int], least_fraction: float) -> list[str]:
    """Class-based TF-IDF (Grootendorst 2022), on the fraction of a cluster's rows with a word."""
    totals = defaultdict[str, float](float)
    for words, size in zip(counts, sizes, strict=True):
        for word, count in words.items():
            totals[word.casefold()] += count / size

    names = []
    for number, (words, size) in enumerate(zip(counts, sizes, strict=True), 1):
        weights = {}
        for word, count in words.items():
            fraction = count / size
            lift = fraction * max(len(counts), 2) / totals[word.casefold()]
            # One row does not speak for its cluster.
            if count >= min(2, size) and fraction >= least_fraction:
                weights[word] = fraction * math.log(lift)
        ranked = sorted(weights, key=lambda word: (-weights[word], word.casefold()))
        chosen = _distinct_words(word for word in ranked if weights[word] > _LEAST_WEIGHT)
        names.append(", ".join(chosen) or f"cluster {number}")
    return names


def _distinct_words(ranked: Iterable[str]) -> list[str]:
    """The first few, without a second form of any: card, and not cards too."""
    chosen: dict[str, str] = {}
    for word in ranked:
        stem = word.casefold()[:_STEM_LETTERS].removesuffix("s")
        overlaps = _RUN.match(word) and any(word in w or w in word for w in chosen.values())
        if stem not in chosen and not overlaps:
            chosen[stem] = word
        if len(chosen) == _WORDS_IN_A_NAME:
            break
    return list(chosen.values())
