"""JSON Lines, read a line at a time, and JSON, read a file at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from byolkit.core.errors import UserError
from byolkit.core.lines import MAX_LINE_CHARACTERS, read_lines
from byolkit.core.paths import data_suffix

MAX_DOCUMENT_CHARACTERS = 200_000_000

Json = Any  # whatever the file holds, which its reader has yet to check

_NOT_SPACE = re.compile(r"\S")
_ONE_LINE_VALUE = re.compile(r'\s*([{"].*[}"])?\s*')


class WrittenNumber(float):
    """A number that prints as the file spelled it, so that the labels 1.1 and 1.10 stay apart."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __repr__(self) -> str:
        return self._spelling


_DECODER = json.JSONDecoder(parse_float=WrittenNumber)


def read_json_values(path: Path) -> Iterator[tuple[str, Json]]:
    """Each top-level value or item of a top-level list, with its line: `3`, or `1, item 3`."""
    limit = MAX_DOCUMENT_CHARACTERS if data_suffix(path) == ".json" else MAX_LINE_CHARACTERS
    lines = itertools.dropwhile(lambda line: not line[1].strip(), read_lines(path, limit))
    first_number, first_line = next(lines, (1, ""))
    if _ONE_LINE_VALUE.fullmatch(first_line):
        for number, line in itertools.chain([(first_number, first_line)], lines):
            yield from _values(path, line, number)
        return
    document = [first_line]
    size = 0
    for _, line in lines:
        document.append(line)
        size += len(line) + 1
        if size > MAX_DOCUMENT_CHARACTERS:
            raise UserError(
                f"{path} is longer than JSON may be ({MAX_DOCUMENT_CHARACTERS:,} characters). "
                "Save it as JSON Lines, one example a line."
            )
    yield from _values(path, "\n".join(document), first_number)


def _values(path: Path, text: str, line: int) -> Iterator[tuple[str, Json]]:
    """The values of a text that begins at `line`. Several may follow each other, as jq writes."""
    start = end = 0
    while opening := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, opening.start())
        start = opening.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line += text.count("\n", start, getattr(error, "pos", start))
            cause = getattr(error, "msg", "nested too deeply, or a number too long")
            raise UserError(
                f"{path}, line {line}: broken JSON ({cause.removesuffix(' at').lower()}). Mend it."
            ) from None
        if isinstance(value, list):
            yield from ((f"{line}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield str(line), value
