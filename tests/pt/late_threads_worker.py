"""Runs as several real processes whose gloo threads are as late as on a very busy machine."""

import atexit
import ctypes
import os
import sys
from pathlib import Path

# Runs last of all and holds the GIL: a thread that still wants it gets it when Python has ended.
atexit.register(ctypes.PyDLL(None).usleep, 500_000)

import torch  # noqa: E402

from byolkit.core import pt  # noqa: E402
from byolkit.core.options import RunOptions  # noqa: E402
from byolkit.core.runs.lifetime import EarlyExit  # noqa: E402


def delay_gloo_threads():
    """They share the main thread's core, and run only while it waits."""
    cores = sorted(os.sched_getaffinity(0))
    core = [cores[int(os.environ["RANK"]) % len(cores)]]
    threads = Path("/proc/self/task").iterdir()
    late = [int(t.name) for t in threads if (t / "comm").read_text() == "pt_gloo_runloop\n"]
    assert late
    os.sched_setaffinity(0, core)
    for thread in late:
        os.sched_setaffinity(thread, core)
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    sys.setswitchinterval(0.1)


with pt.launch(RunOptions(output_dir="run"), __file__) as (accelerator, run):
    replica = accelerator.prepare(torch.nn.Linear(2, 2))
    delay_gloo_threads()
    pt.gather_with_gradients(replica(torch.ones(2))).sum().backward()
    run.processes.mean([1.0])
    if sys.argv[1] == "early":
        run.processes.broadcast("finished already")
        raise EarlyExit(0)
