"""Markdown and MDX. Code stays as it is; addresses, tags, comments and struck-out text go.

Every replacement keeps the line breaks of what it replaces, so each line keeps its number.
"""

import html
import itertools
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import regex
import yaml
from markdown_it import MarkdownIt
from markdown_it.token import Token
from markdown_it.utils import EnvType

from byolkit.retrieval.documents import Line

_BLOCKS = MarkdownIt().enable("table").disable("inline")
# MDX has no HTML blocks, and an indented line in it is not code.
_MDX_BLOCKS = MarkdownIt().enable("table").disable(["inline", "code", "html_block"])
_INLINE = MarkdownIt().disable("html_inline")
_PROSE_TOKENS = ("paragraph_open", "tr_open", "html_block")
_FRONT_MATTER = regex.compile(r"(?s)(---|\+\+\+) *\n(.{1,20000}?)\n\1 *(?=\n|\Z)")

# Parts of the patterns below.
_IN_PARAGRAPH = r"(?: (?! \n[ \t]*\n ) . )"
_CODE = rf"(?P<ticks> `++ ) {_IN_PARAGRAPH}{{1,2000}}? (?P=ticks)"
_ESCAPE = r"\\ [[:punct:]]"

# What is never shown. These may hold blank lines, so they go before the text is split into blocks.
_COMMENT = regex.compile(
    rf"""(?smx) (?P<literal> {_CODE} | {_ESCAPE} )
    | <!-- {_IN_PARAGRAPH}*? --> | (?<= ^ [ \t>]* ) <!-- .*? -->
    | \{{ \s* /\* (?: (?! \*/ ) . )*+ \*/ \s* \}}
    | \{{%-? \s* comment \s* -?%\}} .*? \{{%-? \s* endcomment \s* -?%\}}
    | (?<= ^ [ \t]* ) <(?P<tag> script | style ) [\s>] .*? </(?P=tag)>"""
)
_MDX_IMPORT = regex.compile(r"""(?m)^import\s[\w\s,*{}]{0,500}['"][^'"\n]+['"];?$""")
_ATTRIBUTE = r"""(?P<key> [\w:@.-]++ ) (?: \s* = \s* (?P<value> "[^"]*+" | '[^']*+'
    | (?P<braces> \{ (?: [^{}]++ | (?&braces) )*+ \} ) | [^\s"'=<>`]+? (?= \s | /?> | \Z ) ) )?"""
_ATTRIBUTES = regex.compile(_ATTRIBUTE, regex.X)
_TAG = regex.compile(
    rf"""(?sx) (?P<literal> {_CODE} | {_ESCAPE} )
    | <(?P<unseen> script | style | del | s | strike ) (?: \s+ \w+ = [^<>]* )? > .*? </(?P=unseen)>
    | (?<!~) ~~ (?= [^\s~] ) (?: (?! ~~ ) . )++ (?<= [^\s~] ) ~~ (?!~)
    | < (?P<closes> / )? (?P<name> [A-Za-z][\w.-]*+ )
      (?P<attributes> (?: \s++ {_ATTRIBUTE} )*+ ) \s*+ (?P<empty> / )? >"""
)
_LINK_OR_ESCAPE = regex.compile(
    rf"""(?sx) (?P<literal> {_CODE} )
    | \\ (?P<shown> [[:punct:]] )
    | (?P<entity> &\#?\w{{1,30}}; )
    | !? \[ (?P<shown> (?: [^][] | \[ [^][]*+ \] ){{0,2000}}+ ) \]
      \( \s* (?: <[^<>]*+> | (?: [^()\s] | \([^()]*+\) | \{{\{{ [^{{}}]* \}}\}} )* )
      (?: \s+ (?: "[^"]*+" | '[^']*+' ) )? \s* \)"""
)
_STRING = regex.compile(r"""(?s)(["'`])(.*?)(?<!\\)\1""")

_WITHIN_WORDS = {"a", "b", "i", "u", "em", "strong", "sub", "sup", "code", "kbd", "mark", "ins"}
_OFTEN_UNCLOSED = {"br", "dd", "details", "dt", "hr", "li", "p", "td", "th", "tr", "ul"}
# Without attributes, these may as well be placeholders, as in `cp <source> <target>`.
_UNCLOSED_WITH_ATTRIBUTES = {"a", "col", "div", "img", "input", "link", "meta", "source"}
_WITHOUT_VALUE = {"allowfullscreen", "autoplay", "checked", "controls", "disabled", "loop"}
_WITHOUT_VALUE |= {"markdown", "muted", "open"}
# An HTML element shows these attributes, and a component may show any but the following ones.
_SHOWN_ATTRIBUTES = {"alt", "label"}
_LAYOUT_ATTRIBUTE = regex.compile(
    r"(?i)(id|groupid|.*class(name)?|.*colou?r|.*href|.*src|.*url|icon.*|aria-.*|data-.*|align|cols"
    r"|width|height|image|img|key|link|rel|size|style|target|to|variant)"
)


def read_markdown(text: str, *, is_mdx: bool = False) -> tuple[list[Line], dict[str, object]]:
    """Return the document's lines, and the flat fields of its front matter."""
    parser = _MDX_BLOCKS if is_mdx else _BLOCKS
    text, fields = _without_front_matter(text)
    environment: EnvType = {}
    tokens = parser.parse(text, environment)
    if (uncommented := _without_comments(text, tokens)) != text:
        environment.clear()
        tokens = parser.parse(uncommented, environment)
    rows = uncommented.split("\n")
    _remove_link_definitions(rows, environment)

    prose = "\n\n".join(token.content for token in tokens if token.type in ("inline", "html_block"))
    closed = {found["name"] for found in _TAG.finditer(prose) if found["closes"]}
    replace_tag = partial(_tag_as_shown, closed=closed)
    for token in tokens:
        if token.map and token.type in _PROSE_TOKENS:
            span = slice(*token.map)
            block = "\n".join(rows[span])
            if is_mdx:
                block = _MDX_IMPORT.sub(partial(_in_place_of, shown=""), block)
            block = _TAG.sub(replace_tag, block)
            rows[span] = _LINK_OR_ESCAPE.sub(_link_as_shown, block).split("\n")

    lines = [Line(row.rstrip(), number, number) for number, row in enumerate(rows, 1)]
    for token, content in itertools.pairwise(tokens):
        first, stop = token.map or (0, 0)
        if token.type == "table_open":
            for number in range(first + 1, stop):
                lines[number] = lines[number]._replace(context=rows[first])
        elif token.type == "heading_open" and token.level == 0:
            title = _plain_title(_TAG.sub(replace_tag, content.content), environment)
            lines[first:stop] = [Line("")] * (stop - first)
            lines[first] = Line(title, first + 1, stop, level=int(token.tag[1]))
    return lines, fields


def _without_front_matter(text: str) -> tuple[str, dict[str, object]]:
    front = _FRONT_MATTER.match(text)
    if front:
        with suppress(yaml.YAMLError, tomllib.TOMLDecodeError, AttributeError):
            is_toml = front[1] == "+++"
            # BaseLoader builds only strings, so that `no` and `1.10` stay as they were written.
            fields = tomllib.loads(front[2]) if is_toml else yaml.load(front[2], yaml.BaseLoader)
            flat = {key: value for key, value in fields.items() if _is_flat(value)}
            return _in_place_of(front, "") + text[front.end() :], flat
    return text, {}


def _is_flat(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return not any(isinstance(item, dict | list) for item in items)


def _without_comments(text: str, tokens: Sequence[Token]) -> str:
    """A comment may enclose a code block, but it neither begins nor ends inside one."""
    rows = text.split("\n")
    for token in tokens:
        if token.map and token.type in ("fence", "code_block"):
            span = slice(*token.map)
            rows[span] = [" " * len(row) for row in rows[span]]
    outside_code = "\n".join(rows)  # of the same length as the text
    parts = []
    position = 0
    for found in _COMMENT.finditer(outside_code):
        if not found["literal"]:
            parts += [text[position : found.start()], _in_place_of(found, "")]
            position = found.end()
    return "".join(parts) + text[position:]


def _remove_link_definitions(rows: list[str], environment: EnvType) -> None:
    """Blank out `[name]: address`. A one-word footnote looks the same to the parser, and stays."""
    links = [*environment.get("references", {}).values(), *environment.get("duplicate_refs", ())]
    for link in links:
        first, stop = link["map"]
        if "[^" not in rows[first]:
            rows[first:stop] = [""] * (stop - first)


def _tag_as_shown(found: regex.Match[str], closed: set[str]) -> str:
    """What a reader sees of a match of `_TAG`. `closed` has the names of all closing tags."""
    name = found["name"]
    if found["literal"] or (name and not _is_tag(found, closed)):
        return found[0]
    if name == "sup" and not found["closes"]:
        shown = "^"
    elif not name or name in _WITHIN_WORDS:
        shown = ""
    else:
        shown = " ".join(["", *_attribute_texts(name, found["attributes"]), ""])
    return _in_place_of(found, shown)


def _is_tag(found: regex.Match[str], closed: set[str]) -> bool:
    """False for prose such as `<your-key>`, `List<String>` and `a<b and c=9 or d>3`."""
    name = found["name"]
    if found["closes"] or found["empty"] or (_is_component(name) and name in closed):
        return True
    first = _ATTRIBUTES.search(found["attributes"])
    if first and not first["value"] and first["key"] not in _WITHOUT_VALUE:
        return False  # it goes on with a word
    if first and name.lower() in _UNCLOSED_WITH_ATTRIBUTES:
        return True
    return name in closed or name.lower() in _OFTEN_UNCLOSED


def _is_component(name: str) -> bool:
    """An MDX component or a custom element, and not an element of HTML."""
    return "-" in name or name[0].isupper()


def _attribute_texts(name: str, attributes: str) -> list[str]:
    """The texts that a tag displays, such as the question in `<Accordion title="Why?">`."""
    texts: list[str] = []
    for attribute in _ATTRIBUTES.finditer(attributes):
        key = attribute["key"]
        is_shown = key in _SHOWN_ATTRIBUTES
        if is_shown or (_is_component(name) and not _LAYOUT_ATTRIBUTE.fullmatch(key)):
            value = attribute["value"] or ""
            texts += [string for _, string in _STRING.findall(value)] or value.strip("{}").split()
    return " ".join(texts).split()


def _link_as_shown(found: regex.Match[str]) -> str:
    if found["literal"]:
        return found[0]
    if found["entity"]:
        return html.unescape(found["entity"]).replace("\n", " ")
    return _in_place_of(found, _LINK_OR_ESCAPE.sub(_link_as_shown, found["shown"]))


def _in_place_of(found: regex.Match[str], shown: str) -> str:
    """`shown`, followed by the line breaks of the match that it lacks."""
    return shown + "\n" * (found[0].count("\n") - shown.count("\n"))


def _plain_title(heading: str, environment: EnvType) -> str:
    """A heading without emphasis, links, badges and its `{#anchor}`."""
    title = ""
    for part in _INLINE.parseInline(heading, environment)[0].children or []:
        if part.type in ("text", "text_special", "code_inline"):
            title += part.content
        elif part.type in ("softbreak", "hardbreak"):
            title += " "
    return " ".join(regex.sub(r"\{ *#.*\}\s*$", "", title).split())
