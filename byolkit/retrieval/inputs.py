"""What goes into a retriever and what comes out, and the step from texts to its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from byolkit.core.pt.devices import to_device
from byolkit.encoders.packed import PackedTexts, Packer
from byolkit.encoders.pretrained import text_tokenizer
from byolkit.retrieval.word_pieces import Statistics, WordPieces, Words

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast

TokenIds = Sequence[Sequence[int]]  # for each text


@dataclass(frozen=True)
class Settings:
    """What a retriever stores with its weights. train_coil.py's options explain most of them."""

    token_dim: int
    cls_dim: int
    pooling: str
    token_layer_norm: bool
    cls_layer_norm: bool
    token_relu: bool
    score_separator: bool
    max_query_length: int
    max_passage_length: int
    bm25_weight: float = 0.0
    query_prompt: str = ""
    passage_prompt: str = ""
    # These two come from the base model's sentence-transformers files.
    lower_case: bool = False
    include_prompt: bool = True  # whether the pooling counts the prompt's tokens

    def stored(self) -> dict[str, object]:
        """For a manifest. A model's fingerprint covers it, so later keys appear only if needed."""
        settings = asdict(self)
        if not self.lower_case:
            del settings["lower_case"]
        if self.include_prompt:
            del settings["include_prompt"]
        return settings


@dataclass(frozen=True)
class Terms:
    """The tokens that can match. They stay on the host, so matching never waits for the device."""

    ids: NDArray[np.int64]  # (terms,)
    owners: NDArray[np.int64]  # (terms,) the text that each is in, rising
    texts: int
    words: Words | None = None  # BM25's weights, if the score has that part


class BM25Inputs(NamedTuple):
    """What BM25 needs beside a batch's tokens."""

    passages: Sequence[str]  # whole, however long
    statistics: Statistics  # of their collection


class Encoded(NamedTuple):
    """Queries, or passages, after the retriever's forward."""

    terms: Terms
    tokens: Tensor  # (terms, token_dim)
    pooled: Tensor  # (texts, cls_dim)


class Inputs(NamedTuple):
    """Queries and passages, packed for one forward."""

    texts: PackedTexts  # the queries, then the passages
    positions: Tensor  # (terms,) of their terms among the packed tokens
    queries: Terms
    passages: Terms

    def to(self, device: torch.device, non_blocking: bool = False) -> Inputs:
        texts, positions = to_device((self.texts, self.positions), device)
        return self._replace(texts=texts, positions=positions)

    def split(self, tokens: Tensor, pooled: Tensor) -> tuple[Encoded, Encoded]:
        """Divide the retriever's outputs into the queries' and the passages'."""
        terms = len(self.queries.ids)
        texts = self.queries.texts
        return (
            Encoded(self.queries, tokens[:terms], pooled[:texts]),
            Encoded(self.passages, tokens[terms:], pooled[texts:]),
        )


class Preprocessor:
    """From texts to a retriever's inputs. It holds no weights, so loader workers can have it.

    `queries` and `passages` tokenize texts, and calling the preprocessor packs those token ids.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, encoder: PreTrainedModel, settings: Settings
    ) -> None:
        self.queries = text_tokenizer(
            tokenizer, encoder, settings.max_query_length, "--max_query_length"
        )
        self.passages = text_tokenizer(
            tokenizer, encoder, settings.max_passage_length, "--max_passage_length"
        )
        self.queries.prepare_texts(settings.query_prompt, lower_case=settings.lower_case)
        self.passages.prepare_texts(settings.passage_prompt, lower_case=settings.lower_case)
        self.bm25_weight = settings.bm25_weight
        self.word_pieces = WordPieces(self.passages, len(tokenizer), tokenizer.all_special_ids)
        self._packer = Packer.for_encoder(encoder, tokenizer.pad_token_id)
        self._can_match = np.full(len(tokenizer), settings.token_dim > 0)
        matching_specials = {tokenizer.sep_token_id} if settings.score_separator else set()
        self._can_match[list(set(tokenizer.all_special_ids) - matching_specials)] = False

    def __call__(
        self, queries: TokenIds, passages: TokenIds, bm25: BM25Inputs | None = None
    ) -> Inputs:
        """Both go through one forward, where short queries fill the gaps between passages."""
        texts = self._packer([*queries, *passages])
        query_terms, query_offsets = self._terms(queries, len(self.queries.prefix))
        passage_terms, passage_offsets = self._terms(passages, len(self.passages.prefix))
        if self.bm25_weight and bm25:
            weights = bm25.statistics.passage_weights(self.word_pieces.count(bm25.passages))
            query_terms = replace(query_terms, words=self.bm25_weights(queries, bm25.statistics))
            passage_terms = replace(passage_terms, words=weights)
        owners = np.concatenate([query_terms.owners, len(queries) + passage_terms.owners])
        positions = texts.starts.numpy()[owners] + np.concatenate([query_offsets, passage_offsets])
        return Inputs(texts, torch.from_numpy(positions), query_terms, passage_terms)

    def bm25_weights(self, queries: TokenIds, statistics: Statistics) -> Words:
        """The weights of the queries' word pieces, which add up to `bm25_weight` for each."""
        counts = self.word_pieces.count([self.queries.text(ids) for ids in queries])
        weights = statistics.query_weights(counts)
        return weights._replace(values=self.bm25_weight * weights.values)

    def _terms(self, sequences: TokenIds, prompt_tokens: int) -> tuple[Terms, NDArray[np.int64]]:
        """The tokens that can match, and the offset of each in its text."""
        lengths = np.array([len(sequence) for sequence in sequences], dtype=np.int64)
        ids = np.array([token for sequence in sequences for token in sequence], dtype=np.int64)
        owners = np.repeat(np.arange(len(sequences)), lengths)
        offsets = np.arange(len(ids)) - (np.cumsum(lengths) - lengths)[owners]
        kept = self._can_match[ids] & (offsets >= prompt_tokens)
        return Terms(ids[kept], owners[kept], len(sequences)), offsets[kept]
