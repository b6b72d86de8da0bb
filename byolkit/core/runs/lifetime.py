"""Starting and stopping: signals, the launcher's death, and the command that resumes."""

import os
import shlex
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType

from byolkit.core.errors import Interrupted, UserError
from byolkit.core.launcher import find_launcher

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)  # the last is Slurm's warning
_POLL_SECONDS = 0.25
_SECONDS_TO_SAVE = 600  # after a warning that has ended the launcher


class EarlyExit(SystemExit):
    """An exit that all processes take together, so they can still part in good order."""


class Stopped(Interrupted):
    """A signal, put off until the step had ended. All processes raise it together."""


class StopRequest:
    """Notes a signal to stop, so that the loop can end at a step's edge.

    A second signal does not hurry it, because the launcher turns one Ctrl-C into two.
    """

    def __init__(self) -> None:
        self.signal = 0
        self._restore = ExitStack()

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                previous = signal.signal(number, self._note)
                self._restore.callback(signal.signal, number, previous)

    def close(self) -> None:
        self._restore.close()

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.signal = self.signal or number


def ignore_stop_signals(worker_id: int) -> None:
    """For loader workers: the launcher signals them too, and their death would pre-empt the save.

    Their own parent's SIGTERM still ends them, or a script that fails would wait for them for ever.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):  # macOS cannot tell who sent a signal
        return
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def obey_the_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    threading.Thread(target=obey_the_parent, daemon=True).start()


def end_with_launcher() -> None:
    """A killed launcher leaves its scripts running, unseen and holding the folder and the GPUs.

    But a SIGUSR1 to the whole job kills the launcher too, and then the script must save first.
    """
    launcher = find_launcher()
    if launcher is None:
        return
    # Python's handlers wait for a long backward pass to end. This pipe gets each signal at once.
    received, wakeup = os.pipe()
    os.set_blocking(received, False)
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)

    def watch() -> None:
        while os.getppid() == launcher.pid:
            time.sleep(_POLL_SECONDS)
        time.sleep(_POLL_SECONDS)  # the same signal may be on its way to us
        with suppress(BlockingIOError):
            if signal.SIGUSR1 in os.read(received, 1 << 16):
                time.sleep(_SECONDS_TO_SAVE)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def refuse_unconnected_tasks(connected_processes: int) -> None:
    """Slurm's tasks do not find each other by themselves, so each would train alone."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS")
    if tasks is None and find_launcher() is None:
        tasks = os.environ.get("SLURM_NTASKS")
    if connected_processes == 1 and tasks and tasks.isdecimal() and int(tasks) > 1:
        raise UserError(
            f"Slurm has {tasks} tasks for this job (SLURM_NTASKS), and each would train alone. "
            "Start one task on each machine, and let `accelerate launch --multi_gpu` start and "
            "connect the processes, as docs/runs.md shows. For one process, use `srun --ntasks=1`."
        )


def resume_command(folder: Path, *, names_folder: bool) -> str:
    """This program's command, with `--output_dir` added unless it `names_folder` already."""
    launcher = find_launcher()
    words = list(launcher.command if launcher else sys.orig_argv)
    program = Path(words[0])
    if str(program.parent) in os.environ.get("PATH", "").split(os.pathsep):
        words[0] = program.name
    return shlex.join(words if names_folder else [*words, "--output_dir", str(folder)])
