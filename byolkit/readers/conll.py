"""CoNLL files: a word and its tags on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from byolkit.core.errors import UserError
from byolkit.core.lines import read_lines
from byolkit.readers.tables import Row

_HEADER = re.compile(r"(word|token)s? (tags?|labels?|ner|ner_tags)", re.IGNORECASE)


def read_conll(path: Path, words: int | None = None, tags: int | None = None) -> Iterator[Row]:
    """A row for each sentence: the list of its words, and the list of its tags.

    `words` and `tags` are the columns' indices, by default the first and the last. A file of words
    alone has None for tags.
    """
    word_column = words or 0
    tag_column = -1 if tags is None else tags
    widths = Counter(len(fields) for _, fields in _lines(path) if fields and fields[0] != "#")
    width = max(widths, key=lambda width: (widths[width], width), default=1)
    if width > 1 and max(word_column, tag_column) >= width:
        raise UserError(f"{path} has only {width} columns. Check --text_column and --label_column.")

    sentence: list[list[str]] = []
    start = 0  # the line where the sentence begins; 0 before the first
    for number, fields in _lines(path):
        if not fields:
            if sentence:
                tokens = [line[word_column] for line in sentence]
                labels = [line[tag_column] for line in sentence] if width > 1 else None
                yield Row(f"{path}, line {start}", (tokens, labels))
            sentence = []
            continue
        if not sentence and _is_comment(fields, width):
            continue
        if len(fields) != width:
            raise UserError(
                f"{path}, line {number}: {len(fields)} fields where other lines have {width}. "
                "Write one word and its tags on each line."
            )
        if not start and width > 1 and _is_header(fields[word_column], fields[tag_column]):
            continue
        if not sentence:
            start = number
        sentence.append(fields)


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each line's fields, and one blank line more at the end."""
    for number, line in read_lines(path):
        line = line.strip(" \t")
        fields = [field.strip(" ") for field in line.split("\t" if "\t" in line else " ")]
        is_break = not line.strip() or line.startswith("-DOCSTART-")
        yield number, [] if is_break else list(filter(None, fields))
    yield 0, []


def _is_header(word: str, tag: str) -> bool:
    return bool(_HEADER.fullmatch(f"{word} {tag}"))


def _is_comment(fields: list[str], width: int) -> bool:
    """`#` and `#hashtag` are words too, so a comment must not look like a word with its tags."""
    first, *others = fields
    if not first.startswith("#"):
        return False
    return len(fields) != width or first.startswith("# ") or (first == "#" and "=" in others)
