"""An index on disk: build it, open it once, ask it many queries, and change it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from byolkit.core.errors import UserError
from byolkit.core.manifests import MANIFEST, DamagedError
from byolkit.formats.index import ADDED, index_manifest, text_key
from byolkit.retrieval.building import Update
from byolkit.retrieval.contents import Contents
from byolkit.retrieval.engines import sparse_queries
from byolkit.retrieval.freshness import has_whole_model
from byolkit.retrieval.index_model import check_model
from byolkit.retrieval.loading import load_for_queries, load_retriever
from byolkit.retrieval.matches import matched_words
from byolkit.retrieval.model import Encoded, Retriever, WholeTexts
from byolkit.retrieval.passages import Passage, Where
from byolkit.retrieval.texts import Passages, as_passages, read_corpus

_QUERIES_AT_ONCE = 256

Folder = str | os.PathLike[str]


class Hit(NamedTuple):
    id: str
    score: float
    row: int  # the passage's place in the corpus


class Index:
    """It holds its own copy of the model and the texts. `model`, if given, must be that model.

    Queries are encoded on `device`. The lists are searched on the CPU, exactly. An open index
    answers as it did, whatever other processes do to its folder, until `refresh` is called.
    """

    def __init__(
        self, index_dir: Folder, *, model: Folder | None = None, device: str | torch.device = "cpu"
    ) -> None:
        self._folder, self._device = Path(index_dir).expanduser(), torch.device(device)
        self._stamp, self._model = b"", ""
        self.refresh()
        if model:
            check_model(self._folder, str(model), self._for_queries.settings)

    def refresh(self) -> bool:
        """Take up what any process has committed since. Whether there was anything."""
        folder, file = self._folder, self._folder / MANIFEST
        if (written := file.read_bytes() if file.is_file() else b"none") == self._stamp:
            return False
        manifest = index_manifest(folder)
        if manifest.get("kind") != "index":
            raise UserError(f"{folder} is not an index. Build one with `search_coil.py index`.")
        if not manifest["complete"]:
            raise UserError(f"{folder} is not finished. Its index command resumes, if run again.")
        contents = Contents.open(folder, manifest)
        if manifest["model"] != self._model:
            if not has_whole_model(folder):
                raise DamagedError(
                    f"{folder / 'model'} is damaged. Run the index command again, which mends it."
                )
            vars(self).pop("retriever", None)
            plain = load_for_queries(folder / "model") if self._device.type == "cpu" else None
            self._for_queries = plain or self.retriever
        self.collection, self._stamp, self._model = contents, written, manifest["model"]
        return True

    @classmethod
    def build(
        cls,
        index_dir: Folder,
        passages: Passages | None = None,
        *,
        docs_dir: Folder | None = None,
        corpus_file: Folder | None = None,
        model: Folder | None = None,
        query_prompt: str | None = None,
        passage_prompt: str | None = None,
        device: str | torch.device = "cpu",
        allow_dropping: bool = False,
    ) -> "Index":
        """As the `index` command, from one of three sources. An old index is updated."""
        if sum(source is not None for source in (passages, docs_dir, corpus_file)) != 1:
            raise TypeError("give one of passages, docs_dir and corpus_file")
        folder, prompts = Path(index_dir).expanduser(), (query_prompt, passage_prompt)
        name = str(model) if model else None
        update = Update(folder, name, prompts, device, allow_dropping=allow_dropping)
        if passages is not None:
            found: Iterable[Passage] = as_passages(passages)
            if not (model or any(folder.glob("shard-*"))):  # choosing a model may read them twice
                found = list(found)
            update.follow(lambda *_: found, None)
        elif docs_dir is not None:
            update.follow_folder(str(docs_dir))
        else:
            update.follow(lambda *_: read_corpus(str(corpus_file)), str(corpus_file))
        return cls(index_dir, device=device)

    @cached_property
    def retriever(self) -> Retriever:
        return load_retriever(self._folder / "model", "the index's model").to(self._device)

    def __len__(self) -> int:
        return len(self.collection)

    def add(self, passages: Passages) -> None:
        """One whose id is already there replaces that one. Further fields become metadata."""
        added = [passage._replace(source=ADDED) for passage in as_passages(passages)]
        self._edit([passage.id for passage in added], added)

    def delete(self, ids: Iterable[str]) -> None:
        """A KeyError names an id that is not there, and nothing is deleted."""
        self._edit([ids] if isinstance(ids, str) else list(map(str, ids)), None)

    def search(self, query: str, top_k: int = 10, **choices: Any) -> list[Hit]:
        """The best passages, best first. `choices` are those of `search_many`."""
        if not isinstance(query, str):
            raise TypeError("search takes one text. For several, call search_many.")
        return next(self.search_many([query], top_k, **choices))

    def search_many(
        self,
        queries: Sequence[str],
        top_k: int = 10,
        *,
        path: Folder | Iterable[Folder] | None = None,
        where: Where | None = None,
        min_score: float | None = None,
        one_per_file: bool = False,
    ) -> Iterator[list[Hit]]:
        """The hits of each query in turn, among the passages whose path and fields fit."""
        if isinstance(queries, str):
            raise TypeError("search_many takes a list of texts. For one, call search.")
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, not {top_k}")
        contents, retriever = self.collection, self._for_queries  # whatever a refresh does
        paths = [path] if isinstance(path, str | os.PathLike) else path
        allowed = contents.allowed(paths if paths is None else list(map(str, paths)), where or {})
        floor = -np.inf if min_score is None else min_score

        def answers(some: Sequence[str]) -> Iterator[list[Hit]]:
            encoded = _encoded(some, contents, retriever)
            found = contents.best(encoded, top_k, allowed, one_per_file=one_per_file)
            for query, scores in zip(some, found, strict=True):
                rows = [row for row in scores if query.strip() and scores[row] >= floor]
                yield list(map(Hit, contents.column("id", rows), scores.values(), rows))

        starts = range(0, len(queries), _QUERIES_AT_ONCE)
        return (hits for at in starts for hits in answers(queries[at : at + _QUERIES_AT_ONCE]))

    def passage(self, hit: Hit) -> Passage:
        """With its text, path, heading, lines or page, and metadata. A KeyError if it is gone."""
        contents, row = self.collection, hit.row
        if row >= len(contents) or contents.column("id", [row]) != [hit.id]:  # from before a change
            [row] = contents.rows_of([hit.id])
        return contents.passage(row)

    def text(self, hit: Hit) -> str:
        return self.passage(hit).text

    def matched_tokens(self, query: str, hit: Hit, *, common: bool = True) -> dict[str, float]:
        """What each word or token adds to the score. `common=False` leaves out those like "the"."""
        statistics = self.collection.statistics(len(self._for_queries.tokenizer))
        return matched_words(query, self.passage(hit), self._for_queries, statistics, common)

    def query_vectors(self, query: str) -> tuple[dict[str, list[Any]], list[float]]:
        """For Qdrant: the sparse vector's `indices` and `values`, and the dense vector."""
        encoded = _encoded([query], self.collection, self._for_queries)
        return sparse_queries(encoded, len(self._for_queries.tokenizer)), encoded.pooled[0].tolist()

    def _edit(self, ids: Sequence[str], added: Sequence[Passage] | None) -> None:
        def entries(old: Contents, deleted: set[str], _: Retriever) -> list[Any]:
            Contents.open(self._folder, index_manifest(self._folder))  # an edit cannot mend damage
            stays = ~np.isin(old.keys("id_key"), list(map(text_key, ids)))
            leaving = old.rows_of(ids) if added is None else np.flatnonzero(~stays).tolist()
            for passage in map(old.passage, leaving):
                deleted.add(passage.lasting_name())
                # Format 2 numbered rows and documents' passages without saying so.
                if passage.source != ADDED and not passage.id.startswith(passage.content_id()):
                    deleted.add(passage.content_id())
            deleted.difference_update(ids if added else ())
            return [np.flatnonzero(stays), *(added or ())]

        self.refresh()  # the folder may have another model by now
        Update(self._folder, device=self._device, retriever=self.retriever).run(entries)
        self.refresh()


def _encoded(queries: Sequence[str], contents: Contents, retriever: Retriever) -> Encoded:
    whole = WholeTexts((), contents.statistics(len(retriever.tokenizer)))
    texts = [query.encode("utf-8", "replace").decode() for query in queries]
    return retriever.encode_ids(retriever.preprocess.queries(texts), (), whole)[0]
