"""HTML as a reader can see it: with closed tabs and answers, and without the site's boilerplate.

Where the markup leaves a doubt, text stays, since a lost answer is worse than an indexed menu.
"""

import re
from collections.abc import Iterable
from pathlib import Path

import chardet
from lxml import etree
from lxml.etree import _Element as Element

from byolkit.retrieval.documents import Line
from byolkit.retrieval.documents.blocks import lines_of

_NEVER_INDEXED = {"title", "script", "style", "nav", "template", "noscript", "iframe", "select"}
_NEVER_INDEXED |= {"rt", "rp", "del", "s", "strike"}
_BOILERPLATE_ROLES = {"navigation", "search", "contentinfo"}
# What Sphinx, docutils, DocBook, MkDocs and Docusaurus put around a page and into its headings.
_BOILERPLATE_CLASS = re.compile(
    r"(^| )(headerlink|hash-link|sphinxsidebar|nav(head|foot)er|toc|linenos|sr-only)( |$)"
    r"|contents (local |topic)"
)
_STRUCK_OUT = re.compile(r"(?i)(text-decoration(-line)? *:[^;]*|^| )line-through")
_HIDDEN = re.compile(r"(?i)display *: *none|visibility *: *hidden")
# A word in these attributes of a part that opens on a click, of its title, or of their widget.
_NAMING_ATTRIBUTES = ("class", "id", "role", "itemprop", "data-state")
_WIDGET = re.compile(
    r"(?i)(?<![a-z])(tab(s|bed|pan\w*|content|item)?|accordion\w*|faqs?|answer|collaps\w*|toggle"
    r"|panel?|spoiler|expand\w*|disclosure|slides?|more|question|region|closed)(?![a-z])"
)
# What may open the hidden part that follows it.
_CONTROLS = etree.XPath(
    """descendant-or-self::*[self::button or self::summary or self::label or self::dt
    or self::h3 or self::h4 or self::h5 or self::h6
    or @onclick or @aria-expanded or @role = 'button' or @role = 'tab']"""
)
_REFERENCES = etree.XPath(
    "//@aria-controls | //@onclick | //@popovertarget | //@commandfor"
    " | //@href[starts-with(., '#')] | //@*[starts-with(name(), 'data-')]"
)
# A header or footer inside one of these belongs to it, and not to the page.
_SECTIONS = {"article", "main", "section", "blockquote", "aside", "figure", "li", "td", "details"}
_LEFT_OPEN = {"p", "wbr", "source", "track", "embed"}  # the parser nests what follows inside these
_CARD_CLASS = re.compile(r"(?i)card")
_WHOLE_PAGE = 0.9  # an element with the title and this fraction of the text wraps the page


def read_html(file: Path) -> list[Line]:
    """Return the page's lines. Its `<title>` is the top heading if it has no `<h1>`."""
    # In XHTML a script may close itself, and the parser would stop at the first </html>.
    text = re.sub(r"(?i)<(?:script|title|iframe)\b[^<>]*/>|</(?:body|html)>", "", _decoded(file))
    root = etree.HTML(f"{text}<p>".encode(), etree.HTMLParser(encoding="utf-8", huge_tree=True))
    title = " ".join((root.findtext("head/title") or "").split())
    referenced = set(re.findall(r"[\w:-]+", " ".join(_REFERENCES(root))))
    _remove([node for node in root.iter() if _is_unseen(node, referenced)])
    _remove(_page_headers_and_footers(root))
    lines = lines_of(root)
    return lines if any(line.level == 1 for line in lines) else [Line(title, level=1), *lines]


def _decoded(file: Path) -> str:
    """chardet follows the page's `<meta charset>`, unless the bytes contradict it."""
    content = file.read_bytes()
    era = chardet.EncodingEra.MODERN_WEB
    guess = chardet.detect(
        content, encoding_era=era, max_bytes=len(content) + 1, prefer_superset=True
    )
    text = content.decode(guess["encoding"] or "utf-8", "replace")
    if "\0" in text:
        raise ValueError("it is damaged, or is not text")
    return re.sub(r"\r\n?", "\n", text)


def _remove(nodes: Iterable[Element]) -> None:
    """Leave only their line breaks, so that what follows keeps its line numbers."""
    for node in nodes:
        if node.tag in ("html", "body") or node.find(".//main") is not None:
            continue
        is_element = isinstance(node.tag, str)
        breaks = etree.tostring(node, with_tail=False).count(b"\n") if is_element else 0
        node.clear(keep_tail=True)
        node.text = "\n" * breaks


def _is_unseen(node: Element, referenced: set[str]) -> bool:
    """`referenced` has every word with which a link, a button or a script may name an id."""
    if not isinstance(node.tag, str):  # a comment
        return True
    classes = node.get("class", "")
    is_boilerplate = (
        node.tag in _NEVER_INDEXED
        or node.get("role") in _BOILERPLATE_ROLES
        or _BOILERPLATE_CLASS.search(classes)
    )
    is_permalink = node.get("href", "").startswith("#") and node.text in ("#", "¶")
    return bool(
        (is_boilerplate and not _holds_tab_titles(node))
        or is_permalink
        or _STRUCK_OUT.search(f"{classes} {node.get('style', '')}")
        or (_is_hidden(node) and not _can_be_opened(node, referenced))
    )


def _holds_tab_titles(node: Element) -> bool:
    return node.tag == "nav" and node.find(".//*[@role='tab']") is not None


def _is_hidden(node: Element) -> bool:
    return bool(
        node.get("hidden") not in (None, "until-found")
        or _HIDDEN.search(node.get("style", ""))
        or (node.tag == "dialog" and node.get("open") is None)
    )


def _can_be_opened(node: Element, referenced: set[str]) -> bool:
    """Whether a hidden element is a closed tab, an FAQ's answer, or the like."""
    if node.get("id") in referenced or {"aria-labelledby", "x-show", "data-tab"} & set(node.keys()):
        return True
    # The hidden parts of one widget may follow each other, after its controls.
    siblings = node.itersiblings(etree.Element, preceding=True)
    before = next((sibling for sibling in siblings if not _is_hidden(sibling)), None)
    if before is not None and (_CONTROLS(before) or _text(before).endswith("?")):
        return True
    # A framework may put a wrapper or two between the widget and its part.
    nearby = node.xpath(
        ". | preceding-sibling::*[1] | ancestor::*[position() <= 2][not(self::body or self::html)]"
    )
    names = " ".join(part.get(key, "") for part in nearby for key in _NAMING_ATTRIBUTES)
    return bool(_WIDGET.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", names)))


def _page_headers_and_footers(root: Element) -> list[Element]:
    """Those of the page itself. A header that holds the page's title loses only its menus."""
    candidates = root.xpath("//header | //footer | //*[@class = 'footer']")
    candidates += filter(_is_menu, root.xpath("//aside[../main]"))
    page_length = _content_length(root)
    found: list[Element] = []
    for node in candidates:
        if not _belongs_to_page(node, page_length):
            continue
        has_title = node.tag == "header" and node.xpath(".//h1 | .//h2")
        found += node.findall(".//ul") if has_title else [node]
    return found


def _is_menu(node: Element) -> bool:
    """Whether most of its text is links."""
    return sum(len(_text(link)) for link in node.iter("a")) > len(_text(node)) / 2


def _belongs_to_page(node: Element, page_length: int) -> bool:
    """False if it belongs to a section or a card: a container that is less than the page."""
    ancestors = list(node.iterancestors())
    for ancestor in ancestors:
        is_card = ancestor.tag != "body" and _CARD_CLASS.search(ancestor.get("class", ""))
        if is_card or ancestor.tag in _SECTIONS:
            return False
    length = len(_text(node))
    containers = (parent for parent in ancestors if parent.tag not in _LEFT_OPEN)
    container = next((parent for parent in containers if len(_text(parent)) > length), None)
    if container is None:  # the page has no other text
        return False
    if container.tag in ("body", "html") or container.find(".//main") is not None:
        return True
    is_large = _content_length(container) >= _WHOLE_PAGE * page_length
    return is_large and container.xpath(".//h1 and count(.//h1) = count(//h1)")


def _content_length(node: Element) -> int:
    """The number of its characters outside any header and footer."""
    texts = node.xpath(".//text()[not(ancestor::header or ancestor::footer)]")
    return sum(len(text.strip()) for text in texts)


def _text(node: Element) -> str:
    return node.xpath("normalize-space()")
