"""Static models: a text's vector is the mean of a table's rows, one for each of its tokens."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import regex
import torch
from model2vec import StaticModel
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import normalize

from byolkit.core.data.cache import digest
from byolkit.core.errors import UserError, refusing
from byolkit.encoders.pretrained import weights_digest
from byolkit.hub.files import model_json

_IN_A_WORD = regex.compile(r"[\p{L}\p{N}\p{So}]")


class StaticEncoder(nn.Module):
    """It reads the whole text. One with no known word, as `???`, gets a vector of zeros."""

    is_word: Tensor  # for each token; punctuation has a row, but says nothing alone

    def __init__(self, name: str) -> None:
        super().__init__()
        later = {module["type"].rpartition(".")[2] for module in model_json(name, "modules.json")}
        settings = model_json(name, "config_sentence_transformers.json")
        more = later - {"StaticEmbedding", "Normalize"}
        more |= {key for key in ("default_prompt_name", "truncate_dim") if settings.get(key)}
        if more:
            raise UserError(f"--model: {name} is a static model with a {min(more)}. Name another.")
        with refusing(f"--model: cannot load {name}", "Check the name, or copy the folder again."):
            own = StaticModel.from_pretrained(name)
        rows = own.embedding.astype(np.float32)
        rows = rows if own.token_mapping is None else rows[own.token_mapping]
        rows = rows if own.weights is None else rows * own.weights[:, None].astype(np.float32)
        self._is_unit, self._unknown = own.normalize or "Normalize" in later, own.unk_token_id
        self.tokenizer, self.table = own.tokenizer, nn.Embedding.from_pretrained(torch.tensor(rows))
        is_word = [bool(_IN_A_WORD.search(piece)) for piece in pieces_of(own.tokenizer, len(rows))]
        self.register_buffer("is_word", torch.tensor(is_word).float(), persistent=False)
        # As one more column, the share of words comes with the mean.
        marked = np.column_stack([rows, self.is_word])
        self._model = StaticModel(marked, own.tokenizer, normalize=False, max_length=None)
        self.fingerprint = digest(weights_digest(self), self.tokenizer.to_str(), self._is_unit)

    def embed(self, texts: Sequence[str]) -> Tensor:
        means = torch.from_numpy(self._model.encode(texts)).float()
        return self._finished(means[:, :-1], means[:, -1:])

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """The same for padded ids."""
        counted = attention_mask * (input_ids != (-1 if self._unknown is None else self._unknown))
        sums = (self.table(input_ids) * counted[..., None]).sum(1)
        words = (self.is_word[input_ids] * counted).sum(1, True)
        return self._finished(sums / counted.sum(1, True).clamp(1), words)

    def _finished(self, means: Tensor, words: Tensor) -> Tensor:
        return (normalize(means) if self._is_unit else means) * (words > 0)


def pieces_of(tokenizer: Tokenizer, count: int) -> list[str]:
    """Each token's text. Special tokens, the unknown one among them, have none."""
    return tokenizer.decode_batch([[number] for number in range(count)], skip_special_tokens=True)


def save_static(folder: Path, rows: Tensor, tokenizer: Tokenizer) -> None:
    """In 16 bits, for model2vec and sentence-transformers. Its vectors have length 1."""
    config = {"model_type": "model2vec", "hidden_dim": rows.shape[1]}
    table = rows.detach().cpu().half().numpy()
    StaticModel(table, tokenizer, config, normalize=True, max_length=None).save_pretrained(folder)
