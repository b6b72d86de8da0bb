"""Word's .docx, with tracked changes accepted, and without hidden or struck-out text.

Its XML elements are renamed to HTML's, so that one function turns both formats into lines.
"""

import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from lxml import etree
from lxml.etree import _Element as Element

from byolkit.retrieval.documents import Line
from byolkit.retrieval.documents.blocks import lines_of

Styles = Mapping[str, Element]  # by their ids

_PART = re.compile(r"word/(document|footnotes|endnotes|styles)\d?\.xml")
_MAX_XML_BYTES = 500_000_000  # a small archive may unpack to far more than the memory holds
_MAX_STYLE_DEPTH = 10  # styles may be based on each other in a circle
_BODY_TEXT_LEVEL = 10  # Word's outline level for a paragraph that is no heading

_TAGS = {"p": "p", "tbl": "table", "tr": "tr", "tc": "td", "br": "br", "cr": "br", "sup": "sup"}
_CHARACTERS = {"tab": " ", "ptab": " ", "noBreakHyphen": "-", "den": "/"}
# The font Symbol, by the last two hexadecimal digits of a character's code.
_SYMBOLS = dict(zip(range(0x61, 0x7B), "αβχδεφγηιϕκλµνοπθρστυϖωξψζ", strict=True))
_SYMBOLS |= dict(zip(b"DW\xa3\xb0\xb1\xb3\xb4", "ΔΩ≤°±≥\xd7", strict=True))
# Deleted and moved text, a drawing's second form, phonetic guides, and earlier formatting.
_UNSEEN_ELEMENTS = ("{*}del", "{*}moveFrom", "{*}Fallback", "{*}rt", "{*}pPrChange")
_UNSEEN_FORMATS = ("vanish", "strike", "dstrike")
_OFF = ("0", "false", "off")


def read_word(file: Path) -> list[Line]:
    """Return the lines of the body, and then those of the footnotes and endnotes."""
    parts = _xml_parts(file)
    definitions = parts.pop("styles").findall("{*}style") if "styles" in parts else []
    styles = {_value(style, ".", "styleId"): style for style in definitions}
    lines = []
    for part in [parts.pop("document"), *parts.values()]:
        unseen_runs = [run for run in part.iter("{*}r") if _is_unseen(run, styles)]
        for node in [*part.iter(*_UNSEEN_ELEMENTS), *unseen_runs]:
            node.clear()
        for node in list(part.iter(etree.Element)):
            _rename_to_html(node, styles)
        lines += [Line("", level=1), *lines_of(part)]  # the notes are not under the last heading
    return [line._replace(first=0, last=0) for line in lines]


def _xml_parts(file: Path) -> dict[str, Element]:
    parser = etree.XMLParser(resolve_entities=False)
    parts = {}
    with zipfile.ZipFile(file) as archive:
        size = sum(entry.file_size for entry in archive.filelist if ".xml" in entry.filename)
        if size > _MAX_XML_BYTES:
            raise ValueError(f"it unpacks to more than {_MAX_XML_BYTES // 10**6} MB")
        for name in archive.namelist():
            if found := _PART.fullmatch(name):
                parts[found[1]] = etree.XML(archive.read(name), parser)
    if "document" not in parts:
        raise ValueError("it is an archive without a Word document in it")
    return parts


def _is_unseen(run: Element, styles: Styles) -> bool:
    """A run's own format wins over its style's, and that over its paragraph's style's."""
    paragraph = next(run.iterancestors("{*}p"), run)
    owners = [
        run,
        *_style_and_bases(_value(run, "{*}rPr/{*}rStyle"), styles),
        *_style_and_bases(_value(paragraph, "{*}pPr/{*}pStyle"), styles),
    ]
    formats = [found for owner in owners for found in owner.iterfind("{*}rPr")]
    for name in _UNSEEN_FORMATS:
        switches = [switch for found in formats for switch in found.iterfind(f"{{*}}{name}")]
        if switches and _value(switches[0], ".") not in _OFF:
            return True
    return False


def _style_and_bases(style_id: str, styles: Styles) -> Iterator[Element]:
    for _ in range(_MAX_STYLE_DEPTH):
        if style_id not in styles:
            return
        yield styles[style_id]
        style_id = _value(styles[style_id], "{*}basedOn")


def _rename_to_html(node: Element, styles: Styles) -> None:
    name = etree.QName(node).localname
    node.tag = _TAGS.get(name, "span")
    node.tail = None
    if name != "t":  # other elements hold only white space, or a field's code
        node.text = _CHARACTERS.get(name)
    if name == "p" and 0 < (level := _outline_level(node, styles)) < _BODY_TEXT_LEVEL:
        node.tag = f"h{min(level, 6)}"
    elif name == "r" and _value(node, "{*}rPr/{*}vertAlign") == "superscript":
        node.tag = "sup"
    elif name == "sym" and _value(node, ".", "font") == "Symbol":
        node.text = _SYMBOLS.get(int(_value(node, ".", "char")[-2:], 16), " ")
    elif name == "ddList":  # a form's drop-down list shows its chosen entry
        entries = [_value(entry, ".") for entry in node.iterfind("{*}listEntry")]
        chosen = int(_value(node, "{*}result") or 0)
        node.text = entries[chosen] if chosen < len(entries) else None
    elif name == "gridBefore":  # the cells that a row leaves out
        node.tag = "td"
        node.set("colspan", _value(node, "."))
    elif name == "tc":
        node.set("colspan", _value(node, "{*}tcPr/{*}gridSpan"))
        if node.find("{*}tcPr/{*}vMerge") is not None:
            node.set("merged", _value(node, "{*}tcPr/{*}vMerge") or "continue")


def _outline_level(paragraph: Element, styles: Styles) -> int:
    """1 for a top heading, or 0. A style's id is in the writer's language, its name in English."""
    style_id = _value(paragraph, "{*}pPr/{*}pStyle")
    for owner in [paragraph, *_style_and_bases(style_id, styles)]:
        if level := _level_by_name(_value(owner, "{*}name")):
            return level
        if (outline := _value(owner, "{*}pPr/{*}outlineLvl")).isdecimal():
            return int(outline) + 1
    return _level_by_name(style_id)


def _level_by_name(style: str) -> int:
    found = re.fullmatch(r"(?i)heading ?(\d)|title", style)
    return int(found[1] or 1) if found else 0


def _value(node: Element, path: str, attribute: str = "val") -> str:
    """The attribute, in any namespace, of the first element at `path`; or an empty string."""
    for found in node.iterfind(path):
        for name, value in found.items():
            if name.endswith(attribute):
                return value
    return ""
