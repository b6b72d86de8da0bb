"""uniCOIL's weights as Anserini's JSON vectors, for collections that outgrow one machine."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from byolkit.base.atomic import whole_file
from byolkit.base.console import warn
from byolkit.base.errors import UserError
from byolkit.retrieval.index import Index
from byolkit.retrieval.qdrant import sparse_passages

_SCALE = 100  # Lucene's impacts are whole numbers


def export_anserini(index: Index, path: Path, queries: Mapping[str, str] | None = None) -> None:
    """The passages' vectors as JSON Lines; or, given queries, their topics as TSV.

    A topic repeats each token as often as its weight says, which is how Anserini takes weights.
    """
    settings = index.retriever.settings
    if (settings.token_dim, settings.cls_dim, settings.token_relu) != (
        1,
        0,
        True,
    ) or settings.bm25_weight:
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
    contents, size = index.collection, len(vocabulary)
    for shard, rows in zip(contents.shards, contents.rows, strict=True):
        sparse = sparse_passages(shard, contents.statistics(size))
        for row, weights in zip(rows.tolist(), sparse, strict=True):
            impacts = {vocabulary[i - size]: round(w * _SCALE) for i, w in weights.items()}
            vector = {token: impact for token, impact in impacts.items() if impact}
            if row >= 0:
                yield json.dumps(
                    {"id": contents.column("id", [row])[0], "contents": "", "vector": vector}
                )


def _topics(index: Index, vocabulary: list[str], queries: Mapping[str, str]) -> Iterator[str]:
    for name, text in queries.items():
        query, _ = index.retriever.encode_texts([text])
        repeats = (query.tokens[:, 0] * _SCALE).round().int().cpu().numpy()
        if words := [vocabulary[token] for token in np.repeat(query.terms.ids, repeats)]:
            yield f"{name}\t{' '.join(words)}"
        else:
            warn(f"query {name} has no token with a weight, and Anserini takes no empty topic.")
