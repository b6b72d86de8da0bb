"""Documents as a reader sees them: lines of text, each with its place in the file."""

from typing import NamedTuple


class Line(NamedTuple):
    text: str
    first: int = 0  # its lines in the file, or its page in a PDF; 0 where a format has neither
    last: int = 0
    level: int = 0  # of a heading, from 1
    context: str = ""  # what it makes no sense without: its table's head, or the term it defines
