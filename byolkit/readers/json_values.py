"""JSON Lines, a line at a time, and JSON, a file at a time."""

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

_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


def read_json_values(path: Path) -> Iterator[tuple[str, Any]]:
    """Each top-level value or item of a top-level list, with its line: `3`, or `1, item 3`."""
    limit = MAX_DOCUMENT_CHARACTERS if data_suffix(path) == ".json" else MAX_LINE_CHARACTERS
    lines = itertools.dropwhile(lambda line: not line[1].strip(), read_lines(path, limit))
    start, first = next(lines, (1, ""))
    if re.fullmatch(r'\s*([{"].*[}"])?\s*', first):
        for number, line in itertools.chain([(start, first)], lines):
            yield from _values(path, line, number)
        return
    parts, size = [first], 0
    for _, line in lines:
        parts.append(line)
        if (size := size + len(line) + 1) > MAX_DOCUMENT_CHARACTERS:
            raise UserError(
                f"{path} is longer than JSON may be ({MAX_DOCUMENT_CHARACTERS:,} characters). "
                "Save it as JSON Lines, one example a line."
            )
    yield from _values(path, "\n".join(parts), start)


def _values(path: Path, text: str, line: int) -> Iterator[tuple[str, Any]]:
    """Several may follow each other, as jq writes them."""
    start = end = 0
    while (after := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, after), after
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
