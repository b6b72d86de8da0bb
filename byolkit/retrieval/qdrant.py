"""Handing an index over to Qdrant, for collections that outgrow one machine."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from byolkit.core.console import listing, say, warn
from byolkit.core.errors import UserError, first_line
from byolkit.retrieval.index import Index
from byolkit.retrieval.passages import Passage

if TYPE_CHECKING:
    from qdrant_client import QdrantClient
    from qdrant_client.models import PointStruct

_SERVER = re.compile(r"\w+://.*|(localhost|[^/]*:.*|[\w-]+(\.[\w-]+){2,})/?")
_TIMEOUT_SECONDS = 300  # a busy cluster takes long to make a collection
_CONFLICT = 409  # somebody else has just made a collection of that name

_INDEX_KINDS = {str: "keyword", bool: "bool", int: "integer", float: "float"}
_MAX_PAYLOAD_INDEXES = 100  # Qdrant Cloud's limit for a collection
_MAX_KEYWORD_CHARACTERS = 200  # a longer value is prose, which nobody filters by


def export_qdrant(index: Index, url: str, collection: str) -> None:
    """Fill a new collection. `url` is a server's, or a folder for the client's local mode."""
    settings = index.retriever.settings
    if not (settings.token_dim == 0 or (settings.token_dim == 1 and settings.token_relu)):
        raise UserError(
            "Qdrant's sparse vectors hold one number for each token, and this model has a vector. "
            "Index with a sentence encoder, or train with --token_dim 0."
        )
    if re.fullmatch(r"[\w-]+\.[\w-]+", url) and not os.path.isdir(url):
        raise UserError(f"--qdrant_url: write {url}:6333 for a server, or ./{url} for a folder.")
    if not find_spec("qdrant_client"):
        raise UserError("--qdrant_url needs its client. Run: pip install qdrant-client")
    if fields := index.collection.fields():
        say(f"Each point gets its passage's text and these fields: {listing(sorted(fields), 20)}.")
    payload_indexes = _payload_indexes(index) if _SERVER.fullmatch(url) else {}
    try:
        with closing(_connect(url)) as client:
            if client.collection_exists(collection):
                raise UserError(
                    f"{url} already has a collection {collection!r}. Delete it there, or give "
                    "another --qdrant_collection."
                )
            _fill(client, collection, index, payload_indexes)
    except UserError:
        raise
    except Exception as error:  # the client has no one class for a server that fails
        answer = getattr(error, "content", b"").decode("utf-8", "replace")[:500]
        cause = f"{first_line(error)} {answer}".rstrip()
        raise UserError(
            f"--qdrant_url: cannot fill {url}: {cause}. Check the address and QDRANT_API_KEY."
        ) from None


def _connect(url: str) -> QdrantClient:
    from qdrant_client import QdrantClient

    if not _SERVER.fullmatch(url):
        return QdrantClient(path=os.path.expanduser(url))
    return QdrantClient(url=url, api_key=os.environ.get("QDRANT_API_KEY"), timeout=_TIMEOUT_SECONDS)


def _fill(
    client: QdrantClient, collection: str, index: Index, payload_indexes: dict[str, str]
) -> None:
    from qdrant_client import models

    size = len(index.query_vectors("")[1])
    dense = {"dense": models.VectorParams(size=size, distance=models.Distance.DOT)} if size else {}
    sparse = {"sparse": models.SparseVectorParams()}
    try:
        client.create_collection(collection, dense, sparse_vectors_config=sparse)
        # Before the points, since Qdrant builds its graph for the filters that exist by then.
        for name, kind in payload_indexes.items():
            is_plain = re.fullmatch(r"[\w-]+", name, re.ASCII)
            key = name if is_plain else json.dumps(name, ensure_ascii=False)
            client.create_payload_index(collection, key, models.PayloadSchemaType(kind))
        client.upload_points(collection, _points(index), wait=True)
    except BaseException as error:  # half a collection would answer without a word
        if getattr(error, "status_code", None) != _CONFLICT:
            with suppress(Exception):
                client.delete_collection(collection)
        raise


def _payload_indexes(index: Index) -> dict[str, str]:
    """The kind of each field that `search` can filter by, and of `id`, which groups the pieces.

    In strict mode, as on Qdrant Cloud, only a field with a payload index can filter.
    """
    contents = index.collection
    passages_with = Counter[str]()
    kinds: dict[str, str] = {}
    for passage in map(contents.passage, range(len(contents))):
        for name, value in ({"path": passage.path} | _metadata(passage)).items():
            if (kind := _index_kind(value)) and name != "text" and '"' not in name:
                passages_with[name] += 1
                kinds[name] = "float" if kinds.get(name) == "float" else kind
    commonest = [name for name, _ in passages_with.most_common() if name != "id"]
    if left_out := commonest[_MAX_PAYLOAD_INDEXES - 1 :]:
        warn(
            f"Qdrant Cloud allows {_MAX_PAYLOAD_INDEXES} payload indexes, so the rarest fields get "
            f"none: {listing(left_out)}."
        )
    return {"id": "keyword"} | {name: kinds[name] for name in commonest[: _MAX_PAYLOAD_INDEXES - 1]}


def _index_kind(value: object) -> str | None:
    if isinstance(value, list):
        value = next(iter(value), None)
    is_keyword_sized = 0 < len(str(value)) <= _MAX_KEYWORD_CHARACTERS
    return _INDEX_KINDS.get(type(value)) if is_keyword_sized else None


def _points(index: Index) -> Iterator[PointStruct]:
    """One for each piece, with the whole passage as its payload."""
    from qdrant_client import models

    for number, piece in enumerate(index.collection.pieces(len(index.retriever.tokenizer))):
        passage = index.collection.passage(piece.row)
        sparse = models.SparseVector(indices=list(piece.sparse), values=list(piece.sparse.values()))
        dense = {"dense": piece.dense.tolist()} if len(piece.dense) else {}
        payload = _metadata(passage) | _builtin_fields(passage)
        yield models.PointStruct(id=number, vector={"sparse": sparse} | dense, payload=payload)


def _builtin_fields(passage: Passage) -> dict[str, object]:
    fields = {name: value for name, value in passage._asdict().items() if value is not None}
    del fields["source"], fields["metadata"]
    return fields


def _metadata(passage: Passage) -> dict[str, object]:
    """A field whose name the export needs for another value gets `metadata_` before it."""
    builtin = _builtin_fields(passage)
    return {
        name if builtin.get(name, value) == value else f"metadata_{name}": value
        for name, value in passage.metadata.items()
    }
