"""A text encoder with all that turns texts into its vectors: loaded, and ready to train or use."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModel, AutoModelForMaskedLM

from byolkit.base.errors import UserError
from byolkit.encoders.packed import Packer, encode
from byolkit.encoders.pretrained import (
    load_tokenizer,
    load_weights,
    load_with_report,
    loading,
    text_tokenizer,
)
from byolkit.encoders.sentence_modules import Pooler, SentenceModules
from byolkit.formats.stamps import read_stamp
from byolkit.pt.optimizers import freeze_unused
from byolkit.text.masked_lm import load_masked_lm
from byolkit.text.masking import Masker
from byolkit.text.views import TokenDeleter

_FLAG = "--model_name_or_path"
_POOLINGS = {"mean": ("mean",), "first": ("cls",)}


class MethodSettings(Protocol):
    """The text script's options for its model and its losses."""

    do_train: bool
    model_name_or_path: str
    config_name: str | None
    tokenizer_name: str | None
    max_seq_length: int
    pad_to_max_length: bool
    prompt: str
    learning_rate: float
    mlm_weight: float
    mlm_probability: float
    byol_weight: float
    num_neighbors: int
    contrastive_weight: float

    @property
    def pooling(self) -> str | None: ...

    @property
    def settled(self) -> frozenset[str]: ...

    def settle(self, **defaults: Any) -> None: ...


class TextEncoder:
    """`model` is what gets exported: a masked LM, or its `encoder` alone if it has no such head."""

    # For training, from `load_encoder`.
    embeds_sentences: bool  # it came as a sentence encoder, and not as a masked LM
    damage: Masker | TokenDeleter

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

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> Tensor:
        packed = send_to_device(self.packer(self.tokenize(texts)), self.encoder.device)
        return self.pooler.finished(self.pooler(encode(self.encoder, packed), packed))

    def summary(self, options: MethodSettings) -> dict[str, str]:
        modules = self.modules
        parts = [self.model.config.model_type, f"{self.model.num_parameters() / 1e6:.1f}M weights"]
        parts += [f"{' + '.join(modules.modes)} pooling", *modules.layer_kinds]
        parts.append(f"{modules.max_seq_length} tokens")
        if modules.prompt:
            parts.append(f"prompt {modules.prompt!r}")
        name = options.config_name or options.model_name_or_path
        lines = {"model": f"{name} ({', '.join(parts)})"}
        method = f"{describe_losses(options)}, at rate {options.learning_rate:g}"
        return lines | ({"method": method} if options.do_train else {})


def load_encoder(options: MethodSettings, checkpoint: Path | None) -> TextEncoder:
    """The checkpoint's or the starting model. It fills in the options that default to its own."""
    name = str(checkpoint or options.model_name_or_path)
    config_name = None if checkpoint else options.config_name
    tokenizer_name = None if checkpoint else options.tokenizer_name
    has_other_loss = options.byol_weight > 0 or options.contrastive_weight > 0
    needs_head = "mlm_weight" in options.settled or (options.do_train and not has_other_loss)
    if config_name or (needs_head and options.mlm_weight > 0):
        model, tokenizer = load_masked_lm(
            name, config_name=config_name, tokenizer_name=tokenizer_name, quick_dropout=False
        )
    else:
        model = _with_its_own_head(name)
        flag = "--tokenizer_name" if tokenizer_name else _FLAG
        tokenizer = load_tokenizer(tokenizer_name or name, flag)
        freeze_unused(model.base_model, lambda: model.base_model(torch.full((1, 2), 5))[0])
    has_head = model is not model.base_model

    with loading(name, _FLAG):
        own = None if config_name else SentenceModules.load(name)
        modules = own or SentenceModules(max_seq_length=options.max_seq_length)
        options.settle(
            mlm_weight=float(has_head),
            pooling=next((key for key in _POOLINGS if _POOLINGS[key] == modules.modes), None),
            max_seq_length=modules.length_for(model, tokenizer),
            prompt=modules.prompt,
        )
        modules.modes = _POOLINGS.get(options.pooling or "", modules.modes)
        modules.max_seq_length = options.max_seq_length
        modules.use_prompt(options.prompt)
        loaded = TextEncoder(model, tokenizer, modules, is_padded=options.pad_to_max_length)
    loaded.embeds_sentences = own is not None and not has_head
    loaded.damage = TokenDeleter(loaded.tokenize, options.mlm_probability)
    if options.mlm_weight:
        spared = len(loaded.tokenize.prefix)
        loaded.damage = Masker(tokenizer, options.mlm_probability, loaded.fixed_length, spared)
    return loaded


def load_text_embedder(
    name: str, device: torch.device, prompt: str | None = None
) -> Callable[[Sequence[str]], Tensor]:
    """A function from texts to their vectors: prompted, cut and pooled as the model asks."""
    return load_for_embedding(name, device, prompt).embed


def load_for_embedding(name: str, device: torch.device, prompt: str | None) -> TextEncoder:
    model = load_weights(AutoModel, name, "--model").eval()
    tokenizer = load_tokenizer(name, "--model")
    with loading(name, "--model"):
        plain = SentenceModules(max_seq_length=read_stamp(Path(name)).get("max_seq_length", 512))
        modules = SentenceModules.load(name) or plain
        modules.max_seq_length = modules.length_for(model, tokenizer)
        modules.use_prompt(modules.prompt if prompt is None else prompt)
        loaded = TextEncoder(model, tokenizer, modules)
    model.to(device)
    loaded.pooler.to(device)
    return loaded


def describe_losses(options: MethodSettings) -> str:
    neighbors = getattr(options, "num_neighbors", 0)
    towards = f" towards {neighbors} neighbour{'s' * (neighbors > 1)}" if neighbors else ""
    names = {
        "mlm_weight": "masked LM",
        "byol_weight": f"BYOL{towards}",
        "contrastive_weight": "in-batch contrast",
    }
    weights = {"mlm_weight": 1} | vars(options)
    return " + ".join(name for weight, name in names.items() if weights.get(weight))


def _with_its_own_head(name: str) -> Any:
    """Only the weights tell: some sentence encoders have a masked LM's config, and no head."""
    if Path(name).is_file():
        raise UserError(
            f"{_FLAG}: {name} is a file. Name the model's folder, or give a config.json to "
            "--config_name to start from random weights."
        )
    with loading(name, _FLAG):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        may_have_head = type(config) in MODEL_FOR_MASKED_LM_MAPPING
        if config.is_encoder_decoder and not may_have_head:
            raise ValueError(f"{config.model_type} has a decoder too")
    if not may_have_head:
        return load_weights(AutoModel, name, _FLAG)
    model, missing = load_with_report(AutoModelForMaskedLM, name, _FLAG)
    lacks_head = any(not key.startswith(f"{model.base_model_prefix}.") for key in missing)
    if missing:  # again, so that the warning is about the weights that will be used
        return load_weights(AutoModel if lacks_head else AutoModelForMaskedLM, name, _FLAG)
    return model
