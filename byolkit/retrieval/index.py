"""An index on disk: open it once, and ask it many queries."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from byolkit.data.cache import CachedTable
from byolkit.errors import UserError
from byolkit.retrieval.building import model_fingerprint
from byolkit.retrieval.collection import Collection
from byolkit.retrieval.loading import load_retriever
from byolkit.retrieval.model import Encoded
from byolkit.retrieval.scoring import equal_tokens
from byolkit.retrieval.shards import Shard, best_passages, shard_folder
from byolkit.stamps import DamagedError, read_stamp

_QUERIES_AT_ONCE = 256


class Hit(NamedTuple):
    id: str
    score: float
    row: int  # the passage's place in the corpus


class Index:
    """It holds its own copy of the model and the texts. `model`, if given, must be that model.

    Queries are encoded on `device`. The lists are searched on the CPU, exactly.
    """

    def __init__(
        self,
        index_dir: str | os.PathLike[str],
        *,
        model: str | os.PathLike[str] | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        folder = Path(index_dir).expanduser()
        stamp = read_stamp(folder)
        if stamp.get("kind") != "index":
            raise UserError(f"{folder} is not an index. Build one with `search_coil.py index`.")
        if not stamp["complete"]:
            raise UserError(
                f"{folder} is not finished. Run its index command again, which resumes."
            )
        if model and model_fingerprint(Path(model)) != stamp["model"]:
            raise UserError(
                f"{model} is not the model that built {folder}, so their vectors do not "
                "compare. Leave --model out, or index again with it in a new folder."
            )
        if model_fingerprint(folder / "model") != stamp["model"]:
            raise DamagedError(
                f"{folder / 'model'} is damaged. Run the index command again, which mends it."
            )
        self.retriever = load_retriever(folder / "model", "the index's model").to(device)
        try:
            self.collection = Collection(CachedTable(folder / "passages"))
        except (OSError, ValueError):
            raise DamagedError(
                f"{folder / 'passages'} is damaged. Run the index command again, which mends it."
            ) from None
        self.shards = [Shard(shard_folder(folder, number)) for number in range(stamp["shards"])]

    def __len__(self) -> int:
        return len(self.collection)

    def search(self, query: str, top_k: int = 10) -> list[Hit]:
        """The best passages, best first."""
        if not isinstance(query, str):
            raise TypeError("search takes one text. For several, call search_many.")
        return next(self.search_many([query], top_k))

    def search_many(self, queries: Sequence[str], top_k: int = 10) -> Iterator[list[Hit]]:
        """The hits of each query in turn. Much faster than one at a time."""
        if isinstance(queries, str):
            raise TypeError("search_many takes a list of texts. For one, call search.")
        if top_k < 1:
            raise ValueError(f"top_k must be at least 1, not {top_k}")
        return self._hits(queries, top_k)

    def _hits(self, queries: Sequence[str], top_k: int) -> Iterator[list[Hit]]:
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            (terms, tokens, pooled), _ = self.retriever.encode_texts(
                queries[start : start + _QUERIES_AT_ONCE]
            )
            on_host = Encoded(terms, tokens.cpu(), pooled.cpu())
            scores, rows = best_passages(self.shards, on_host, top_k)
            for own_scores, own_rows in zip(scores.tolist(), rows.tolist(), strict=True):
                hits = map(Hit, self.collection.column("id", own_rows), own_scores, own_rows)
                # Without the pooled half, a score of 0 is a passage that nothing matched.
                yield [hit for hit in hits if hit.score > 0 or self.retriever.settings.cls_dim]

    def text(self, hit: Hit) -> str:
        return self.collection.column("text", [hit.row])[0]

    def matched_tokens(self, query: str, hit: Hit) -> dict[str, float]:
        """What each of the query's tokens adds to the hit's score, most first."""
        ids = self.retriever.preprocess.queries([query])
        queries, passages = self.retriever.encode_ids(
            ids, self.collection.column("tokens", [hit.row])
        )
        matches = equal_tokens(queries, passages)
        products = queries.tokens[matches.query_tokens] * passages.tokens[matches.passage_tokens]
        matched = queries.terms.ids[matches.query_tokens.unique_consecutive().cpu().numpy()]
        shares: dict[str, float] = {}
        for token, share in zip(
            matched.tolist(), matches.best(products.sum(1)).tolist(), strict=True
        ):
            word = self.retriever.tokenizer.decode([token]).strip()
            shares[word] = shares.get(word, 0.0) + share
        return {
            word: shares[word]
            for word in sorted(shares, key=shares.__getitem__, reverse=True)
            if shares[word] > 0
        }
