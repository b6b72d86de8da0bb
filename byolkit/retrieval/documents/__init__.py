"""Documents as a reader sees them: lines of text, each with its place in the file."""

from typing import NamedTuple


class Line(NamedTuple):
    """One line of a document, in any format."""

    text: str
    first: int = 0  # its first line in the file, or its page in a PDF; 0 if the format has neither
    last: int = 0
    level: int = 0  # 1 for a top heading, 2 for the next level, and 0 for ordinary text
    context: str = ""  # what the line needs to make sense: its table's head, or the term it defines
