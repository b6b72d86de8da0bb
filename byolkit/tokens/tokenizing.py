"""Texts to token ids, with `tokenizers` alone."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from tokenizers import Tokenizer

from byolkit.core.data.cache import digest
from byolkit.core.errors import UserError

T = TypeVar("T")

_CHARACTERS_FOR_A_TOKEN = 50  # far more than text needs
_BATCH_ROWS = 1000
_BATCH_CHARACTERS = 1_000_000


class TextTokenizer:
    """Turns texts into sequences: `prefix`, the text's ids, `suffix`, in `max_length` at most.

    `prefix` holds the model's opening special tokens and any prompt, and `suffix` its closing
    ones. `room` is what they leave for the text. `flag` names `max_length` in messages.
    """

    def __init__(
        self, tokenizer: Tokenizer, max_length: int, flag: str = "--max_seq_length"
    ) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_padding()  # some tokenizer.json files have both built in
        self._tokenizer.no_truncation()
        probe = self._tokenizer.encode("a")
        inside = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self._opening: list[int] = probe.ids[: inside[0]]
        self.suffix: list[int] = probe.ids[inside[-1] + 1 :]
        self.max_length = max_length
        self._flag = flag
        self.prepare_texts("", lower_case=False)

    def prepare_texts(self, prompt: str, *, lower_case: bool) -> None:
        """From now on `prompt` stands before every text. Its tokens join the `prefix`."""
        self._lower_case = lower_case
        self._prompt = ""  # so that the prompt is encoded once, and not after an earlier one
        # In a byte-level vocabulary, the prompt's last space belongs to the text's first word.
        self.prefix: list[int] = self._opening + self._encoded([prompt.rstrip(" ")])[0]
        self._prompt = prompt
        self.room = self.max_length - len(self.prefix) - len(self.suffix)
        if self.room < 1:
            taken = "the special tokens and the prompt" if prompt else "the special tokens"
            raise UserError(
                f"{self._flag} {self.max_length} leaves no room beside {taken}. "
                f"Give at least {self.max_length - self.room + 1}."
            )

    @property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same sequences."""
        rules = json.loads(self._tokenizer.to_str())
        parts = [rules[part] for part in ("normalizer", "pre_tokenizer", "model", "added_tokens")]
        if self._prompt or self._lower_case:
            parts += [self._prompt, self._lower_case]
        return digest(parts, self.prefix, self.suffix, self.max_length)

    def words(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each whole text, without special tokens or the prompt."""
        prompt_length = len(self.prefix) - len(self._opening)
        encoded = zip(texts, self._encoded(texts), strict=True)
        return [ids[prompt_length:] if text else [] for text, ids in encoded]

    def unframed(self, sequence: Sequence[int]) -> list[int]:
        """A sequence without its prefix and suffix."""
        return list(sequence[len(self.prefix) : len(sequence) - len(self.suffix)])

    def cut(self, words: list[int]) -> list[int]:
        """One sequence from a text's ids, truncated if they are too many."""
        return [*self.prefix, *words[: self.room], *self.suffix]

    def split(self, words: list[int]) -> list[list[int]]:
        """As few sequences as hold all the ids, of even length so that none is a stub."""
        count = math.ceil(len(words) / self.room)
        edges = [len(words) * piece // count for piece in range(count + 1)] if words else []
        return [self.cut(words[start:stop]) for start, stop in itertools.pairwise(edges)]

    def text(self, sequence: Sequence[int]) -> str:
        """A sequence's text again, as far as the tokenizer keeps it."""
        return self._tokenizer.decode(self.unframed(sequence), skip_special_tokens=False)

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        """One sequence for each text, truncated if it is too long."""
        room = self.max_length - len(self._opening) - len(self.suffix)
        # Tokenizing only the head of a very long text saves time and memory.
        heads = [text[: _CHARACTERS_FOR_A_TOKEN * self.max_length] for text in texts]
        sequences = []
        for text, head, ids in zip(texts, heads, self._encoded(heads), strict=True):
            if len(head) < len(text) and len(ids) < 2 * self.max_length:  # its end may matter
                [ids] = self._encoded([text])
            sequences.append([*self._opening, *ids[:room], *self.suffix])
        return sequences

    def _encoded(self, texts: Sequence[str]) -> list[list[int]]:
        prepared = [self._prompt + text for text in texts]
        if self._lower_case:
            prepared = [text.lower() for text in prepared]
        encodings = self._tokenizer.encode_batch_fast(prepared, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]


def bounded_batches(items: Iterable[T], characters: Callable[[T], int]) -> Iterator[list[T]]:
    """Batches for the tokenizer, small in memory whether the texts are short or very long."""
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += characters(item)
        if len(batch) >= _BATCH_ROWS or size >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
