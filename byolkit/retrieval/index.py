"""An index on disk: build it, open it once, ask it many queries, and change it."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypedDict, Unpack

import numpy as np
import torch

from byolkit.core.errors import UserError
from byolkit.core.manifests import MANIFEST, DamagedError
from byolkit.formats.index import ADDED, index_manifest, text_key
from byolkit.retrieval.building import Update
from byolkit.retrieval.contents import Contents
from byolkit.retrieval.filters import allowed_pieces
from byolkit.retrieval.freshness import has_intact_model
from byolkit.retrieval.index_model import check_model
from byolkit.retrieval.inputs import BM25Inputs, Encoded
from byolkit.retrieval.loading import load_for_queries, load_retriever
from byolkit.retrieval.matches import matched_words
from byolkit.retrieval.model import Retriever
from byolkit.retrieval.passages import Fields, Passage
from byolkit.retrieval.planning import Entry
from byolkit.retrieval.texts import Passages, as_passages, read_corpus, with_chosen_metadata
from byolkit.retrieval.top_k import best_passages
from byolkit.retrieval.word_pieces import Statistics

_QUERIES_AT_ONCE = 256

PathLike = str | os.PathLike[str]


class Hit(NamedTuple):
    id: str
    score: float
    row: int  # the passage's place in the corpus


class Filters(TypedDict, total=False):
    """The keywords of `Index.search_many`."""

    path: PathLike | Iterable[PathLike] | None
    where: Fields | None
    min_score: float | None
    one_per_file: bool


class SparseVector(TypedDict):
    indices: list[int]
    values: list[float]


class Index:
    """A folder with its own copy of the model and the texts. `model`, if given, must be that one.

    Queries are encoded on `device`. The passages are searched on the CPU, exactly. An open index
    answers as it did, whatever other processes do to its folder, until `refresh` is called.
    """

    def __init__(
        self,
        index_dir: PathLike,
        *,
        model: PathLike | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        self._folder = Path(index_dir).expanduser()
        self._device = torch.device(device)
        self._manifest_bytes: bytes | None = None
        self._model_fingerprint: str | None = None
        self.refresh()
        if model:
            check_model(self._folder, str(model))

    @classmethod
    def build(
        cls,
        index_dir: PathLike,
        passages: Passages | None = None,
        *,
        docs_dir: PathLike | None = None,
        corpus_file: PathLike | None = None,
        metadata_columns: Sequence[str] = (),
        model: PathLike | None = None,
        query_prompt: str | None = None,
        passage_prompt: str | None = None,
        device: str | torch.device = "cpu",
        allow_dropping: bool = False,
    ) -> "Index":
        """Build an index from one of three sources, or update it, as the `index` command does."""
        if sum(source is not None for source in (passages, docs_dir, corpus_file)) != 1:
            raise TypeError("give one of passages, docs_dir and corpus_file")
        folder = Path(index_dir).expanduser()
        update = Update(
            folder,
            model=str(model) if model else None,
            prompts=(query_prompt, passage_prompt),
            device=device,
            allow_dropping=allow_dropping,
        )
        if passages is not None:
            given: Iterable[Passage] = as_passages(passages)
            if not (model or any(folder.glob("shard-*"))):  # choosing a model may read them twice
                given = list(given)
            update.follow(lambda: given)
        elif docs_dir is not None:
            update.follow_folder(str(docs_dir))
        else:
            file = str(corpus_file)
            update.follow(lambda: with_chosen_metadata(read_corpus(file), metadata_columns), file)
        return cls(index_dir, device=device)

    def refresh(self) -> bool:
        """Take up what any process has committed since. Return whether there was anything."""
        folder = self._folder
        manifest_bytes = (folder / MANIFEST).read_bytes() if (folder / MANIFEST).is_file() else b""
        if manifest_bytes == self._manifest_bytes:
            return False
        manifest = index_manifest(folder)
        if manifest["kind"] != "index":
            raise UserError(f"{folder} is not an index. Build one with `search_coil.py index`.")
        if not manifest["complete"]:
            raise UserError(f"{folder} is not finished. Run its index command again to resume.")
        contents = Contents.open(folder, manifest)
        if manifest["model"] != self._model_fingerprint:
            self._query_encoder = self._load_query_encoder()
        self.collection = contents
        self._manifest_bytes = manifest_bytes
        self._model_fingerprint = manifest["model"]
        return True

    @cached_property
    def retriever(self) -> Retriever:
        """The index's model, loaded through transformers."""
        return load_retriever(self._folder / "model", "the index's model").to(self._device)

    def __len__(self) -> int:
        return len(self.collection)

    def add(self, passages: Passages) -> None:
        """Add passages, replacing any of the same id. Their further fields become metadata."""
        added = [passage._replace(source=ADDED) for passage in as_passages(passages)]
        self._edit([passage.id for passage in added], added)

    def delete(self, ids: Iterable[str]) -> None:
        """A KeyError names an id that is not there, and then nothing is deleted."""
        self._edit([ids] if isinstance(ids, str) else list(map(str, ids)), added=[])

    def search(self, query: str, top_k: int = 10, **filters: Unpack[Filters]) -> list[Hit]:
        """The best passages, best first. `search_many` explains the filters."""
        if not isinstance(query, str):
            raise TypeError("search takes one text. For several, call search_many.")
        return next(self.search_many([query], top_k, **filters))

    def search_many(
        self,
        queries: Sequence[str],
        top_k: int = 10,
        *,
        path: PathLike | Iterable[PathLike] | None = None,
        where: Fields | None = None,
        min_score: float | None = None,
        one_per_file: bool = False,
    ) -> Iterator[list[Hit]]:
        """Yield the hits of each query in turn. All filters apply before `top_k`.

        - `path`: one or several folders, or patterns such as "manuals/*.md".
        - `where`: for each field of the metadata a value, or a list of which any will do. A field
          that no passage has raises UserError.
        - `min_score`: leave out hits below it.
        - `one_per_file`: keep only each file's best passage.
        """
        if isinstance(queries, str):
            raise TypeError("search_many takes a list of texts. For one, call search.")
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, not {top_k}")
        # A refresh while the answers are being read must not change them.
        contents = self.collection
        retriever = self._query_encoder
        paths = [path] if isinstance(path, str | os.PathLike) else path
        patterns = None if paths is None else list(map(str, paths))
        allowed = allowed_pieces(contents, patterns, where or {})
        statistics = contents.statistics(len(retriever.tokenizer))
        floor = -math.inf if min_score is None else min_score

        def answers() -> Iterator[list[Hit]]:
            for start in range(0, len(queries), _QUERIES_AT_ONCE):
                batch = queries[start : start + _QUERIES_AT_ONCE]
                encoded = _encode_queries(batch, retriever, statistics)
                found = best_passages(
                    contents, encoded, top_k, allowed, statistics, one_per_file=one_per_file
                )
                for query, scores in zip(batch, found, strict=True):
                    rows = [row for row in scores if query.strip() and scores[row] >= floor]
                    yield list(map(Hit, contents.column("id", rows), scores.values(), rows))

        return answers()

    def passage(self, hit: Hit) -> Passage:
        """The hit's text, path, heading, lines or page, and metadata. A KeyError if it is gone."""
        contents = self.collection
        if hit.row < len(contents) and contents.column("id", [hit.row]) == [hit.id]:
            return contents.passage(hit.row)
        [row] = contents.rows_of([hit.id])  # the hit is from before a change
        return contents.passage(row)

    def text(self, hit: Hit) -> str:
        return self.passage(hit).text

    def matched_tokens(self, query: str, hit: Hit, *, common: bool = True) -> dict[str, float]:
        """What each word or token adds to the score. `common=False` leaves out those like "the"."""
        retriever = self._query_encoder
        statistics = self.collection.statistics(len(retriever.tokenizer))
        return matched_words(query, self.passage(hit), retriever, statistics, common=common)

    def query_vectors(self, query: str) -> tuple[SparseVector, list[float]]:
        """The query's sparse and dense vector, for a collection that was exported to Qdrant."""
        vocabulary = len(self._query_encoder.tokenizer)
        statistics = self.collection.statistics(vocabulary)
        terms, tokens, pooled = _encode_queries([query], self._query_encoder, statistics)
        # As in `Shard.sparse_weights`, uniCOIL's weights stand above BM25's.
        weights: dict[int, float] = {}
        if terms.words is not None:
            weights = dict(zip(terms.words.ids.tolist(), terms.words.values.tolist(), strict=True))
        for token, vector in zip((terms.ids + vocabulary).tolist(), tokens, strict=True):
            weights[token] = weights.get(token, 0.0) + float(vector[0])
        return {"indices": list(weights), "values": list(weights.values())}, pooled[0].tolist()

    def _load_query_encoder(self) -> Retriever:
        model = self._folder / "model"
        if not has_intact_model(self._folder):
            raise DamagedError(f"{model} is damaged. Run the index command again, which mends it.")
        vars(self).pop("retriever", None)  # the cached one is another model
        quick = load_for_queries(model) if self._device.type == "cpu" else None
        return quick or self.retriever

    def _edit(self, ids: Sequence[str], added: Sequence[Passage]) -> None:
        """Remove the passages of `ids`, which must exist unless `added` replaces them."""

        def entries(old: Contents, deleted: set[str], _: Retriever) -> list[Entry]:
            # An edit has no source to mend damage from, so that must raise.
            Contents.open(self._folder, index_manifest(self._folder))
            stays = ~np.isin(old.hashes("id_key"), list(map(text_key, ids)))
            leaving = np.flatnonzero(~stays).tolist() if added else old.rows_of(ids)
            for passage in map(old.passage, leaving):
                deleted.add(passage.stable_id())
                # Format 2 numbered rows and documents' passages without saying so.
                if passage.source != ADDED and not passage.id.startswith(passage.content_id()):
                    deleted.add(passage.content_id())
            if added:
                deleted.difference_update(ids)
            return [np.flatnonzero(stays), *added]

        self.refresh()  # the folder may have another model by now
        Update(self._folder, device=self._device, retriever=self.retriever).run(entries)
        self.refresh()


def _encode_queries(
    queries: Sequence[str], retriever: Retriever, statistics: Statistics
) -> Encoded:
    texts = [query.encode("utf-8", "replace").decode() for query in queries]  # no lone surrogates
    ids = retriever.preprocess.queries(texts)
    return retriever.encode_ids(queries=ids, bm25=BM25Inputs((), statistics))[0]
