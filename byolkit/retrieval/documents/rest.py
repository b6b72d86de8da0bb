"""reStructuredText, without underlines, roles, addresses and comments.

It is read line by line, since docutils drops whatever stands in one of Sphinx's directives.
"""

from typing import NamedTuple

import regex

from byolkit.retrieval.documents import Line

_RULE = regex.compile(r"([[:punct:]])\1+")
_TABLE_BORDER = regex.compile(r"\+[-=+]{3,}|=+( +=+)+")
_UNSEEN = regex.compile(r"\.\.( |$)((index|toctree|image|meta|raw|include)::|(?!\[|[\w:-]+ ?::))")
_OPENS_CODE = regex.compile(r"\.\. (code|code-block|sourcecode|doctest)::.*|(?!\.\. ).*::")
_ROLE_OR_ADDRESS = regex.compile(
    r"(?<!\w):(?!(?:rfc|pep):)[\w:+-]+:(?=`)|(?<=`)~|(?<=`)__?\b"
    r"|(?<=(?<!`)`[^`]+)\s<[^<>]+>(?=`(?!`))|\s?<[^<>]+>(?=`_)"
)
_SUBSTITUTION = regex.compile(r"(?<!\.\. )\|\S[^|\n]*\|")
_DEFINITION = regex.compile(r"(?m)^ *\.\. (\|[^|\n]+\|) +replace:: +(.+)")
_LONG_UNDERLINE = 4  # from this length on, docutils accepts one that is shorter than its title


class _Block(NamedTuple):
    """The indented lines below a directive, a comment or `::`."""

    indent: int  # of the line that opened it
    is_seen: bool


def read_rest(text: str) -> list[Line]:
    """Return the document's lines. A heading's level is the order in which its style first came."""
    definitions = dict(_DEFINITION.findall(text))
    text = _SUBSTITUTION.sub(lambda name: definitions.get(name[0], name[0]), text)
    rows = ["", "", *(row.rstrip() for row in text.split("\n")), ""]
    lines = []
    levels: dict[tuple[str, bool], int] = {}  # by the underline's character, and any overline
    table_head = ""
    block = None
    windows = zip(rows, rows[1:], rows[2:], rows[3:], strict=False)
    for number, (two_above, above, row, below) in enumerate(windows, 1):
        stripped = row.strip()
        indent = len(row) - len(row.lstrip())
        if block and (not stripped or indent > block.indent):
            lines.append(Line(row if block.is_seen else "", number, number))
            continue
        block = None
        if not stripped:
            table_head = ""
        if _RULE.fullmatch(row) and row not in ("..", "::"):
            continue
        if _is_title(above, row, below):
            level = levels.setdefault((below[0], above == below), len(levels) + 1)
            title = _ROLE_OR_ADDRESS.sub("", stripped).replace("`", "")
            lines.append(Line(title, number, number + 1, level))
        elif _TABLE_BORDER.fullmatch(stripped):
            if not table_head and "=" in stripped and _TABLE_BORDER.fullmatch(two_above.strip()):
                table_head = above.strip()
        elif _UNSEEN.match(stripped):
            block = _Block(indent, is_seen=False)
        else:
            if _OPENS_CODE.fullmatch(stripped):
                block = _Block(indent, is_seen=True)
            lines.append(Line(_ROLE_OR_ADDRESS.sub("", row), number, number, context=table_head))
    return lines


def _is_title(above: str, row: str, below: str) -> bool:
    title = row.strip()
    if not (title and _RULE.fullmatch(below) and len(below) >= min(len(title), _LONG_UNDERLINE)):
        return False
    begins_block = not above or above.startswith((" ", ".. ")) or bool(_RULE.fullmatch(above))
    return above == below or (begins_block and row == title)
