"""Texts of any length: their token ids in little memory, and batches with little padding."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
TokenIds = NDArray[np.int32]
Tokenize = Callable[[Sequence[str]], list[list[int]]]

# Texts are embedded in chunks, within which they are sorted by length. Memory follows these sizes.
CHUNK_CHARACTERS = 300_000
CHUNK_TOKENS = 75_000

_PART_CHARACTERS = 100_000  # a tokenizer needs over 100 bytes for each character that it holds
_CHUNK_ROWS = 4096


def in_chunks(items: Iterable[T], size_of: Callable[[T], int], size: int) -> Iterator[list[T]]:
    """Lists of items, each of which ends once their sizes add up to `size`, or if they are many."""
    chunk: list[T] = []
    total = 0
    for item in items:
        chunk.append(item)
        total += size_of(item)
        if total >= size or len(chunk) == _CHUNK_ROWS:
            yield chunk
            chunk = []
            total = 0
    if chunk:
        yield chunk


def whole_token_ids(tokenize: Tokenize, texts: Sequence[str]) -> list[TokenIds]:
    """All ids of each text. A very long one is tokenized part by part."""
    short_ids = iter(tokenize([text for text in texts if len(text) <= _PART_CHARACTERS]))
    found = []
    for text in texts:
        if len(text) <= _PART_CHARACTERS:
            found.append(np.array(next(short_ids), np.int32))
        else:
            parts = [np.array(tokenize([part])[0], np.int32) for part in _parts(text)]
            found.append(np.concatenate(parts))
    return found


def _parts(text: str) -> Iterator[str]:
    """Each ends before a space if it can, where no token is cut in two."""
    start = 0
    while len(text) - start > _PART_CHARACTERS:
        limit = start + _PART_CHARACTERS
        space = text.rfind(" ", start + 1, limit)
        stop = limit if space < 0 else space
        yield text[start:stop]
        start = stop
    yield text[start:]


def batches_by_length(
    lengths: Sequence[int], *, max_rows: int, mixed_tokens: int, max_tokens: int
) -> list[list[int]]:
    """Row numbers, in batches of like length, which need little padding. The longest come first.

    Shorter rows may top a batch up to `mixed_tokens`, so with 0 each batch has one length. A batch
    exceeds `max_tokens` only if it is a single row.
    """
    batches: list[list[int]] = []
    room = 0  # the rows that the last batch can still take
    width = 0
    for row in np.argsort(lengths, kind="stable")[::-1].tolist():
        if room == 0 or (lengths[row] < width and len(batches[-1]) * width >= mixed_tokens):
            batches.append([])
            width = lengths[row]
            room = min(max_rows, max(1, max_tokens // max(1, width)))
        batches[-1].append(row)
        room -= 1
    return batches
