"""A text model's folder, which transformers and sentence-transformers load without byolkit."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import AutoModel

from byolkit.cards import write_card
from byolkit.pt.packed import Packer, encode, pool
from byolkit.pt.pretrained import (
    load_tokenizer,
    load_weights,
    max_positions,
    stored_pooling,
    text_tokenizer,
)
from byolkit.stamps import read_stamp, write_stamp

_USAGE = """
    from sentence_transformers import SentenceTransformer
    from transformers import AutoModelForMaskedLM

    vectors = SentenceTransformer("path/to/this/folder").encode(["A sentence to embed."])
    masked_lm = AutoModelForMaskedLM.from_pretrained("path/to/this/folder")
"""


def export_text_model(folder: Path, masked_lm: Any, tokenizer: Any, options: Any) -> None:
    """`options` gives `pooling`, `max_seq_length`, and the model that training started from."""
    pooling, max_seq_length = options.pooling, options.max_seq_length
    started_from = "random weights" if options.config_name else options.model_name_or_path
    masked_lm.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    files = {
        "modules.json": [
            {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
            {
                "idx": 1,
                "name": "1",
                "path": "1_Pooling",
                "type": "sentence_transformers.models.Pooling",
            },
        ],
        "sentence_bert_config.json": {"max_seq_length": max_seq_length, "do_lower_case": False},
        "1_Pooling/config.json": {
            "word_embedding_dimension": masked_lm.config.hidden_size,
            "pooling_mode_cls_token": pooling == "first",
            "pooling_mode_mean_tokens": pooling == "mean",
        },
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    facts = {"Started from": started_from, "Pooling": pooling, "Tokens per text": max_seq_length}
    tags = ["fill-mask", "sentence-transformers", "sentence-similarity"]
    write_card(folder, "A text encoder trained with masked LM + BYOL", facts, _USAGE, tags)
    write_stamp(folder, "text", pooling=pooling, max_seq_length=max_seq_length)


def load_text_embedder(name: str, device: torch.device) -> Callable[[Sequence[str]], Tensor]:
    """A function from texts to their vectors, pooled and cut as the model was trained."""
    encoder = load_weights(AutoModel, name, "--model").eval()
    tokenizer = load_tokenizer(name, "--model")
    length = read_stamp(Path(name)).get("max_seq_length", min(max_positions(encoder), 512))
    tokenize = text_tokenizer(tokenizer, encoder, length)
    packer = Packer.for_encoder(encoder, tokenizer.pad_token_id)
    pooling = stored_pooling(name) or "mean"
    encoder.to(device)

    @torch.no_grad()
    def embed(texts: Sequence[str]) -> Tensor:
        packed = send_to_device(packer(tokenize(texts)), device)
        return pool(encode(encoder, packed), packed, pooling)

    return embed
