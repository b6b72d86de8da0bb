"""A transformers model's files, read without transformers."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from byolkit.core.errors import refusing
from byolkit.formats.manifests import read_manifest
from byolkit.hub.files import model_file
from byolkit.readers.json_values import Json

Config = Mapping[str, Json]  # a config.json


class Family(NamedTuple):
    weight_prefix: str
    class_prefix: str  # in transformers


FAMILIES = {
    "bert": Family("bert", "Bert"),
    "roberta": Family("roberta", "Roberta"),
    "xlm-roberta": Family("roberta", "XLMRoberta"),
    "distilbert": Family("distilbert", "DistilBert"),
}
HEAD_CLASSES = {
    "text-classification": "SequenceClassification",
    "token-classification": "TokenClassification",
    "question-answering": "QuestionAnswering",
}
_NEEDED = ("config.json", "tokenizer.json", "model.safetensors")
_CURE = f"Give a {', '.join(FAMILIES)} model, on the Hub or in a folder, with {', '.join(_NEEDED)}."
_TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json")


class Pretrained:
    """The config, tokenizer and weights of a folder or a Hub name.

    `is_default` says that we chose it, and may choose another that suits the texts better.
    """

    def __init__(self, name: str | Path, *, is_default: bool = False) -> None:
        self.name = str(name)
        self.is_default = is_default
        read_manifest(Path(name))  # refuses a newer format
        with refusing(f"--model_name_or_path: cannot load {name}", _CURE):
            self.config = _settings(self._fetch("config.json"))
            if self.config.get("model_type") not in FAMILIES:
                raise ValueError(f"it is a {self.config.get('model_type')}")
            # In memory, because rotation may remove the checkpoint that they came from.
            self.tokenizer_files = {"tokenizer.json": self._fetch("tokenizer.json").read_bytes()}
            for file in _TOKENIZER_EXTRAS:
                if path := model_file(name, file):
                    self.tokenizer_files[file] = json.dumps(_settings(Path(path))).encode()
            self.tokenizer = Tokenizer.from_buffer(self.tokenizer_files["tokenizer.json"])
            self._weights = load_file(self._fetch("model.safetensors"))
        self.tokenizer.no_padding()  # some tokenizer.json files have both built in
        self.tokenizer.no_truncation()
        self.pad_id: int = self.config.get("pad_token_id") or 0
        # RoBERTa counts positions from just after the padding id.
        self.first_position = self.pad_id + 1 if "roberta" in self.config["model_type"] else 0
        self.max_length: int = self.config["max_position_embeddings"] - self.first_position
        names = self.config.get("id2label", {})  # of a model that is already fine-tuned
        self.labels: list[str] = [names[number] for number in sorted(names, key=int)]

    def is_tuned_for(self, task: str) -> bool:
        classes = self.config.get("architectures") or ()
        return any(name.endswith(HEAD_CLASSES[task]) for name in classes)

    def has_head(self, task: str, labels: Sequence[str]) -> bool:
        """Whether its output layer was trained for this task with these labels."""
        has_labels = task == "question-answering" or self.labels == list(labels)
        return self.is_tuned_for(task) and has_labels

    def weights(self) -> dict[str, NDArray[np.float32]]:
        """In fp32, without the family's prefix, and with old models' gamma and beta renamed."""
        prefix = FAMILIES[self.config["model_type"]].weight_prefix + "."
        renamed = {}
        for name, value in self._weights.items():
            name = name.removeprefix(prefix).replace("LayerNorm.gamma", "LayerNorm.weight")
            name = name.replace("LayerNorm.beta", "LayerNorm.bias")
            renamed[name] = value.astype(np.float32, copy=False)
        return renamed

    def _fetch(self, file: str) -> Path:
        if not (path := model_file(self.name, file)):
            raise FileNotFoundError(f"it has no {file}")
        return Path(path)


def _settings(path: Path) -> Config:
    """A JSON file, without the local paths in it, which an export must not pass on."""
    stored = json.loads(path.read_bytes())
    return {key: value for key, value in stored.items() if not key.endswith(("_path", "_file"))}
