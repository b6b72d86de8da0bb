"""The columns that scripts want, and the one rule that finds them.

A flag's name or number wins, and then a usual name. Failing both, the text is the only column
that can be one, and so is the label; if there are several, the user is asked for the flag.
"""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

from byolkit.core.errors import UserError, suggestion
from byolkit.tokens.words import split_words

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|no|nr|number|key|uuid|guid)\.?)|.*[a-z]I[dD]|#")
# As T-1001, a path, an address, or a date in words.
_CODE = re.compile(r"[!-~]*?([\d/@]|\.\w)[!-~]*|(?=.{,32}$).*\b\d\d?\b.*\b(19|20)\d\d\b.*")
_WORDS_OF_PROSE = 3
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Column:
    usual: tuple[str, ...]  # names that find it when the user gave none, the likeliest first
    flag: str | None = None  # the option that names it, for messages
    given: str | None = None  # that option's value: a name, or a number counted from 1
    kind: Literal["text", "number", "any"] = "text"
    required: bool = True
    role: Literal["text", "pair", "label", "id"] | None = None  # to find it without a name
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

    def find(self, names: Sequence[str]) -> int | None:
        """Its index among `names`. Case, spaces and punctuation count only to break a tie."""
        plain = [plain_name(name) for name in names]
        for wanted in [self.given] if self.given else self.usual:
            if wanted in names:
                return names.index(wanted)
            if plain_name(wanted) and plain_name(wanted) in plain:
                return plain.index(plain_name(wanted))
        return None

    def index(self, names: Sequence[str], place: str) -> int | None:
        """By its flag, which must fit, or by a usual name."""
        found = self.find(names)
        if found is not None and (self.required or self.given) and names.count(names[found]) > 1:
            raise UserError(f"{place}: two columns are called {names[found]!r}. Rename one.")
        index = self.position if found is None else found
        if self.given and index not in range(len(names)):
            raise self.missing(place, names)
        return index

    def missing(self, place: str, names: Sequence[str]) -> UserError:
        if not any(names):
            cure = f"Give its number with {self.flag}." if self.flag else "Add a header."
            return UserError(
                f"{place}: no column {self.label!r} among {len(names)} unnamed. {cure}"
            )
        shown = ", ".join(repr(name[:30]) for name in names[:12])
        cure = f"Choose one with {self.flag}." if self.flag else f"Name one {self.label!r}."
        hint = suggestion(self.given, names) if self.given else ""
        return UserError(f"{place}: no column {self.label!r}; there are {shown}.{hint} {cure}")

    def convert(self, cell: Any, place: str) -> Any:
        """Text is stripped and otherwise kept as it is, `NA` and `007` included."""
        if self.kind == "any":
            return cell
        if self.kind == "number":
            return parse_number(cell, f"{place}, column {self.label!r}")
        if isinstance(cell, bytes):
            cell = cell.decode("utf-8", "replace")
        if self.role == "label" and isinstance(cell, list):  # as labelling tools export it
            cell = str(cell) if len(cell) > 1 else next(iter(cell), None)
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
    ("label", "labels", "gold_label"),
    "--label_column",
    role="label",
    likely=(
        *("class", "category", "target", "sentiment", "intent", "topic", "tag", "score"),
        *("Quality", "is_duplicate"),
    ),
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
    """Each column's index, from a table's names (blank, without a header) and its first rows."""
    cells = filled_cells(rows, len(names))
    indices = [column.index(names, place) for column in columns]
    used = [i for i, name in enumerate(names) if name or cells[i]]
    customary = _customary_places(columns, names, used, by_position)
    for n, column in enumerate(columns):
        free = {i: cells[i] for i in used if i not in indices}
        if (own := indices[n]) is not None:
            # Such a column may hold a review's state, or the question that all were asked.
            may_be_other = column.role == "text" and _is_among(names[own], ("review", "question"))
            if may_be_other and not (column.given or _are_texts(cells[own])):
                rivals = [i for i in free if _are_texts(free[i])]
                _refuse_rivals(column, names, [own, *rivals], place)
            continue
        claims = _claims(column, names, free, len(rows))
        may_be_any = column.role != "text" or len(used) == 1  # else the order must fit the cells
        fitting = claims or [
            i for i in free if may_be_any and not (column.role and _is_id(names[i]))
        ]
        # Without a header, a word beside a number may as well be a label beside an id.
        is_doubtful = column.role == "text" and not (any(names) or any(map(_is_prose, cells)))
        if len(claims) == 1 and not is_doubtful:
            indices[n] = claims[0]
        elif customary.get(n) in fitting:
            indices[n] = customary[n]
        elif claims and any(names):
            _refuse_rivals(column, names, claims, place)
        elif column.required:
            raise column.missing(place, names)
    return indices


def _refuse_rivals(column: Column, names: Sequence[str], claims: list[int], place: str) -> None:
    if len(claims) > 1:
        choices = " or ".join(repr(names[i][:30]) for i in claims[:6])
        raise UserError(
            f"{place}: the {column.role} could be in {choices}. Choose with {column.flag}."
        )


def _customary_places(
    columns: Sequence[Column], names: Sequence[str], used: list[int], by_position: bool
) -> dict[int, int]:
    """Where each column would be by its order, if the table has just as many as are wanted."""
    wanted = [n for n, column in enumerate(columns) if column.required]
    if any(column.position is not None for column in columns):
        return dict(zip(wanted, used, strict=False))
    if by_position and not any(is_known_name(name, columns) for name in names):
        # With no name to go by, one more column is a label, and the next a second text.
        spare = [
            n for n, c in enumerate(columns) if c.role in ("pair", "label") and n not in wanted
        ]
        wanted = sorted(wanted + spare[::-1][: max(0, len(used) - len(wanted))])
    fits = len(used) == len(wanted) and (by_position or len(used) == 1)
    return dict(zip(wanted, used, strict=True)) if fits else {}


def _claims(
    column: Column, names: Sequence[str], free: dict[int, list[str]], count: int
) -> list[int]:
    """Those of the `free` columns, given by their filled cells, that can best be this one."""
    if column.role == "id":  # never in doubt, since row numbers will do
        return [i for i, cells in free.items() if _is_id(names[i]) and _variety(cells) == 1][:1]
    taken = (*LABEL.usual, *LABEL.likely) if column.role == "text" else TEXT.usual
    own = [i for i in free if not (_is_id(names[i]) or _is_among(names[i], (*taken, "purpose")))]
    likely = [i for i in own if _is_among(names[i], column.likely)]
    if column.role == "label":
        named = [i for i in likely if plain_name(names[i]) != "score"]
        classes = [i for i in own if column.required and _are_classes(free[i])]
        # A score is the label of a pair. Beside a class, it says how sure somebody was.
        is_of_a_pair = likely and PAIR.find(names) is not None
        return named or (likely if is_of_a_pair else sorted({*likely, *classes}))
    if column.role != "text":
        return []
    full = [i for i in own if 2 * len(free[i]) >= count]  # or it holds a note here and there
    worded = [i for i in full if _is_worded(free[i])]
    prose = [i for i in worded if _is_prose(free[i])]
    varied = [i for i in worded if _variety(free[i]) > 0.5]
    # Single words in the first column name their rows, whatever its header says.
    plain = [i for i in varied if i or not names[0] or any(" " in cell for cell in free[0])]
    best = [i for i in full if i in likely or (i in prose and i in varied)] or prose or plain
    if best and not any(_are_texts(free[i]) for i in best):  # a survey's comments are often blank
        best += [i for i in own if i not in full and _are_texts(free[i])]
    return best


def filled_cells(rows: Sequence[Sequence[Any]], width: int) -> list[list[str]]:
    """Each column's cells as texts, but for the blank and the nested ones."""
    columns = itertools.islice(itertools.zip_longest([None] * width, *rows), width)
    texts = (
        (str(c).strip() for c in own if not isinstance(c, dict | list | None)) for own in columns
    )
    return [list(filter(None, own)) for own in texts]


def _variety(cells: list[str]) -> float:
    return len(set(cells)) / max(len(cells), 1)


def _is_worded(cells: list[str]) -> bool:
    """Not mostly numbers, dates or codes."""
    return 2 * sum(has_letters(c) and not _CODE.fullmatch(c[:200]) for c in cells) > len(cells)


def _is_prose(cells: list[str]) -> bool:
    words = sum(has_letters(word) for cell in cells for word in split_words(cell[:200], 2))
    return words >= _WORDS_OF_PROSE * max(len(cells), 1)


def _are_texts(cells: list[str]) -> bool:
    return _is_worded(cells) and _is_prose(cells) and _variety(cells) > 0.5


def _are_classes(cells: list[str]) -> bool:
    if _is_worded(cells):
        return _variety(cells) <= 0.5 or not _is_prose(cells)
    return 0 < _variety(cells) < 1 and max(map(len, cells)) < len("2024-1-1")


def _is_id(name: str) -> bool:
    return _is_among(name, ID.usual) or bool(_ID_NAME.fullmatch(name))


def _is_among(name: str, names: tuple[str, ...]) -> bool:
    return len(name) < 100 and plain_name(name) in _plain_names(names)


@cache
def _plain_names(names: tuple[str, ...]) -> set[str]:
    return set(map(plain_name, names)) - {""}


def is_known_name(cell: str, columns: Sequence[Column]) -> bool:
    """Whether a header would hold it: the name of one of `columns`, or of a text, label or id."""
    given = tuple(column.label for column in columns if column.position is None)
    known = sum((c.usual + c.likely for c in (*columns, TEXT, LABEL, ID)), given)
    return _is_among(cell, known) or cell.strip().lower().endswith("_id")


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
