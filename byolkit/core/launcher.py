"""The launcher that started this process, and which of its settings are the user's own.

`accelerate launch` exports OMP_NUM_THREADS=1 and ACCELERATE_MIXED_PRECISION=no when it is given no
flags. So this process's variables do not tell a wish from a default, but the launcher's own
command and environment do.
"""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_ACCELERATE = {
    "accelerate",
    "accelerate-launch",
    "accelerate.commands.launch",
    "accelerate.commands.accelerate_cli",
}
_TORCHRUN = {"torchrun", "torch.distributed.run"}
_SECONDS_TO_COPY_A_MESSAGE = 2
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Launcher:
    """The parent process, if that is `accelerate launch` or `torchrun`."""

    pid: int
    command: list[str]  # as the user typed it
    environment: Mapping[str, str]  # as it was started with
    is_accelerate: bool

    def flag(self, name: str) -> str | None:
        """The word after one of the launcher's own flags, or None if the flag is absent."""
        script_arguments = len(sys.argv) - 1
        words = iter(self.command[: len(self.command) - script_arguments])
        for word in words:
            flag, equals, value = word.partition("=")
            if flag.startswith("-") and flag.lstrip("-").replace("-", "_") == name:
                return value if equals else next(words, "")
        return None

    def setting(self, name: str) -> str | None:
        """A setting of `accelerate launch` that the user gave as a flag or in its config file."""
        import yaml

        if not self.is_accelerate:
            return None
        if value := self.flag(name):
            return value
        with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
            config = yaml.safe_load(Path(self._config_file()).expanduser().read_bytes())
            if config[name] is not None:
                return str(config[name] or "no")  # YAML reads a bare `no` as False
        return None

    def _config_file(self) -> str:
        cache = self.environment.get("XDG_CACHE_HOME", "~/.cache")
        home = self.environment.get("HF_HOME", f"{cache}/huggingface")
        return self.flag("config_file") or f"{home}/accelerate/default_config.yaml"


def find_launcher() -> Launcher | None:
    """The launcher that started this process, if one did."""
    import psutil

    try:
        parent = psutil.Process(os.getppid())
        words = parent.cmdline()
        for place, word in enumerate(words[:3]):
            name = Path(word).name
            if name in _ACCELERATE | _TORCHRUN:
                is_module = place > 0 and words[place - 1] == "-m"
                command = words if is_module else words[place:]
                return Launcher(parent.pid, command, parent.environ(), name in _ACCELERATE)
    except psutil.Error:
        pass
    return None


def users_setting(variable: str, launcher_flag: str) -> str | None:
    """The value that the user gave to an environment variable, or to the flag that sets it."""
    launcher = find_launcher()
    if launcher is None:
        return os.environ.get(variable) or None
    return launcher.setting(launcher_flag) or launcher.environment.get(variable) or None


def dismiss_launcher() -> None:
    """Ask `accelerate launch` to end now, with status 143.

    If it sees a script fail, it buries the script's message under a traceback of its own.
    """
    launcher = find_launcher()
    if launcher is None or not launcher.is_accelerate:
        return
    if launcher.flag("quiet") is not None or launcher.flag("q") is not None:
        return
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(launcher.pid)
        # It copies our stderr, and a signal in the middle of that would lose the message.
        deadline = time.monotonic() + _SECONDS_TO_COPY_A_MESSAGE
        time.sleep(_POLL_SECONDS)
        while process.status() != psutil.STATUS_SLEEPING and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        process.terminate()
