"""Stopping: on a signal, when the launcher dies, and how to start again."""

import os
import shlex
import signal
import sys
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_LAUNCHERS = {"accelerate", "accelerate-launch", "torchrun", "torch.distributed.run"}
_LAUNCHERS |= {"accelerate.commands.launch", "accelerate.commands.accelerate_cli"}


class EarlyExit(SystemExit):
    """An exit that all processes take together, so they can still part in good order."""


class Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM, put off until the step had ended. All processes raise it together."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number


class StopRequest:
    """Notes SIGTERM and Ctrl-C, so that the loop can end at a step's edge.

    A second signal does not hurry it, because the launcher turns one Ctrl-C into two.
    """

    def __init__(self) -> None:
        self.signal = 0
        self._previous: dict[int, Any] = {}

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in _STOP_SIGNALS}

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._previous = {}

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.signal = self.signal or number


def ignore_stop_signals(worker_id: int) -> None:
    """For loader workers: the launcher signals them too, and their death would pre-empt the save.

    Their own parent's SIGTERM still ends them, or a script that fails would wait for them for ever.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):  # macOS cannot tell who sent a signal
        return
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def obey_the_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    threading.Thread(target=obey_the_parent, daemon=True).start()


def launcher_command() -> list[str] | None:
    """The command of the launcher that started this process, if one did."""
    try:
        words = psutil.Process(os.getppid()).cmdline()
    except psutil.Error:
        return None
    for place, word in enumerate(words[:3]):
        if Path(word).name in _LAUNCHERS:
            return words if place and words[place - 1] == "-m" else words[place:]
    return None


def end_with_launcher() -> None:
    """A killed launcher leaves its scripts running, unseen and holding the folder and the GPUs."""
    if launcher_command() is None:
        return
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.25)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def resume_command(folder: Path, *, names_folder: bool) -> str:
    words = launcher_command() or list(sys.orig_argv)
    program = Path(words[0])
    if str(program.parent) in os.environ.get("PATH", "").split(os.pathsep):
        words[0] = program.name
    return shlex.join(words if names_folder else [*words, "--output_dir", str(folder)])
