"""A transformers model's files, read without transformers."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from byolkit.base.errors import UserError, first_line
from byolkit.formats.stamps import read_stamp

# Each model type's prefix in weight names, and in transformers' class names.
FAMILIES = {
    "bert": ("bert", "Bert"),
    "roberta": ("roberta", "Roberta"),
    "xlm-roberta": ("roberta", "XLMRoberta"),
    "distilbert": ("distilbert", "DistilBert"),
}
HEAD_CLASSES = {
    "text-classification": "SequenceClassification",
    "token-classification": "TokenClassification",
    "question-answering": "QuestionAnswering",
}
_NEEDED = ("config.json", "tokenizer.json", "model.safetensors")
_TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json")


class Pretrained:
    """The config, tokenizer and weights of a folder or a Hub name."""

    def __init__(self, name: str | Path) -> None:
        self.name = str(name)
        read_stamp(Path(name))  # refuses a newer format
        try:
            files = {file: self._fetch(file) for file in _NEEDED[:1]}
            self.config: dict[str, Any] = json.loads(
                files["config.json"].read_text(encoding="utf-8")
            )
            if self.config.get("model_type") not in FAMILIES:
                raise ValueError(f"it is a {self.config.get('model_type')}")
            files |= {file: self._fetch(file) for file in _NEEDED[1:]}
            self.tokenizer = Tokenizer.from_file(str(files["tokenizer.json"]))
            self._weights = load_file(files["model.safetensors"])
        except Exception as error:  # the Hub, tokenizers and safetensors share no class
            cause = first_line(error).partition(". ")[0]
            raise UserError(
                f"--model_name_or_path: cannot load {name} ({cause}). Give a {', '.join(FAMILIES)} "
                f"model, on the Hub or in a folder, with {', '.join(_NEEDED)}."
            ) from None
        # In memory, because rotation may remove the checkpoint that they came from.
        self.tokenizer_files = {"tokenizer.json": files["tokenizer.json"].read_bytes()}
        for file in _TOKENIZER_EXTRAS:
            with suppress(OSError, EntryNotFoundError):
                self.tokenizer_files[file] = self._fetch(file).read_bytes()
        self.tokenizer.no_padding()  # some tokenizer.json files have both built in
        self.tokenizer.no_truncation()

    @property
    def first_position(self) -> int:
        """RoBERTa counts positions from just after the padding id."""
        return self.pad_id + 1 if "roberta" in self.config["model_type"] else 0

    @property
    def max_length(self) -> int:
        return self.config["max_position_embeddings"] - self.first_position

    @property
    def pad_id(self) -> int:
        return self.config.get("pad_token_id") or 0

    @property
    def labels(self) -> list[str]:
        """The classes of a model that is already fine-tuned."""
        names = self.config.get("id2label", {})
        return [names[number] for number in sorted(names, key=int)]

    def is_tuned_for(self, task: str) -> bool:
        return any(
            name.endswith(HEAD_CLASSES[task]) for name in self.config.get("architectures") or ()
        )

    def weights(self) -> dict[str, NDArray[np.float32]]:
        """By today's names, without the family's prefix."""
        prefix = FAMILIES[self.config["model_type"]][0] + "."
        renamed = {}
        for name, value in self._weights.items():
            name = name.removeprefix(prefix).replace("LayerNorm.gamma", "LayerNorm.weight")
            renamed[name.replace("LayerNorm.beta", "LayerNorm.bias")] = value.astype(
                np.float32, copy=False
            )
        return renamed

    def _fetch(self, file: str) -> Path:
        folder = Path(self.name).expanduser()
        if not folder.is_dir():
            return Path(hf_hub_download(self.name, file))
        if not (folder / file).is_file():
            raise FileNotFoundError(f"it has no {file}")
        return folder / file
