"""Text files in any common encoding, compression and line ending."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import BinaryIO

import chardet
from xopen import xopen

from byolkit.core.console import warn
from byolkit.core.errors import UserError, first_line

MAX_LINE_CHARACTERS = 10_000_000

_START_BYTES = 4096  # enough to tell UTF-16, and a file that is not text
_SEARCHED_BYTES = 100_000_000  # for lines that show a code page
_SAMPLE_BYTES = 100_000
# A few letters fit any code page: chardet takes "déjà vu" for Cyrillic. So another page must lead
# the commonest one by this much of chardet's confidence.
_COMMONEST_CODE_PAGE = "Windows-1252"
_CLEAR_LEAD = 0.03
# "surrogateescape" turns each byte that its encoding lacks into one of these code points.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


def read_lines(path: Path, limit: int = MAX_LINE_CHARACTERS) -> Iterator[tuple[int, str]]:
    """Each line with its number, without its line ending. A longer one than `limit` is refused."""
    with _open_bytes(path) as raw:
        status = path.stat()
        encoding = _file_encoding(path.resolve(), status.st_mtime_ns, status.st_size)
        if encoding is None:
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
            # Joined files keep their byte-order marks, and DOS ends a file with Ctrl-Z.
            if line := line.lstrip("\ufeff").rstrip("\x1a"):
                yield number, line.removesuffix("\n")


def is_binary(path: Path) -> bool:
    return _unicode_form(path) is None


@contextmanager
def _open_bytes(path: Path) -> Iterator[BinaryIO]:
    """The file's bytes, decompressed."""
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


def _detect(sample: bytes) -> str | None:
    """The encoding of some bytes, or None if they are not text."""
    era = chardet.EncodingEra.MODERN_WEB
    best, *others = chardet.detect_all(
        sample, encoding_era=era, prefer_superset=True, ignore_threshold=True
    )
    has_only_control_codes = best["mime_type"] == "application/octet-stream" and 0 not in sample
    if has_only_control_codes:
        return "utf-8"
    close = [g["encoding"] for g in others if best["confidence"] - g["confidence"] <= _CLEAR_LEAD]
    return _COMMONEST_CODE_PAGE if _COMMONEST_CODE_PAGE in close else best["encoding"]


def _unicode_form(path: Path) -> str | None:
    """UTF-16 or UTF-32 if the file starts so, None if it is not text, and else UTF-8."""
    with _open_bytes(path) as raw:
        encoding = _detect(raw.read(_START_BYTES))
    if encoding is None or encoding.lower().startswith(("utf-16", "utf-32")):
        return encoding
    return "utf-8"


@lru_cache  # a file is opened many times, and one warning will do
def _file_encoding(path: Path, *version: int) -> str | None:
    form = _unicode_form(path)
    if form != "utf-8":
        return form
    lines = _lines_beyond_ascii(path)
    if _is_mostly_utf8(lines):
        return "utf-8"  # a line that is not is refused when it is read
    encoding = _detect(b"\n".join(lines))
    if encoding in (None, "utf-8"):
        return "utf-8"
    warn(f"{path.name} is not UTF-8, and is read as {encoding}. If wrongly, save it as UTF-8.")
    return encoding


def _lines_beyond_ascii(path: Path) -> list[bytes]:
    """A sample of the only lines in which a code page shows."""
    lines: list[bytes] = []
    with _open_bytes(path) as raw:
        for _ in range(_SEARCHED_BYTES // _SAMPLE_BYTES):
            block = raw.read(_SAMPLE_BYTES) + raw.readline(_SAMPLE_BYTES)
            if not block.isascii():
                lines += (line for line in block.splitlines() if not line.isascii())
            if not block or sum(map(len, lines)) > _SAMPLE_BYTES:
                break
    return lines


def _is_mostly_utf8(lines: list[bytes]) -> bool:
    """Whether a whole line is valid, or most characters are. Other encodings are seldom so."""
    texts = [line.decode("utf-8", "surrogateescape") for line in lines]
    strays = [len(_STRAY_BYTE.findall(text)) for text in texts]
    beyond_ascii = sum(len(re.findall("[^\0-\x7f]", text)) for text in texts)
    return 0 in strays or 2 * sum(strays) <= beyond_ascii
