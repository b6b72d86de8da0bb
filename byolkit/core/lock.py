"""One writer for each folder."""

import errno
import fcntl
import os
import time
from pathlib import Path

from byolkit.core.atomic import disk_errors
from byolkit.core.console import warn
from byolkit.core.errors import UserError

LOCK = ".byolkit-lock"
_PATIENCE_SECONDS = 3  # a script whose launcher was killed a moment ago is still ending


class FolderLock:
    """A POSIX record lock: it dies with its process, and forked workers do not inherit it."""

    def __init__(self, folder: Path) -> None:
        with disk_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._acquire(folder):
            if time.monotonic() > deadline:
                self.release()
                raise UserError(
                    f"another process is writing to {folder}. Stop it, or choose another folder."
                )
            time.sleep(0.1)

    def _acquire(self, folder: Path) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            warn(f"{folder} cannot be locked. Take care to start only one job in it.")
        return True

    def release(self) -> None:
        os.close(self._descriptor)
