"""What the user reads while a script runs. Only the main process speaks."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def process_rank(*, local: bool = False) -> int:
    """This process's rank as the launcher set it, known before any framework loads."""
    return max(0, int(os.environ.get("LOCAL_RANK" if local else "RANK", "0")))


def say(message: str) -> None:
    """Print to stdout."""
    if process_rank() == 0:
        write_lines(message.split("\n"), sys.stdout)


def remark(message: str) -> None:
    """One line on stderr, so that a program can still read stdout."""
    if process_rank() == 0:
        write_lines([message], sys.stderr)


def warn(message: str) -> None:
    remark(f"warning: {message}")


def write_lines(lines: Sequence[str], stream: TextIO) -> None:
    """The one place that prints, so no file name, id or label can command the terminal."""
    from tqdm import tqdm

    encoding = stream.encoding or "utf-8"
    text = "\n".join(map(escaped, lines)).encode(encoding, "backslashreplace").decode(encoding)
    try:
        tqdm.write(text, file=stream)  # keeps clear of a progress bar
        stream.flush()
    except BrokenPipeError:  # Ctrl-C has ended `tee` too, and the run has yet to save
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def escaped(text: str) -> str:
    """With control characters, and the bytes of a name that is not UTF-8, spelled out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


@contextmanager
def muted_stderr() -> Iterator[None]:
    """Drops what is written to the process's stderr during the block, by native code too."""
    original = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


def listing(names: Sequence[str], most: int = 8) -> str:
    """The first few of a user's names, each cut short."""
    shown = ", ".join(escaped(name[:30]) for name in names[:most]) or "none"
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """The count with its noun, as in "1 row" and "2,000 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"


def format_number(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int) or 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def format_bytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns: the first to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, *cells in rows:
        aligned = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        lines.append("  ".join(["", name.ljust(widths[0]), *aligned]).rstrip())
    return "\n".join(lines)
