"""A text encoder with all that turns texts into its vectors: loaded, and ready to train or use."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModel, AutoModelForMaskedLM

from byolkit.core.data.cache import digest
from byolkit.core.errors import UserError
from byolkit.core.manifests import read_manifest
from byolkit.core.pt.optimizers import freeze_unused
from byolkit.encoders.packed import PackedTexts, Packer, encode
from byolkit.encoders.pretrained import (
    load_tokenizer,
    load_weights,
    load_with_report,
    loading,
    text_tokenizer,
    weights_digest,
)
from byolkit.encoders.sentence_modules import Pooler, SentenceModules
from byolkit.text.masking import Masker
from byolkit.text.views import TokenDeleter

_POOLINGS = {"mean": ("mean",), "first": ("cls",)}
_PROBE = "Où est ma CARTE, Zoë? 東京 3.5%"  # its tokens show the prompt, lower-casing and so on
_IN_THE_FORWARD = ("hidden_act", "activation", "num_attention_heads", "n_heads", "layer_norm_eps")


class TextEncoder:
    """`model` is what gets exported: a masked LM, or its `encoder` alone if it has no such head."""

    def __init__(
        self, model: Any, tokenizer: Any, modules: SentenceModules, *, is_padded: bool = False
    ) -> None:
        assert modules.max_seq_length is not None
        if tokenizer.pad_token_id is None:
            raise ValueError("its tokenizer has no padding token, so it is no encoder")
        self.model, self.encoder = model, model.base_model
        self.tokenizer, self.modules = tokenizer, modules
        self.tokenize = text_tokenizer(tokenizer, self.encoder, modules.max_seq_length)
        self.tokenize.prepare_texts(modules.prompt, lower_case=modules.lower_case)
        self.fixed_length = modules.max_seq_length if is_padded else None
        pad_id = tokenizer.pad_token_id
        self.packer = Packer.for_encoder(self.encoder, pad_id, fixed_width=self.fixed_length)
        skipped = len(self.tokenize.prefix) if modules.prompt else 0
        self.pooler = Pooler(modules, model.config.hidden_size, skipped)
        self.has_mlm_head = model is not model.base_model
        self.embeds_sentences = False  # it came as a sentence encoder, and not as a masked LM
        self.name, self.is_random = "", False  # as a run names its start
        self.adapted_in: Path | None = None  # its folder, if a run has trained it
        self.untouched = self  # with the length and pooling that it came with

    @property
    def settings(self) -> dict[str, Any]:
        """The options that a model brings, by name."""
        modules = self.modules
        pooling = next((name for name in _POOLINGS if _POOLINGS[name] == modules.modes), None)
        return {
            "model_name_or_path": self.name,
            "max_seq_length": modules.max_seq_length,
            "pooling": pooling,
            "prompt": modules.prompt,
            "mlm_weight": float(self.has_mlm_head),
        }

    def damage(self, probability: float, *, masks: bool) -> Masker | TokenDeleter:
        if masks:
            return Masker(self.tokenizer, probability, self.fixed_length, len(self.tokenize.prefix))
        return TokenDeleter(self.tokenize, probability)

    def to(self, device: torch.device) -> "TextEncoder":
        self.model.to(device)
        self.pooler.to(device)
        return self

    def embed(self, texts: Sequence[str]) -> Tensor:
        return self.embed_ids(self.tokenize(texts))

    @torch.no_grad()
    def embed_ids(self, sequences: Sequence[list[int]]) -> Tensor:
        return self.vectors(send_to_device(self.packer(sequences), self.encoder.device))

    def vectors(self, texts: PackedTexts) -> Tensor:
        return self.pooler.finished(self.pooler(encode(self.encoder, texts), texts))

    @cached_property
    def weights_fingerprint(self) -> str:
        """Of an encoder that is no longer trained. A classifier of format 1 holds just this."""
        weights = (w for part, w in self.encoder.named_parameters() if "pooler" not in part)
        return digest(
            weights_digest(nn.ParameterList(weights)), self.modules.modes, self.modules.prompt
        )

    def fingerprint(self) -> str:
        """Equal for two that give the same vectors."""
        own, config, layers = self.modules, self.encoder.config.to_dict(), self.pooler.layers
        return digest(
            [self.weights_fingerprint, *map(config.get, _IN_THE_FORWARD)],
            [self.tokenizer.get_vocab(), self.tokenize.words([_PROBE]), own.max_seq_length],
            [own.lower_case, own.include_prompt, own.layer_kinds, self.embed(["a"]).shape[1]],
            [weights_digest(self.pooler), [type(part).__name__ for part in layers.modules()]],
        )

    def describe(self) -> str:
        modules = self.modules
        parts = [self.model.config.model_type, f"{self.model.num_parameters() / 1e6:.1f}M weights"]
        parts += [f"{' + '.join(modules.modes)} pooling", *modules.layer_kinds]
        parts.append(f"{modules.max_seq_length} tokens")
        parts += [f"prompt {modules.prompt!r}"] * bool(modules.prompt)
        return f"{'random weights' if self.is_random else self.name} ({', '.join(parts)})"


def load_encoder(
    name: str,
    flag: str = "--model_name_or_path",
    *,
    mlm_head: bool | None = None,
    config_name: str | None = None,
    tokenizer_name: str | None = None,
    max_seq_length: int | None = None,
    plain_length: int = 128,
    pooling: str | None = None,
    prompt: str | None = None,
    is_padded: bool = False,
) -> TextEncoder:
    """Whatever is None is the model's own. One that names no length gets `plain_length`.

    With `config_name` the weights are random, and `name` gives only the tokenizer.
    """
    if Path(name).is_file():
        raise UserError(
            f"{flag}: {name} is a file. Name the model's folder. To train from random weights, "
            "give a config.json to --config_name."
        )
    model = None if config_name else _pretrained(name, flag, mlm_head)
    source = tokenizer_name or name
    tokenizer = load_tokenizer(source, "--tokenizer_name" if tokenizer_name else flag)
    if (mlm_head or config_name) and None in (tokenizer.mask_token_id, tokenizer.pad_token_id):
        raise UserError(
            f"{flag}: {source} has no mask and padding tokens, so it is no masked LM. Choose an "
            "encoder such as roberta-base."
        )
    if model is None:
        model = _with_random_weights(str(config_name), tokenizer)
    freeze_unused(model.base_model, lambda: model.base_model(torch.full((1, 2), 5))[0])
    with loading(name, flag):
        own = None if config_name else SentenceModules.load(name)
        modules = own or SentenceModules(max_seq_length=plain_length)
        modules.max_seq_length = modules.length_for(model, tokenizer)
        modules.use_prompt(modules.prompt if prompt is None else prompt)
        length = max_seq_length or modules.max_seq_length
        used = replace(
            modules, max_seq_length=length, modes=_POOLINGS.get(pooling or "", modules.modes)
        )
        loaded = TextEncoder(model, tokenizer, used, is_padded=is_padded)
        if own and used != own:
            loaded.untouched = TextEncoder(model, tokenizer, own)
    loaded.embeds_sentences = own is not None and not loaded.has_mlm_head
    return loaded


def load_for_embedding(
    name: str, device: torch.device, prompt: str | None = None, flag: str = "--model"
) -> TextEncoder:
    length = read_manifest(Path(name)).get("max_seq_length", 512)
    loaded = load_encoder(name, flag, mlm_head=False, plain_length=length, prompt=prompt)
    loaded.model.eval()
    return loaded.to(device)


def _pretrained(name: str, flag: str, mlm_head: bool | None) -> Any:
    """Only the weights tell of a head: some sentence encoders have a masked LM's config."""
    with loading(name, flag):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if mlm_head is None and type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        model, missing = load_with_report(AutoModelForMaskedLM, name, flag)
        if not missing:
            return model
        # Load it again, so that the warning is about the weights that will be used.
        mlm_head = all(key.startswith(f"{model.base_model_prefix}.") for key in missing)
    return load_weights(AutoModelForMaskedLM if mlm_head else AutoModel, name, flag)


def _with_random_weights(config_name: str, tokenizer: Any) -> Any:
    with loading(config_name, "--config_name"):
        config = AutoConfig.from_pretrained(config_name, trust_remote_code=False)
        config.vocab_size, config.pad_token_id = len(tokenizer), tokenizer.pad_token_id
        return AutoModelForMaskedLM.from_config(config, trust_remote_code=False).float()
