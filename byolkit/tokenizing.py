"""Texts to token ids, with `tokenizers` alone."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from tokenizers import Tokenizer

from byolkit.data.cache import digest
from byolkit.errors import UserError

T = TypeVar("T")

_BATCH_ROWS = 1000
_BATCH_CHARACTERS = 1_000_000


class TextTokenizer:
    """Frames each text with the model's special tokens, in at most `max_length` tokens."""

    def __init__(
        self, tokenizer: Tokenizer, max_length: int, flag: str = "--max_seq_length"
    ) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_padding()  # some tokenizer.json files have both built in
        self._tokenizer.no_truncation()
        probe = self._tokenizer.encode("a")
        words = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self.prefix: list[int] = probe.ids[: words[0]]
        self.suffix: list[int] = probe.ids[words[-1] + 1 :]
        self.max_length = max_length
        self.room = max_length - len(self.prefix) - len(self.suffix)
        if self.room < 1:
            raise UserError(
                f"{flag} {max_length} leaves no room beside the special tokens. "
                f"Give at least {max_length - self.room + 1}."
            )

    @property
    def fingerprint(self) -> str:
        rules = json.loads(self._tokenizer.to_str())
        parts = [rules[part] for part in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        return digest(parts, self.prefix, self.suffix, self.max_length)

    def words(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each whole text, without special tokens."""
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def cut(self, words: list[int]) -> list[int]:
        return [*self.prefix, *words[: self.room], *self.suffix]

    def split(self, words: list[int]) -> list[list[int]]:
        """As few pieces as fit, of even length, so that none is a stub."""
        count = -(-len(words) // self.room)
        edges = [len(words) * piece // count for piece in range(count + 1)] if words else []
        return [self.cut(words[start:stop]) for start, stop in itertools.pairwise(edges)]

    def text(self, sequence: Sequence[int]) -> str:
        """A sequence's text again, as far as the tokenizer keeps it."""
        words = sequence[len(self.prefix) : len(sequence) - len(self.suffix)]
        return self._tokenizer.decode(words, skip_special_tokens=False)

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        """One sequence for each text, cut if it is too long."""
        return [self.cut(words) for words in self.words(texts)]


def bounded_batches(items: Iterable[T], characters: Callable[[T], int]) -> Iterator[list[T]]:
    """Batches for the tokenizer, small in memory whether the texts are short or very long."""
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += characters(item)
        if len(batch) >= _BATCH_ROWS or size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
