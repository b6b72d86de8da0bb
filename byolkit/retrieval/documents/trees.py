"""HTML without its furniture, and Word, whose XML is renamed to HTML's."""

import itertools
import re
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import webencodings
from lxml import etree

from byolkit.core.lines import read_lines
from byolkit.retrieval.documents import Line

_CHARSET = re.compile(rb"<(?:meta|\?xml)[^>]*?(?:charset|encoding)\s*=\s*[\"']?([\w:-]+)", re.I)
_FURNITURE = etree.XPath(
    """//comment() | //*[
        re:test(name(), '^(title|script|style|nav|template|noscript|iframe|select|dialog|r[tp])$')
        or @hidden[. != 'until-found'] or @role[re:test(., '^(navigation|search|contentinfo)$')]
        or @style[re:test(., 'display *: *none')] or @class[re:test(., $classes)]
        or self::a[starts-with(@href, '#')][. = '#' or . = '¶']
        or not(ancestor::article or ancestor::main or ancestor::section or ancestor::blockquote)
        and (
            self::header[not(.//h1 | .//h2)][not(ancestor::div and (preceding::h1 or preceding::p))]
            or self::footer[not(ancestor::div[1][header//h3 or following::p[node()][1]])]
            or self::aside[../main] or self::ul[ancestor::header]
        )
    ][not(self::html or self::body or .//main)]""",
    namespaces={"re": "http://exslt.org/regular-expressions"},
)
# What Sphinx, docutils, DocBook, MkDocs and Docusaurus put around a page and into its headings.
_CLASSES = r"(^| )(headerlink|hash-link|sphinxsidebar|nav(head|foot)er|toc|linenos|sr-only)( |$)"
_CLASSES += r"|^footer$|contents (local |topic)"
_BLOCKS = re.compile(
    "p|div|section|article|main|aside|header|footer|blockquote|figure|figcaption|address|details"
    "|summary|form|fieldset|legend|button|center|hr|[uod]l|li|d[td]|h[1-6]|pre|table|caption|t[rdh]"
)
_IN_LAYOUT_TABLES = """.//table | .//pre | .//h1 | .//h2 | .//h3
    | .//text()[normalize-space()][not(ancestor::tr | ancestor::caption)]"""
_WORD_TAGS = {
    "p": "p",
    "tbl": "table",
    "tr": "tr",
    "tc": "td",
    "br": "br",
    "cr": "br",
    "sup": "sup",
}
_WORD_SIGNS = {"tab": " ", "ptab": " ", "noBreakHyphen": "-", "den": "/"}
# The font Symbol, by the last two hexadecimal digits of a character's code.
_SYMBOLS = dict(zip(range(0x61, 0x7B), "αβχδεφγηιϕκλµνοπθρστυϖωξψζ", strict=True))
_SYMBOLS |= dict(zip(b"DW\xa3\xb0\xb1\xb3\xb4", "ΔΩ≤°±≥\xd7", strict=True))
_WORD_UNSEEN = """//*[local-name() = 'del' or local-name() = 'moveFrom' or local-name() = 'Fallback'
    or local-name() = 'rt' or local-name() = 'pPrChange']"""
_MAX_XML_BYTES = 500_000_000


def read_html(file: Path) -> list[Line]:
    """Its `<title>` is its heading if it has no `<h1>`."""
    content = file.read_bytes()
    named = _CHARSET.search(content[:4096])
    encoding = webencodings.lookup(named[1].decode()) if named else None
    is_utf8 = not content.isascii() and "\ufffd" not in content.decode("utf-8", "replace")
    if encoding and not (is_utf8 or encoding.name.startswith("utf")):
        text = webencodings.decode(content, encoding)[0]
    else:
        text = "\n".join(line for _, line in read_lines(file))
    # In XHTML a script may close itself, and the parser stops at the first </html>.
    text = re.sub(r"(?i)<(?:script|title|iframe)\b[^<>]*/>|</(?:body|html)>", "", text)
    root = etree.HTML(f"{text}<p>".encode(), etree.HTMLParser(encoding="utf-8", huge_tree=True))
    title = " ".join((root.findtext("head/title") or "").split())
    for node in _FURNITURE(root, classes=_CLASSES):
        breaks = etree.tostring(node, with_tail=False).count(b"\n") * isinstance(node.tag, str)
        node.clear(keep_tail=True)
        node.text = "\n" * breaks
    lines = _Page(root).lines
    return lines if any(line.level == 1 for line in lines) else [Line(title, level=1), *lines]


def read_word(file: Path) -> list[Line]:
    """The body and then the notes, with tracked changes accepted."""
    with zipfile.ZipFile(file) as archive:
        if sum(p.file_size for p in archive.filelist if ".xml" in p.filename) > _MAX_XML_BYTES:
            raise ValueError(f"it unpacks to more than {_MAX_XML_BYTES // 10**6} MB")
        parts = {
            found[1]: etree.XML(archive.read(name), etree.XMLParser(resolve_entities=False))
            for name in archive.namelist()
            if (found := re.fullmatch(r"word/(document|footnotes|endnotes|styles)\d?\.xml", name))
        }
    styles = parts.pop("styles").findall("{*}style") if "styles" in parts else []
    by_id = {_value(style, ".", "styleId"): style for style in styles}
    lines = []
    for name in sorted(parts, key=lambda name: name != "document"):
        hidden = [run for run in parts[name].iter("{*}r") if _is_hidden(run, by_id)]
        for node in [*parts[name].xpath(_WORD_UNSEEN), *hidden]:
            node.clear()
        for node in list(parts[name].iter(etree.Element)):
            _rename(node, by_id)
        lines += [Line("", level=1), *_Page(parts[name]).lines]
    return [line._replace(first=0, last=0) for line in lines]


def _is_hidden(run: Any, styles: dict[str, Any]) -> bool:
    """By its own mark, or else by its style's or its paragraph's style's."""
    named = _value(run, "{*}rPr/{*}rStyle"), _value(run.getparent(), "{*}pPr/{*}pStyle")
    for owner in [run, *(styles[name] for name in named if name in styles)]:
        if (mark := owner.find("{*}rPr/{*}vanish")) is not None:
            return _value(mark, ".") not in ("0", "false")
    return False


def _rename(node: Any, styles: dict[str, Any]) -> None:
    name = etree.QName(node).localname
    node.text, node.tail = node.text if name == "t" else _WORD_SIGNS.get(name), None
    node.tag = _WORD_TAGS.get(name, "span")
    if name == "p" and 0 < (level := _word_level(node, styles)) < 10:
        node.tag = f"h{min(level, 6)}"
    elif name == "r" and _value(node, "{*}rPr/{*}vertAlign") == "superscript":
        node.tag = "sup"
    elif name == "sym" and _value(node, ".", "font") == "Symbol":
        node.text = _SYMBOLS.get(int(_value(node, ".", "char")[-2:], 16), " ")
    elif name == "gridBefore":  # the cells that a row leaves out
        node.tag, node.attrib["colspan"] = "td", _value(node, ".")
    elif name == "tc":
        node.set("colspan", _value(node, "{*}tcPr/{*}gridSpan"))
        if node.find("{*}tcPr/{*}vMerge") is not None:
            node.set("merged", _value(node, "{*}tcPr/{*}vMerge") or "continue")


def _word_level(node: Any, styles: dict[str, Any]) -> int:
    """A style's id is in the writer's language, and its name in English."""
    for _ in range(10):  # the paragraph, its style, and those that that is based on
        key = _value(node, "{*}pPr/{*}pStyle") or _value(node, "{*}basedOn")
        if (outline := _value(node, "{*}pPr/{*}outlineLvl")).isdecimal():
            return int(outline) + 1
        node = styles.get(key, etree.Element("none"))
        if named := re.fullmatch(r"(?i)heading ?(\d)|title", _value(node, "{*}name") or key):
            return int(named[1] or 1)
    return 0


def _value(node: Any, path: str, name: str = "val") -> str:
    values = (v for found in node.iterfind(path) for k, v in found.items() if k.endswith(name))
    return next(values, "")


class _Page:
    """A block is a line, with an empty one after it."""

    def __init__(self, root: Any) -> None:
        self.lines: list[Line] = []
        self._text, self._first, self._last, self._at = "", 0, 0, 1
        self._walk(root)
        self._end_line()

    def _walk(self, node: Any) -> None:
        tag = node.tag if isinstance(node.tag, str) else ""
        self._at, is_block = max(self._at, node.sourceline or 0), _BLOCKS.fullmatch(tag)
        if is_block or tag == "br":
            self._end_line()
        start = len(self.lines)
        if tag == "pre":
            self._code(node)
        elif tag == "table" and not node.xpath(_IN_LAYOUT_TABLES):
            self._table(node)
        elif is_block and (tag == "dt" or tag[1:].isdigit()):
            self.lines.append(self._as_one(node)._replace(level=int(tag[1:].strip("dt") or 0)))
        else:
            raised = "".join(node.itertext()) if tag == "sup" else ""
            self._text += "^" * any(map(str.isdigit, raised))
            self._inside(node, ends_line=bool(is_block))
        if tag == "dd" and start:
            term = self.lines[start - 1].context or self.lines[start - 1].text
            self.lines[start:] = [n._replace(context=n.context or term) for n in self.lines[start:]]
        if is_block and tag not in ("dt", "li") and self.lines and self.lines[-1].text:
            self.lines.append(Line("", context=self.lines[-1].context))

    def _code(self, block: Any) -> None:
        """A `<br>` or `<div>` ends a row, but no line of the file."""
        for mark in block.iter("br", "div"):
            mark.tail = f"\r{mark.tail or ''}"
        for number, line in enumerate("".join(block.itertext()).split("\n"), self._at):
            rows = line.removesuffix("\r").split("\r")
            self.lines += [Line(row.rstrip(), number, number) for row in rows]

    def _inside(self, node: Any, *, ends_line: bool) -> None:
        self._write(node.text or "")
        for child in node:
            self._walk(child)
            self._write(child.tail or "")
        if ends_line:
            self._end_line()

    def _write(self, text: str) -> None:
        if text.strip():
            self._first = self._first or self._at + text.count("\n", 0, -len(text.lstrip()))
            self._last = self._at + text.rstrip().count("\n")
        self._text, self._at = self._text + text, self._at + text.count("\n")

    def _end_line(self) -> None:
        if text := " ".join(self._text.split()):
            self.lines.append(Line(text, self._first, self._last))
        self._text, self._first = "", 0

    def _as_one(self, node: Any) -> Line:
        start = len(self.lines)
        first = self._at = max(self._at, node.sourceline or 0)
        self._inside(node, ends_line=True)
        text = " ".join(line.text for line in self.lines[start:] if line.text)
        del self.lines[start:]
        return Line(text, first, max(first, self._last))

    def _table(self, table: Any) -> None:
        """A cell that spans others stands in each, so that every row has all its columns."""
        self.lines += map(self._as_one, table.iter("caption"))
        grid, head = defaultdict[int, dict[int, str]](dict), list[str]()
        for number, row in enumerate(table.iter("tr")):
            first, free = max(self._at, row.sourceline), itertools.count()
            for cell in row.iter("td", "th"):
                text = self._as_one(cell).text
                column = next(c for c in free if c not in grid[number])
                if cell.get("merged") == "continue":
                    text = grid[number - 1].get(column, "")
                for down, across in itertools.product(_span(cell, "row"), _span(cell, "col")):
                    grid[number + down][column + across] = text * (not across or len(text) < 60)
            cells = [grid[number].get(c, "") for c in range(max(grid[number], default=-1) + 1)]
            text = f"| {' | '.join(cells)} |" * any(cells)
            self.lines.append(Line(text, first, max(first, self._last), 0, "\n".join(head)))
            if len(head) == number and (not number or (row.find("td") is None and number < 3)):
                head.append(text)


def _span(cell: Any, way: str) -> range:
    written = cell.get(f"{way}span", "")
    return range(min(max(int(written), 1), 200) if written.isdecimal() else 1)
