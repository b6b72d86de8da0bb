"""What sentence-transformers keeps beside an encoder: pooling, later modules, length, prompts."""

import copy
import inspect
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, normalizers
from torch import Tensor, nn
from torch.nn import functional

from byolkit.encoders.packed import PackedTexts, pool
from byolkit.encoders.pretrained import max_positions, quietly
from byolkit.hub.files import model_file, model_json, sentence_config, sentence_modules

_MODES = {  # in the order in which the older configs join them
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_POOLED = "sentence_embedding"


class _Dense(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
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
    """For a plain encoder: mean pooling, and nothing more."""

    modes: tuple[str, ...] = ("mean",)
    include_prompt: bool = True
    layers: list[nn.Module] = field(default_factory=list)
    max_seq_length: int | None = None
    lower_case: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # the prompts, above all
    side_lengths: dict[str, int] = field(default_factory=dict)  # query_length, document_length

    @property
    def prompt(self) -> str:
        prompts = self.settings.get("prompts") or {}
        return prompts.get(self.settings.get("default_prompt_name"), "")

    @property
    def layer_kinds(self) -> list[str]:
        return [type(layer).__name__.lstrip("_") for layer in self.layers]

    def length_for(self, model: Any, tokenizer: Any) -> int:
        own = self.max_seq_length or tokenizer.model_max_length
        return min(own, max_positions(model.base_model))

    def use_prompt(self, prompt: str) -> None:
        """Make it the default, under the name that the model has for it, or a new one."""
        if prompt == self.prompt:
            return
        prompts = dict(self.settings.get("prompts") or {})
        name = next((name for name in prompts if prompts[name] == prompt), "byolkit")
        # encode_query and encode_document never fall back on the default. A model's own stay.
        for side in ("query", "document"):
            if prompts.get(side) in (None, "", prompts.get("byolkit")):
                prompts[side] = (side == "document" and prompts.get("passage")) or prompt
        self.settings |= {"prompts": prompts | {name: prompt}, "default_prompt_name": name}

    @classmethod
    def load(cls, name: str) -> "SentenceModules | None":
        """None if the model has none. A ValueError names what we could not keep."""
        listed = sentence_modules(name)
        if not listed:
            return None
        config = sentence_config(name)
        calls = config.get("processing_kwargs") or {}
        call = calls.get("text", {}) | calls.get("common", {})
        changes = call.keys() - {"max_length", "padding", "truncation", "return_tensors"}
        changes |= set(filter(config.get, ("config_args", "config_kwargs", "query_expansion")))
        changes |= config.get("modality_config", {}).keys() & {"message"}  # a chat template
        if changes:
            raise ValueError(f"its sentence_bert_config.json sets {min(changes)}")
        length = call.get("max_length") or config["tokenizer_args"].get("model_max_length")
        sides = () if "max_length" in call else ("query_length", "document_length")  # it overrules
        found = cls(
            max_seq_length=length or config.get("max_seq_length"),
            side_lengths={side: config[side] for side in sides if config.get(side)},
            lower_case=config.get("do_lower_case", False),
            settings=model_json(name, "config_sentence_transformers.json"),
        )
        for module in listed[1:]:
            found._add(name, module["type"], module["path"])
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
            modes = config.get("pooling_mode") or [m for m in _MODES if config.get(_MODES[m])]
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

    def save_with(self, folder: Path, model: Any, tokenizer: Any) -> None:
        """A whole sentence encoder. Its tokenizer cuts where ours does."""
        with quietly():
            model.save_pretrained(folder)
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.model_max_length, tokenizer.truncation_side = self.max_seq_length, "right"
        tokenizer.init_kwargs.pop("max_length", None)
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.enable_truncation(self.max_seq_length)
        tokenizer.save_pretrained(folder)
        encoder, arguments = model.base_model, {}
        can_pool = "add_pooling_layer" in inspect.signature(type(encoder)).parameters
        if can_pool and getattr(encoder, "pooler", None) is None:  # or it is reported as missing
            arguments = {"model_args": {"add_pooling_layer": False}}
        self._save(folder, model.config.hidden_size, arguments)

    def plain_tokenizer(self, tokenizer: Any) -> Tokenizer:
        """For use without transformers. It lower-cases by itself, and neither cuts nor pads."""
        plain = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        plain.no_padding()
        plain.no_truncation()
        if self.lower_case:
            later = [] if plain.normalizer is None else [plain.normalizer]
            plain.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])
        return plain

    def _save(self, folder: Path, hidden_size: int, arguments: dict[str, Any]) -> None:
        """In the older layout, which every version of sentence-transformers reads."""
        pooling: dict[str, Any] = {"word_embedding_dimension": hidden_size}
        if self.modes == tuple(mode for mode in _MODES if mode in self.modes):
            pooling |= {_MODES[mode]: mode in self.modes for mode in ("cls", "mean", *self.modes)}
        else:
            pooling["pooling_mode"] = self.modes
        if not self.include_prompt:
            pooling["include_prompt"] = False
        kinds = ["Transformer", "Pooling", *self.layer_kinds]
        paths = [f"{index}_{kind}" * (index > 0) for index, kind in enumerate(kinds)]
        types = enumerate(f"sentence_transformers.models.{kind}" for kind in kinds)
        listed = [{"idx": i, "name": str(i), "path": paths[i], "type": t} for i, t in types]
        length = {"max_seq_length": self.max_seq_length, "do_lower_case": self.lower_case}
        length |= self.side_lengths
        files = {"modules.json": listed, "sentence_bert_config.json": length | arguments}
        files["1_Pooling/config.json"] = pooling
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


class Pooler(nn.Module):
    """From token states to one embedding for each text. Its layers are frozen.

    A last Normalize is left to `finished`, since cosines do not see it.
    """

    def __init__(self, modules: SentenceModules, hidden_size: int, prompt_tokens: int) -> None:
        super().__init__()
        self._modes, self._skipped = modules.modes, 0 if modules.include_prompt else prompt_tokens
        self._normalizes = bool(modules.layers) and isinstance(modules.layers[-1], _Normalize)
        self._kept = modules.settings.get("truncate_dim")
        self.layers = nn.Sequential(*modules.layers[: len(modules.layers) - self._normalizes])
        self.size = hidden_size * len(modules.modes)
        for layer in self.layers:
            if isinstance(layer, _Dense):
                if layer.linear.in_features != self.size:
                    raise ValueError("its Dense module does not fit this pooling")
                self.size = layer.linear.out_features
        self.requires_grad_(False)

    def forward(self, states: Tensor, texts: PackedTexts) -> Tensor:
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
        embeddings = functional.normalize(embeddings) if self._normalizes else embeddings
        return embeddings[:, : self._kept]


def _pooled(tokens: Tensor, lengths: Tensor, mode: str, skipped: int) -> Tensor:
    offsets, last = torch.arange(tokens.shape[1], device=tokens.device), lengths[:, None] - 1
    counted = ((offsets >= skipped) & (offsets <= last))[..., None]
    if mode in ("cls", "lasttoken"):
        counted = (offsets == (last.clamp(max=skipped) if mode == "cls" else last))[..., None]
    if mode == "max":
        return tokens.masked_fill(~counted, -torch.inf).amax(1)
    weights = counted * (offsets[:, None] + 1.0 if mode == "weightedmean" else 1.0)
    total = weights.sum(1)
    return (tokens * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
