"""Tiny random models, and text for them."""

import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
WORDS = [f"w{number}" for number in range(120)]

_SIZE = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}


def sentences(count, seed=0, shortest=3, longest=20):
    rng = random.Random(seed)
    weights = [1 / (rank + 1) for rank in range(len(WORDS))]
    lengths = [rng.randint(shortest, longest) for _ in range(count)]
    return [" ".join(rng.choices(WORDS, weights, k=length)) for length in lengths]


def tiny_tokenizer():
    vocabulary = {token: index for index, token in enumerate(SPECIALS + WORDS)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        cls_token="<s>",
        pad_token="<pad>",
        sep_token="</s>",
        unk_token="<unk>",
        mask_token="<mask>",
        model_input_names=["input_ids", "attention_mask"],
    )


def tiny_config(kind, dropout=0.1):
    shared = {
        "vocab_size": len(SPECIALS + WORDS),
        "max_position_embeddings": 130,
        "pad_token_id": 1,
        "initializer_range": 0.2,  # large enough for attention to matter
    }
    if kind == "distilbert":
        own = {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32}
        own |= {"dropout": dropout, "attention_dropout": dropout}
    elif kind == "modernbert":
        own = _SIZE | {
            "local_attention": 8,
            "global_attn_every_n_layers": 2,
            "mlp_dropout": dropout,
        }
        own |= {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
    else:
        own = _SIZE | {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return transformers.AutoConfig.for_model(kind, **shared, **own)


def tiny_masked_lm(kind="roberta", dropout=0.1, **settings):
    torch.manual_seed(0)
    return transformers.AutoModelForMaskedLM.from_config(tiny_config(kind, dropout), **settings)


def save_tiny_model(folder, kind="roberta", dropout=0.1):
    tiny_masked_lm(kind, dropout).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
