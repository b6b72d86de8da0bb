"""Why a passage was found: the words that matched, and the lines that hold them."""

import textwrap
from collections import Counter
from collections.abc import Mapping
from typing import Any

import regex

from byolkit.core.console import escaped
from byolkit.retrieval.model import Retriever
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.scoring import equal_tokens
from byolkit.retrieval.splitting import Splitter
from byolkit.retrieval.word_pieces import Statistics
from byolkit.tokens.words import split_words

_COMMON = regex.compile(
    "a|an|and|are|as|at|be|by|can|do|does|for|from|has|have|how|i|if|in|is|it|its|me|my|of|on|or|s"
    "|should|that|the|there|this|to|was|we|what|when|where|which|who|why|will|with|you|your"
)
_ENOUGH_PASSAGES = 50  # to tell the common words of any language: those that half of them hold
_SNIPPET_LINES, _WIDTH = 5, 96


def matched_words(
    query: str, passage: Passage, retriever: Retriever, statistics: Statistics, common: bool
) -> dict[str, float]:
    """Each word's share of the score, falling, in the piece of the passage where they are most."""
    prepare, count, words = retriever.preprocess, retriever.preprocess.pieces.count, _words(query)
    counted, weights = count(words), prepare.bm25_weights(prepare.queries([query]), statistics)
    pieces = {word: counted.ids[counted.owners == n].tolist() for n, word in enumerate(words)}

    def shares_in(text: str) -> Counter[str]:
        shares = (
            _token_shares(query, text, retriever) if retriever.settings.token_dim else Counter()
        )
        sides = weights, statistics.of_passages(count([text]))
        asked, held = (dict(zip(s.ids.tolist(), s.values.tolist(), strict=True)) for s in sides)
        for word, ids in pieces.items():
            if held.keys() >= set(ids):
                shares[word] += sum(asked.pop(piece, 0) * held[piece] for piece in ids)
        return +shares

    def is_common(word: str) -> bool:
        holders = min(statistics.frequencies[pieces.get(word, [])], default=0)
        is_everywhere = 2 * holders > statistics.passages >= _ENOUGH_PASSAGES
        return is_everywhere or bool(_COMMON.fullmatch(word.lower()))

    texts = (
        [passage.text] if passage.source > 0 else Splitter(prepare.passages).pieces([passage])[0]
    )
    best = max(map(shares_in, texts), key=Counter.total)
    return {word: share for word, share in best.most_common() if common or not is_common(word)}


def _token_shares(query: str, text: str, retriever: Retriever) -> Any:
    ids = retriever.preprocess.queries([query]), retriever.preprocess.passages([text])
    queries, passages = retriever.encode_ids(*ids)
    pairs, shares = equal_tokens(queries, passages), Counter[str]()
    products = queries.tokens[pairs.query_tokens] * passages.tokens[pairs.passage_tokens]
    tokens = queries.terms.ids[pairs.query_tokens.unique_consecutive().numpy()].tolist()
    for token, share in zip(tokens, pairs.best(products.sum(1)).tolist(), strict=True):
        shares[retriever.tokenizer.backend_tokenizer.decode([token], False).strip()] += share
    return shares


def snippet(passage: Passage, shares: Mapping[str, float]) -> list[str]:
    """A few lines, those with the most telling words first. Only a long paragraph is wrapped."""
    rows = passage.text.removeprefix(f"{passage.heading}\n").expandtabs().split("\n")
    parts = (textwrap.wrap(row, _WIDTH) if len(row) > 2 * _WIDTH else [row] for row in rows)
    lines = [line for some in parts for line in some if line.strip()]
    held = [
        shares.keys() & _words(line) if any(word in line.lower() for word in shares) else set()
        for line in lines
    ]
    chosen, shown = list[int](), set[str]()
    while len(chosen) < min(_SNIPPET_LINES, len(lines)):
        gains = {
            n: (sum(shares[word] for word in words - shown), n - 1 in chosen, n + 1 in chosen)
            for n, words in enumerate(held)
            if n not in chosen
        }
        chosen.append(max(gains, key=gains.__getitem__))
        shown |= held[chosen[-1]]
    gaps = {n: ["..."] * (n - 1 not in chosen and n > min(chosen)) for n in sorted(chosen)}
    return [line for n, gap in gaps.items() for line in (*gap, escaped(lines[n]))]


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(split_words(regex.sub(r"[^\p{L}\p{N}\p{M}]+", " ", text.lower()))))
