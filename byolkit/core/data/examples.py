"""What the loaders need from a data set, and the part of one that is held out."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from byolkit.core.console import warn
from byolkit.core.data.randomness import Purpose, permute

MAX_HELD_OUT = 2000
_HELD_OUT_SHARE = 0.05


class Examples(Protocol):
    """Examples that can be fetched by index, many at a time."""

    @property
    def fingerprint(self) -> str:
        """Equal for equal content, wherever it is stored. A resume checks it."""

    def __len__(self) -> int: ...

    def take(self, indices: Sequence[int]) -> Any: ...


Data = TypeVar("Data", Examples, list[Any])


@dataclass
class Stream:
    """Examples that can only be read from the start. Each call of `read` gives the same order."""

    read: Callable[[], Iterator[Any]]
    fingerprint: str  # of its first examples
    details: str = ""  # of all its files


@dataclass
class ExampleList:
    """Examples in memory."""

    items: Sequence[Any]
    fingerprint: str

    def __len__(self) -> int:
        return len(self.items)

    def take(self, indices: Sequence[int]) -> list[Any]:
        return [self.items[index] for index in indices]


@dataclass
class Part:
    """Positions `start` to `stop` of a fixed shuffle. It depends on no seed, so runs compare."""

    whole: Examples
    start: int
    stop: int

    @property
    def fingerprint(self) -> str:
        return f"{self.whole.fingerprint}[{self.start}:{self.stop}]"

    def __len__(self) -> int:
        return self.stop - self.start

    def take(self, indices: Sequence[int]) -> Any:
        return self.whole.take(self.rows(indices).tolist())

    def rows(self, indices: Sequence[int]) -> NDArray[np.int64]:
        positions = self.start + np.asarray(indices, dtype=np.int64)
        return permute(positions, len(self.whole), Purpose.HOLD_OUT)


@dataclass
class Selection:
    """Chosen rows of other examples."""

    whole: Examples
    rows: NDArray[np.int64]

    @property
    def fingerprint(self) -> str:
        return f"{self.whole.fingerprint}[{zlib.crc32(self.rows.tobytes()):08x}]"

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Sequence[int]) -> Any:
        return self.whole.take(self.rows[list(indices)].tolist())


def indices_in_whole(examples: Examples) -> NDArray[np.int64]:
    """Where the examples that `at_most` or `hold_out` returned stand in what it was given."""
    everything = range(len(examples))
    return examples.rows(everything) if isinstance(examples, Part) else np.array(everything)


def _innermost(examples: Examples | Stream) -> Examples | Stream:
    return _innermost(examples.whole) if hasattr(examples, "whole") else examples


def is_on_device(examples: Examples | Stream) -> bool:
    return getattr(_innermost(examples), "is_on_device", False)


def fingerprints(training: Examples | Stream) -> dict[str, str]:
    """What a resume checks. `details` stands for what the fingerprint of format 1 leaves out."""
    details = getattr(_innermost(training), "details", "")
    return {"training": training.fingerprint} | ({"whole training": details} if details else {})


def held_out_size(total: int, wanted: int | None = None) -> int:
    """A twentieth of the data, or up to a fifth if `--max_eval_samples` asks; 2,000 at most."""
    size = round(total * _HELD_OUT_SHARE) if wanted is None else min(wanted, total // 5)
    return min(max(size, 2), MAX_HELD_OUT, wanted or MAX_HELD_OUT, total // 2)


def at_most(examples: Examples, limit: int | None) -> Examples:
    """All the examples, or a fixed sample of `limit`."""
    return examples if limit is None or limit >= len(examples) else Part(examples, 0, limit)


def shuffled(examples: Examples) -> Examples:
    return Part(examples, 0, len(examples))


def iterate(examples: Examples | Stream) -> Iterator[Any]:
    if isinstance(examples, Stream):
        yield from examples.read()
        return
    for start in range(0, len(examples), 1000):
        yield from examples.take(range(start, min(start + 1000, len(examples))))


def hold_out(
    training: Data,
    evaluation: Data | None = None,
    *,
    max_train: int | None = None,
    max_eval: int | None = None,
) -> tuple[Data, Data]:
    """What is trained and evaluated on. Without evaluation data, a small part is held out."""
    if isinstance(training, list):
        given = None if evaluation is None else ExampleList(evaluation, "")  # type: ignore[arg-type]
        parts = hold_out(ExampleList(training, ""), given, max_train=max_train, max_eval=max_eval)
        return tuple(list(iterate(part)) for part in parts)  # type: ignore[return-value]
    if evaluation is not None:
        return at_most(training, max_train), at_most(evaluation, max_eval)
    total = len(training)
    size = held_out_size(total, max_eval)
    if size == 0:
        warn("there is only one example, so it is used for both training and evaluation.")
        return training, training
    stop = total if max_train is None else min(total, size + max_train)
    return Part(training, size, stop), Part(training, 0, size)
