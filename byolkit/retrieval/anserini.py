"""uniCOIL's weights as Anserini's JSON vectors, for collections that outgrow one machine."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from byolkit.base.atomic import whole_file
from byolkit.base.console import warn
from byolkit.base.errors import UserError
from byolkit.retrieval.index import Index

_UNICOIL = 1, 0, True, 0
_SCALE = 100  # Lucene's impacts are whole numbers


def export_anserini(index: Index, path: Path, queries: Mapping[str, str] | None = None) -> None:
    """The passages' vectors as JSON Lines; or, given queries, their topics as TSV.

    A topic repeats each token as often as its weight says, which is how Anserini takes weights.
    """
    settings = index.retriever.settings
    if (
        settings.token_dim,
        settings.cls_dim,
        settings.token_relu,
        settings.bm25_weight,
    ) != _UNICOIL:
        raise UserError(
            "only uniCOIL has one weight for each token. "
            "Train with --token_dim 1 --token_relu --cls_dim 0 --bm25_weight 0."
        )
    tokenizer = index.retriever.tokenizer
    vocabulary = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    lines = _passages(index, vocabulary) if queries is None else _topics(index, vocabulary, queries)
    with whole_file(path) as staging, staging.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)


def _passages(index: Index, vocabulary: list[str]) -> Iterator[str]:
    """A long passage has each token's largest weight in any of its pieces."""
    pieces = index.collection.pieces(len(vocabulary))
    for row, own in itertools.groupby(pieces, lambda piece: piece[0]):
        pairs = sorted((round(w * _SCALE), i) for _, weights, _ in own for i, w in weights.items())
        vector = {vocabulary[i - len(vocabulary)]: impact for impact, i in pairs if impact}
        yield json.dumps({"id": index.collection.passage(row).id, "contents": "", "vector": vector})


def _topics(index: Index, vocabulary: list[str], queries: Mapping[str, str]) -> Iterator[str]:
    for name, text in queries.items():
        sparse = index.query_vectors(text)[0]
        tokens = np.repeat(sparse["indices"], [round(w * _SCALE) for w in sparse["values"]])
        if words := [vocabulary[token - len(vocabulary)] for token in tokens]:
            yield f"{name}\t{' '.join(words)}"
        else:
            warn(f"query {name} has no token with a weight, and Anserini takes no empty topic.")
