"""Static models: a text's vector is the mean of a table's rows, one for each of its tokens."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from model2vec import StaticModel
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import normalize

from byolkit.base.errors import UserError, first_line
from byolkit.data.cache import digest
from byolkit.encoders.pretrained import weights_digest
from byolkit.formats.model_files import model_json


class StaticEncoder(nn.Module):
    """It reads the whole text. One with no known token gets a vector of zeros."""

    def __init__(self, name: str) -> None:
        super().__init__()
        later = {module["type"].rpartition(".")[2] for module in model_json(name, "modules.json")}
        settings = model_json(name, "config_sentence_transformers.json")
        more = later - {"StaticEmbedding", "Normalize"}
        more |= {key for key in ("default_prompt_name", "truncate_dim") if settings.get(key)}
        if more:
            raise UserError(f"--model: {name} is a static model with a {min(more)}. Name another.")
        try:
            own = StaticModel.from_pretrained(name)
        except Exception as error:  # model2vec, the Hub and safetensors share no class
            raise UserError(
                f"--model: cannot load {name} ({first_line(error)}). Check the name, or copy the "
                "folder again."
            ) from None
        rows = own.embedding.astype(np.float32)
        rows = rows if own.token_mapping is None else rows[own.token_mapping]
        rows = rows if own.weights is None else rows * own.weights[:, None].astype(np.float32)
        is_unit = own.normalize or "Normalize" in later
        self._model = StaticModel(rows, own.tokenizer, normalize=is_unit, max_length=None)
        self.table = nn.Embedding.from_pretrained(torch.from_numpy(rows))
        self.tokenizer, self._unknown = own.tokenizer, self._model.unk_token_id
        self.fingerprint = digest(weights_digest(self), self.tokenizer.to_str(), is_unit)

    def embed(self, texts: Sequence[str]) -> Tensor:
        return torch.from_numpy(self._model.encode(texts))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """The same for padded ids."""
        counted = attention_mask * (input_ids != (-1 if self._unknown is None else self._unknown))
        sums = (self.table(input_ids) * counted[..., None]).sum(1)
        return normalize(sums) if self._model.normalize else sums / counted.sum(1, True).clamp(1)


def save_static(folder: Path, rows: Tensor, tokenizer: Tokenizer) -> None:
    """In 16 bits, for model2vec and sentence-transformers. Its vectors have length 1."""
    config = {"model_type": "model2vec", "hidden_dim": rows.shape[1]}
    table = rows.detach().cpu().half().numpy()
    StaticModel(table, tokenizer, config, normalize=True, max_length=None).save_pretrained(folder)
