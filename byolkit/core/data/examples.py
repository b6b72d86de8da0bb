"""What the loaders need from a data set, and the part of one that is held out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from byolkit.core.console import warn
from byolkit.core.data.randomness import Purpose, permute
from byolkit.core.errors import UserError

MAX_HELD_OUT = 2000
_HELD_OUT_FRACTION = 0.05
_TAKEN_AT_ONCE = 1000

Example = TypeVar("Example")
Taken = TypeVar("Taken", covariant=True)


class Examples(Protocol[Taken]):
    """Examples that can be fetched by index, many at a time.

    The type's parameter is what `take` returns: a list of examples, or a batch that holds them all.
    """

    @property
    def fingerprint(self) -> str:
        """Equal for equal content, wherever it is stored. A resume checks it."""

    def __len__(self) -> int: ...

    def take(self, indices: Sequence[int]) -> Taken: ...


@dataclass
class Stream(Generic[Example]):
    """Examples that can only be read from the start. Each call of `read` gives the same order."""

    read: Callable[[], Iterator[Example]]
    fingerprint: str  # of its first examples
    details: str = ""  # a fingerprint of all its files


@dataclass
class ExampleList(Generic[Example]):
    """Examples in memory."""

    items: Sequence[Example]
    fingerprint: str

    def __len__(self) -> int:
        return len(self.items)

    def take(self, indices: Sequence[int]) -> list[Example]:
        return [self.items[index] for index in indices]


@dataclass
class Part(Generic[Taken]):
    """Positions `start` to `stop` of a fixed shuffle. It depends on no seed, so runs compare."""

    whole: Examples[Taken]
    start: int
    stop: int

    @property
    def fingerprint(self) -> str:
        return f"{self.whole.fingerprint}[{self.start}:{self.stop}]"

    def __len__(self) -> int:
        return self.stop - self.start

    def take(self, indices: Sequence[int]) -> Taken:
        return self.whole.take(self.rows(indices).tolist())

    def rows(self, indices: Sequence[int]) -> NDArray[np.int64]:
        """Where these examples stand in the whole."""
        positions = self.start + np.asarray(indices, dtype=np.int64)
        return permute(positions, len(self.whole), Purpose.HOLD_OUT)


def indices_in_whole(examples: Examples[object]) -> NDArray[np.int64]:
    """Where the examples that `at_most` or `hold_out` returned stand in what it was given."""
    everything = range(len(examples))
    return examples.rows(everything) if isinstance(examples, Part) else np.array(everything)


def innermost(examples: object) -> object:
    """The data set of which `examples` are a part, or a part of a part."""
    return innermost(examples.whole) if hasattr(examples, "whole") else examples


def is_on_device(examples: object) -> bool:
    """Whether `take` gives tensors that are on the device already, so that no worker is needed."""
    return getattr(innermost(examples), "is_on_device", False)


def training_fingerprints(training: Examples[object] | Stream[Example]) -> dict[str, str]:
    """What a resume checks.

    Stored fingerprints cannot change, so what a data set checks beyond its first one stands in its
    `details`. A checkpoint that predates those is not checked against them.
    """
    fingerprints = {"training": training.fingerprint}
    if details := getattr(innermost(training), "details", ""):
        fingerprints["whole training"] = details
    return fingerprints


def held_out_size(total: int, requested: int | None = None) -> int:
    """A twentieth of the data, or up to a fifth if `--max_eval_samples` asks; 2,000 at most."""
    size = round(total * _HELD_OUT_FRACTION) if requested is None else min(requested, total // 5)
    return min(max(size, 2), MAX_HELD_OUT, requested or MAX_HELD_OUT, total // 2)


def at_most(examples: Examples[Taken], limit: int | None) -> Examples[Taken]:
    """All the examples, or a fixed sample of `limit`."""
    return examples if limit is None or limit >= len(examples) else Part(examples, 0, limit)


def shuffled(examples: Examples[Taken]) -> Examples[Taken]:
    return Part(examples, 0, len(examples))


def iterate(examples: Examples[Sequence[Example]] | Stream[Example]) -> Iterator[Example]:
    """Each example in turn."""
    if isinstance(examples, Stream):
        yield from examples.read()
        return
    for start in range(0, len(examples), _TAKEN_AT_ONCE):
        yield from examples.take(range(start, min(start + _TAKEN_AT_ONCE, len(examples))))


@overload
def hold_out(
    training: list[Example],
    evaluation: list[Example] | None = None,
    *,
    max_train: int | None = None,
    max_eval: int | None = None,
) -> tuple[list[Example], list[Example]]: ...


@overload
def hold_out(
    training: Examples[Taken],
    evaluation: Examples[Taken] | None = None,
    *,
    max_train: int | None = None,
    max_eval: int | None = None,
) -> tuple[Examples[Taken], Examples[Taken]]: ...


def hold_out(training, evaluation=None, *, max_train=None, max_eval=None):  # type: ignore[no-untyped-def]
    """What is trained on, and what is evaluated on. Lists give lists.

    Without evaluation data, a small part is held out. It is the same whatever the run's seed.
    """
    if isinstance(training, list):
        given = None if evaluation is None else ExampleList(evaluation, "")
        parts = hold_out(ExampleList(training, ""), given, max_train=max_train, max_eval=max_eval)
        return tuple(list(iterate(part)) for part in parts)
    if evaluation is not None:
        return at_most(training, max_train), at_most(evaluation, max_eval)
    total = len(training)
    size = held_out_size(total, max_eval)
    if total == 0:
        raise UserError("there are no examples to train on. Check the training data.")
    if size == 0:
        warn("there is only one example, so it is used for both training and evaluation.")
        return training, training
    stop = total if max_train is None else min(total, size + max_train)
    return Part(training, size, stop), Part(training, 0, size)
