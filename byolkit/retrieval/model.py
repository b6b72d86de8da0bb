"""One encoder for queries and passages, with a head for tokens and one for the pooled state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from byolkit.core.pt.devices import to_device
from byolkit.encoders.packed import PackedTexts, Packer, encode, pool
from byolkit.encoders.pretrained import text_tokenizer
from byolkit.encoders.sentence_modules import Pooler, SentenceModules
from byolkit.evaluator import evaluation_mode
from byolkit.retrieval.word_pieces import Statistics, WordPieces, Words

Ids = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Settings:
    """The options that a trained retriever carries with it."""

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


@dataclass(frozen=True)
class Terms:
    """The tokens that can match. They stay on the host, so matching never waits for the device."""

    ids: NDArray[np.int64]
    owners: NDArray[np.int64]  # the text that each is in, rising
    texts: int
    words: Words | None = None  # BM25's weights, if the score has that part


class WholeTexts(NamedTuple):
    """What BM25 needs beside a batch's tokens."""

    passages: Sequence[str]  # uncut
    statistics: Statistics  # of their collection


class Encoded(NamedTuple):
    terms: Terms
    tokens: Tensor  # (terms, token_dim)
    pooled: Tensor  # (texts, cls_dim)


class Inputs(NamedTuple):
    texts: PackedTexts  # the queries, then the passages
    positions: Tensor  # of their terms among the packed tokens
    queries: Terms
    passages: Terms

    def to(self, device: torch.device, non_blocking: bool = False) -> "Inputs":
        texts, positions = to_device((self.texts, self.positions), device)
        return self._replace(texts=texts, positions=positions)

    def split(self, tokens: Tensor, pooled: Tensor) -> tuple[Encoded, Encoded]:
        """The retriever's outputs as queries and passages."""
        terms, texts = len(self.queries.ids), self.queries.texts
        return (
            Encoded(self.queries, tokens[:terms], pooled[:texts]),
            Encoded(self.passages, tokens[terms:], pooled[texts:]),
        )


class Preprocessor:
    """From text to a retriever's inputs. It holds no weights, so loader workers can have it."""

    def __init__(self, tokenizer: Any, encoder: Any, settings: Settings) -> None:
        self.queries = text_tokenizer(
            tokenizer, encoder, settings.max_query_length, "--max_query_length"
        )
        self.passages = text_tokenizer(
            tokenizer, encoder, settings.max_passage_length, "--max_passage_length"
        )
        self.queries.prepare_texts(settings.query_prompt, lower_case=False)
        self.passages.prepare_texts(settings.passage_prompt, lower_case=False)
        self.bm25_weight = settings.bm25_weight
        self.pieces = WordPieces(self.passages, len(tokenizer), tokenizer.all_special_ids)
        self._packer = Packer.for_encoder(encoder, tokenizer.pad_token_id)
        self._can_match = np.full(len(tokenizer), settings.token_dim > 0)
        kept = {tokenizer.sep_token_id} if settings.score_separator else set()
        self._can_match[list(set(tokenizer.all_special_ids) - kept)] = False

    def __call__(self, queries: Ids, passages: Ids, whole: WholeTexts | None = None) -> Inputs:
        """Both go through one forward, where short queries fill the gaps between passages."""
        texts = self._packer([*queries, *passages])
        starts = texts.starts.numpy()
        query_terms, query_offsets = self._terms(queries, len(self.queries.prefix))
        passage_terms, passage_offsets = self._terms(passages, len(self.passages.prefix))
        if self.bm25_weight and whole:
            found = whole.statistics.of_passages(self.pieces.count(whole.passages))
            query_terms = replace(query_terms, words=self.bm25_weights(queries, whole.statistics))
            passage_terms = replace(passage_terms, words=found)
        owners = np.concatenate([query_terms.owners, len(queries) + passage_terms.owners])
        positions = starts[owners] + np.concatenate([query_offsets, passage_offsets])
        return Inputs(texts, torch.from_numpy(positions), query_terms, passage_terms)

    def bm25_weights(self, queries: Ids, statistics: Statistics) -> Words:
        asked = statistics.of_queries(self.pieces.count(list(map(self.queries.text, queries))))
        return asked._replace(values=self.bm25_weight * asked.values)

    def _terms(self, sequences: Ids, prompt_tokens: int) -> tuple[Terms, NDArray[np.int64]]:
        lengths = np.array([len(sequence) for sequence in sequences], dtype=np.int64)
        ids = np.array([token for sequence in sequences for token in sequence], dtype=np.int64)
        owners = np.repeat(np.arange(len(sequences)), lengths)
        offsets = np.arange(len(ids)) - (np.cumsum(lengths) - lengths)[owners]
        kept = self._can_match[ids] & (offsets >= prompt_tokens)
        return Terms(ids[kept], owners[kept], len(sequences)), offsets[kept]


class Retriever(nn.Module):
    """train_coil.py overrides `forward` with a copy of it, for you to edit. An index runs this."""

    def __init__(self, encoder: Any, tokenizer: Any, settings: Settings) -> None:
        super().__init__()
        self.encoder, self.tokenizer, self.settings = encoder, tokenizer, settings
        self.preprocess = Preprocessor(tokenizer, encoder, settings)
        hidden = encoder.config.hidden_size
        self.heads = nn.ModuleDict()
        if settings.token_dim:
            self.heads["token"] = _head(
                hidden, settings.token_dim, settings.token_layer_norm, settings.token_relu
            )
        if settings.cls_dim:
            self.heads["cls"] = _head(hidden, settings.cls_dim, settings.cls_layer_norm, relu=False)

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """A vector for each term, and one for each text. A half that is off has no dimensions."""
        states = encode(self.encoder, inputs.texts)
        tokens = states.index_select(0, inputs.positions)
        pooled = pool(states, inputs.texts, self.settings.pooling)
        tokens = self.heads["token"](tokens) if "token" in self.heads else tokens[:, :0]
        pooled = self.heads["cls"](pooled) if "cls" in self.heads else pooled[:, :0]
        return tokens.float(), pooled.float()

    @torch.no_grad()
    def encode_ids(
        self, queries: Ids = (), passages: Ids = (), whole: WholeTexts | None = None
    ) -> tuple[Encoded, Encoded]:
        """For use after training: no dropout and no gradient, and the vectors on the CPU."""
        inputs = self.preprocess(queries, passages, whole).to(self.encoder.device)
        with evaluation_mode(self):
            return inputs.split(*(vectors.cpu() for vectors in self(inputs)))


class UntrainedRetriever(Retriever):
    """A sentence encoder as it is. Its score is BM25's share + its own cosine."""

    def __init__(
        self, encoder: Any, tokenizer: Any, modules: SentenceModules, prompts: Sequence[str]
    ) -> None:
        length = modules.max_seq_length = modules.length_for(encoder, tokenizer)
        asked, found = (
            modules.side_lengths.get(f"{s}_length", length) for s in ("query", "document")
        )
        sizes = 0, 0, "mean", False, False, False, False, asked, found
        super().__init__(encoder, tokenizer, Settings(*sizes, 1.0, prompts[0], prompts[1]))
        self.modules_after, sides = modules, (self.preprocess.queries, self.preprocess.passages)
        self.poolers = nn.ModuleList()
        for side, prompt in zip(sides, prompts, strict=True):
            side.prepare_texts(prompt, lower_case=modules.lower_case)
            skipped = len(side.prefix) * bool(prompt)
            self.poolers.append(Pooler(modules, encoder.config.hidden_size, skipped))

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        states, count = encode(self.encoder, inputs.texts), inputs.queries.texts
        poolers: Any = self.poolers
        queries, passages = (pooler.finished(pooler(states, inputs.texts)) for pooler in poolers)
        pooled = nn.functional.normalize(torch.cat([queries[:count], passages[count:]]))
        return pooled.new_zeros(0, 0), pooled


def _head(inputs: int, outputs: int, layer_norm: bool, relu: bool) -> nn.Sequential:
    norm = nn.LayerNorm(outputs) if layer_norm else nn.Identity()
    return nn.Sequential(nn.Linear(inputs, outputs), norm, nn.ReLU() if relu else nn.Identity())
