"""Handing an index over to Qdrant, for collections that outgrow one machine."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np

from byolkit.base.errors import UserError, first_line
from byolkit.retrieval.contents import Contents
from byolkit.retrieval.model import Encoded, Retriever
from byolkit.retrieval.shards import Shard
from byolkit.retrieval.word_pieces import Statistics, saturation


def sparse_queries(query: Encoded, vocabulary: int) -> dict[str, list[Any]]:
    """BM25's weights under their token ids, and uniCOIL's above those."""
    weights: dict[int, float] = {}
    if (words := query.terms.words) is not None:
        weights = dict(zip(words.ids.tolist(), words.values.tolist(), strict=True))
    for token, vector in zip((query.terms.ids + vocabulary).tolist(), query.tokens, strict=True):
        weights[token] = weights.get(token, 0.0) + float(vector[0])
    return {"indices": list(weights), "values": list(weights.values())}


def export_qdrant(index: Any, url: str, collection: str) -> None:
    """`url` is a server's, or a folder for the client's local mode. QDRANT_API_KEY is used."""
    retriever: Retriever = index.retriever
    if retriever.settings.token_dim > retriever.settings.token_relu:
        raise UserError(
            "Qdrant's sparse vectors hold one number for each token, and this model has a vector. "
            "Index with a sentence encoder, or train with --token_dim 0."
        )
    try:
        from qdrant_client import QdrantClient, models
    except ImportError:
        raise UserError("--qdrant_url needs its client. Run: pip install qdrant-client") from None
    size = len(index.query_vectors("")[1])
    dense = {"dense": models.VectorParams(size=size, distance=models.Distance.DOT)} if size else {}
    server = {"url": url, "api_key": os.environ.get("QDRANT_API_KEY")}
    try:
        place: dict[str, Any] = server if "://" in url else {"path": url}
        with closing(QdrantClient(**place)) as client:
            if client.collection_exists(collection):
                raise UserError(
                    f"{url} already has a collection {collection!r}. Delete it there, or give "
                    "another --qdrant_collection."
                )
            sparse = {"sparse": models.SparseVectorParams()}
            client.create_collection(collection, dense, sparse_vectors_config=sparse)
            points = _points(index.collection, len(retriever.tokenizer))
            try:
                client.upload_points(
                    collection, (models.PointStruct(**p) for p in points), wait=True
                )
            except BaseException:  # half a collection would answer without a word
                with suppress(Exception):
                    client.delete_collection(collection)
                raise
    except UserError:
        raise
    except Exception as error:  # the client has no one class for a server that cannot be had
        raise UserError(
            f"--qdrant_url: cannot fill {url} ({first_line(error)}). Check the address and "
            "QDRANT_API_KEY."
        ) from None


def _points(contents: Contents, vocabulary: int) -> Iterator[dict[str, Any]]:
    for shard, rows in zip(contents.shards, contents.rows, strict=True):
        weights = sparse_passages(shard, contents.statistics(vocabulary))
        for row, sparse, pooled in zip(rows.tolist(), weights, shard.pooled, strict=True):
            if row >= 0:
                passage = contents.passage(row)._asdict()
                payload = passage.pop("metadata") | passage
                del payload["source"]
                vectors = {"sparse": {"indices": list(sparse), "values": list(sparse.values())}}
                dense = {"dense": pooled.tolist()} if len(pooled) else {}
                yield {"id": row, "vector": vectors | dense, "payload": payload}


def sparse_passages(shard: Shard, statistics: Statistics) -> list[dict[int, float]]:
    """For each slot, the counterpart of `sparse_queries`."""
    everything, words, tokens = np.ones(len(shard), bool), shard.words, shard.tokens
    shares = saturation(words.values, statistics.damping(shard.lengths)[words.passages])
    token_ids = tokens.entries(everything)[1] + len(statistics.frequencies)
    weights: list[dict[int, float]] = [{} for _ in everything]
    for columns in [
        (words.passages, words.entries(everything)[1], shares),
        (tokens.passages, token_ids, tokens.values[:, :1].flatten()),
    ]:
        for slot, token, weight in zip(*(column.tolist() for column in columns), strict=True):
            weights[slot][token] = max(weight, weights[slot].get(token, 0.0))
    return weights
