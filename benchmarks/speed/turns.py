"""Contenders that take turns. Each has its own process, so its memory is its own."""

import contextlib
import multiprocessing
import os
import re
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from unittest import mock

import psutil

from byolkit.core.options import parse_options
from byolkit.core.runs import Run
from byolkit.core.runs.hardware import threads_per_process
from byolkit.core.runs.run import StepSource

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

ROOT = Path(__file__).parents[2]
CPU_TIME = "BYOLKIT_CPU_TIME"  # if this variable is set, contenders count one thread's CPU time


@dataclass
class Record:
    rates: list[float] = field(default_factory=list)  # work a second, in each timed turn
    peak_bytes: int = 0  # on the GPU if one is in use; otherwise resident
    activation_bytes: int = 0  # kept for the backward pass, in the warm-up turn


class _Turn(NamedTuple):
    rate: float
    peak_bytes: int
    activation_bytes: int


class Clock:
    """A contender calls `tick` before each step, and waits there for its turn.

    It adds what it does to `work`, in the contest's unit. If it adds nothing, a turn counts as 1.
    """

    def __init__(self, connection: Connection, steps_per_turn: int) -> None:
        self._connection = connection
        self._steps_per_turn = steps_per_turn
        self._now = time.process_time if CPU_TIME in os.environ else time.perf_counter
        self.work = 0.0
        self._steps = 0
        self._began = 0.0
        self._activations: dict[int, int] = {}
        self._activation_bytes = 0
        self._watching = contextlib.ExitStack()

    def tick(self) -> None:
        torch = sys.modules.get("torch")
        self._activation_bytes += sum(self._activations.values())
        self._activations.clear()
        if self._steps % self._steps_per_turn == 0:
            peak = _peak_resident_bytes()
            if torch and torch.cuda.is_initialized():
                torch.cuda.synchronize()
                peak = torch.cuda.max_memory_allocated()
            rate = (self.work or 1) / (self._now() - self._began)
            self.work = 0.0
            self._connection.send(_Turn(rate, peak, self._activation_bytes))
            self._connection.recv()
            self._watching.close()
            if torch and self._steps == 0:
                hooks = torch.autograd.graph.saved_tensors_hooks(self._count, lambda kept: kept)
                self._watching.enter_context(hooks)
            self._began = self._now()
        self._steps += 1

    def forever(self) -> Iterator[None]:
        while True:
            self.tick()
            yield

    def _count(self, tensor: "torch.Tensor") -> "torch.Tensor":
        whole = tensor if tensor._base is None else tensor._base
        if not (whole.is_leaf and whole.requires_grad):  # weights are no activations
            storage = tensor.untyped_storage()
            self._activations[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()


Contender = Callable[[Clock], None]
Work = Callable[[Any], float]  # of a micro-batch


def take_turns(
    contenders: Mapping[str, Contender], turns: int, steps_per_turn: int = 1
) -> dict[str, Record]:
    """One turn each to warm up, and then `turns` timed ones. Only one contender runs at a time."""
    context = multiprocessing.get_context("spawn")
    records = {name: Record() for name in contenders}
    connections = {}
    with contextlib.ExitStack() as stack:
        for name, contender in contenders.items():
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            connections[name], theirs = context.Pipe()
            process = context.Process(
                target=_contend, args=(contender, theirs, steps_per_turn, folder)
            )
            process.start()
            stack.callback(process.join)
            stack.callback(_kill_with_workers, process.pid)
            theirs.close()
        for name, connection in connections.items():
            _report(name, connection)  # all are ready before any is timed
        for turn in range(turns + 1):
            for name, connection in connections.items():
                time.sleep(0.3)  # the last one's threads spin for a moment before they rest
                connection.send("go")
                record = records[name]
                rate, record.peak_bytes, record.activation_bytes = _report(name, connection)
                if turn > 0:
                    record.rates.append(rate)
    return records


def num_threads() -> int:
    return 1 if CPU_TIME in os.environ else threads_per_process()


def _peak_resident_bytes() -> int:
    """Not getrusage's, which starts from the parent's peak."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _kill_with_workers(pid: int | None) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            process.kill()


def _report(name: str, connection: Connection) -> _Turn:
    try:
        return connection.recv()
    except EOFError:
        raise SystemExit(f"{name} ended early; its output above says why") from None


def _contend(contender: Contender, connection: Connection, steps: int, folder: str) -> None:
    os.chdir(folder)
    os.environ.update(OMP_NUM_THREADS=str(num_threads()), TF_CPP_MIN_LOG_LEVEL="3")
    sys.path += [str(ROOT / "scripts"), str(ROOT / "benchmarks")]
    with open("output.txt", "w", buffering=1) as output, contextlib.redirect_stdout(output):
        contender(Clock(connection, steps))


def script_flags(options: Mapping[str, object]) -> list[str]:
    endless = {**options, "max_steps": 100_000}
    return [word for name, value in endless.items() for word in (f"--{name}", str(value))]


def script_options(script: ModuleType, options: Mapping[str, object]) -> Any:
    """The options that `run_script` gives that script, for a peer that needs the same batches."""
    return parse_options(script.Options, script_flags(options))


def timed_steps(
    clock: Clock, work: Work = lambda batch: 0
) -> contextlib.AbstractContextManager[object]:
    """In this context a run's steps tick the clock, and it neither evaluates nor saves."""
    steps = Run.steps

    def ticking(run: Run, loader: StepSource[Sequence[T]]) -> Iterator[tuple[int, Sequence[T]]]:
        clock.tick()
        for step, batches in steps(run, loader):
            clock.work += sum(map(work, batches))
            yield step, batches
            clock.tick()

    def never(run: Run, step: int) -> bool:
        return False

    return mock.patch.multiple(Run, steps=ticking, should_save=never, should_evaluate=never)


def run_script(
    name: str,
    options: Mapping[str, object],
    clock: Clock,
    *,
    work: Work = lambda batch: 0,
    precision: str = "no",
) -> None:
    """The script as it is shipped."""
    os.environ["ACCELERATE_MIXED_PRECISION"] = precision
    sys.argv = [name, *script_flags(options)]
    with timed_steps(clock, work):
        runpy.run_path(str(ROOT / "scripts" / name), run_name="__main__")


def best_device() -> "torch.device":
    import torch

    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
