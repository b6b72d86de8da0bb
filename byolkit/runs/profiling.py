"""--profile: a trace of a few steps, once the first have warmed everything up."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import TypeVar

from byolkit.base.atomic import disk_errors, unused_path
from byolkit.base.console import say

T = TypeVar("T")

Tracer = Callable[[Path], AbstractContextManager[None]]  # traces its block into a folder

_WARM_UP_STEPS, _TRACED_STEPS = 2, 3


def traced(steps: Iterable[T], remaining: int, tracer: Tracer, run_folder: Path) -> Iterator[T]:
    """Passes `steps` on. The trace covers whatever the loop does with them."""
    rest = iter(steps)
    yield from islice(rest, min(_WARM_UP_STEPS, remaining - 1))
    folder = unused_path(run_folder, "profile-{}")
    with disk_errors(folder):
        folder.mkdir()
    with tracer(folder):
        yield from islice(rest, _TRACED_STEPS)
    say(f"The profile is in {folder}")
    yield from rest
