"""Texts as the bank knows them, and the pass that fills it."""

import copy
import hashlib
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from byolkit.core.console import say
from byolkit.core.data.examples import ExampleList, Examples, Stream, iterate, shuffled
from byolkit.core.data.randomness import Seeds
from byolkit.core.pt.loaders import evaluation_loader
from byolkit.encoders.packed import PackedTexts
from byolkit.encoders.quantization import for_inference
from byolkit.evaluator import Evaluator
from byolkit.neighbors.bank import Bank, Entries
from byolkit.text.encoder import TextEncoder
from byolkit.text.views import crop

_READ_FOR_EACH_ROW = 10  # the search for distinct texts ends there


class CleanTexts(NamedTuple):
    """What the target sees. Of a long text that is a crop, but all its crops share a row."""

    keys: Tensor
    words: Tensor | None = None  # these two are None if the bank has all that there is to know
    texts: PackedTexts | None = None


class TextBank(Bank):
    """A row for each distinct training text, or for a fixed sample of `size`.

    The target of a smoothed bank never changes, so a text that has a row is not encoded again.
    """

    def __init__(
        self,
        train: Examples | Stream,
        encoder: TextEncoder,
        accelerator: Accelerator,
        *,
        size: int,
        crop_length: int,
        **settings: Any,
    ) -> None:
        super().__init__(accelerator.device, vocabulary=encoder.model.config.vocab_size, **settings)
        self._encoder, self._accelerator = encoder, accelerator
        self._crop_length = crop_length
        examples = iterate(train if isinstance(train, Stream) else shuffled(train))
        self._sample: dict[int, list[int]] = {}
        for example in itertools.islice(examples, _READ_FOR_EACH_ROW * size):
            sequence = example["second"] or example["first"]
            self._sample[_key(sequence)] = sequence
            if len(self._sample) == size:
                break

    def clean_texts(self, sequences: Sequence[list[int]], seeds: Seeds) -> CleanTexts:
        keys = [_key(sequence) for sequence in sequences]
        if self._smoothing and all(key in self._sample for key in keys):
            return CleanTexts(torch.tensor(keys))
        return self._cropped(sequences, seeds)

    def look_up(self, clean: CleanTexts, target: nn.Module) -> Entries:
        if clean.words is None:
            return self.entries(clean.keys)
        fresh = Entries(clean.keys, target(clean.texts), clean.words)
        if not self._smoothing:
            return fresh
        # A text that has a row gets that row, whichever others share its micro-batch.
        stored, has_row = self.entries(clean.keys), (clean.keys[:, None] == self._keys).any(1, True)
        return Entries(
            clean.keys,
            *(old.where(has_row, new) for old, new in zip(stored[1:], fresh[1:], strict=True)),
        )

    def fill_with(self, target: nn.Module, *, batch_size: int, int8: bool = False) -> None:
        say(f"Filling the bank with {len(self._sample):,} texts.")
        began, sample = time.monotonic(), ExampleList(list(self._sample.values()), "")
        loader = evaluation_loader(sample, self._cropped, self._accelerator, batch_size=batch_size)
        if int8:
            for_inference(target := copy.deepcopy(target), int8=True)

        def predict(target: nn.Module, clean: CleanTexts) -> dict[str, Any]:
            return {"keys": clean.keys, "embeddings": target(clean.texts), "words": clean.words}

        self.fill(
            Entries(**Evaluator(loader, accelerator=self._accelerator).outputs(target, predict))
        )
        say(f"Filled it in {time.monotonic() - began:.0f} s.")
        if self.grouping < 1:
            say(f"They form no clear groups, so the encoder moves {self.grouping:.0%} as far.")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A checkpoint may be scored on other texts than those that it was filled with."""
        super().load_state_dict(state)
        stored = set(state["_keys"].tolist())
        self._sample = {key: ids for key, ids in self._sample.items() if key in stored}

    def _cropped(self, sequences: Sequence[list[int]], seeds: Seeds) -> CleanTexts:
        tokenize = self._encoder.tokenize
        crops = crop(sequences, seeds, tokenize, self._crop_length, view=2)
        words = np.zeros((len(crops), min(self._crop_length, tokenize.room)), np.int64)
        for slots, sequence in zip(words, crops, strict=True):
            distinct = sorted(set(tokenize.unframed(sequence)))
            slots[: len(distinct)] = distinct
        keys = torch.tensor([_key(sequence) for sequence in sequences])
        return CleanTexts(keys, torch.from_numpy(words), self._encoder.packer(crops))


def _key(sequence: Sequence[int]) -> int:
    digest = hashlib.blake2b(np.array(sequence, "<i8").tobytes(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
