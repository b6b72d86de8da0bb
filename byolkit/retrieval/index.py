"""An index on disk: build it, open it once, ask it many queries, and change it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex
import torch

from byolkit.base.errors import UserError
from byolkit.data.words import split_words
from byolkit.formats.stamps import DamagedError, read_stamp
from byolkit.readers.tables import row_of
from byolkit.readers.trec import check_id
from byolkit.retrieval.building import Update
from byolkit.retrieval.contents import Contents
from byolkit.retrieval.export import model_fingerprint
from byolkit.retrieval.index_model import has_whole_model, model_files
from byolkit.retrieval.loading import load_for_queries, load_retriever
from byolkit.retrieval.model import Encoded, Retriever, WholeTexts
from byolkit.retrieval.passages import Passage, Where
from byolkit.retrieval.planning import Entry
from byolkit.retrieval.qdrant import sparse_queries
from byolkit.retrieval.scoring import equal_tokens
from byolkit.retrieval.shards import Shard
from byolkit.retrieval.texts import PASSAGE, text_key, with_title

_QUERIES_AT_ONCE = 256

Folder = str | os.PathLike[str]
Passages = Iterable[Mapping[str, Any]] | Mapping[str, str]  # rows with id and text, or texts by id


class Hit(NamedTuple):
    id: str
    score: float
    row: int  # the passage's place in the corpus


class Index:
    """It holds its own copy of the model and the texts. `model`, if given, must be that model.

    Queries are encoded on `device`. The lists are searched on the CPU, exactly. An open index
    answers as it did, whatever other processes do to its folder.
    """

    def __init__(
        self, index_dir: Folder, *, model: Folder | None = None, device: str | torch.device = "cpu"
    ) -> None:
        folder = self._folder = Path(index_dir).expanduser()
        stamp, self._device = read_stamp(folder), torch.device(device)
        if stamp.get("kind") != "index":
            raise UserError(f"{folder} is not an index. Build one with `search_coil.py index`.")
        if not stamp["complete"]:
            raise UserError(
                f"{folder} is not finished. Run its index command again, which resumes."
            )
        if not has_whole_model(folder):
            raise DamagedError(
                f"{folder / 'model'} is damaged. Run the index command again, which mends it."
            )
        plain = load_for_queries(folder / "model") if self._device.type == "cpu" else None
        self._for_queries = plain or self.retriever
        if model:
            self._check_model(str(model), stamp["model"])
        self.collection = Contents.open(folder)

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
    ) -> "Index":
        """As the `index` command, from one of three sources. An old index is updated."""
        if sum(source is not None for source in (passages, docs_dir, corpus_file)) != 1:
            raise TypeError("give one of passages, docs_dir and corpus_file")
        name, prompts = model and str(model), (query_prompt, passage_prompt)
        update = Update(Path(index_dir).expanduser(), name or None, prompts, device)
        if passages is not None:
            update.run(lambda *_: _as_passages(passages), None)
        elif docs_dir is not None:
            update.follow_folder(str(docs_dir))
        else:
            update.follow_corpus(str(corpus_file))
        return cls(index_dir, device=device)

    @cached_property
    def retriever(self) -> Retriever:
        return load_retriever(self._folder / "model", "the index's model").to(self._device)

    @property
    def shards(self) -> Sequence[Shard]:
        return self.collection.shards

    def __len__(self) -> int:
        return len(self.collection)

    def add(self, passages: Passages) -> None:
        """One whose id is already there replaces that one. Further fields become metadata."""
        added = list(_as_passages(passages))
        self._change([passage.id for passage in added], added)

    def delete(self, ids: Iterable[str]) -> None:
        """A KeyError names an id that is not there, and nothing is deleted."""
        names = [ids] if isinstance(ids, str) else list(map(str, ids))
        self._change(names, None)

    def search(
        self, query: str, top_k: int = 10, *, path: str | None = None, where: Where | None = None
    ) -> list[Hit]:
        """The best passages, best first, of those whose path and fields pass the filters."""
        if not isinstance(query, str):
            raise TypeError("search takes one text. For several, call search_many.")
        return next(self.search_many([query], top_k, path=path, where=where))

    def search_many(
        self,
        queries: Sequence[str],
        top_k: int = 10,
        *,
        path: str | None = None,
        where: Where | None = None,
    ) -> Iterator[list[Hit]]:
        """The hits of each query in turn. Much faster than one at a time."""
        if isinstance(queries, str):
            raise TypeError("search_many takes a list of texts. For one, call search.")
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, not {top_k}")
        contents = self.collection
        allowed = contents.allowed(path, where)
        batches = (
            queries[at : at + _QUERIES_AT_ONCE] for at in range(0, len(queries), _QUERIES_AT_ONCE)
        )
        found = (
            f for some in batches for f in contents.best(self._encoded(some)[0], top_k, allowed)
        )
        return (
            list(map(Hit, contents.column("id", rows) if rows else [], s, rows))
            for s, rows in found
        )

    def passage(self, hit: Hit) -> Passage:
        """With its `text`, `path`, `heading` and `metadata`."""
        contents, row = self.collection, hit.row
        if row >= len(contents) or contents.column("id", [row]) != [hit.id]:  # from before a change
            row = {name: row for row, name in enumerate(contents.scan("id"))}[hit.id]
        return contents.passage(row)

    def text(self, hit: Hit) -> str:
        return self.passage(hit).text

    def matched_tokens(self, query: str, hit: Hit) -> dict[str, float]:
        """What each of the query's tokens, and under BM25 each whole word, adds to the score."""
        queries, passages = self._encoded([query], [self.text(hit)])
        matches, tokenizer = equal_tokens(queries, passages), self._for_queries.tokenizer
        products = queries.tokens[matches.query_tokens] * passages.tokens[matches.passage_tokens]
        matched = queries.terms.ids[matches.query_tokens.unique_consecutive().numpy()].tolist()
        words = (tokenizer.backend_tokenizer.decode([token], False).strip() for token in matched)
        found = list(zip(words, matches.best(products.sum(1)).tolist(), strict=True))
        shares: dict[str, float] = {}
        for word, share in found + self._matched_words(query, queries, passages):
            shares[word] = shares.get(word, 0.0) + share
        return {
            w: shares[w]
            for w in sorted(shares, key=shares.__getitem__, reverse=True)
            if shares[w] > 0
        }

    def query_vectors(self, query: str) -> tuple[dict[str, list[Any]], list[float]]:
        """For Qdrant: the sparse vector's `indices` and `values`, and the dense vector."""
        encoded = self._encoded([query])[0]
        return sparse_queries(encoded, len(self._for_queries.tokenizer)), encoded.pooled[0].tolist()

    def _encoded(self, queries: Sequence[str], passages: Sequence[str] = ()) -> list[Encoded]:
        retriever = self._for_queries
        whole = WholeTexts(passages, self.collection.statistics(len(retriever.tokenizer)))
        ids = retriever.preprocess.queries(queries), retriever.preprocess.passages(passages)
        sides = retriever.encode_ids(*ids, whole)
        return [Encoded(terms, tokens.cpu(), pooled.cpu()) for terms, tokens, pooled in sides]

    def _matched_words(
        self, query: str, queries: Encoded, passages: Encoded
    ) -> list[tuple[str, float]]:
        asked, found = queries.terms.words, passages.terms.words
        if asked is None or found is None:
            return []
        pieces = self._for_queries.preprocess.pieces
        weights, held = (dict(zip(side.ids, side.values, strict=True)) for side in (asked, found))
        words = regex.sub(r"[^\p{L}\p{N}\p{M}]+", " ", query.lower())
        shares = []
        for word in dict.fromkeys(split_words(words)):
            if len(ids := pieces.count([word]).ids) and all(piece in held for piece in ids):
                shares.append((word, float(sum(weights.pop(i, 0) * held[i] for i in ids))))
        return shares

    def _change(self, gone: Sequence[str], added: Sequence[Passage] | None) -> None:
        def entries(old: Contents | None, retriever: Retriever) -> list[Entry]:
            if old is None:
                raise DamagedError(f"{self._folder} is damaged. Run its index command again.")
            if read_stamp(self._folder)["format_version"] == 1:
                own = np.array(list(map(text_key, old.scan("id"))))
            else:
                own = old.keys("id_key")
            keys = np.array(list(map(text_key, gone)), np.int64)
            if added is None and not (are_there := np.isin(keys, own)).all():
                raise KeyError(gone[int(are_there.argmin())])
            return [np.flatnonzero(~np.isin(own, keys)), *(added or ())]

        Update(self._folder, device=self._device, retriever=self.retriever).run(entries, None)
        self.collection = Contents.open(self._folder)

    def _check_model(self, name: str, fingerprint: str) -> None:
        own = self._for_queries.settings
        is_trained = read_stamp(self._folder / "model")["kind"] == "coil"
        prompts = (None, None) if is_trained else (own.query_prompt, own.passage_prompt)
        with model_files(name, load_retriever(name, prompts=prompts)) as files:
            if model_fingerprint(files) != fingerprint:
                raise UserError(
                    f"{name} is not the model that built {self._folder}, so their vectors do not "
                    "compare. Leave --model out, or index again with it in a new folder."
                )


def _as_passages(passages: Passages) -> Iterator[Passage]:
    if isinstance(passages, Mapping):
        passages = [{"id": name, "text": text} for name, text in passages.items()]
    for number, fields in enumerate(passages, 1):
        if not isinstance(fields, Mapping):
            raise TypeError('a passage is a dict such as {"id": "a1", "text": "..."}')
        place, (name, text, title, rest) = row_of(fields, PASSAGE, f"passage {number}", True)
        rest |= {"title": title}
        yield Passage.from_fields(check_id(name, place), with_title(title, text), rest)
