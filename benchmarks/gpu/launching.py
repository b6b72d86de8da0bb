"""Running a script in a fork of this process, which has imported its libraries already.

This process must never touch the GPU, or its forks could not.
"""

import fcntl
import itertools
import json
import multiprocessing
import os
import runpy
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple, TypeVar
from unittest import mock

import torch
from torch.utils.flop_counter import FlopCounterMode

from byolkit.core.runs import Run
from byolkit.core.runs.run import StepSource
from byolkit.embedding.embedders import Embedder
from byolkit.readers.inputs import Input

T = TypeVar("T")
Hook = Callable[[], None]  # changes the library, in the fork alone

ROOT = Path(__file__).resolve().parents[2]
CPU = "cpu"  # in place of a precision: fp32 on the CPU, even where there is a GPU

_OUTPUT_SHOWN = 2500  # characters
_LOCK = "gpu.lock"


class CheckFailedError(Exception):
    pass


class Command(NamedTuple):
    script: str  # under scripts/, with any subcommand
    options: Mapping[str, object]

    def changed(self, **changes: object) -> "Command":
        return Command(self.script, {**self.options, **changes})


class Speed(NamedTuple):
    examples_per_second: float
    wait_for_data: float  # as a fraction of the time
    flops_per_second: float  # in matrix products and convolutions
    matmul_rate: float  # what the device does in large products of the same type


def fork(work: Callable[[], None]) -> BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    return process


def run(command: Command, precision: str, hook: Hook | None = None, status: int = 0) -> str:
    """Run the script to its end, which must come with this `status`. Returns its output."""
    log = Path(f"output-{os.getpid()}-{time.monotonic_ns()}.txt")

    def in_the_fork() -> None:
        with log.open("w") as file:
            os.dup2(file.fileno(), sys.stdout.fileno())
            os.dup2(file.fileno(), sys.stderr.fileno())
        os.environ["ACCELERATE_MIXED_PRECISION"] = "no" if precision == CPU else precision
        if precision == CPU:
            os.environ.update(ACCELERATE_USE_CPU="1", CUDA_VISIBLE_DEVICES="")
        script, *subcommand = command.script.split()
        flags = [(f"--{name}", str(value)) for name, value in command.options.items()]
        sys.argv = [str(ROOT / "scripts" / script), *subcommand, *itertools.chain(*flags)]
        if hook:
            hook()
        runpy.run_path(sys.argv[0], run_name="__main__")

    process = fork(in_the_fork)
    process.join()
    output = log.read_text()
    if process.exitcode != status:
        ending = output[-_OUTPUT_SHOWN:]
        raise CheckFailedError(f"{command.script} ended with status {process.exitcode}:\n{ending}")
    return output


def run_until(method: str, command: Command, precision: str) -> None:
    """Kill the script as soon as that method of Run has returned for the first time."""
    original = getattr(Run, method)

    def fatal(*arguments: object, **keywords: object) -> None:
        original(*arguments, **keywords)
        os.kill(os.getpid(), signal.SIGKILL)

    run(command, precision, lambda: setattr(Run, method, fatal), status=-signal.SIGKILL)


@contextmanager
def sharing_the_device() -> Iterator[None]:
    """No timing happens during the block."""
    with open(_LOCK, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield


def measure(command: Command, precision: str, *, warm_up: int, timed: int) -> Speed:
    """Time a trainer's steps, or an embedder's chunks, with the machine to itself.

    Scripts that are to be measured get ready side by side, and then take turns.
    """
    result = Path(f"speed-{os.getpid()}.json")
    steps = Run.steps
    batches = Embedder.batches

    def timing(items: Iterator[T], count_examples: Callable[[T], int]) -> Iterator[T]:
        """An item is yielded to the script's loop, so the time until the next is the loop's."""
        yield from itertools.islice(items, warm_up)
        with FlopCounterMode(display=False) as counter:
            yield (item := next(items))
        flops_per_example = counter.get_total_flops() / count_examples(item)
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        if torch.cuda.is_initialized():
            torch.set_num_threads(len(os.sched_getaffinity(0)))
        yield next(items)  # the device may have idled meanwhile

        examples = 0
        waited = 0.0
        began = _clock()
        for _ in range(timed):
            asked = time.perf_counter()
            item = next(items)
            waited += time.perf_counter() - asked
            examples += count_examples(item)
            yield item
        seconds = _clock() - began
        rate = examples / seconds
        speed = Speed(rate, waited / seconds, rate * flops_per_example, _matmul_rate(precision))
        result.write_text(json.dumps(speed))
        fcntl.flock(lock, fcntl.LOCK_UN)
        os._exit(0)

    def timed_steps(run: Run, loader: StepSource[T]) -> Iterator[tuple[int, T]]:
        return timing(steps(run, loader), lambda _: loader.order.global_batch)

    def timed_batches(embedder: Embedder, inputs: Iterator[Input]) -> Iterator[object]:
        return timing(batches(embedder, inputs), lambda chunk: len(chunk[0]))

    def hook() -> None:
        if command.script == "embed.py":
            mock.patch.object(Embedder, "batches", timed_batches).start()
            if not torch.cuda.is_available():  # the toy input is less than one usual chunk
                mock.patch("byolkit.encoders.lengths._CHUNK_ROWS", 64).start()
        else:
            mock.patch.object(Run, "steps", timed_steps).start()

    with open(_LOCK, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        run(command, precision, hook)
    return Speed(*json.loads(result.read_text()))


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _matmul_rate(precision: str) -> float:
    """FLOP/s of large square products."""
    device, size = ("cuda", 8192) if torch.cuda.is_initialized() else ("cpu", 256)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    torch.mm(matrix, matrix)
    repeats = 10
    began = _clock()
    for _ in range(repeats):
        torch.mm(matrix, matrix)
    return repeats * 2 * size**3 / (_clock() - began)
