"""uniCOIL's weights as Anserini's JSON vectors, for collections that outgrow one machine."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from byolkit.atomic import whole_file
from byolkit.console import warn
from byolkit.errors import UserError
from byolkit.retrieval.index import Index

_SCALE = 100  # Lucene's impacts are whole numbers


def export_anserini(index: Index, path: Path, queries: Mapping[str, str] | None = None) -> None:
    """The passages' vectors as JSON Lines; or, given queries, their topics as TSV.

    A topic repeats each token as often as its weight says, which is how Anserini takes weights.
    """
    settings = index.retriever.settings
    if (settings.token_dim, settings.cls_dim, settings.token_relu) != (1, 0, True):
        raise UserError(
            "only uniCOIL has one weight for each token. "
            "Train with --token_dim 1 --token_relu --cls_dim 0."
        )
    tokenizer = index.retriever.tokenizer
    vocabulary = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    lines = _passages(index, vocabulary) if queries is None else _topics(index, vocabulary, queries)
    with whole_file(path) as staging, staging.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)


def _passages(index: Index, vocabulary: list[str]) -> Iterator[str]:
    names = index.collection.scan("id")
    for shard in index.shards:
        vectors: list[dict[str, int]] = [{} for _ in range(len(shard.pooled))]
        tokens = np.repeat(np.arange(len(vocabulary)), np.diff(shard.starts)).tolist()
        weights = (shard.vectors[:, 0] * _SCALE).round().astype(int).tolist()
        for token, passage, weight in zip(tokens, shard.passages.tolist(), weights, strict=True):
            if weight > vectors[passage].get(vocabulary[token], 0):
                vectors[passage][vocabulary[token]] = weight
        for vector in vectors:
            yield json.dumps({"id": next(names), "contents": "", "vector": vector})


def _topics(index: Index, vocabulary: list[str], queries: Mapping[str, str]) -> Iterator[str]:
    for name, text in queries.items():
        query, _ = index.retriever.encode_texts([text])
        repeats = (query.tokens[:, 0] * _SCALE).round().int().cpu().numpy()
        if words := [vocabulary[token] for token in np.repeat(query.terms.ids, repeats)]:
            yield f"{name}\t{' '.join(words)}"
        else:
            warn(f"query {name} has no token with a weight, and Anserini takes no empty topic.")
