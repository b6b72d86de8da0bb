"""Does byolkit work on this GPU, and how fast? It downloads nothing, and writes one report.

    make gpu-check
    make gpu-check FLAGS="--checks train/sentences speed"

Models of full size with random weights go through every script. Each trainer is killed and resumed,
and must begin with the CPU's loss. Then the default recipes are timed. The report gains a row as
each check ends. Without a GPU the same runs at toy size, as a rehearsal. For a machine that is
offline, `make gpu-wheels` fetches beforehand the few packages that it will lack.
"""

import contextlib
import gc
import importlib
import importlib.util
import json
import os
import pkgutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

from gpu import wheels

BEGAN = time.monotonic()
SCRATCH = tempfile.TemporaryDirectory(prefix="byolkit-gpu-check-")
sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # byolkit need not be installed
wheels.unpack(Path(SCRATCH.name, "packages"))

import byolkit  # noqa: E402
from byolkit.core.errors import UserError, plain_errors  # noqa: E402
from byolkit.core.options import option, parse_options  # noqa: E402
from byolkit.core.runs.hardware import describe_environment  # noqa: E402

MANY_CORES = 8

# What the scripts import only when they need it. A fork would spend seconds on each.
LIBRARIES = [
    *(
        f"transformers.models.{family}.modeling_{family}"
        for family in ("auto", "bert", "roberta", "dinov2")
    ),
    "transformers.models.auto.tokenization_auto",
    "transformers.models.auto.image_processing_auto",
    "scipy.stats",
    "sklearn.cluster",
    "sklearn.feature_extraction.text",
    "sklearn.manifold",
    "timm",
    "torch._dynamo",
]


@dataclass(frozen=True)
class Options:
    """The check."""

    report: Path = option(Path("gpu-check.md"), "The file to write.")
    checks: tuple[str, ...] = option(
        (), "Run only the checks whose names begin so, as train/coil or speed. Default: all."
    )
    minutes: float = option(9.0, "Checks that have not ended by then count as failed.", above=0)
    jobs: int | None = option(
        None, "The number of checks that run side by side. Default: one a core.", at_least=1
    )
    preload: bool = option(True, "Import the scripts' libraries once, for all checks.")


def prepare_imports(preload: bool) -> None:
    os.environ.update(
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_PROGRESS_BARS="1",
        XDG_CACHE_HOME=SCRATCH.name,
        OMP_NUM_THREADS="2" if len(os.sched_getaffinity(0)) >= MANY_CORES else "1",
        TOKENIZERS_PARALLELISM="false",
        JAX_PLATFORMS="cpu",  # bm25s starts any JAX, which would take most of the GPU's memory
        TF_CPP_MIN_LOG_LEVEL="3",
        PYTORCH_NVML_BASED_CUDA_CHECK="1",  # so that asking for a GPU does not spoil it for forks
    )
    torch_spec = importlib.util.find_spec("torch")
    if torch_spec and not Path(torch_spec.cached or "").exists():  # as in some read-only images
        sys.pycache_prefix = str(Path(SCRATCH.name, "bytecode"))
        sys.dont_write_bytecode = False
    if preload:
        found = pkgutil.walk_packages(byolkit.__path__, "byolkit.", onerror=lambda name: None)
        modules = [module.name for module in found if not module.name.startswith("byolkit.jobs.tf")]
        for name in LIBRARIES + modules:
            with contextlib.suppress(ImportError):  # a check that needs it will say so
                importlib.import_module(name)
    gc.freeze()  # or a fork's collector would copy every page


def gpu_name() -> str | None:
    """Asked in a fork, as the checks will. Empty without a GPU, and None if forks cannot use it."""
    import torch
    from gpu.launching import fork

    answer = Path("gpu-name.txt")

    def ask() -> None:
        if torch.cuda.is_available():
            torch.ones(1, device="cuda").item()
        answer.write_text(torch.cuda.get_device_name() if torch.cuda.is_available() else "")

    fork(ask).join()
    return answer.read_text() if answer.exists() else None


def side_by_side(
    tasks: Mapping[str, Callable[[], object]], jobs: int, deadline: float
) -> Iterator[tuple[str, bool, str]]:
    """Run each in a fork. Yields its name, whether it passed and its text, as it ends."""
    from gpu.launching import CheckFailedError, fork

    def attempt(task: Callable[[], object], result: Path) -> None:
        os.setsid()  # so that it can be ended with all that it has started
        try:
            outcome = [True, task() or ""]
        except CheckFailedError as error:
            outcome = [False, str(error)]
        except Exception:  # the report is needed most when something breaks
            outcome = [False, traceback.format_exc()]
        result.write_text(json.dumps(outcome))

    waiting = list(tasks)
    running: dict[str, BaseProcess] = {}
    results = {name: Path(f"result-{name.replace('/', '-')}.json") for name in tasks}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < jobs:
                name = waiting.pop(0)
                running[name] = fork(partial(attempt, tasks[name], results[name]))
            time.sleep(0.05)
            for name in [name for name, process in running.items() if not process.is_alive()]:
                status = running.pop(name).exitcode
                if results[name].exists():
                    passed, text = json.loads(results[name].read_text())
                    yield name, passed, text
                else:
                    yield name, False, f"it ended with status {status}"
    finally:
        for process in running.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid or 0, signal.SIGKILL)
    for name in [*running, *waiting]:
        yield name, False, "it did not end in time"


def chosen(names: list[str], beginnings: tuple[str, ...]) -> list[str]:
    """With the CPU's step of each chosen trainer."""
    if unknown := [word for word in beginnings if not any(n.startswith(word) for n in names)]:
        raise UserError(f"--checks: none begins with {unknown[0]}. They are: {', '.join(names)}")
    asked = {name for name in names if name.startswith(beginnings or "")}
    asked |= {f"cpu/{name.split('/')[1]}" for name in asked if name.startswith("train/")}
    return [name for name in names if name in asked]


def main(options: Options, report: Path) -> bool:
    """Returns whether all checks passed."""

    def write(text: str) -> None:
        print(text, flush=True)
        with report.open("a") as file:
            file.write(f"{text}\n")

    prepare_imports(options.preload)
    from gpu import checks, inputs

    gpu = gpu_name()
    if gpu is None and options.preload:
        print("An import has touched the GPU, so each check will import for itself.", flush=True)
        os.chdir(STARTED_IN)
        SCRATCH.cleanup()
        os.execv(sys.executable, [sys.executable, *sys.argv, "--preload", "false"])
    if gpu is None:
        raise UserError("torch sees a GPU, and cannot use it. Its error is above.")
    available = checks.all_checks(bool(gpu))
    tasks = {name: available[name] for name in chosen(list(available), options.checks)}
    jobs = options.jobs or len(os.sched_getaffinity(0))
    deadline = BEGAN + 60 * options.minutes

    report.write_text("")
    about = describe_environment(Path(__file__), {"gpu": gpu or "none, so this is at toy size"})
    write(f"# byolkit's GPU check\n\n```json\n{json.dumps(about, indent=2)}\n```\n")
    makers = {f"inputs/{n}": make for n, make in enumerate(inputs.makers(bool(gpu)))}
    made = side_by_side(makers, jobs, deadline)
    faults = {name: text for name, passed, text in made if not passed}
    write("| check | result | details | seconds so far |\n| --- | --- | --- | --- |")
    for name, passed, text in side_by_side(tasks, jobs, deadline):
        summary, _, more = text.partition("\n")
        result = "passed" if passed else "FAILED"
        write(f"| {name} | {result} | {summary} | {time.monotonic() - BEGAN:.0f} |")
        if not passed:
            faults[name] = more or summary
    for name, text in faults.items():
        write(f"\n## {name}\n\n```\n{text.strip()}\n```")
    write(f"\n{len(faults)} of {len(tasks)} checks failed.")
    print(f"The report is in {report}")
    return not faults


if __name__ == "__main__":
    OPTIONS = parse_options(Options, description=__doc__)
    STARTED_IN = Path.cwd()
    REPORT = OPTIONS.report.resolve()
    with plain_errors(), SCRATCH, contextlib.chdir(SCRATCH.name):
        sys.exit(0 if main(OPTIONS, REPORT) else 1)
