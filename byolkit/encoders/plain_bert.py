"""A stored BERT or RoBERTa for one query, without the seconds that importing transformers takes."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional

from byolkit.encoders.pretrained import first_position


class PlainBert(nn.Module):
    """As much of transformers' interface as `encode` uses, on the CPU and without gradients.

    A ValueError says that the folder holds another architecture.
    """

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, folder: Path) -> None:
        super().__init__()
        config = self.config = SimpleNamespace(**json.loads((folder / "config.json").read_bytes()))
        is_known = config.model_type in ("bert", "roberta", "xlm-roberta")
        weights = folder / "model.safetensors"
        if not (is_known and config.hidden_act == "gelu" and weights.exists()):
            raise ValueError("it is not a plain BERT")
        self._weights = load_file(weights)
        padding = None if config.model_type == "bert" else config.pad_token_id
        self.embeddings = SimpleNamespace(padding_idx=padding)

    @property
    def base_model(self) -> "PlainBert":
        return self

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> tuple[Tensor]:
        """Return the last hidden states, of shape (rows, width, hidden)."""
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1]) + first_position(self)
        words = self._weights["embeddings.word_embeddings.weight"][input_ids]
        token_type = self._weights["embeddings.token_type_embeddings.weight"][0]
        positions = self._weights["embeddings.position_embeddings.weight"][position_ids]
        x = self._norm("embeddings", words + token_type + positions)
        for number in range(self.config.num_hidden_layers):
            layer = f"encoder.layer.{number}"
            attended = self._attention(f"{layer}.attention", x, attention_mask)
            x = self._norm(f"{layer}.attention.output", x + attended)
            wide = functional.gelu(self._linear(f"{layer}.intermediate.dense", x))
            x = self._norm(f"{layer}.output", x + self._linear(f"{layer}.output.dense", wide))
        return (x,)

    def _attention(self, name: str, x: Tensor, mask: Tensor | None) -> Tensor:
        heads = self.config.num_attention_heads
        query, key, value = (  # (rows, heads, width, hidden / heads)
            self._linear(f"{name}.self.{part}", x).unflatten(2, (heads, -1)).transpose(1, 2)
            for part in ("query", "key", "value")
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, mask)
        return self._linear(f"{name}.output.dense", mixed.transpose(1, 2).flatten(2))

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])

    def _norm(self, name: str, x: Tensor) -> Tensor:
        gain, bias = (self._weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return functional.layer_norm(x, x.shape[-1:], gain, bias, self.config.layer_norm_eps)


class PlainTokenizer:
    """As much of a transformers tokenizer as a retriever uses."""

    def __init__(self, folder: Path) -> None:
        backend = self.backend_tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        named = json.loads((folder / "tokenizer_config.json").read_bytes())
        self.pad_token_id = backend.token_to_id(named["pad_token"])
        self.sep_token_id = backend.token_to_id(named["sep_token"])
        added = backend.get_added_tokens_decoder()
        self.all_special_ids = [number for number, token in added.items() if token.special]

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()
