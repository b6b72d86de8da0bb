"""Texts as the bank knows them, and the pass that fills it."""

import copy
import hashlib
import itertools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from byolkit.base.console import say
from byolkit.data.examples import Examples, Listed, Stream, iterate, shuffled
from byolkit.data.randomness import Seeds
from byolkit.encoders.bank import Bank, Entries
from byolkit.encoders.inference import for_inference
from byolkit.encoders.packed import PackedTexts
from byolkit.evaluator import Evaluator
from byolkit.pt.loaders import evaluation_loader
from byolkit.text.encoder import TextEncoder
from byolkit.text.views import crop

_LONG_TEXT_TOKENS = 96
_READ_FOR_EACH_ROW = 10  # the search for distinct texts ends there


class _Settings(Protocol):
    bank_size: int
    bank_centering: bool
    bank_whitening: float
    bank_word_weight: float
    crop_length: int
    online_crop_share: float
    per_device_eval_batch_size: int
    int8: bool


class CleanTexts(NamedTuple):
    texts: PackedTexts
    keys: Tensor
    words: Tensor

    def entries(self, target: nn.Module) -> Entries:
        return Entries(self.keys, target(self.texts), self.words)


class TextBank(Bank):
    """A row for each distinct training text, or for a fixed sample of `--bank_size`."""

    def __init__(
        self,
        train: Examples | Stream,
        encoder: TextEncoder,
        options: _Settings,
        accelerator: Accelerator,
    ) -> None:
        super().__init__(accelerator.device, encoder.model.config.vocab_size, options)
        self._encoder, self._options, self._accelerator = encoder, options, accelerator
        examples = iterate(train if isinstance(train, Stream) else shuffled(train))
        distinct: dict[int, list[int]] = {}
        for example in itertools.islice(examples, _READ_FOR_EACH_ROW * options.bank_size):
            sequence = example["second"] or example["first"]
            distinct[_key(sequence)] = sequence
            if len(distinct) == options.bank_size:
                break
        self._sample = list(distinct.values())
        self.rows = len(distinct)
        lengths = [len(encoder.tokenize.unframed(sequence)) for sequence in self._sample]
        self.holds_long_texts = bool(np.median(lengths) > _LONG_TEXT_TOKENS)

    def crop(self, sequences: Sequence[list[int]], seeds: Seeds, view: int) -> list[list[int]]:
        share = self._options.online_crop_share if view == 1 else 1
        length = math.ceil(share * self._options.crop_length)
        return crop(sequences, seeds, self._encoder.tokenize, length, view)

    def clean_texts(self, sequences: Sequence[list[int]], seeds: Seeds) -> CleanTexts:
        """What the target sees. Of a long text that is a crop, but all its crops share a row."""
        tokenize, length = self._encoder.tokenize, self._options.crop_length
        crops = self.crop(sequences, seeds, view=2)
        words = np.zeros((len(crops), min(length, tokenize.room)), np.int64)
        for slots, sequence in zip(words, crops, strict=True):
            distinct = sorted(set(tokenize.unframed(sequence)))
            slots[: len(distinct)] = distinct
        keys = torch.tensor([_key(sequence) for sequence in sequences])
        return CleanTexts(self._encoder.packer(crops), keys, torch.from_numpy(words))

    def fill_with(self, target: nn.Module) -> None:
        say(f"Filling the bank with {self.rows:,} texts.")
        began, sample = time.monotonic(), Listed(self._sample, "")
        loader = evaluation_loader(sample, self.clean_texts, self._options, self._accelerator)
        if self._options.int8:
            for_inference(target := copy.deepcopy(target), int8=True)
        outputs = Evaluator(loader, accelerator=self._accelerator).outputs(
            target, lambda target, clean: clean.entries(target)._asdict()
        )
        self.fill(Entries(**outputs))
        say(f"Filled it in {time.monotonic() - began:.0f} s.")


def _key(sequence: Sequence[int]) -> int:
    digest = hashlib.blake2b(np.array(sequence, "<i8").tobytes(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
