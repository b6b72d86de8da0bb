"""The columns that scripts read, and the one rule that finds them.

A name or number that the user gave wins, and then a usual name. Failing both, the text is the
only column that can be a text, and likewise the label. If several can, the user is asked.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from byolkit.core.errors import UserError, suggestion
from byolkit.readers.cells import (
    UncomputedFormula,
    are_classes,
    are_prose,
    are_texts,
    are_words,
    distinct_fraction,
    filled_cells,
)

ColumnNames = str | Sequence[str] | None  # a flag's value: names, or numbers counted from 1

# Any name of an identifier. Such a column is never a text or a label.
_CODE_NAME = re.compile(r"(?i:(.*[\W_])?(id|no|nr|number|key|uuid|guid)\.?)|.*[a-z]I[dD]|#")
# Ids are copied into reports that get passed on. So a column is taken for the id only if it
# names the row itself, and never a customer, a card or anything else that we do not know.
_ROW_NOUNS = (
    "row|line|item|entry|record|sample|example|text|sentence|passage|chunk|doc|document|article"
    "|faq|question|query|message|msg|comment|post|tweet|review|feedback|response|request"
    "|(support)?ticket|case|issue|incident|complaint|image|product"
)
_ROW_ID_NAME = re.compile(
    rf"no|nr|({_ROW_NOUNS})(id|uuid|no|nr|num|number|nummer|key)|id({_ROW_NOUNS})"
)
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
_LONGEST_NAME = 100


@dataclass(frozen=True)
class Column:
    """A column to read from a table: how to find it, and what its cells hold."""

    usual: tuple[str, ...]  # names that find it when the user gave none, the likeliest first
    flag: str | None = None  # the option that names it, for messages
    given: str | None = None  # that option's value: a name, or a number counted from 1
    kind: Literal["text", "number", "any"] = "text"
    required: bool = True
    role: Literal["text", "pair", "label", "id"] | None = None  # to find it without a name
    likely: tuple[str, ...] = ()  # names that count unless another column has as good a claim
    joined_with: tuple[str, ...] = ()  # the option's further values, whose cells are appended

    @property
    def name(self) -> str:
        """What messages call it."""
        return self.given or self.usual[0]

    @property
    def position(self) -> int | None:
        """The index, if the user gave a number."""
        given = self.given or ""
        return int(given) - 1 if given.isdecimal() and int(given) > 0 else None

    def named(self, given: ColumnNames) -> "Column":
        """This column with the value of its flag. Several names are read as one joined text."""
        names = [given] if isinstance(given, str) else given or []
        first, *others = dict.fromkeys(filter(None, names)) or [None]
        return replace(self, given=first, joined_with=tuple(filter(None, others)))

    def parts(self) -> list["Column"]:
        """One column for each of the given names."""
        if not self.joined_with:
            return [self]
        if self.kind != "text":
            raise UserError(f"{self.flag} names several columns, but only texts can be joined.")
        return [self.named(name) for name in (self.given, *self.joined_with)]

    def find(self, names: Sequence[str]) -> int | None:
        """Its index among `names`. Case, spaces and punctuation count only to break a tie."""
        plain_names = [plain_name(name) for name in names]
        for name in [self.given] if self.given else self.usual:
            if name in names:
                return names.index(name)
            if plain_name(name) and plain_name(name) in plain_names:
                return plain_names.index(plain_name(name))
        return None

    def index(self, names: Sequence[str], place: str) -> int | None:
        """Its index by its flag, which must fit, or by a usual name."""
        found = self.find(names)
        if found is not None and (self.required or self.given) and names.count(names[found]) > 1:
            raise UserError(f"{place}: two columns are called {names[found]!r}. Rename one.")
        index = self.position if found is None else found
        if self.given and index not in range(len(names)):
            raise self.missing(place, names)
        return index

    def missing(self, place: str, names: Sequence[str]) -> UserError:
        """The error for a table that has only these columns."""
        if not any(names):
            cure = f"Give its number with {self.flag}." if self.flag else "Add a header."
            return UserError(f"{place}: no column {self.name!r} among {len(names)} unnamed. {cure}")
        shown = ", ".join(repr(name[:30]) for name in names[:12])
        cure = f"Choose one with {self.flag}." if self.flag else f"Name one {self.name!r}."
        hint = suggestion(self.given, names) if self.given else ""
        if self.flag == TEXT.flag and "," in self.name:
            cure = f"To join several, put spaces between their names: {self.flag} subject body."
        return UserError(f"{place}: no column {self.name!r}; there are {shown}.{hint} {cure}")

    def convert(self, cell: object, place: str) -> object:
        """The cell as this column's kind. A text is only stripped: `NA` and `007` stay."""
        if isinstance(cell, UncomputedFormula):
            raise UserError(
                f"{place}: the workbook stores no value for the formula {cell[:40]!r}. Open it in "
                "a spreadsheet and save it again, or write the value in place of the formula."
            )
        if self.kind == "any":
            return cell
        if self.kind == "number":
            return parse_number(cell, f"{place}, column {self.name!r}")
        if isinstance(cell, bytes):
            cell = cell.decode("utf-8", "replace")
        if self.role == "label" and isinstance(cell, list):  # as labelling tools export it
            cell = cell[0] if len(cell) == 1 else str(cell)
        if isinstance(cell, dict | list):
            raise UserError(
                f"{place}: {self.name!r} holds a {type(cell).__name__}, not a text. "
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
PAIR = Column(
    (
        *("sentence2", "#2 String", "hypothesis", "question2", "text2", "text_b", "text_pair"),
        "question",
    ),
    "--pair_column",
    required=False,
    role="pair",
)
LABEL = Column(
    ("label", "labels", "gold_label"),
    "--label_column",
    role="label",
    likely=(
        *("class", "category", "target", "sentiment", "intent", "topic", "tag", "score"),
        *("Quality", "is_duplicate"),
    ),
)
ID = Column(
    ("id", "idx", "index"),
    "--id_column",
    kind="any",
    required=False,
    role="id",
    likely=("uid", "guid", "uuid"),
)
PURPOSE = Column(("purpose",), required=False)


def find_columns(
    columns: Sequence[Column],
    names: Sequence[str],
    rows: Sequence[Sequence[object]],
    place: str,
    *,
    by_position: bool = False,
) -> list[int | None]:
    """The index of each column, or None for an optional one that the table lacks.

    `names` is the table's header, or blanks if it has none, and `rows` are its first rows.
    """
    cells = filled_cells(rows, len(names))
    indices = [column.index(names, place) for column in columns]
    used = [index for index, name in enumerate(names) if name or cells[index]]
    by_order = _indices_by_order(columns, names, used, by_position)
    for number, column in enumerate(columns):
        free = {index: cells[index] for index in used if index not in indices}
        if (named := indices[number]) is not None:
            _check_usual_name(column, names, named, cells[named], free, place)
            continue
        candidates = _candidates(column, names, free, len(rows))
        # Without a header, a word beside a number may as well be a label beside an id.
        is_doubtful = column.role == "text" and not (any(names) or any(map(are_prose, cells)))
        possible = candidates
        if not possible and (column.role != "text" or len(used) == 1):
            possible = [i for i in free if not (column.role and _names_a_code(names[i]))]

        if len(candidates) == 1 and not is_doubtful:
            indices[number] = candidates[0]
        elif by_order.get(number) in possible:
            indices[number] = by_order[number]
        elif len(candidates) > 1 and any(names):
            raise _ambiguous(column, names, candidates, place)
        elif column.required:
            raise column.missing(place, names)
    return indices


def _check_usual_name(
    column: Column,
    names: Sequence[str],
    index: int,
    cells: list[str],
    free: Mapping[int, list[str]],
    place: str,
) -> None:
    """`review` may hold a review's state, and `question` the one question that all were asked."""
    is_weak = column.role == "text" and _is_among(names[index], ("review", "question"))
    if not is_weak or column.given or are_texts(cells):
        return
    if rivals := [other for other in free if are_texts(free[other])]:
        raise _ambiguous(column, names, [index, *rivals], place)


def _ambiguous(column: Column, names: Sequence[str], indices: list[int], place: str) -> UserError:
    choices = " or ".join(repr(names[index][:30]) for index in indices[:6])
    several = ", which also takes several" if column.flag == TEXT.flag else ""
    return UserError(
        f"{place}: the {column.role} could be in {choices}. Choose with {column.flag}{several}."
    )


def _indices_by_order(
    columns: Sequence[Column], names: Sequence[str], used: list[int], by_position: bool
) -> dict[int, int]:
    """Where each of `columns` would be by its order, if the table has no others."""
    expected = [number for number, column in enumerate(columns) if column.required]
    if any(column.position is not None for column in columns):
        return dict(zip(expected, used, strict=False))
    if by_position and not any(is_known_name(name, columns) for name in names):
        # With no name to go by, one more column is a label, and the next a second text.
        optional = [
            number
            for number, column in reversed(list(enumerate(columns)))
            if column.role in ("pair", "label") and not column.required
        ]
        spare_columns = max(0, len(used) - len(expected))
        expected = sorted(expected + optional[:spare_columns])
    if len(used) == len(expected) and (by_position or len(used) == 1):
        return dict(zip(expected, used, strict=True))
    return {}


def _candidates(
    column: Column, names: Sequence[str], free: Mapping[int, list[str]], row_count: int
) -> list[int]:
    """Those of the `free` columns, given by their filled cells, that fit the column's role best."""
    if column.role == "id":  # never ambiguous, since row numbers will do
        unique = [index for index, cells in free.items() if distinct_fraction(cells) == 1]
        named = [index for index in unique if _names_the_row(names[index])]
        likely = [index for index in unique if _is_among(names[index], ID.likely)]
        return (named or likely)[:1]
    if column.role == "label":
        return _label_candidates(column, names, _without(free, names, TEXT.usual))
    if column.role == "text":
        possible = _without(free, names, LABEL.usual + LABEL.likely)
        return _text_candidates(column, names, possible, row_count)
    return []


def _without(
    free: Mapping[int, list[str]], names: Sequence[str], taken: tuple[str, ...]
) -> dict[int, list[str]]:
    """Leave out the columns whose names say that they hold something else."""
    return {
        index: cells
        for index, cells in free.items()
        if not (_names_a_code(names[index]) or _is_among(names[index], taken + PURPOSE.usual))
    }


def _label_candidates(
    column: Column, names: Sequence[str], free: Mapping[int, list[str]]
) -> list[int]:
    likely = [index for index in free if _is_among(names[index], column.likely)]
    if named := [index for index in likely if plain_name(names[index]) != "score"]:
        return named
    # A score is the label of a pair. Beside a class, it says how sure somebody was.
    if likely and PAIR.find(names) is not None:
        return likely
    classes = [index for index in free if column.required and are_classes(free[index])]
    return sorted({*likely, *classes})


def _text_candidates(
    column: Column, names: Sequence[str], free: Mapping[int, list[str]], row_count: int
) -> list[int]:
    full = [i for i in free if 2 * len(free[i]) >= row_count]  # the others hold a note or two
    worded = [i for i in full if are_words(free[i])]
    best = [i for i in full if _is_among(names[i], column.likely) or are_texts(free[i])]
    best = best or [i for i in worded if are_prose(free[i])]
    if not best:
        best = [i for i in worded if distinct_fraction(free[i]) > 0.5]
        # Single words in the first column name their rows, whatever its header says.
        if 0 in best and names[0] and not any(" " in cell for cell in free[0]):
            best.remove(0)
    if best and not any(are_texts(free[i]) for i in best):  # a survey's comments are often blank
        best += [i for i in free if i not in full and are_texts(free[i])]
    return best


def _names_a_code(name: str) -> bool:
    is_id = _is_among(name, ID.usual + ID.likely) or _names_the_row(name)
    return is_id or bool(_CODE_NAME.fullmatch(name))


def _names_the_row(name: str) -> bool:
    return bool(_ROW_ID_NAME.fullmatch(plain_name(name.replace("#", "no"))))


def _is_among(name: str, names: tuple[str, ...]) -> bool:
    return len(name) < _LONGEST_NAME and plain_name(name) in _plain_names(names)


@cache
def _plain_names(names: tuple[str, ...]) -> set[str]:
    return set(map(plain_name, names)) - {""}


def is_known_name(cell: str, columns: Sequence[Column]) -> bool:
    """Whether a header would hold it: the name of one of `columns`, or of a text, label or id."""
    known = tuple(column.name for column in columns if column.position is None)
    for column in (*columns, TEXT, LABEL, ID):
        known += column.usual + column.likely
    return _is_among(cell, known) or cell.strip().lower().endswith("_id")


def plain_name(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def as_number(cell: object) -> float | None:
    """The finite number that a cell spells, or None.

    A comma is a decimal mark: the numbers that we read are scores, never thousands.
    """
    written = str(cell).strip().replace("\N{MINUS SIGN}", "-")
    if _DECIMAL_COMMA.fullmatch(written):
        written = written.replace(",", ".")
    try:
        number = float(written)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in written else None


def parse_number(cell: object, place: str) -> float:
    """As `as_number`, but anything else is the user's error."""
    number = as_number(cell)
    if number is None:
        shown = "an empty cell" if cell in (None, "") else repr(str(cell)[:40])
        raise UserError(f"{place}: {shown} is not a number. Mend or remove the row.")
    return number
