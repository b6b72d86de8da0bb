"""Text files in any common encoding, compression and line ending."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import chardet
from xopen import xopen

from byolkit.base.console import warn
from byolkit.base.errors import UserError, first_line

MAX_LINE_CHARACTERS = 10_000_000

_PIECE = 1 << 20
_SAMPLE_BYTES = 100_000

# "surrogateescape" turns each byte that is not UTF-8 into one of these code points.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_REAL_UTF8 = re.compile("[^\x00-\x7f\udc80-\udcff]")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number, without its line ending."""
    parts: list[str] = []
    size = number = 0
    for number, piece in read_pieces(path):
        parts.append(piece)
        size += len(piece)
        if size > MAX_LINE_CHARACTERS + 1:
            raise UserError(
                f"{path}, line {number}: longer than a line may be ({MAX_LINE_CHARACTERS:,} "
                "characters). Break it into paragraphs, one a line."
            )
        if piece.endswith("\n"):
            yield number, "".join(parts)[:-1]
            parts, size = [], 0
    if last := "".join(parts).rstrip("\x1a"):  # DOS marks the end of a file with Ctrl-Z
        yield number, last


def read_pieces(path: Path) -> Iterator[tuple[int, str]]:
    """The text in bounded pieces that never span lines, each with its line's number."""
    number = 1
    legacy = _CodePage(path)
    if (encoding := _encoding(path)) is None:
        raise UserError(
            f"{path} is not a text file. Save it as plain text, CSV, JSON Lines or .xlsx."
        )
    with _open_bytes(path) as raw:
        errors = "surrogateescape" if encoding == "utf-8" else "strict"
        text = io.TextIOWrapper(raw, encoding, errors, newline=None)
        starts_line = True
        while piece := text.readline(_PIECE):
            if not piece.isascii():
                piece = legacy.mend(piece, number)
                if starts_line:  # files that were joined keep their marks, so on any line
                    piece = piece.lstrip("\ufeff")
            if "\0" in piece:
                raise UserError(
                    f"{path}, line {number}: holds a NUL byte, so the file is damaged "
                    "or is not text. Export it again."
                )
            yield number, piece
            starts_line = piece.endswith("\n")
            number += starts_line


def is_binary(path: Path) -> bool:
    return _encoding(path) is None


@contextmanager
def _open_bytes(path: Path) -> Iterator[Any]:
    try:
        # Without its name, the content decides: browsers unpack a download and leave it `.gz`.
        with open(os.open(path, os.O_RDONLY), "rb") as file, xopen(file, "rb", threads=0) as plain:
            yield plain
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"there is no file {path}. Check the path.") from None
    except (PermissionError, IsADirectoryError) as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Name a readable file.") from None
    except Exception as error:  # each decompressor has its own
        raise UserError(
            f"{path} is cut short or damaged ({first_line(error)}). Copy or export it again."
        ) from None


def _encoding(path: Path) -> str | None:
    """None if the file is not text. A code page only shows at its first letter beyond ASCII."""
    with _open_bytes(path) as raw:
        start = raw.read(4096)
    guess = chardet.detect(start, encoding_era=chardet.EncodingEra.MODERN_WEB)
    if name := guess["encoding"]:
        return name if name.lower().startswith(("utf-16", "utf-32")) else "utf-8"
    has_only_control_codes = guess["mime_type"] == "application/octet-stream" and 0 not in start
    return "utf-8" if has_only_control_codes else None


class _CodePage:
    """Reads what is not UTF-8 in the file's code page, unless the file has UTF-8 too."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen_utf8 = False
        self._encoding: str | None = None
        self._first_stray = 0

    def mend(self, piece: str, number: int) -> str:
        if not _STRAY_BYTE.search(piece):
            self._seen_utf8 = True
        elif not self._first_stray:
            self._first_stray = number
            if not self._seen_utf8:
                self._encoding = _code_page(self._path.resolve(), self._path.stat().st_mtime_ns)
        if not self._first_stray:
            return piece
        if self._encoding and not self._seen_utf8:
            with suppress(UnicodeDecodeError):
                return piece.encode("utf-8", "surrogateescape").decode(self._encoding)
        raise UserError(
            f"{self._path}, line {self._first_stray}: not UTF-8, and the file is not in one other "
            "encoding throughout either. Save it as UTF-8."
        )


@cache  # a file is opened many times, and one warning will do
def _code_page(path: Path, version: int) -> str | None:
    sample = b""
    with _open_bytes(path) as raw:
        while len(sample) < _SAMPLE_BYTES and (line := raw.readline(_PIECE)):
            sample += b"" if line.isascii() else line
    as_utf8 = sample.decode("utf-8", "surrogateescape")
    strays = len(_STRAY_BYTE.findall(as_utf8))
    if len(_REAL_UTF8.findall(as_utf8)) >= strays:  # UTF-8 that is damaged
        return None
    era = chardet.EncodingEra.MODERN_WEB
    guesses = chardet.detect_all(sample, True, encoding_era=era, max_bytes=len(sample))
    western = next((g["confidence"] for g in guesses if g["encoding"] == "Windows-1252"), 0)
    # A few accented letters fit many code pages, and then the commonest is the likeliest.
    is_western = strays < 3 or western >= 0.45 * guesses[0]["confidence"]
    encoding = "Windows-1252" if is_western else guesses[0]["encoding"]
    if encoding:
        warn(
            f"{path.name} is not UTF-8, and is read as {encoding}. If it is not, save it as UTF-8."
        )
    return encoding
