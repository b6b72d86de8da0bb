"""Static models: a text's vector is the mean of a table's rows, one for each of its tokens."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import regex
import torch
from model2vec import StaticModel
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import normalize

from byolkit.core.data.cache import digest
from byolkit.core.errors import UserError, refusing
from byolkit.encoders.pretrained import weights_digest
from byolkit.encoders.readability import token_texts
from byolkit.hub.files import model_json, module_kinds

_IN_A_WORD = regex.compile(r"[\p{L}\p{N}\p{So}]")  # a letter, a digit or an emoji


class StaticEncoder(nn.Module):
    """A model in the layout of model2vec or sentence-transformers. It reads the whole text.

    A text without a known word, such as `???`, gets a vector of zeros.
    """

    is_word: Tensor  # (tokens,), 0 or 1: punctuation has a row, but says nothing alone

    def __init__(self, name: str) -> None:
        super().__init__()
        _refuse_further_steps(name)
        with refusing(f"--model: cannot load {name}", "Check the name, or copy the folder again."):
            stored = StaticModel.from_pretrained(name)
        rows = stored.embedding.astype(np.float32)
        if stored.token_mapping is not None:
            rows = rows[stored.token_mapping]
        if stored.weights is not None:
            rows = rows * stored.weights[:, None].astype(np.float32)
        self.table = nn.Embedding.from_pretrained(torch.tensor(rows))
        self._normalizes = stored.normalize or "Normalize" in module_kinds(name)

        self.tokenizer: Tokenizer = stored.tokenizer
        self.unknown_id: int | None = stored.unk_token_id  # that token is left out of the mean
        is_word = [bool(_IN_A_WORD.search(piece)) for piece in token_texts(self.tokenizer)]
        self.register_buffer("is_word", torch.tensor(is_word).float(), persistent=False)
        # As one more column, the fraction of words comes with the mean.
        self._means = self.averager(np.column_stack([rows, self.is_word]))
        self.fingerprint = digest(weights_digest(self), self.tokenizer.to_str(), self._normalizes)

    def averager(self, table: NDArray[np.float32]) -> StaticModel:
        """Its `encode` gives each text's mean of `table` (tokens, columns), in native code."""
        return StaticModel(table, self.tokenizer, normalize=False, max_length=None)

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Vectors of shape (texts, size)."""
        means = torch.from_numpy(self._means.encode(texts)).float()
        return self._finished(means[:, :-1], words=means[:, -1:])

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """The same vectors from padded ids of shape (texts, width), for an export."""
        counted = attention_mask
        if self.unknown_id is not None:
            counted = counted * (input_ids != self.unknown_id)
        sums = (self.table(input_ids) * counted[..., None]).sum(1)
        words = (self.is_word[input_ids] * counted).sum(1, keepdim=True)
        return self._finished(sums / counted.sum(1, keepdim=True).clamp(min=1), words)

    def _finished(self, means: Tensor, words: Tensor) -> Tensor:
        vectors = normalize(means) if self._normalizes else means
        return vectors * (words > 0)


def _refuse_further_steps(name: str) -> None:
    settings = model_json(name, "config_sentence_transformers.json")
    steps = set(module_kinds(name)) - {"StaticEmbedding", "Normalize"}
    steps |= {key for key in ("default_prompt_name", "truncate_dim") if settings.get(key)}
    if steps:
        raise UserError(f"--model: {name} is a static model with a {min(steps)}. Name another.")


def save_static(folder: Path, rows: Tensor, tokenizer: Tokenizer) -> None:
    """Save `rows` (tokens, size) in 16 bits, for model2vec and sentence-transformers."""
    config = {"model_type": "model2vec", "hidden_dim": rows.shape[1]}
    table = rows.detach().cpu().half().numpy()
    # Token weights in 32 bits make sentence-transformers compute in 32 bits. In 16, normalising
    # the zero vector of an empty text gives NaN.
    weights = np.ones(len(table), np.float32)
    model = StaticModel(table, tokenizer, config, normalize=True, max_length=None, weights=weights)
    model.save_pretrained(folder)
