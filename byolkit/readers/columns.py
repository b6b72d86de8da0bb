"""A column that a script wants: how it is found by name, and what its cells must be."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from byolkit.base.errors import UserError, suggestion

_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Column:
    usual: tuple[str, ...]  # names that find it when the user gave none, the likeliest first
    flag: str | None = None  # the option that names it, for messages
    given: str | None = None  # that option's value: a name, or a number counted from 1
    kind: Literal["text", "number", "any"] = "text"
    required: bool = True

    @property
    def label(self) -> str:
        return self.given or self.usual[0]

    @property
    def position(self) -> int | None:
        """The index, if the user gave a number."""
        given = self.given or ""
        return int(given) - 1 if given.isdecimal() and int(given) > 0 else None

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
        shown = ", ".join(repr(name[:30]) for name in names[:12]) or "none"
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
