"""JSON and JSON Lines, a value at a time and in bounded memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from byolkit.base.errors import UserError
from byolkit.base.lines import MAX_LINE_CHARACTERS, read_pieces
from byolkit.base.paths import data_suffix

MAX_VALUE_CHARACTERS = 200_000_000

_SPACE = re.compile(r"[\s\x1a]*")
_LONGEST_TOKEN = 16  # an error this near the buffer's end may only be a cut `false` or `\u00e9`
_READ_AHEAD = 1 << 16


def read_json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level value, or each item of a top-level list, with the line where it starts."""
    text = _Text(path)
    while text.peek():
        if not text.accept("["):
            yield text.line, text.value()
            continue
        while not text.accept("]"):
            if not text.peek():
                raise text.broken("the file ends inside a list")
            yield text.line, text.value()
            if not text.accept(",") and text.peek() not in ("]", ""):
                raise text.broken("expecting ',' or ']'")


class _Text:
    """A window on the file that grows until it holds the next value."""

    def __init__(self, path: Path) -> None:
        self._path = path
        is_lines = data_suffix(path) in (".jsonl", ".ndjson")
        self._limit = MAX_LINE_CHARACTERS if is_lines else MAX_VALUE_CHARACTERS
        self._pieces = read_pieces(path)
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._position = 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            spaces = _SPACE.match(self._buffer, self._position)
            assert spaces is not None
            self._advance(spaces.end())
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def accept(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self._buffer) - _LONGEST_TOKEN
                if (near_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                self._move_to_fault(error.pos)
                raise self.broken(error.msg.removesuffix(" at").lower()) from None
            except RecursionError:
                raise self.broken("nested too deeply; up to 500 levels are read") from None
            except ValueError:
                raise self.broken("a number with thousands of digits") from None
            if end < len(self._buffer) or not self._read_more():
                self._advance(end)
                return value

    def broken(self, cause: str) -> UserError:
        return UserError(
            f"{self._path}, line {self.line}: broken JSON ({cause}). Mend or remove it."
        )

    def _move_to_fault(self, position: int) -> None:
        """An unclosed line only shows on the next one, so blame the last line that was read."""
        self._advance(self._position + len(self._buffer[self._position : position].rstrip()))

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        parts = [self._buffer[self._position :]]
        if len(parts[0]) > self._limit:
            raise UserError(
                f"{self._path}, line {self.line}: one JSON value is longer than "
                f"{self._limit:,} characters. Save it as JSON Lines, one short example a line."
            )
        # Doubling keeps the time linear, though each try parses the value from its start.
        wanted = max(_READ_AHEAD, min(len(parts[0]), self._limit + 1 - len(parts[0])))
        for _, piece in self._pieces:
            parts.append(piece)
            wanted -= len(piece)
            if wanted <= 0:
                break
        if len(parts) == 1:
            return False
        self._buffer, self._position = "".join(parts), 0
        return True
