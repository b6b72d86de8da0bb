"""A text encoder with all that turns texts into its vectors: loaded, and ready to train or use."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModel, AutoModelForMaskedLM

from byolkit.core.data.cache import digest
from byolkit.core.errors import UserError
from byolkit.encoders.inference import Sequences, embed_on_all_processes, embed_sequences
from byolkit.encoders.packed import PackedTexts, Packer, encode
from byolkit.encoders.pretrained import (
    load_tokenizer,
    load_weights,
    load_with_report,
    loading,
    text_tokenizer,
    weights_digest,
)
from byolkit.encoders.prompts import default_prompts
from byolkit.encoders.sentence_modules import Pooler, SentenceModules
from byolkit.formats.manifests import read_manifest
from byolkit.formats.trained_rows import read_trained_rows
from byolkit.text.masking import Masker
from byolkit.text.views import Corruption, TokenDeleter

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast

_POOLINGS = {"mean": ("mean",), "first": ("cls",)}  # --pooling, in sentence-transformers' words
# A fingerprint holds this text's tokens, which show the prompt, lower-casing and so on.
_PROBE = "Où est ma CARTE, Zoë? 東京 3.5%"
# Settings that change the forward, and leave no trace in the weights.
_FORWARD_SETTINGS = ("hidden_act", "activation", "num_attention_heads", "n_heads", "layer_norm_eps")


@dataclass(frozen=True)
class Origin:
    """Where an encoder came from."""

    name: str  # as the user gave it, which summaries and cards show
    is_random: bool = False  # built from a config, without pretrained weights
    is_sentence_encoder: bool = False  # it came with a pooling, and without a masked-LM head
    trained_folder: Path | None = None  # its folder, if a byolkit run has trained it
    trained_rows: frozenset[str] = frozenset()  # hashes of the texts whose labels it has seen


class TextEncoder:
    """A Hugging Face encoder with its tokenizer and pooling.

    - `model` is what gets exported: a masked LM, or `encoder` itself if there is no such head.
    - `tokenize` gives texts' token ids, and `packer` lays those out in a batch.
    - `pooler` turns the encoder's token states into one embedding for each text.
    - `baseline` has the same weights, with the length and pooling that the model came with.
    """

    def __init__(
        self,
        model: "PreTrainedModel",
        tokenizer: "PreTrainedTokenizerFast",
        modules: SentenceModules,
        origin: Origin,
        *,
        is_padded: bool = False,
        baseline: "TextEncoder | None" = None,
    ) -> None:
        assert modules.max_seq_length is not None
        if tokenizer.pad_token_id is None:
            raise ValueError("its tokenizer has no padding token, so it is no encoder")
        self.model = model
        self.encoder = cast("PreTrainedModel", model.base_model)
        self.has_mlm_head = model is not model.base_model
        self.tokenizer = tokenizer
        self.modules = modules
        self.origin = origin
        self.name = origin.name
        self.baseline = baseline or self
        self.trained_rows = origin.trained_rows

        self.tokenize = text_tokenizer(tokenizer, self.encoder, modules.max_seq_length)
        self.tokenize.prepare_texts(modules.prompt, lower_case=modules.lower_case)
        self.fixed_length = modules.max_seq_length if is_padded else None
        self.packer = Packer.for_encoder(
            self.encoder, tokenizer.pad_token_id, fixed_width=self.fixed_length
        )
        prompt_tokens = len(self.tokenize.prefix) if modules.prompt else 0
        self.pooler = Pooler(modules, model.config.hidden_size, prompt_tokens)

    @property
    def pooling(self) -> str | None:
        """As `--pooling` names it; None for a pooling that the flag lacks."""
        return next((name for name in _POOLINGS if _POOLINGS[name] == self.modules.modes), None)

    @property
    def settings(self) -> dict[str, object]:
        """The values that the model gives to options that the user left open."""
        return {
            "model_name_or_path": self.name,
            "max_seq_length": self.modules.max_seq_length,
            "pooling": self.pooling,
            "prompt": self.modules.prompt,
        }

    def add_trained_rows(self, hashes: Iterable[str]) -> None:
        """Note that it learns the labels of these texts. Its exports record that."""
        self.trained_rows |= frozenset(hashes)

    def corruption(self, probability: float, *, masks: bool) -> Corruption:
        """What corrupts a view: BERT's masking, or else the deletion of tokens."""
        if masks:
            return Masker(self.tokenizer, probability, self.fixed_length, len(self.tokenize.prefix))
        return TokenDeleter(self.tokenize, probability)

    def to(self, device: torch.device) -> "TextEncoder":
        self.model.to(device)
        self.pooler.to(device)
        return self

    def embed(self, texts: Sequence[str]) -> Tensor:
        """(texts, size) on the CPU, as sentence-transformers gives it. A long text is cut."""
        return self.embed_ids(self.tokenize(texts))

    def embed_ids(self, sequences: Sequences, batch_size: int | None = None) -> Tensor:
        """As `embed`, for any number of texts' token ids. `batch_size` None suits the device."""
        return embed_sequences(
            sequences, self.vectors, network=self.encoder, packer=self.packer, max_rows=batch_size
        )

    def embed_on_all_processes(
        self, sequences: Sequences, accelerator: Accelerator, batch_size: int
    ) -> Tensor:
        """During a run: each process embeds a part, and all get all vectors, on the CPU."""
        embed = partial(self.embed_ids, batch_size=batch_size)
        return embed_on_all_processes(embed, sequences, accelerator)

    def vectors(self, texts: PackedTexts) -> Tensor:
        return self.pooler.finished(self.pooler(encode(self.encoder, texts), texts))

    @cached_property
    def weights_fingerprint(self) -> str:
        """Of an encoder that is no longer trained. A classifier of format 1 holds just this."""
        weights = nn.ParameterList(
            weight for name, weight in self.encoder.named_parameters() if "pooler" not in name
        )
        return digest(weights_digest(weights), self.modules.modes, self.modules.prompt)

    def fingerprint(self) -> str:
        """Equal for two encoders that give the same vectors."""
        modules = self.modules
        config = self.encoder.config.to_dict()
        size = self.embed(["a"]).shape[1]
        layer_types = [type(layer).__name__ for layer in self.pooler.layers.modules()]
        return digest(
            [self.weights_fingerprint, *map(config.get, _FORWARD_SETTINGS)],
            [self.tokenizer.get_vocab(), self.tokenize.words([_PROBE]), modules.max_seq_length],
            [modules.lower_case, modules.include_prompt, modules.layer_kinds, size],
            [weights_digest(self.pooler), layer_types],
        )

    def describe(self) -> str:
        """One line for a run's summary."""
        modules = self.modules
        facts = [
            self.model.config.model_type,
            f"{self.model.num_parameters() / 1e6:.1f}M weights",
            f"{' + '.join(modules.modes)} pooling",
            *modules.layer_kinds,
            f"{modules.max_seq_length} tokens",
        ]
        if modules.prompt:
            facts.append(f"prompt {modules.prompt!r}")
        name = "random weights" if self.origin.is_random else self.name
        return f"{name} ({', '.join(facts)})"


def load_encoder(
    name: str,
    flag: str = "--model_name_or_path",
    *,
    origin: Origin | None = None,
    mlm_head: bool | None = None,
    config_name: str | None = None,
    tokenizer_name: str | None = None,
    max_seq_length: int | None = None,
    plain_length: int = 128,
    pooling: str | None = None,
    prompt: str | None = None,
    is_padded: bool = False,
) -> TextEncoder:
    """Load an encoder from a folder or the Hub. Whatever is None is the model's own.

    - `flag` is the option that errors name.
    - `mlm_head`: True loads a masked LM, False only its encoder, and None whatever the files have.
    - `config_name` gives random weights of that shape, and `name` then gives only the tokenizer.
    - `plain_length` is the length for a model that is no sentence encoder, and so names none.
    - `is_padded` gives every text a row of the full length.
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

    with loading(name, flag):
        stored = None if config_name else SentenceModules.load(name)
        modules = stored or SentenceModules(max_seq_length=plain_length)
        modules.max_seq_length = modules.length_for(model, tokenizer)
        if prompt is None:
            prompt = "" if config_name else default_prompts(name).text
        modules.use_prompt(prompt)
        requested = replace(
            modules,
            max_seq_length=max_seq_length or modules.max_seq_length,
            modes=_POOLINGS.get(pooling or "", modules.modes),
        )
        is_sentence_encoder = stored is not None and model is model.base_model
        origin = replace(
            origin or Origin(name),
            is_sentence_encoder=is_sentence_encoder,
            trained_rows=read_trained_rows(name),
        )
        baseline = None
        if stored and requested != stored:
            baseline = TextEncoder(model, tokenizer, stored, origin)
        return TextEncoder(
            model, tokenizer, requested, origin, is_padded=is_padded, baseline=baseline
        )


def load_for_embedding(
    name: str, device: torch.device, prompt: str | None = None, flag: str = "--model"
) -> TextEncoder:
    """A frozen encoder on the device. A plain one reads as many tokens as it has positions."""
    length = read_manifest(Path(name)).get("max_seq_length", 512)
    loaded = load_encoder(name, flag, mlm_head=False, plain_length=length, prompt=prompt)
    loaded.model.eval()
    return loaded.to(device)


def _pretrained(name: str, flag: str, mlm_head: bool | None) -> "PreTrainedModel":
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


def _with_random_weights(
    config_name: str, tokenizer: "PreTrainedTokenizerFast"
) -> "PreTrainedModel":
    with loading(config_name, "--config_name"):
        config = AutoConfig.from_pretrained(config_name, trust_remote_code=False)
        config.vocab_size = len(tokenizer)
        config.pad_token_id = tokenizer.pad_token_id
        return AutoModelForMaskedLM.from_config(config, trust_remote_code=False).float()
