"""Files and folders that are whole or absent, whenever the process dies."""

import errno
import fcntl
import itertools
import os
import shutil
import socket
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from byolkit.core.errors import UserError

_STAGING = ".byolkit-partial"
_REPLACED = ".byolkit-replaced"
_DISK_FAULTS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EFBIG,
    errno.EROFS,
    errno.EACCES,
    errno.EPERM,
    errno.EIO,
    errno.ENOTDIR,
)


@contextmanager
def disk_errors(path: Path) -> Iterator[None]:
    """Report a full or read-only disk as such, whichever library's exception carries the news."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = _disk_fault(error)
        if cause is None:
            raise
        raise UserError(
            f"cannot write {path}: {cause}. Nothing saved earlier was touched. Free some space or "
            "make the folder writable, then run the same command again."
        ) from None


def _disk_fault(error: BaseException | None) -> str | None:
    while error is not None:
        for code in _DISK_FAULTS:
            if getattr(error, "errno", None) == code or os.strerror(code) in str(error):
                return os.strerror(code).lower()
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, and move it onto `path` once the block has succeeded."""
    path = path.resolve() if path.is_symlink() else path  # so that the link stays a link
    staging = path.with_name(f".{path.name}{_STAGING}")
    with disk_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        staging.touch()
        with _claimed(staging) as is_ours:
            if not is_ours:
                raise UserError(f"another process is writing {path}. Wait, or choose another name.")
            try:
                yield staging
                _sync(staging)
                with suppress(OSError):
                    shutil.copymode(path, staging)  # a private file stays private
            except BaseException:
                with suppress(OSError):
                    staging.unlink()
                raise
            staging.replace(path)
        _sync(path.parent)


@contextmanager
def _claimed(path: Path) -> Iterator[bool]:
    """Lock `path`, and yield False if another process has. A drive without locks yields True."""
    descriptor = os.open(path, os.O_RDONLY)
    is_ours = True
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_ours = not isinstance(error, BlockingIOError)
        yield is_ours
    finally:
        os.close(descriptor)


def write_whole(path: Path, text: str) -> None:
    """Write a text file in UTF-8, whole or not at all."""
    with whole_file(path) as staging:
        staging.write_text(text, encoding="utf-8")


@contextmanager
def whole_folder(path: Path, *, shared: bool = False) -> Iterator[Path]:
    """Yield an empty folder to fill, and put it in place of `path` once the block has succeeded.

    If `shared`, other processes may be writing the same content to `path`; the first one wins.
    """
    tag = f".{uuid.uuid4().hex[:8]}.{_machine()}" if shared else ""
    staging = path.with_name(f".{path.name}{tag}{_STAGING}")
    replaced = path.with_name(f".{path.name}{tag}{_REPLACED}")
    with disk_errors(path):
        try:
            _put_back(replaced)
            was_there = path.exists()
            shutil.rmtree(staging, ignore_errors=True)
            if shared:  # only this machine's leftovers, since a lock may not show on another
                _remove_abandoned(path.parent.glob(f".*.{_machine()}{_STAGING}"))
            staging.mkdir(parents=True)
            # The claim lasts until the rename, or another writer would take this for a leftover.
            with _claimed(staging):
                yield staging
                for written in [*staging.rglob("*"), staging]:
                    _sync(written)
                if was_there:
                    with suppress(FileNotFoundError):
                        path.rename(replaced)
                try:
                    staging.rename(path)
                except OSError:
                    if not (shared and path.exists()):
                        raise
            _sync(path.parent)
            remove_folder(replaced)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _machine() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _remove_abandoned(stagings: Iterable[Path]) -> None:
    """Remove what killed writers left. An empty folder may be about to be claimed, so it stays."""
    for staging in stagings:
        with suppress(OSError):
            if staging.is_file() or any(staging.iterdir()):
                with _claimed(staging) as is_abandoned:
                    if is_abandoned and staging.is_file():
                        staging.unlink()
                    elif is_abandoned:
                        shutil.rmtree(staging)


def _put_back(replaced: Path) -> None:
    """A writer that died between its two renames left the only copy under this name."""
    original = replaced.with_name(replaced.name[1 : -len(_REPLACED)])
    if original.exists():
        remove_folder(replaced)
    elif replaced.exists():
        replaced.rename(original)


def remove_folder(path: Path) -> None:
    """Rename first, so that a half-deleted folder never carries a real name."""
    doomed = path.with_name(f".{path.name}{_STAGING}")
    shutil.rmtree(doomed, ignore_errors=True)
    with suppress(FileNotFoundError):
        path.rename(doomed)
    if doomed.is_symlink():
        doomed.unlink()
    shutil.rmtree(doomed, ignore_errors=True)


def recover(folder: Path) -> None:
    """Tidy up after a writer that died. Only call this while holding the folder's lock."""
    for replaced in folder.glob(f".*{_REPLACED}"):
        _put_back(replaced)
    _remove_abandoned(folder.glob(f".*{_STAGING}"))  # another command may be writing a file here
    for staging in folder.glob(f".*{_STAGING}"):
        with suppress(OSError):
            staging.rmdir()


def unused_path(folder: Path, pattern: str) -> Path:
    """The first of `pattern.format(1)`, `pattern.format(2)` and so on that `folder` lacks."""
    paths = (folder / pattern.format(number) for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def checksum(path: Path) -> str:
    """Size and CRC-32, to tell later whether the file is still whole."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return f"{path.stat().st_size}:{crc:08x}"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some mounted drives
            raise
    finally:
        os.close(descriptor)
