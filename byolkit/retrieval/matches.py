"""Why a passage was found: the words that matched, and the lines that hold them."""

import textwrap
from collections import Counter
from collections.abc import Mapping

import regex

from byolkit.base.console import printable
from byolkit.data.words import split_words
from byolkit.retrieval.model import Retriever, WholeTexts
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.scoring import equal_tokens
from byolkit.retrieval.splitting import Splitter
from byolkit.retrieval.word_pieces import Statistics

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
    prepare, count = retriever.preprocess, retriever.preprocess.pieces.count

    def shares_in(text: str) -> Counter[str]:
        inputs = prepare.queries([query]), prepare.passages([text]), WholeTexts([text], statistics)
        shares: dict[str, float] = Counter()
        if retriever.settings.token_dim:
            queries, passages = retriever.encode_ids(*inputs)
            pairs = equal_tokens(queries, passages)
            products = queries.tokens[pairs.query_tokens] * passages.tokens[pairs.passage_tokens]
            tokens = queries.terms.ids[pairs.query_tokens.unique_consecutive().numpy()].tolist()
            for token, share in zip(tokens, pairs.best(products.sum(1)).tolist(), strict=True):
                shares[retriever.tokenizer.backend_tokenizer.decode([token], False).strip()] += (
                    share
                )
        sides = [terms.words for terms in prepare(*inputs)[2:] if terms.words is not None]
        asked, held = [dict(zip(side.ids, side.values, strict=True)) for side in sides] or ({}, {})
        for word in _words(query):
            if len(ids := count([word]).ids) and all(piece in held for piece in ids):
                shares[word] += float(sum(asked.pop(piece, 0) * held[piece] for piece in ids))
        return +Counter(shares)

    def is_common(word: str) -> bool:
        holders = statistics.frequencies[count([word]).ids].min(initial=statistics.passages)
        is_everywhere = 2 * holders > statistics.passages >= _ENOUGH_PASSAGES
        return is_everywhere or bool(_COMMON.fullmatch(word.lower()))

    best = max(map(shares_in, Splitter(prepare.passages).pieces([passage])[0]), key=Counter.total)
    return {word: share for word, share in best.most_common() if common or not is_common(word)}


def snippet(passage: Passage, shares: Mapping[str, float]) -> list[str]:
    """A few lines, those with the most telling words first. Only a long paragraph is wrapped."""
    rows = map(
        printable, passage.text.removeprefix(f"{passage.heading}\n").expandtabs().split("\n")
    )
    parts = (textwrap.wrap(row, _WIDTH) if len(row) > 2 * _WIDTH else [row] for row in rows)
    lines = [line for some in parts for line in some if line.strip()]
    held = [shares.keys() & _words(line) for line in lines]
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
    return [line for n, gap in gaps.items() for line in (*gap, lines[n])]


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(split_words(regex.sub(r"[^\p{L}\p{N}\p{M}]+", " ", text.lower()))))
