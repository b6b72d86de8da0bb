"""One encoder for queries and passages, with a head for tokens and one for the pooled state."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from byolkit.encoders.packed import encode
from byolkit.encoders.sentence_modules import Pooler, SentenceModules
from byolkit.evaluator import evaluation_mode
from byolkit.retrieval.inputs import BM25Inputs, Encoded, Inputs, Preprocessor, Settings, TokenIds

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast


class Retriever(nn.Module):
    """A COIL model. train_coil.py has a copy of `forward` for you to edit; an index runs this one.

    With `sentence_modules`, those pool the token states. Otherwise `settings.pooling` does.
    """

    def __init__(
        self,
        encoder: PreTrainedModel,
        tokenizer: PreTrainedTokenizerFast,
        settings: Settings,
        sentence_modules: SentenceModules | None = None,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.tokenizer = tokenizer
        self.settings = settings
        self.sentence_modules = sentence_modules
        self.preprocess = Preprocessor(tokenizer, encoder, settings)
        hidden = encoder.config.hidden_size
        mode = "cls" if settings.pooling == "first" else "mean"
        self.pool = _Pooling(
            sentence_modules or SentenceModules((mode,), include_prompt=settings.include_prompt),
            hidden,
            query_prompt_tokens=len(self.preprocess.queries.prefix) if settings.query_prompt else 0,
            passage_prompt_tokens=(
                len(self.preprocess.passages.prefix) if settings.passage_prompt else 0
            ),
        )
        self.heads = nn.ModuleDict()
        if settings.token_dim:
            self.heads["token"] = _head(
                hidden, settings.token_dim, settings.token_layer_norm, settings.token_relu
            )
        if settings.cls_dim:
            self.heads["cls"] = _head(
                self.pool.size, settings.cls_dim, settings.cls_layer_norm, relu=False
            )

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return (terms, token_dim) and (texts, cls_dim). A half that is off has no columns."""
        states = encode(self.encoder, inputs.texts)
        tokens = states.index_select(0, inputs.positions)
        pooled = self.pool(states, inputs)
        tokens = self.heads["token"](tokens) if "token" in self.heads else tokens[:, :0]
        pooled = self.heads["cls"](pooled) if "cls" in self.heads else pooled[:, :0]
        return tokens.float(), pooled.float()

    @torch.no_grad()
    def encode_ids(
        self, queries: TokenIds = (), passages: TokenIds = (), bm25: BM25Inputs | None = None
    ) -> tuple[Encoded, Encoded]:
        """For use after training: no dropout and no gradient, and the vectors on the CPU."""
        inputs = self.preprocess(queries, passages, bm25).to(self.encoder.device)
        with evaluation_mode(self):
            tokens, pooled = self(inputs)
        return inputs.split(tokens.cpu(), pooled.cpu())


class UntrainedRetriever(Retriever):
    """A sentence encoder as it is. Its score is the normalised BM25 plus its own cosine."""

    def __init__(
        self,
        encoder: PreTrainedModel,
        tokenizer: PreTrainedTokenizerFast,
        sentence_modules: SentenceModules,
        query_prompt: str,
        passage_prompt: str,
    ) -> None:
        length = sentence_modules.max_seq_length = sentence_modules.length_for(encoder, tokenizer)
        settings = Settings(
            token_dim=0,
            cls_dim=0,
            pooling="mean",  # the sentence modules overrule it
            token_layer_norm=False,
            cls_layer_norm=False,
            token_relu=False,
            score_separator=False,
            max_query_length=sentence_modules.side_lengths.get("query_length", length),
            max_passage_length=sentence_modules.side_lengths.get("document_length", length),
            bm25_weight=1.0,
            query_prompt=query_prompt,
            passage_prompt=passage_prompt,
            lower_case=sentence_modules.lower_case,
        )
        super().__init__(encoder, tokenizer, settings, sentence_modules)

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        pooled = nn.functional.normalize(self.pool(encode(self.encoder, inputs.texts), inputs))
        return pooled.new_zeros(0, 0), pooled


class _Pooling(nn.Module):
    """From packed token states to (texts, size). Each side may have a prompt to leave out."""

    def __init__(
        self,
        modules: SentenceModules,
        hidden_size: int,
        *,
        query_prompt_tokens: int,
        passage_prompt_tokens: int,
    ) -> None:
        super().__init__()
        self.queries = Pooler(modules, hidden_size, query_prompt_tokens)
        self.passages = Pooler(modules, hidden_size, passage_prompt_tokens)
        self.size = self.passages.finished(torch.zeros(1, self.passages.size)).shape[1]
        self._sides_differ = not modules.include_prompt

    def forward(self, states: Tensor, inputs: Inputs) -> Tensor:
        pooled = self.passages(states, inputs.texts)
        if self._sides_differ:
            count = inputs.queries.texts
            pooled = torch.cat([self.queries(states, inputs.texts)[:count], pooled[count:]])
        return self.passages.finished(pooled)


def _head(inputs: int, outputs: int, layer_norm: bool, relu: bool) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, outputs),
        nn.LayerNorm(outputs) if layer_norm else nn.Identity(),
        nn.ReLU() if relu else nn.Identity(),
    )
