"""uniCOIL's weights for Anserini, which indexes and searches them with Lucene."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from byolkit.core.console import warn
from byolkit.core.errors import UserError
from byolkit.core.outputs import output_file
from byolkit.formats.outputs import ANSERINI_EXPORT
from byolkit.retrieval.index import Index

_SCALE = 100  # Lucene's impacts are whole numbers


def export_anserini(index: Index, path: Path, queries: Mapping[str, str] | None = None) -> None:
    """Write the passages' vectors as JSON Lines; or, given queries, their topics as TSV."""
    settings = index.retriever.settings
    has_other_parts = settings.cls_dim or settings.bm25_weight
    if settings.token_dim != 1 or not settings.token_relu or has_other_parts:
        raise UserError(
            "only uniCOIL has one weight for each token. "
            "Train with --token_dim 1 --token_relu --cls_dim 0 --bm25_weight 0."
        )
    tokenizer = index.retriever.tokenizer
    size = len(tokenizer)
    # In a sparse vector, uniCOIL's weights stand above BM25's.
    tokens = dict(enumerate(tokenizer.convert_ids_to_tokens(list(range(size))), size))
    lines = _passages(index, tokens) if queries is None else _topics(index, tokens, queries)
    with output_file(path, ANSERINI_EXPORT) as staging, staging.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)


def _passages(index: Index, tokens: Mapping[int, str]) -> Iterator[str]:
    """A long passage has each token's largest weight in any of its pieces."""
    all_pieces = index.collection.pieces(len(tokens))
    for row, pieces in itertools.groupby(all_pieces, lambda piece: piece.row):
        rising = sorted(
            (round(weight * _SCALE), token)
            for piece in pieces
            for token, weight in piece.sparse.items()
        )
        vector = {tokens[token]: impact for impact, token in rising if impact}
        yield json.dumps({"id": index.collection.passage(row).id, "contents": "", "vector": vector})


def _topics(index: Index, tokens: Mapping[int, str], queries: Mapping[str, str]) -> Iterator[str]:
    """Anserini takes a token's weight as the number of times that the topic repeats it."""
    for name, text in queries.items():
        sparse, _ = index.query_vectors(text)
        words = [
            tokens[token]
            for token, weight in zip(sparse["indices"], sparse["values"], strict=True)
            for _ in range(round(weight * _SCALE))
        ]
        if words:
            yield f"{name}\t{' '.join(words)}"
        else:
            warn(f"query {name} has no token with a weight, and Anserini takes no empty topic.")
