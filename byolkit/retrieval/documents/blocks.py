"""From a tree of HTML elements to lines. Word documents come here too, renamed to HTML's tags."""

import itertools
import re
from collections import defaultdict

from lxml.etree import _Element as Element

from byolkit.retrieval.documents import Line

_BLOCK = re.compile(
    "p|div|section|article|main|aside|header|footer|blockquote|figure|figcaption|address|details"
    "|summary|form|fieldset|legend|button|dialog|center|hr|[uod]l|li|d[td]|h[1-6]|pre|table"
    "|caption|t[rdh]"
)
_HEADING_LEVELS = {f"h{level}": level for level in range(1, 7)}
# A table that holds any of these lays out a page, and has no rows of data.
_IN_LAYOUT_TABLES = """.//table | .//pre | .//h1 | .//h2 | .//h3
    | .//text()[normalize-space()][not(ancestor::td | ancestor::th | ancestor::caption)]"""
_MAX_HEAD_ROWS = 3
_MAX_REPEATED_CELL = 60  # characters; a longer cell that spans columns stands in the first alone
_MAX_SPAN = 200  # so that colspan="9999999" cannot fill the memory


def lines_of(root: Element) -> list[Line]:
    """Each block becomes one line, with an empty line after it, and each row of a table too."""
    writer = _LineWriter()
    writer.write_element(root)
    writer.end_line()
    return writer.lines


class _LineWriter:
    """Walks the tree, and counts the file's lines as it goes."""

    def __init__(self) -> None:
        self.lines: list[Line] = []
        self._position = 1  # the line of the file that the walk has reached
        # The line that is being gathered, and where its text begins and ends in the file.
        self._text = ""
        self._first = 0
        self._last = 0

    def write_element(self, node: Element) -> None:
        tag = node.tag if isinstance(node.tag, str) else ""
        is_block = bool(_BLOCK.fullmatch(tag))
        self._position = max(self._position, node.sourceline or 0)
        if is_block or tag == "br":
            self.end_line()
        start = len(self.lines)
        if tag == "pre":
            self._write_code(node)
        elif tag == "table" and not node.xpath(_IN_LAYOUT_TABLES):
            self._write_table(node)
        elif tag == "dt" or tag in _HEADING_LEVELS:
            self.lines.append(self._as_one_line(node)._replace(level=_HEADING_LEVELS.get(tag, 0)))
        else:
            if tag == "sup" and any(map(str.isdigit, "".join(node.itertext()))):
                self._text += "^"
            self._write_content(node)
            if is_block:
                self.end_line()
        if tag == "dd" and start:
            term = self.lines[start - 1].context or self.lines[start - 1].text
            self.lines[start:] = [
                line._replace(context=line.context or term) for line in self.lines[start:]
            ]
        if is_block and tag not in ("dt", "li") and self.lines and self.lines[-1].text:
            self.lines.append(Line("", context=self.lines[-1].context))

    def end_line(self) -> None:
        if text := " ".join(self._text.split()):
            self.lines.append(Line(text, self._first, self._last))
        self._text = ""
        self._first = 0

    def _write_content(self, node: Element) -> None:
        self._write_text(node.text or "")
        for child in node:
            self.write_element(child)
            self._write_text(child.tail or "")

    def _write_text(self, text: str) -> None:
        if text.strip():
            leading_breaks = text.count("\n", 0, -len(text.lstrip()))
            self._first = self._first or self._position + leading_breaks
            self._last = self._position + text.rstrip().count("\n")
        self._text += text
        self._position += text.count("\n")

    def _write_code(self, block: Element) -> None:
        """A `<br>` or `<div>` ends a row of the code, but no line of the file."""
        for mark in block.iter("br", "div"):
            mark.tail = f"\r{mark.tail or ''}"
        for number, line in enumerate("".join(block.itertext()).split("\n"), self._position):
            rows = line.removesuffix("\r").split("\r")
            self.lines += [Line(row.rstrip(), number, number) for row in rows]

    def _as_one_line(self, node: Element) -> Line:
        """The element's whole text, which is not added to `lines`."""
        start = len(self.lines)
        first = self._position = max(self._position, node.sourceline or 0)
        self._write_content(node)
        self.end_line()
        text = " ".join(line.text for line in self.lines[start:] if line.text)
        del self.lines[start:]
        return Line(text, first, max(first, self._last))

    def _write_table(self, table: Element) -> None:
        """A cell that spans others stands in each of them, so every row has all its columns."""
        self.lines += [self._as_one_line(caption) for caption in table.iter("caption")]
        grid: defaultdict[int, dict[int, str]] = defaultdict(dict)  # by row, and then by column
        head: list[str] = []
        for number, row in enumerate(table.iter("tr")):
            first = max(self._position, row.sourceline or 0)
            self._place_cells(row, number, grid)
            width = max(grid[number], default=-1) + 1
            cells = [grid[number].get(column, "") for column in range(width)]
            text = f"| {' | '.join(cells)} |" if any(cells) else ""
            self.lines.append(Line(text, first, max(first, self._last), context="\n".join(head)))
            has_only_headers = row.find("td") is None and number < _MAX_HEAD_ROWS
            if len(head) == number and (number == 0 or has_only_headers):
                head.append(text)

    def _place_cells(self, row: Element, number: int, grid: dict[int, dict[int, str]]) -> None:
        free_columns = (column for column in itertools.count() if column not in grid[number])
        for cell in row.iter("td", "th"):
            text = self._as_one_line(cell).text
            column = next(free_columns)
            if cell.get("merged") == "continue":  # Word's way to span rows
                text = grid[number - 1].get(column, "")
            for down, across in itertools.product(_span(cell, "rowspan"), _span(cell, "colspan")):
                is_left_out = across > 0 and len(text) >= _MAX_REPEATED_CELL
                grid[number + down][column + across] = "" if is_left_out else text


def _span(cell: Element, attribute: str) -> range:
    written = cell.get(attribute, "")
    return range(min(max(int(written), 1), _MAX_SPAN) if written.isdecimal() else 1)
