"""Markdown and reST. Code stays as it is; addresses, comments and underlines go."""

import html
import itertools
import tomllib
from contextlib import suppress
from typing import Any

import regex
import yaml
from markdown_it import MarkdownIt

from byolkit.retrieval.documents import Line

_BLOCKS, _INLINE = MarkdownIt().enable("table").disable("inline"), MarkdownIt()
_SHOWN = ("text", "text_special", "code_inline", "softbreak", "hardbreak")
_FRONT_MATTER = regex.compile(r"(?s)(---|\+\+\+) *\n(.{1,20000}?)\n\1 *(?=\n|\Z)")
_MARKS = regex.compile(
    r"""(?sx) (?P<code> (?P<ticks>`++) .{1,2000}? (?P=ticks) )
    | \\ (?P<shown> [[:punct:]] ) | (?P<entity> &\#?\w{1,30}; )
    | !? \[ (?P<shown> (?: [^][] | \[ [^][]*+ \] ){0,2000}+ ) \] \( (?: [^()] | \([^()]*+\) )*+ \)
    | <!-- .*? --> | \{/\* .*? \*/\} | </?(?:b|i|u|em|strong|sub|code|kbd|mark)>
    | (?P<raised> <sup> ) | <(?P<tag>script|style)\b .*? </(?P=tag)>
    | (?P<gap> </\w+> | <\w+\s [^<>=]*+ = [^<>]*+ > | <(?:br|p|li|ul|t[dhr]|details)\ ?/?> )"""
)

_RULE = regex.compile(r"([[:punct:]])\1+")
_BORDER = regex.compile(r"\+[-=+]{3,}|=+( +=+)+")
_UNSEEN = regex.compile(r"\.\.( |$)((index|toctree|image|meta|raw|include)::|(?!\[|[\w:-]+ ?::))")
_LITERAL = regex.compile(r"\.\. (code|code-block|sourcecode|doctest)::.*|(?!\.\. ).*::")
_ROLE = regex.compile(
    r"(?<!\w):(?!(?:rfc|pep):)[\w:+-]+:(?=`)|(?<=`)~|(?<=`)__?\b"
    r"|(?<=(?<!`)`[^`]+)\s<[^<>]+>(?=`)|\s?<[^<>]+>(?=`_)"
)
_REPLACEMENT = regex.compile(r"(?m)^ *\.\. (\|[^|\n]+\|) +replace:: +(.+)")


def read_markdown(text: str) -> tuple[list[Line], dict[str, Any]]:
    """The lines, and the flat fields of any front matter."""
    text, fields = _without_front_matter(text)
    found: dict[str, Any] = {}
    tokens, rows = _BLOCKS.parse(text, found), text.split("\n")
    links = [*found.get("references", {}).values(), *found.get("duplicate_refs", ())]
    for first, last in (link["map"] for link in links):
        rows[first:last] = [""] * (last - first)
    for token in tokens:
        if token.map and token.type in ("paragraph_open", "tr_open", "html_block"):
            span = slice(*token.map)
            rows[span] = _MARKS.sub(_seen, "\n".join(rows[span])).split("\n")
    lines = [Line(row.rstrip(), number, number) for number, row in enumerate(rows, 1)]
    for token, inner in itertools.pairwise(tokens):
        first, last = token.map or (0, 0)
        if token.type == "table_open":
            lines[first + 1 : last] = [
                line._replace(context=rows[first]) for line in lines[first + 1 : last]
            ]
        elif token.type == "heading_open" and token.level == 0:
            parts = _INLINE.parseInline(inner.content, found)[0].children or []
            shown = (p.content or " " * ("break" in p.type) for p in parts if p.type in _SHOWN)
            title = " ".join(regex.sub(r"\{ *#.*\}\s*$", "", "".join(shown)).split())
            lines[first:last] = [Line("")] * (last - first)
            lines[first] = Line(title, first + 1, last, int(token.tag[1]))
    return lines, fields


def _seen(found: Any) -> str:
    """With as many line breaks as it had, so that each line keeps its number."""
    shown = found["code"] or _MARKS.sub(_seen, found["shown"] or " " * bool(found["gap"]))
    shown += "^" * bool(found["raised"]) + html.unescape(found["entity"] or "").replace("\n", " ")
    return shown + "\n" * (found[0].count("\n") - shown.count("\n"))


def _without_front_matter(text: str) -> tuple[str, dict[str, Any]]:
    if front := _FRONT_MATTER.match(text):
        with suppress(yaml.YAMLError, tomllib.TOMLDecodeError, AttributeError):
            is_toml = front[1] == "+++"  # BaseLoader builds only texts
            fields = tomllib.loads(front[2]) if is_toml else yaml.load(front[2], yaml.BaseLoader)
            flat = {key: value for key, value in fields.items() if _is_flat(value)}
            return "\n" * front[0].count("\n") + text[front.end() :], flat
    return text, {}


def _is_flat(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return not any(isinstance(item, dict | list) for item in items)


def read_rest(text: str) -> list[Line]:
    """By lines, since docutils leaves out whatever stands in one of Sphinx's directives."""
    meanings = dict(_REPLACEMENT.findall(text))
    text = regex.sub(r"(?<!\.\. )\|\S[^|\n]*\|", lambda name: meanings.get(name[0], name[0]), text)
    rows = ["", "", *(row.rstrip() for row in text.split("\n")), ""]
    lines, styles, head = [], list[tuple[str, bool]](), ""
    block: tuple[int, bool] | None = None  # the indent of what opened it, and whether it is seen
    for number, (second, above, row, below) in enumerate(
        zip(rows, rows[1:], rows[2:], rows[3:], strict=False), 1
    ):
        bare, indent = row.strip(), len(row) - len(row.lstrip())
        if block and (not bare or indent > block[0]):
            lines.append(Line(row * block[1], number, number))
            continue
        block, head = None, head * bool(bare)
        is_underlined = bare and _RULE.fullmatch(below) and len(below) >= min(len(bare), 4)
        if _RULE.fullmatch(row) and row not in ("..", "::"):
            continue
        if is_underlined and (above == below or (not indent and _opens_block(above))):
            styles += [style] if (style := (below[0], above == below)) not in styles else []
            title = _ROLE.sub("", bare).replace("`", "")
            lines.append(Line(title, number, number + 1, styles.index(style) + 1))
        elif _BORDER.fullmatch(bare):
            head = head or above.strip() * ("=" in bare and bool(_BORDER.fullmatch(second.strip())))
        elif _UNSEEN.match(bare):
            block = indent, False
        else:
            block = (indent, True) if _LITERAL.fullmatch(bare) else None
            lines.append(Line(_ROLE.sub("", row), number, number, context=head))
    return lines


def _opens_block(above: str) -> bool:
    return not above or above.startswith((" ", ".. ")) or bool(_RULE.fullmatch(above))
