"""What sentence-transformers keeps beside an encoder: pooling, later modules, length, prompts."""

import copy
import inspect
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, normalizers
from torch import Tensor, nn
from torch.nn import functional

from byolkit.core.manifests import MANIFEST
from byolkit.encoders.packed import PackedTexts, pool
from byolkit.encoders.pretrained import max_positions, quietly
from byolkit.hub.files import (
    Json,
    model_file,
    model_json,
    module_kinds,
    sentence_config,
    sentence_modules,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast

_MODES = {  # in the order in which the older configs join them
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_PACKAGE = "sentence_transformers.models"
_POOLED = "sentence_embedding"  # the feature that modules after the pooling read and write
_OUR_PROMPT = "byolkit"  # the name of a prompt that the model had no name for
_HARMLESS_TOKENIZER_CALLS = {"max_length", "padding", "truncation", "return_tensors"}


class _Dense(nn.Module):
    def __init__(self, config: Json) -> None:
        super().__init__()
        self.config = config
        sizes = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
        activation = config.get("activation_function", "torch.nn.Tanh")
        if not activation.startswith("torch.nn."):
            raise ValueError(f"its Dense module would run {activation}")
        self.activation = getattr(nn, activation.rpartition(".")[2])()
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        output = self.activation(self.linear(vectors))
        return output + self.residual(vectors) if self.config.get("use_residual") else output


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors)


@dataclass
class SentenceModules:
    """The defaults are those of a plain encoder: mean pooling, and nothing more."""

    modes: tuple[str, ...] = ("mean",)  # of pooling; their results are concatenated
    include_prompt: bool = True  # whether the prompt's tokens are pooled
    layers: list[nn.Module] = field(default_factory=list)  # Dense and Normalize, after the pooling
    max_seq_length: int | None = None
    lower_case: bool = False
    settings: Json = field(default_factory=dict)  # config_sentence_transformers.json: the prompts
    side_lengths: dict[str, int] = field(default_factory=dict)  # query_length, document_length

    @property
    def prompt(self) -> str:
        """What stands before each text by default."""
        prompts = self.settings.get("prompts") or {}
        return prompts.get(self.settings.get("default_prompt_name"), "")

    @property
    def layer_kinds(self) -> list[str]:
        return [type(layer).__name__.lstrip("_") for layer in self.layers]

    def length_for(self, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerFast") -> int:
        """The number of tokens at which sentence-transformers cuts a text."""
        length = self.max_seq_length or tokenizer.model_max_length
        return min(length, max_positions(model.base_model))

    def use_prompt(self, prompt: str) -> None:
        """Make it the default, under the name that the model has for it, or a new one."""
        if prompt == self.prompt:
            return
        prompts = dict(self.settings.get("prompts") or {})
        name = next((name for name in prompts if prompts[name] == prompt), _OUR_PROMPT)
        # encode_query and encode_document never fall back on the default, so they need it too,
        # unless the model came with prompts for them.
        replaceable = (None, "", prompts.get(_OUR_PROMPT))
        if prompts.get("query") in replaceable:
            prompts["query"] = prompt
        if prompts.get("document") in replaceable:
            prompts["document"] = prompts.get("passage") or prompt
        self.settings |= {"prompts": prompts | {name: prompt}, "default_prompt_name": name}

    @classmethod
    def load(cls, name: str) -> Self | None:
        """None for a plain encoder. A ValueError names a setting that we could not follow."""
        if _is_cross_encoder(name):
            raise ValueError("it is a CrossEncoder, which scores pairs of texts and has no vectors")
        listed = sentence_modules(name)
        if not listed:
            return None
        config = sentence_config(name)
        calls = config.get("processing_kwargs") or {}
        call = calls.get("text", {}) | calls.get("common", {})
        changes = call.keys() - _HARMLESS_TOKENIZER_CALLS
        changes |= set(filter(config.get, ("config_args", "config_kwargs", "query_expansion")))
        changes |= config.get("modality_config", {}).keys() & {"message"}  # a chat template
        if changes:
            raise ValueError(f"its sentence_bert_config.json sets {min(changes)}")
        length = call.get("max_length") or config["tokenizer_args"].get("model_max_length")
        # A length in the tokenizer's call overrules those for queries and documents.
        sides = () if "max_length" in call else ("query_length", "document_length")
        found = cls(
            max_seq_length=length or config.get("max_seq_length"),
            side_lengths={side: config[side] for side in sides if config.get(side)},
            lower_case=config.get("do_lower_case", False),
            settings=model_json(name, "config_sentence_transformers.json"),
        )
        for module in listed[1:]:
            found._add(name, module["type"], module["path"])
        if module_kinds(name)[1:2] != ["Pooling"]:
            raise ValueError("its modules.json has no Pooling module after the transformer")
        return found

    def _add(self, name: str, kind: str, path: str) -> None:
        kind = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
        config = model_json(name, f"{path}/config.json")
        ends = {config.get(f"module_{end}_name") or _POOLED for end in ("input", "output")}
        if kind not in ("Pooling", "Dense", "Normalize") or ends != {_POOLED}:
            raise ValueError(
                f"it has a {kind} module, and only Pooling, then Dense and Normalize can be kept"
            )
        if kind == "Normalize":
            self.layers.append(_Normalize())
        elif not config:
            raise ValueError(f"{path}/config.json is missing")
        elif kind == "Pooling":
            older_modes = [mode for mode, key in _MODES.items() if config.get(key)]
            modes = config.get("pooling_mode") or older_modes
            self.modes = (modes,) if isinstance(modes, str) else tuple(modes) or ("mean",)
            self.include_prompt = config.get("include_prompt", True)
        else:
            self.layers.append(_Dense(config))
            if file := model_file(name, f"{path}/model.safetensors"):
                self.layers[-1].load_state_dict(load_file(file))
            elif file := model_file(name, f"{path}/pytorch_model.bin"):
                self.layers[-1].load_state_dict(torch.load(file, "cpu", weights_only=True))
            else:
                raise ValueError(f"the weights of {path} are missing")

    def save_with(
        self, folder: Path, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerFast"
    ) -> None:
        """Save a whole sentence encoder. Its tokenizer cuts where ours does."""
        assert self.max_seq_length is not None
        with quietly():
            model.save_pretrained(folder)
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.model_max_length = self.max_seq_length
        tokenizer.truncation_side = "right"
        tokenizer.init_kwargs.pop("max_length", None)
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.enable_truncation(self.max_seq_length)
        tokenizer.save_pretrained(folder)
        encoder = model.base_model
        arguments: Json = {}
        can_pool = "add_pooling_layer" in inspect.signature(type(encoder)).parameters
        if can_pool and getattr(encoder, "pooler", None) is None:  # or it is reported as missing
            arguments = {"model_args": {"add_pooling_layer": False}}
        self._save(folder, model.config.hidden_size, arguments)

    def plain_tokenizer(self, tokenizer: "PreTrainedTokenizerFast") -> Tokenizer:
        """For use without transformers. It lower-cases by itself, and neither cuts nor pads."""
        plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        plain.no_padding()
        plain.no_truncation()
        if self.lower_case:
            later = [] if plain.normalizer is None else [plain.normalizer]
            plain.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])
        return plain

    def _save(self, folder: Path, hidden_size: int, transformer_arguments: Json) -> None:
        """In the older layout, which every version of sentence-transformers reads."""
        kinds = ["Transformer", "Pooling", *self.layer_kinds]
        paths = [f"{index}_{kind}" if index else "" for index, kind in enumerate(kinds)]
        listed = [
            {"idx": index, "name": str(index), "path": paths[index], "type": f"{_PACKAGE}.{kind}"}
            for index, kind in enumerate(kinds)
        ]
        files: dict[str, object] = {
            "modules.json": listed,
            "sentence_bert_config.json": {
                "max_seq_length": self.max_seq_length,
                "do_lower_case": self.lower_case,
                **self.side_lengths,
                **transformer_arguments,
            },
            "1_Pooling/config.json": self._pooling_config(hidden_size),
        }
        if self.settings:
            files["config_sentence_transformers.json"] = self.settings
        for path in paths:
            (folder / path).mkdir(exist_ok=True)
        for path, layer in zip(paths[2:], self.layers, strict=True):
            if isinstance(layer, _Dense):
                files[f"{path}/config.json"] = layer.config
                save_file(layer.state_dict(), folder / path / "model.safetensors")
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content, indent=2) + "\n")

    def _pooling_config(self, hidden_size: int) -> Json:
        config: Json = {"word_embedding_dimension": hidden_size}
        has_older_order = self.modes == tuple(mode for mode in _MODES if mode in self.modes)
        if has_older_order:
            config |= {_MODES[mode]: mode in self.modes for mode in ("cls", "mean", *self.modes)}
        else:
            config["pooling_mode"] = self.modes
        if not self.include_prompt:
            config["include_prompt"] = False
        return config


def _is_cross_encoder(name: str) -> bool:
    """Older ones say so only by their head, which gives one score. train_tf.py's may too."""
    if model_json(name, "config_sentence_transformers.json").get("model_type") == "CrossEncoder":
        return True
    if sentence_modules(name) or Path(name, MANIFEST).exists():
        return False
    config = model_json(name, "config.json")
    architectures = config.get("architectures") or []
    has_head = any(kind.endswith("ForSequenceClassification") for kind in architectures)
    is_marked = (
        "sentence_transformers" in config or "sbert_ce_default_activation_function" in config
    )
    return has_head and (is_marked or len(config.get("id2label", ())) == 1)


class Pooler(nn.Module):
    """From token states to one embedding for each text. Its layers are frozen.

    A last Normalize is left to `finished`, since cosines do not see it.
    """

    def __init__(self, modules: SentenceModules, hidden_size: int, prompt_tokens: int) -> None:
        super().__init__()
        self._modes = modules.modes
        self._skipped = 0 if modules.include_prompt else prompt_tokens
        self._truncated_size = modules.settings.get("truncate_dim")
        self._normalizes = modules.layer_kinds[-1:] == ["Normalize"]
        self.layers = nn.Sequential(*(modules.layers[:-1] if self._normalizes else modules.layers))
        self.size = hidden_size * len(modules.modes)
        for layer in self.layers:
            if isinstance(layer, _Dense):
                if layer.linear.in_features != self.size:
                    raise ValueError("its Dense module does not fit this pooling")
                self.size = layer.linear.out_features
        self.requires_grad_(False)

    def forward(self, states: Tensor, texts: PackedTexts) -> Tensor:
        """From packed states (rows * width, hidden) to embeddings (texts, size)."""
        if self._modes in (("mean",), ("cls",)) and not self._skipped:  # these need no padding
            pooling = "mean" if self._modes == ("mean",) else "first"
            return self.layers(pool(states, texts, pooling)).float()
        offsets = torch.arange(texts.input_ids.shape[1], device=states.device)
        tokens = states[(texts.starts[:, None] + offsets).clamp(max=len(states) - 1)]
        return self.padded(tokens.float(), texts.lengths).float()

    def padded(self, states: Tensor, lengths: Tensor) -> Tensor:
        """The same for states of shape (texts, width, hidden), padded on the right."""
        pooled = [_pooled(states, lengths, mode, self._skipped) for mode in self._modes]
        return self.layers(torch.cat(pooled, 1))

    def finished(self, embeddings: Tensor) -> Tensor:
        """The vectors as sentence-transformers gives them: normalised and cut, if it does that."""
        embeddings = functional.normalize(embeddings) if self._normalizes else embeddings
        return embeddings[:, : self._truncated_size]


def _pooled(states: Tensor, lengths: Tensor, mode: str, skipped: int) -> Tensor:
    """One pooling of `states` (texts, width, hidden), without the first `skipped` tokens."""
    offsets = torch.arange(states.shape[1], device=states.device)
    last = lengths[:, None] - 1
    if mode == "cls":
        counted = offsets == last.clamp(max=skipped)
    elif mode == "lasttoken":
        counted = offsets == last
    else:
        counted = (offsets >= skipped) & (offsets <= last)
    counted = counted[..., None]
    if mode == "max":
        return states.masked_fill(~counted, -torch.inf).amax(1)
    weights = counted * (offsets[:, None] + 1.0 if mode == "weightedmean" else 1.0)
    total = weights.sum(1)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
