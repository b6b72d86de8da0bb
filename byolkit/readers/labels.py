"""Tables of labelled texts: their columns, and how their labels are spelled."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from byolkit.base.console import listing, warn
from byolkit.base.errors import UserError
from byolkit.base.paths import find_data_files
from byolkit.data.examples import Listed, at_most, iterate
from byolkit.readers.columns import Column
from byolkit.readers.tables import read_rows

MAX_ROWS = 20_000  # to score, since every row is compared with every other

Rows = list[tuple[str, str]]  # a text or a picture's path, and its label

TEXT_NAMES = (
    *("text", "sentence", "sentence1", "#1 String", "premise", "question1", "text1", "text_a"),
    *("review", "question"),
)
LABEL_NAMES = (
    *("label", "labels", "gold_label", "Quality", "class", "category", "target", "sentiment"),
    *("is_duplicate", "score", "intent", "topic"),
)


ID = Column(("id", "idx", "index", "uid", "guid"), required=False)


def class_name(label: str) -> str:
    """A spreadsheet's 1.0 is the class 1."""
    whole = re.fullmatch(r"([-\N{MINUS SIGN}]?\d+)[.,]0+|(\N{MINUS SIGN}\d+)", label)
    return str(int((whole[1] or whole[2]).replace("\N{MINUS SIGN}", "-"))) if whole else label


def warn_of_lookalikes(classes: Iterable[str]) -> None:
    """`Card` and `card.` may be one class typed twice, but only the user can tell."""
    first: dict[str, str] = {}
    for name in sorted(classes):
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
        if (other := first.setdefault(plain, name)) != name:
            warn(f"{other!r} and {name!r} count as two classes. If they are one, spell them alike.")


def read_labelled(name: str, columns: Sequence[Column], noun: str = "texts") -> tuple[Rows, str]:
    """The rows of `--labels_file` to score, and what the summary says of them."""
    table = read_rows(find_data_files(name, "--labels_file"), columns, by_position=True)
    return usable_rows([row.values for row in table], name, noun)


def usable_rows(cells: Sequence[Sequence[str]], name: str, noun: str) -> tuple[Rows, str]:
    usable = [(example, class_name(label)) for example, label in cells if example and label]
    rows = list(iterate(at_most(Listed(usable, ""), MAX_ROWS)))
    classes = Counter(label for _, label in rows)
    if len(classes) < 2 or max(classes.values()) < 2:
        raise UserError(
            f"--labels_file: {name} has {len(rows):,} labelled {noun} in {len(classes):,} classes "
            f"({listing(sorted(classes))}). Scoring needs two classes, and one with two rows. "
            "Add rows, or check --label_column."
        )
    warn_of_lookalikes(classes)
    count = f"{len(rows):,}" + f" of {len(usable):,}" * (len(rows) < len(usable))
    notes = [f"{name}: {count} rows in {len(classes):,} classes ({listing(sorted(classes))})"]
    if skipped := len(cells) - len(usable):
        notes.append(f"{skipped:,} without a {noun[:-1]} or a label skipped")
    if repeats := len(rows) - len({example for example, _ in rows}):
        notes.append(f"{repeats:,} repeat another row's {noun[:-1]}, which flatters every score")
    return rows, "; ".join(notes)


def labelled_columns(text_column: str | None, label_column: str | None) -> tuple[Column, Column]:
    """`--text_column` is also the training file's, so here a name is only the first choice."""
    text, label = (
        Column(TEXT_NAMES, "--text_column"),
        Column(LABEL_NAMES, "--label_column", label_column),
    )
    if text_column and not text_column.isdecimal():
        text = Column((text_column, *TEXT_NAMES), text.flag)
    elif label.position is not None:
        text = Column(TEXT_NAMES, text.flag, text_column)
    return text, label
