"""Handing an index over to Qdrant or Anserini, for collections that outgrow one machine."""

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from byolkit.core.atomic import whole_file
from byolkit.core.console import warn
from byolkit.core.errors import UserError, first_line
from byolkit.retrieval.contents import Contents
from byolkit.retrieval.model import Encoded
from byolkit.retrieval.passages import Passage

_SERVER = re.compile(r"\w+://.*|(localhost|[^/]*:.*|[\w-]+(\.[\w-]+){2,})/?")
_TIMEOUT_SECONDS = 300  # a busy cluster takes long to make a collection
_INDEX_KINDS = {str: "keyword", bool: "bool", int: "integer", float: "float"}
_LONGEST_KEYWORD = 200
_UNICOIL = 1, 0, True, 0
_SCALE = 100  # Lucene's impacts are whole numbers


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
    if index.retriever.settings.token_dim > index.retriever.settings.token_relu:
        raise UserError(
            "Qdrant's sparse vectors hold one number for each token, and this model has a vector. "
            "Index with a sentence encoder, or train with --token_dim 0."
        )
    if re.fullmatch(r"[\w-]+\.[\w-]+", url) and not os.path.isdir(url):
        raise UserError(f"--qdrant_url: write {url}:6333 for a server, or ./{url} for a folder.")
    try:
        from qdrant_client import QdrantClient, models
    except ImportError:
        raise UserError("--qdrant_url needs its client. Run: pip install qdrant-client") from None
    size = len(index.query_vectors("")[1])
    dense = {"dense": models.VectorParams(size=size, distance=models.Distance.DOT)} if size else {}
    sparse, fields = {"sparse": models.SparseVectorParams()}, dict[str, Any]()
    points = _points(index.collection, len(index.retriever.tokenizer), fields)
    server = {"url": url, "api_key": os.environ.get("QDRANT_API_KEY"), "timeout": _TIMEOUT_SECONDS}
    place: Any = server if _SERVER.fullmatch(url) else {"path": os.path.expanduser(url)}
    try:
        with closing(QdrantClient(**place)) as client:
            if client.collection_exists(collection):
                raise UserError(
                    f"{url} already has a collection {collection!r}. Delete it there, or give "
                    "another --qdrant_collection."
                )
            try:
                client.create_collection(collection, dense, sparse_vectors_config=sparse)
                client.upload_points(
                    collection, map(models.PointStruct.model_validate, points), wait=True
                )
                for name, kind in fields.items() if place is server else ():
                    # In strict mode, as on Qdrant Cloud, only a field with an index can filter.
                    is_plain = re.fullmatch(r"[\w-]+", name, re.ASCII)
                    key = name if is_plain else json.dumps(name, ensure_ascii=False)
                    client.create_payload_index(collection, key, kind)
            except BaseException as error:  # half a collection would answer without a word
                with suppress(Exception):
                    if getattr(error, "status_code", None) != 409:  # then it is somebody else's
                        client.delete_collection(collection)
                raise
    except UserError:
        raise
    except Exception as error:  # the client has no one class for a server that cannot be had
        reason = getattr(error, "content", b"").decode("utf-8", "replace")[:500]
        raise UserError(
            f"--qdrant_url: cannot fill {url}: {first_line(error)} {reason}".rstrip()
            + ". Check the address and QDRANT_API_KEY."
        ) from None


def _points(contents: Contents, vocabulary: int, fields: dict[str, Any]) -> Iterator[Any]:
    """One for each piece. `fields` gains the kind of each field that a filter may name."""
    for number, (row, weights, pooled) in enumerate(contents.pieces(vocabulary)):
        payload = _payload(contents.passage(row))
        for name, value in payload.items():
            value = next(iter(value), None) if isinstance(value, list) else value
            is_short = len(str(value)) <= _LONGEST_KEYWORD and name != "text" and '"' not in name
            if is_short and type(value) in _INDEX_KINDS and fields.get(name) != "float":
                fields[name] = _INDEX_KINDS[type(value)]
        vectors = {"sparse": {"indices": list(weights), "values": list(weights.values())}}
        dense = {"dense": pooled.tolist()} if len(pooled) else {}
        yield {"id": number, "vector": vectors | dense, "payload": payload}


def _payload(passage: Passage) -> dict[str, Any]:
    """A field of the user's whose name we need gets `metadata_` before it."""
    ours = {name: value for name, value in passage._asdict().items() if value is not None}
    del ours["source"], ours["metadata"]
    theirs = passage.metadata.items()
    return {"metadata_" * (ours.get(k, v) != v) + k: v for k, v in theirs} | ours


def export_anserini(index: Any, path: Path, queries: Mapping[str, str] | None = None) -> None:
    """The passages' vectors as JSON Lines; or, given queries, their topics as TSV.

    A topic repeats each token as often as its weight says, which is how Anserini takes weights.
    """
    own = index.retriever.settings
    if (own.token_dim, own.cls_dim, own.token_relu, own.bm25_weight) != _UNICOIL:
        raise UserError(
            "only uniCOIL has one weight for each token. "
            "Train with --token_dim 1 --token_relu --cls_dim 0 --bm25_weight 0."
        )
    tokenizer = index.retriever.tokenizer
    vocabulary = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    lines = _passages(index, vocabulary) if queries is None else _topics(index, vocabulary, queries)
    with whole_file(path) as staging, staging.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)


def _passages(index: Any, vocabulary: list[str]) -> Iterator[str]:
    """A long passage has each token's largest weight in any of its pieces."""
    pieces = index.collection.pieces(len(vocabulary))
    for row, own in itertools.groupby(pieces, lambda piece: piece[0]):
        pairs = sorted((round(w * _SCALE), i) for _, weights, _ in own for i, w in weights.items())
        vector = {vocabulary[i - len(vocabulary)]: impact for impact, i in pairs if impact}
        yield json.dumps({"id": index.collection.passage(row).id, "contents": "", "vector": vector})


def _topics(index: Any, vocabulary: list[str], queries: Mapping[str, str]) -> Iterator[str]:
    for name, text in queries.items():
        sparse = index.query_vectors(text)[0]
        tokens = np.repeat(sparse["indices"], [round(w * _SCALE) for w in sparse["values"]])
        if words := [vocabulary[token - len(vocabulary)] for token in tokens]:
            yield f"{name}\t{' '.join(words)}"
        else:
            warn(f"query {name} has no token with a weight, and Anserini takes no empty topic.")
