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
    """As much of transformers' interface as `encode` uses, on the CPU and without gradients."""

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, folder: Path) -> None:
        super().__init__()
        config = self.config = SimpleNamespace(**json.loads((folder / "config.json").read_bytes()))
        is_known = config.model_type in ("bert", "roberta", "xlm-roberta")
        if not (
            is_known and config.hidden_act == "gelu" and (folder / "model.safetensors").exists()
        ):
            raise ValueError("it is no plain BERT")
        self._weights = load_file(folder / "model.safetensors")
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
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1]) + first_position(self)
        words, places, types = (
            self._weights[f"embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        x = self._norm("embeddings", words[input_ids] + types[0] + places[position_ids])
        for layer in (f"encoder.layer.{n}" for n in range(self.config.num_hidden_layers)):
            query, key, value = (
                self._linear(f"{layer}.attention.self.{part}", x)
                .unflatten(2, (self.config.num_attention_heads, -1))
                .transpose(1, 2)
                for part in ("query", "key", "value")
            )
            mixed = functional.scaled_dot_product_attention(query, key, value, attention_mask)
            attended = self._linear(
                f"{layer}.attention.output.dense", mixed.transpose(1, 2).flatten(2)
            )
            x = self._norm(f"{layer}.attention.output", x + attended)
            wide = functional.gelu(self._linear(f"{layer}.intermediate.dense", x))
            x = self._norm(f"{layer}.output", x + self._linear(f"{layer}.output.dense", wide))
        return (x,)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])

    def _norm(self, name: str, x: Tensor) -> Tensor:
        gain, bias = (self._weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return functional.layer_norm(x, x.shape[-1:], gain, bias, self.config.layer_norm_eps)


class PlainTokenizer:
    def __init__(self, folder: Path) -> None:
        backend = self.backend_tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        named = json.loads((folder / "tokenizer_config.json").read_bytes())
        self.pad_token_id = backend.token_to_id(named["pad_token"])
        self.sep_token_id = backend.token_to_id(named["sep_token"])
        added = backend.get_added_tokens_decoder()
        self.all_special_ids = [number for number, token in added.items() if token.special]

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()
