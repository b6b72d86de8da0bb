"""Text files in any common encoding, compression and line ending."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import chardet
from xopen import xopen

from byolkit.core.console import warn
from byolkit.core.errors import UserError, first_line

MAX_LINE_CHARACTERS = 10_000_000

_SEARCHED_BYTES, _SAMPLE_BYTES = 100_000_000, 100_000
_ERA = chardet.EncodingEra.MODERN_WEB
# "surrogateescape" turns each byte that its encoding lacks into one of these code points.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


def read_lines(path: Path, limit: int = MAX_LINE_CHARACTERS) -> Iterator[tuple[int, str]]:
    """Each line with its number, without its line ending."""
    with _open_bytes(path) as raw:
        status = path.stat()
        if (encoding := _encoding(path.resolve(), status.st_mtime_ns, status.st_size)) is None:
            raise UserError(f"{path} is not a text file. Save it as text, CSV, JSON or .xlsx.")
        text = io.TextIOWrapper(raw, encoding, "surrogateescape")
        for number, line in enumerate(iter(partial(text.readline, limit + 1), ""), 1):
            fault = ""
            if len(line) > limit and not line.endswith("\n"):
                fault = f"longer than a line may be ({limit:,} characters). Break it up."
            elif "\0" in line:
                fault = "holds a NUL byte, so the file is damaged or is not text. Export it again."
            elif not line.isascii() and _STRAY_BYTE.search(line):
                fault = "not UTF-8, nor is the file in one other encoding. Save it as UTF-8."
            if fault:
                raise UserError(f"{path}, line {number}: {fault}")
            # Files that were joined keep their marks, and DOS ends a file with Ctrl-Z.
            if line := line.lstrip("\ufeff").rstrip("\x1a"):
                yield number, line.removesuffix("\n")


def is_binary(path: Path) -> bool:
    return _unicode_form(path) is None


@contextmanager
def _open_bytes(path: Path) -> Iterator[Any]:
    try:
        # Without its name, the content decides: browsers unpack a download and leave it `.gz`.
        with open(os.open(path, os.O_RDONLY), "rb") as file, xopen(file, "rb", threads=0) as plain:
            yield plain
    except UserError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Name a readable file.") from None
    except Exception as error:  # each decompressor has its own
        raise UserError(
            f"{path} is cut short or damaged ({first_line(error)}). Copy or export it again."
        ) from None


def _unicode_form(path: Path) -> str | None:
    """None if the file is not text."""
    with _open_bytes(path) as raw:
        start = raw.read(4096)
    guess = chardet.detect(start, encoding_era=_ERA)
    if name := guess["encoding"]:
        return name if name.lower().startswith(("utf-16", "utf-32")) else "utf-8"
    has_only_control_codes = guess["mime_type"] == "application/octet-stream" and 0 not in start
    return "utf-8" if has_only_control_codes else None


@lru_cache  # a file is opened many times, and one warning will do
def _encoding(path: Path, *version: int) -> str | None:
    """A code page only shows in lines that are not ASCII, so those are the sample."""
    if (form := _unicode_form(path)) != "utf-8":
        return form
    lines: list[bytes] = []
    with _open_bytes(path) as raw:
        for _ in range(_SEARCHED_BYTES // _SAMPLE_BYTES):
            block = raw.read(_SAMPLE_BYTES) + raw.readline(_SAMPLE_BYTES)
            lines += () if block.isascii() else (n for n in block.splitlines() if not n.isascii())
            if not block or sum(map(len, lines)) > _SAMPLE_BYTES:
                break
    strays = [len(_STRAY_BYTE.findall(line.decode("utf-8", "surrogateescape"))) for line in lines]
    sample = b"\n".join(lines)
    well_formed = len(re.findall("[^\0-\x7f]", sample.decode("utf-8", "ignore")))
    if 0 in strays or well_formed >= sum(strays):
        return "utf-8"  # perhaps damaged or mixed, which is then refused at its line
    guesses = chardet.detect_all(sample, True, encoding_era=_ERA, max_bytes=_SAMPLE_BYTES)
    western = next((g["confidence"] for g in guesses if g["encoding"] == "Windows-1252"), 0)
    # A few accented letters fit many code pages, and then the commonest is the likeliest.
    is_western = sum(strays) < 3 or western >= 0.45 * guesses[0]["confidence"]
    if encoding := "Windows-1252" if is_western else guesses[0]["encoding"]:
        warn(f"{path.name} is not UTF-8, and is read as {encoding}. If wrongly, save it as UTF-8.")
    return encoding or "utf-8"
