"""Why a passage was found: the words that matched, and the lines that hold them."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping

import regex

from byolkit.core.console import escaped
from byolkit.retrieval.model import Retriever
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.scoring import equal_tokens
from byolkit.retrieval.splitting import Splitter
from byolkit.retrieval.word_pieces import Statistics, Words
from byolkit.tokens.words import split_words

_ENGLISH_STOP_WORD = regex.compile(
    "a|an|and|are|as|at|be|by|can|do|does|for|from|has|have|how|i|if|in|is|it|its|me|my|of|on|or|s"
    "|should|that|the|there|this|to|was|we|what|when|where|which|who|why|will|with|you|your"
)
# With so many passages, a word that half of them hold is a stop word of their language.
_ENOUGH_PASSAGES = 50
_SNIPPET_LINES = 5
_SNIPPET_WIDTH = 96


def matched_words(
    query: str, passage: Passage, retriever: Retriever, statistics: Statistics, *, common: bool
) -> dict[str, float]:
    """What each word adds to the score, falling, in the passage's piece where they add the most."""
    preprocess = retriever.preprocess
    words = _words(query)
    counts = preprocess.word_pieces.count(words)
    ids_of = {word: counts.ids[counts.owners == n].tolist() for n, word in enumerate(words)}
    query_weights = preprocess.bm25_weights(preprocess.queries([query]), statistics)

    def contributions_in(text: str) -> dict[str, float]:
        contributions = _token_contributions(query, text, retriever)
        unused = _by_id(query_weights)  # a word piece counts for the first word that has it
        found = _by_id(statistics.passage_weights(preprocess.word_pieces.count([text])))
        for word, ids in ids_of.items():
            if found.keys() >= set(ids):
                contributions[word] += sum(unused.pop(piece, 0) * found[piece] for piece in ids)
        return {word: value for word, value in contributions.items() if value > 0}

    def is_stop_word(word: str) -> bool:
        frequency = min(statistics.frequencies[ids_of.get(word, [])], default=0)
        is_everywhere = 2 * frequency > statistics.passages >= _ENOUGH_PASSAGES
        return is_everywhere or bool(_ENGLISH_STOP_WORD.fullmatch(word.lower()))

    is_from_document = passage.source > 0  # and so fits the encoder
    texts = (
        [passage.text] if is_from_document else Splitter(preprocess.passages).pieces([passage])[0]
    )
    best = max(map(contributions_in, texts), key=lambda found: sum(found.values()))
    falling = sorted(best, key=lambda word: -best[word])
    return {word: best[word] for word in falling if common or not is_stop_word(word)}


def snippet(passage: Passage, contributions: Mapping[str, float]) -> list[str]:
    """A few lines of the passage: those with the words that add the most, and their neighbours."""
    lines = []
    for row in passage.text.removeprefix(f"{passage.heading}\n").expandtabs().split("\n"):
        is_paragraph = len(row) > 2 * _SNIPPET_WIDTH  # code and tables keep their lines
        lines += textwrap.wrap(row, _SNIPPET_WIDTH) if is_paragraph else [row]
    lines = [line for line in lines if line.strip()]
    words_in = [_words_among(line, contributions) for line in lines]
    chosen: set[int] = set()
    shown_words: set[str] = set()

    def merit(number: int) -> tuple[float, bool, bool]:
        gain = sum(contributions[word] for word in words_in[number] - shown_words)
        return gain, number - 1 in chosen, number + 1 in chosen

    while len(chosen) < min(_SNIPPET_LINES, len(lines)):
        best = max((number for number in range(len(lines)) if number not in chosen), key=merit)
        chosen.add(best)
        shown_words |= words_in[best]
    shown: list[str] = []
    for number in sorted(chosen):
        if shown and number - 1 not in chosen:
            shown.append("...")
        shown.append(escaped(lines[number]))
    return shown


def _token_contributions(query: str, text: str, retriever: Retriever) -> defaultdict[str, float]:
    """What each of the query's tokens adds through COIL's token vectors, if the model has them."""
    contributions: defaultdict[str, float] = defaultdict(float)
    if not retriever.settings.token_dim:
        return contributions
    preprocess = retriever.preprocess
    queries, passages = retriever.encode_ids(
        preprocess.queries([query]), preprocess.passages([text])
    )
    pairs = equal_tokens(queries, passages)
    products = queries.tokens[pairs.query_tokens] * passages.tokens[pairs.passage_tokens]
    tokens = queries.terms.ids[pairs.query_tokens.unique_consecutive().numpy()].tolist()
    tokenizer = retriever.tokenizer.backend_tokenizer
    for token, value in zip(tokens, pairs.best(products.sum(1)).tolist(), strict=True):
        contributions[tokenizer.decode([token], skip_special_tokens=False).strip()] += value
    return contributions


def _by_id(words: Words) -> dict[int, float]:
    return dict(zip(words.ids.tolist(), words.values.tolist(), strict=True))


def _words_among(line: str, words: Mapping[str, float]) -> set[str]:
    if not any(word in line.lower() for word in words):  # which saves splitting most lines
        return set()
    return words.keys() & _words(line)


def _words(text: str) -> list[str]:
    """Its distinct words, in lower case."""
    return list(dict.fromkeys(split_words(regex.sub(r"[^\p{L}\p{N}\p{M}]+", " ", text.lower()))))
