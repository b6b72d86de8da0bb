"""The columns that scripts want, and the one rule that finds them.

A flag's name or number wins, and then a usual name. Failing both, the text is the only column
that can be one, and so is the label; if there are several, the user is asked for the flag.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from byolkit.base.errors import UserError, suggestion
from byolkit.data.words import split_words

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|no|nr|number|key|uuid|guid)\.?)|.*[a-z]I[dD]|#")
_CODE = re.compile(r"[!-~]*?([\d/@]|\.\w)[!-~]*")  # as T-1001, a path or an address
_WORDS_OF_PROSE = 3
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Column:
    usual: tuple[str, ...]  # names that find it when the user gave none, the likeliest first
    flag: str | None = None  # the option that names it, for messages
    given: str | None = None  # that option's value: a name, or a number counted from 1
    kind: Literal["text", "number", "any"] = "text"
    required: bool = True
    role: Literal["text", "pair", "label", "id"] | None = (
        None  # how it is found without a usual name
    )
    likely: tuple[str, ...] = ()  # names that count unless another column has as good a claim

    @property
    def label(self) -> str:
        return self.given or self.usual[0]

    @property
    def position(self) -> int | None:
        """The index, if the user gave a number."""
        given = self.given or ""
        return int(given) - 1 if given.isdecimal() and int(given) > 0 else None

    def named(self, given: str | None) -> "Column":
        """With the value of its flag."""
        return replace(self, given=given or None)

    def overruled(self, options: object, name: str) -> "Column":
        """By the option of that name, if the script has it and the user gave it."""
        given = getattr(options, name, None)
        return replace(self, flag=f"--{name}", given=given) if given else self

    def find(self, names: Sequence[str]) -> int | None:
        """Its index among `names`. Case, spaces and punctuation count only to break a tie."""
        if self.given in names:
            return names.index(self.given)
        plain = [plain_name(name) for name in names]
        for wanted in [self.given] if self.given else self.usual:
            if wanted in names:
                return names.index(wanted)
            if plain_name(wanted) and plain_name(wanted) in plain:
                return plain.index(plain_name(wanted))
        return None

    def missing(self, place: str, names: Sequence[str]) -> UserError:
        if not any(names):
            cure = f"give its number, as in {self.flag} 1" if self.flag else "add one"
            return UserError(
                f"{place}: {len(names)} columns and no header that names {self.label!r}. To say "
                f"which it is, {cure}."
            )
        shown = ", ".join(repr(name[:30]) for name in names[:12])
        cure = f"Choose one with {self.flag}." if self.flag else f"Name one {self.label!r}."
        hint = suggestion(self.label, names)
        return UserError(f"{place}: no column {self.label!r}; there are {shown}.{hint} {cure}")

    def convert(self, cell: Any, place: str) -> Any:
        """Text is stripped and otherwise kept as it is, `NA` and `007` included."""
        if self.kind == "any":
            return cell
        if self.kind == "number":
            return parse_number(cell, f"{place}, column {self.label!r}")
        if isinstance(cell, bytes):
            cell = cell.decode("utf-8", "replace")
        if isinstance(cell, dict | list):
            raise UserError(
                f"{place}: {self.label!r} holds a {type(cell).__name__}, not a text. "
                "Write one example a row, or choose another column."
            )
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return ""
        # JSON can spell half of an emoji, which no tokenizer takes.
        return str(cell).strip().encode("utf-8", "replace").decode()


TEXT = Column(
    (
        *("text", "sentence", "sentence1", "#1 String", "premise", "question1", "text1", "text_a"),
        *("review", "question"),
    ),
    "--text_column",
    role="text",
    likely=(
        *("message", "body", "content", "contents", "comment", "description", "utterance"),
        *("query", "tweet", "passage", "document", "abstract", "subject", "title"),
    ),
)
_PAIRS = ("sentence2", "#2 String", "hypothesis", "question2", "text2", "text_b", "text_pair")
PAIR = Column((*_PAIRS, "question"), "--pair_column", required=False, role="pair")
LABEL = Column(
    ("label", "labels", "gold_label", "Quality", "is_duplicate"),
    "--label_column",
    role="label",
    likely=("class", "category", "target", "sentiment", "intent", "topic", "tag", "score"),
)
ID = Column(("id", "idx", "index", "uid", "guid"), "--id_column", None, "any", False, "id")
PURPOSE = Column(("purpose",), required=False)


def find_columns(
    columns: Sequence[Column],
    names: Sequence[str],
    rows: Sequence[Sequence[Any]],
    place: str,
    *,
    by_position: bool = False,
) -> list[int | None]:
    """Each column's index, from a table's names (empty, without a header) and its first rows."""
    cells = [[row[i] for row in rows if row[i:] and _is_filled(row[i])] for i in range(len(names))]
    indices = [c.position if (i := c.find(names)) is None else i for c in columns]
    for column, index in zip(columns, indices, strict=True):
        if index is None and column.given:
            raise column.missing(place, names)
        if index is not None and index >= len(names):
            raise UserError(
                f"{place}: the table has {len(names)} columns, so there is no column {index + 1}. "
                f"Check {column.flag or 'the file'}."
            )
        is_by_name = column.position is None and (column.required or column.given)
        if index is not None and is_by_name and names.count(names[index]) > 1:
            raise UserError(f"{place}: two columns are called {names[index]!r}. Rename one.")

    used = [i for i, name in enumerate(names) if name or cells[i]]
    required = [n for n, column in enumerate(columns) if column.required]
    if by_position and not any(is_known_name(name, columns) for name in names):
        # With no name to go by, one more column is a label, and the next a second text.
        spare = [n for n, c in enumerate(columns) if c.role in ("pair", "label") and not c.required]
        if not any(column.given for column in columns):
            required = sorted(required + spare[::-1][: max(0, len(used) - len(required))])
    is_numbered = any(column.position is not None for column in columns)
    in_order = is_numbered or (len(used) == len(required) and (by_position or len(used) == 1))
    customary = dict(zip(required, used, strict=False)) if in_order else {}
    for n, column in enumerate(columns):
        if indices[n] is not None:
            continue
        free = {i: (names[i], cells[i]) for i in used if i not in indices}
        is_guessed = column.role not in (None, "pair")
        found = _candidates(column, free) if is_guessed else list(free)
        # Labels may be anything, and so may the only column; else the order must fit the cells.
        may_be_any = column.role == "label" or len(used) == 1
        is_plain = any(names) or column.role != "text" or any(_is_prose(cells[i]) for i in found)
        if len(found) == 1 and is_guessed and is_plain:
            indices[n] = found[0]
        elif customary.get(n) in (found or (free if may_be_any else ())):
            indices[n] = customary[n]
        elif len(found) > 1 and is_guessed and any(names):
            choices = " or ".join(repr(names[i][:30]) for i in found[:6])
            raise UserError(
                f"{place}: the {column.role} could be in {choices}. Choose with {column.flag}."
            )
        elif column.required:
            raise column.missing(place, names)
    return indices


def _candidates(column: Column, free: dict[int, tuple[str, list[Any]]]) -> list[int]:
    """Those of the columns, each a name and its filled cells, that have the best claim."""
    if column.role == "id":  # never in doubt, since row numbers will do
        named = ((i, cells) for i, (name, cells) in free.items() if _ID_NAME.fullmatch(name))
        return [i for i, cells in named if len(set(map(str, cells))) == len(cells)][:1]
    rival = LABEL if column.role == "text" else TEXT
    own = {
        i: list(map(str, cells))
        for i, (name, cells) in free.items()
        if not (_is_id_name(name) or _is_among(name, (*rival.usual, *PURPOSE.usual)))
        and not (rival is LABEL and _is_among(name, LABEL.likely))
        and not any(isinstance(cell, dict | list) for cell in cells)
    }
    likely = [i for i in own if _is_among(free[i][0], column.likely)]
    if column.role == "label":
        # A score beside a class is how sure somebody was of it.
        likely = [i for i in likely if plain_name(free[i][0]) != "score"] or likely
        classes = [i for i, cells in own.items() if column.required and _are_classes(cells)]
        return likely or classes
    worded = [i for i, cells in own.items() if _is_worded(cells)]
    return sorted({*likely, *(i for i in worded if _is_prose(own[i]))}) or worded


def _is_worded(cells: list[str]) -> bool:
    """Not mostly numbers, dates or codes."""
    return 2 * sum(has_letters(c) and not _CODE.fullmatch(c.strip()) for c in cells) > len(cells)


def _are_classes(cells: list[str]) -> bool:
    if _is_worded(cells):
        return not _is_prose(cells)
    return len(set(cells)) < len(cells) and max(map(len, cells)) < len("2024-1-1")


def _is_prose(cells: list[str]) -> bool:
    words = sum(has_letters(word) for cell in cells for word in split_words(cell[:200], 2))
    return words >= _WORDS_OF_PROSE * len(cells) and 2 * len(set(cells)) > len(cells)


def _is_filled(cell: Any) -> bool:
    return cell is not None and bool(str(cell).strip())


def _is_id_name(name: str) -> bool:
    return _is_among(name, ID.usual) or bool(_ID_NAME.fullmatch(name))


def _is_among(name: str, names: Sequence[str]) -> bool:
    return bool(plain_name(name)) and plain_name(name) in map(plain_name, names)


def is_known_name(cell: str, columns: Sequence[Column]) -> bool:
    """Whether a header would hold it: the name of one of `columns`, or of a text, label or id."""
    every = (*columns, TEXT, LABEL, ID)
    wanted = [
        name for c in every for name in (*c.usual, *c.likely, *[c.label] * (c.position is None))
    ]
    return len(cell) < 100 and (_is_among(cell, wanted) or cell.strip().lower().endswith("_id"))


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def as_number(cell: Any) -> float | None:
    written = str(cell).strip().replace("\N{MINUS SIGN}", "-")
    if _DECIMAL_COMMA.fullmatch(written):
        written = written.replace(",", ".")
    try:
        number = float(written)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in written else None


def parse_number(cell: Any, place: str) -> float:
    """A comma is a decimal mark: the numbers that we read are scores, never thousands."""
    number = as_number(cell)
    if number is None:
        shown = "an empty cell" if cell in (None, "") else repr(str(cell)[:40])
        raise UserError(f"{place}: {shown} is not a number. Mend or remove the row.")
    return number
