"""Kill each script with SIGKILL at random moments, and check that it ends in the unbroken run.

    python benchmarks/kill_campaign.py [--kills 25] [--jobs text image coil tf index]

The runs are of toy size and save at every step, so many kills land in a save or a rotation. Each
launch is a fork of this process, which has already imported the frameworks.
"""

import contextlib
import importlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Literal

import psutil

from byolkit.checkpoints import checkpoint_step, list_checkpoints
from byolkit.cli.comparing import first_differences, read_contents
from byolkit.core.console import format_table
from byolkit.core.options import option, parse_options

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", TF_CPP_MIN_LOG_LEVEL="3")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import models, scripts, workspace

STEPS_PER_KILL = 5

Launch = Callable[[], BaseProcess]


@dataclass(frozen=True)
class Options:
    """The campaign."""

    kills: int = option(25, "The number of kills for each job.", at_least=1)
    jobs: tuple[Literal["text", "image", "coil", "tf", "index"], ...] = option(
        ("text", "image", "coil", "tf", "index"), "The jobs to kill."
    )
    seed: int = option(0, "It decides the moments of the kills, as far as timing allows.")


def start(script: Path, *words: str, **options: object) -> BaseProcess:
    def run() -> None:
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            sys.exit(scripts.run_here(script, *words, **options))

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def run_to_the_end(launch: Launch) -> None:
    process = launch()
    process.join()
    if process.exitcode:
        raise SystemExit(f"a launch ended with status {process.exitcode}")


def freeze_in_a_write(process: BaseProcess, folder: Path, has_begun: Callable[[], bool]) -> None:
    """Stop the process with SIGSTOP at a moment when it has files half written."""
    assert process.pid
    while process.is_alive() and not has_begun():
        time.sleep(0.02)
    while process.is_alive():
        if any(folder.glob(".*.byolkit-partial/*")):
            os.kill(process.pid, signal.SIGSTOP)
            while psutil.Process(process.pid).status() != psutil.STATUS_STOPPED:
                time.sleep(0.001)
            if any(folder.glob(".*.byolkit-partial")):
                return
            os.kill(process.pid, signal.SIGCONT)


def kill_repeatedly(
    launch: Launch,
    progress: Callable[[], int],
    folder: Path,
    kills: int,
    rng: random.Random,
) -> int:
    """Returns how many of the kills cut a write or a removal short."""
    cut_short = 0
    start_up = 0.0  # the seconds from a launch to its first progress
    for kill in range(kills):
        process = launch()
        began = time.monotonic()
        before = progress()
        if kill == 0:  # one for certain, while files are half written
            freeze_in_a_write(process, folder, lambda: progress() > 0)
        elif start_up and rng.random() < 0.2:  # while it verifies, loads and tidies up
            time.sleep(rng.uniform(0, 0.8 * start_up))
        else:
            moments = []
            for ahead in (1, 2):
                while progress() < before + ahead and process.is_alive():
                    time.sleep(0.004)
                moments.append(time.monotonic())
            start_up = moments[0] - began
            time.sleep(rng.uniform(0, 1.2) * (moments[1] - moments[0]))
        if not process.is_alive():
            raise SystemExit(f"{folder} ended with status {process.exitcode} before it was killed")
        process.kill()
        process.join()
        cut_short += any(folder.glob(".*.byolkit-*"))
    run_to_the_end(launch)
    return cut_short


def training_campaign(name: str, kills: int, rng: random.Random) -> int:
    script, options = workspace.jobs_here()[name]
    # In fewer than 20 steps, the toy classifier learns nothing, and its run fails for that.
    options |= {"max_steps": STEPS_PER_KILL * kills + 15, "save_steps": 1, "save_total_limit": 1}
    options |= {"eval_steps": 7, "logging_steps": 3}
    folder = Path(name)
    unbroken = Path(f"{name}-unbroken")
    run_to_the_end(partial(start, script, **options | {"output_dir": unbroken}))

    def progress() -> int:
        return max(map(checkpoint_step, list_checkpoints(folder)), default=0)

    launch = partial(start, script, **options | {"output_dir": folder})
    cut_short = kill_repeatedly(launch, progress, folder, kills, rng)
    if differences := first_differences(read_contents(unbroken), read_contents(folder)):
        raise SystemExit(f"{name}: at step {differences[0].step}, {differences[0].description}")
    return cut_short


def index_campaign(name: str, kills: int, rng: random.Random) -> int:
    script, options = workspace.jobs_here()["coil"]
    run_to_the_end(partial(start, script, **options))
    Path("passages.txt").write_text("\n".join(models.sentences(40 * kills + 200)))
    launch = partial(
        start, scripts.SEARCH, "index", model="run/model", corpus_file="passages.txt", shard_size=4
    )
    folder = Path(name)
    unbroken = Path(f"{name}-unbroken")
    run_to_the_end(partial(launch, index_dir=unbroken))
    cut_short = kill_repeatedly(
        partial(launch, index_dir=folder),
        lambda: len(list(folder.glob("shard-*"))),
        folder,
        kills,
        rng,
    )
    ours, theirs = (
        {path.relative_to(top): content for path, (_, content) in scripts.snapshot(top).items()}
        for top in (folder, unbroken)
    )
    if ours != theirs:
        raise SystemExit("the index differs from the unbroken one")
    return cut_short


def import_frameworks() -> None:
    """Once, so that no launch has to. Importing a script does not run it."""
    for script in (scripts.TEXT, scripts.IMAGE, scripts.COIL, scripts.SEARCH):
        scripts.import_script(script)
    for module in ("bm25s", "transformers.models.bert.modeling_bert"):
        importlib.import_module(module)


def main(options: Options) -> None:
    import_frameworks()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["XDG_CACHE_HOME"] = scratch
        workspace.save_toy_data()
        rows = [["", "kills", "in a write or removal", "result"]]
        for name in options.jobs:
            if name == "tf":
                scripts.import_script(scripts.TF)
            campaign = index_campaign if name == "index" else training_campaign
            cut_short = campaign(name, options.kills, random.Random(options.seed))
            rows.append([name, str(options.kills), str(cut_short), "identical"])
        print(format_table(rows))


if __name__ == "__main__":
    main(parse_options(Options, description=__doc__))
