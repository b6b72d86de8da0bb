"""The memory bank for texts: which texts have a row, and the pass that fills it."""

import copy
import hashlib
import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from byolkit.core.console import say
from byolkit.core.data.examples import Stream, iterate, shuffled
from byolkit.core.data.randomness import Purpose, Seeds, mix
from byolkit.encoders.inference import Sequences, embed_on_all_processes, embed_sequences
from byolkit.encoders.packed import PackedTexts, Packer
from byolkit.encoders.quantization import for_inference
from byolkit.jobs.text.options import RecipeOptions
from byolkit.jobs.text.teachers import teacher_embeddings
from byolkit.neighbors.bank import Bank, Entries
from byolkit.text.corpus import TextData
from byolkit.text.encoder import TextEncoder
from byolkit.text.views import crop
from byolkit.tokens.tokenizing import TextTokenizer

_READ_FOR_EACH_ROW = 10  # in a corpus of many repeats, the search for distinct texts ends there


class BankQueries(NamedTuple):
    """The uncorrupted texts of a batch, by which they are looked up in the bank."""

    keys: Tensor  # (texts,) a hash of each whole text, so that all its crops have one row
    # These two are None if the bank already holds all that the target would say.
    words: Tensor | None = None  # (texts, slots) distinct token ids, filled up with 0
    texts: PackedTexts | None = None


@dataclass(frozen=True)
class QueryMaker:
    """Makes `BankQueries` in the data loader. It holds no weights, since workers get a copy."""

    tokenize: TextTokenizer
    packer: Packer
    crop_length: int
    frozen_keys: set[int]  # of the rows that never change, and need not be encoded again

    def __call__(self, sequences: Sequence[list[int]], seeds: Seeds) -> BankQueries:
        keys = [_key(sequence) for sequence in sequences]
        if self.frozen_keys.issuperset(keys):
            return BankQueries(torch.tensor(keys))
        crops = self.crops(sequences, seeds)
        return BankQueries(torch.tensor(keys), self.words(crops), self.packer(crops))

    def crops(self, sequences: Sequence[list[int]], seeds: Seeds) -> list[list[int]]:
        """What the target sees of each text."""
        return crop(sequences, seeds, self.tokenize, self.crop_length, view=2)

    def words(self, crops: Sequences) -> Tensor:
        """(crops, slots): each crop's distinct token ids, filled up with 0."""
        words = np.zeros((len(crops), min(self.crop_length, self.tokenize.room)), np.int64)
        for slots, sequence in zip(words, crops, strict=True):
            distinct = sorted(set(self.tokenize.unframed(sequence)))
            slots[: len(distinct)] = distinct
        return torch.from_numpy(words)


class TextBank(Bank):
    """A row for each distinct training text, or for a fixed sample of `--bank_size` of them."""

    def __init__(
        self, data: TextData, encoder: TextEncoder, options: RecipeOptions, accelerator: Accelerator
    ) -> None:
        super().__init__(
            accelerator.device,
            vocabulary=encoder.model.config.vocab_size,
            centering=options.bank_centering,
            whitening=options.bank_whitening,
            word_weight=options.bank_word_weight,
            smoothing=options.bank_smoothing,
        )
        self._options = options
        self._accelerator = accelerator
        self._sample = _distinct_texts(data, options.bank_size)
        frozen_keys = set(self._sample) if self.is_frozen else set()
        self.make_queries = QueryMaker(
            encoder.tokenize, encoder.packer, options.crop_length, frozen_keys
        )

    def fill_with(self, target: nn.Module) -> None:
        """Embed the bank's texts. `target` maps PackedTexts to embeddings."""
        say(f"Filling the bank with {len(self._sample):,} texts.")
        began = time.monotonic()
        if self._options.int8:
            target = copy.deepcopy(target)
            for_inference(target, int8=True)
        seeds = mix(Purpose.EVALUATION, range(len(self._sample)))
        crops = self.make_queries.crops(list(self._sample.values()), seeds)
        embed = partial(
            embed_sequences,
            forward=target,
            network=target,
            packer=self.make_queries.packer,
            max_rows=self._options.per_device_eval_batch_size,
        )
        entries = Entries(
            keys=torch.tensor(list(self._sample)),
            embeddings=embed_on_all_processes(embed, crops, self._accelerator),
            words=self.make_queries.words(crops),
        )
        self.fill(entries, self._teachers_embeddings(crops))
        say(f"Filled it in {time.monotonic() - began:.0f} s.")
        if self.cluster_strength < 1 and self._options.target_share:
            say(
                "The texts form no clear clusters, so the encoder will move only "
                f"{self.cluster_strength:.0%} as far as usual."
            )

    def look_up(self, queries: BankQueries, target: nn.Module) -> Entries:
        """The target's entry for each text, which is encoded only if need be."""
        if queries.words is None:
            return self.entries(queries.keys)
        fresh = Entries(queries.keys, target(queries.texts), queries.words)
        if not self.is_frozen:
            return fresh
        # A text that has a row gets that row, whichever others are in its micro-batch.
        stored = self.entries(queries.keys)
        has_row = (queries.keys[:, None] == self._keys).any(1, keepdim=True)
        return Entries(
            queries.keys,
            torch.where(has_row, stored.embeddings, fresh.embeddings),
            torch.where(has_row, stored.words, fresh.words),
        )

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        super().load_state_dict(state)
        # A checkpoint may be scored on other texts than those that it was filled with.
        self.make_queries.frozen_keys.intersection_update(state["_keys"].tolist())

    def _teachers_embeddings(self, crops: Sequences) -> list[Tensor]:
        """A teacher has its own tokenizer, so it gets the target's crops as text."""
        options = self._options
        if not options.teachers:
            return []
        texts = [self.make_queries.tokenize.text(sequence) for sequence in crops]
        return [
            teacher_embeddings(name, texts, options, self._accelerator) for name in options.teachers
        ]


def _distinct_texts(data: TextData, limit: int) -> dict[int, list[int]]:
    """A fixed sample of the training texts' second views, by key."""
    examples = iterate(data.train if isinstance(data.train, Stream) else shuffled(data.train))
    sample = {}
    for example in itertools.islice(examples, _READ_FOR_EACH_ROW * limit):
        sequence = example["second"] or example["first"]
        sample[_key(sequence)] = sequence
        if len(sample) == limit:
            break
    return sample


def _key(sequence: Sequence[int]) -> int:
    digest = hashlib.blake2b(np.array(sequence, "<i8").tobytes(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1  # 63 bits, which fit a signed tensor
