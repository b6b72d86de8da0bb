"""Text files in any common encoding, compression and line ending."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from byolkit.errors import UserError, first_line

MAX_LINE_CHARACTERS = 10_000_000

_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BINARY_STARTS = (
    b"PK\x03\x04",
    b"%PDF-",
    b"\xd0\xcf\x11\xe0",
    b"\xff\xd8\xff",
    b"\x89PNG",
    b"PAR1",
)
_PIECE = 1 << 20

# "surrogateescape" turns each byte that is not UTF-8 into one of these code points.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_MANY_STRAY_BYTES = re.compile("[^\x00-\x7f]{5}")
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
    legacy = _Windows1252(path)
    with _open_bytes(path) as raw:
        encoding = _encoding(raw.read(4096))
        if encoding is None:
            raise UserError(
                f"{path} is not a text file. Save it as plain text, CSV or JSON Lines, in UTF-8."
            )
        raw.seek(0)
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
    with _open_bytes(path) as raw:
        return _encoding(raw.read(4096)) is None


@contextmanager
def _open_bytes(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            start = file.read(8)
        opener = next((f for magic, f in _DECOMPRESSORS.items() if start.startswith(magic)), open)
        with opener(path, "rb") as file:
            yield file
    except FileNotFoundError:
        raise UserError(f"there is no file {path}. Check the path.") from None
    except (PermissionError, IsADirectoryError) as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Name a readable file.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        raise UserError(
            f"{path} is cut short or damaged ({first_line(error)}). Copy or export it again."
        ) from None


def _encoding(start: bytes) -> str | None:
    """Judged from a file's first bytes; None if they are not text."""
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if start.startswith(_BINARY_STARTS):
        return None
    if start.count(b"\0") <= (len(start) > 8):  # a stray one is reported with its line
        return "utf-8"
    # UTF-16 without a mark: spaces and Latin letters put a zero in every other byte.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 20, 10 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


class _Windows1252:
    """Reads what is not UTF-8 as Windows-1252, as long as the whole file bears that out."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen_utf8 = False
        self._first_stray: int | None = None

    def mend(self, piece: str, number: int) -> str:
        has_stray = bool(_STRAY_BYTE.search(piece))
        if has_stray and self._first_stray is None:
            self._first_stray = number
        self._seen_utf8 = self._seen_utf8 or bool(_REAL_UTF8.search(piece))
        if self._first_stray is None:
            return piece
        # Long runs of such bytes are Cyrillic, Greek or an Asian script in some other code page.
        if not self._seen_utf8 and not _MANY_STRAY_BYTES.search(piece):
            try:
                return piece.encode("utf-8", "surrogateescape").decode("cp1252")
            except UnicodeDecodeError:
                pass
        raise UserError(
            f"{self._path}, line {self._first_stray}: not UTF-8, and the file is not Windows-1252 "
            "throughout either. Save it as UTF-8."
        )
