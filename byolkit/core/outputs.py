"""Output files. One replaces only our own earlier output, and only if nobody has edited that.

Each output has a hidden record beside it, with its kind and its checksum. A script calls
`check_outputs` before any work, and writes through `output_file`.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from byolkit.core.atomic import checksum, unused_path, whole_file, write_whole
from byolkit.core.console import remark
from byolkit.core.errors import UserError
from byolkit.core.paths import would_match


class OutputKind(NamedTuple):
    """What a flag writes. An output never replaces one of another kind."""

    name: str  # stored in the records, so it must not change
    has_format: Callable[[Path], bool] | None = None  # recognises one that has no record
    is_skipped_as_input: bool = False  # if so, it may lie in an input folder


def check_outputs(
    options: object, outputs: Mapping[str, OutputKind], *, inputs: Mapping[str, str | None]
) -> None:
    """Call `check_output` for each of the `outputs` that is set, which are named as options."""
    flag_of: dict[Path, str] = {}
    for name, kind in outputs.items():
        if not getattr(options, name):
            continue
        path = Path(getattr(options, name))
        earlier = flag_of.setdefault(path.resolve(), name)
        if earlier != name:
            raise UserError(f"--{earlier} and --{name} name the same file. Give each its own.")
        check_output(path, kind, f"--{name}", inputs)


def check_output(path: Path, kind: OutputKind, flag: str, inputs: Mapping[str, str | None]) -> None:
    """Raise UserError unless `path` may be written. `inputs` maps flags to their patterns."""
    if path.exists() and not path.is_file():
        found = "a folder" if path.is_dir() else "a pipe or device"
        raise UserError(f"{flag}: {path} is {found}. Name a file.")
    for input_flag, pattern in inputs.items():
        if pattern and path.exists() and Path(pattern).exists() and path.samefile(pattern):
            raise UserError(f"{flag} would overwrite {path}, of {input_flag}. Choose another name.")
    _check_replaceable(path, kind, flag)
    if not kind.is_skipped_as_input:
        check_outside_inputs(path, flag, inputs)
    _check_writable(path, flag)


def check_outside_inputs(path: Path, flag: str, inputs: Mapping[str, str | None]) -> None:
    """Raise UserError if the file `path` would be read as an input the next time."""
    for input_flag, pattern in inputs.items():
        if pattern and would_match(pattern, path):
            raise UserError(
                f"{flag}: {path} lies inside {input_flag} {pattern}, so the next run would read it "
                "as input. Write it somewhere else."
            )


def is_unedited(path: Path, kind: OutputKind) -> bool:
    """Whether `output_file` wrote this file, as this kind, and it has not changed since."""
    record = _read_record(path)
    if record is None or record.kind != kind.name or not path.is_file():
        return False
    return checksum(path) in record.checksums


@contextmanager
def output_file(path: Path, kind: OutputKind) -> Iterator[Path]:
    """As `whole_file`, but record the result. A file at `path` that may hold edits is kept.

    That is one which has no record, or which was edited after `check_output` had passed it.
    """
    with whole_file(path) as staging:
        yield staging
        checksums = [checksum(staging)]
        if is_unedited(path, kind):
            # The record is written first, so after a kill it must fit either file.
            checksums.append(checksum(path))
        elif path.exists():
            _keep_previous(path.resolve(), checksums[0])
        write_whole(_record_path(path), json.dumps(_Record(kind.name, checksums)._asdict()))


class _Record(NamedTuple):
    kind: str
    checksums: list[str]


def _record_path(path: Path) -> Path:
    file = path.resolve()
    return file.with_name(f".{file.name}.byolkit-record")


def _read_record(path: Path) -> _Record | None:
    with suppress(OSError, ValueError, TypeError):
        return _Record(**json.loads(_record_path(path).read_bytes()))
    return None


def _check_replaceable(path: Path, kind: OutputKind, flag: str) -> None:
    if not path.exists() or not path.stat().st_size:  # as `mktemp` leaves it
        return
    cure = "Choose another name, or delete the file first."
    record = _read_record(path)
    try:
        if is_unedited(path, kind) or (not record and kind.has_format and kind.has_format(path)):
            return
    except OSError as error:
        raise UserError(f"{flag}: cannot read {path}: {error.strerror}. {cure}") from None
    if record and record.kind == kind.name:
        raise UserError(
            f"{flag} would overwrite {path}, which was edited after we wrote it. {cure}"
        )
    raise UserError(f"{flag} would overwrite {path}, which this command did not write. {cure}")


def _check_writable(path: Path, flag: str) -> None:
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise UserError(f"{flag}: cannot write {path}, since {folder} is not a writable folder.")


def _keep_previous(path: Path, new_checksum: str) -> None:
    """The copy is hidden, so that no folder or pattern of inputs takes it in."""
    if not path.stat().st_size or checksum(path) == new_checksum:
        return
    name = path.name.replace("{", "{{").replace("}", "}}")
    kept = path.rename(unused_path(path.parent, f".previous-{{}}-{name}"))
    remark(f"The earlier {path.name} may hold edits of yours, so it was kept as {kept}.")
