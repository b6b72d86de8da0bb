"""Tables of labelled texts: their columns, and how their labels are spelled."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from byolkit.core.console import listing, warn
from byolkit.core.data.examples import ExampleList, at_most, iterate
from byolkit.core.errors import UserError
from byolkit.core.paths import find_data_files
from byolkit.readers.columns import ID, LABEL, PURPOSE, TEXT, Column, as_number, has_letters
from byolkit.readers.inputs import Input
from byolkit.readers.tables import read_rows, sample_rows

MAX_ROWS = 20_000  # to score, since every row is compared with every other

Rows = list[tuple[str, str]]  # a text or an image's path, and its label

_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_WHOLE = re.compile(r"(-?(?:0|[1-9]\d*))[.,]00?")
_LISTED = re.compile(r"""\[\s*(['"]).*\1\s*,\s*(['"]).*\2\s*\]|\[\s*\d+(\s*,\s*\d+)+\s*\]""")


def read_labels(
    pattern: str,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    id_column: str | None = None,
    exact: bool = False,
    known: Sequence[str] = (),
    content: Column = TEXT,
) -> list[Input]:
    """Every row of `--labels_file`. One that is not filled in has an empty label.

    The text's and the id's flags are also those of the unlabelled file, so here they count only
    where they fit. `content` is for a table of other things than texts, such as paths.
    """
    label, ids = LABEL.named(label_column), replace(ID, kind="text")
    if id_column and not id_column.isdecimal():
        ids = replace(ids, usual=(id_column, *ids.usual))
    rows = []
    for file in find_data_files(pattern, "--labels_file"):
        text = _text_column(file, content.named(text_column), label, ids)
        for place, cells in read_rows([file], (text, label, ids, PURPOSE), by_position=True):
            own, name, key, purpose = (unguarded(cell or "") for cell in cells)
            name = "" if name == "[]" and not exact else name
            rows.append(Input(place, own or None, "blank", key or None, name, _plain(purpose)))
    classes = unify_labels([(row.name, row.label) for row in rows], exact=exact, known=known)
    return [row._replace(label=own) for row, own in zip(rows, classes, strict=True)]


def _text_column(file: Path, flagged: Column, label: Column, ids: Column) -> Column:
    """The flag's, unless it names no texts here. In explore.py's sheet it may name anything."""
    if not flagged.given or None not in (flagged.position, label.position):
        return flagged
    own, usual = (
        [row.values for row in sample_rows(file, (text, label, ids), by_position=True)]
        for text in (flagged, flagged.named(None))
    )
    if not usual or own == usual:
        return flagged
    texts = [text or "" for text, *others in own if text not in (*others, "fit", "check")]
    if not any(map(has_letters, texts)):
        return flagged.named(None)
    if flagged.position is not None:
        raise UserError(
            f"{file}: {flagged.flag} {flagged.given} also counts here, where another column looks "
            "like the text. Give the column's name instead."
        )
    return flagged


def guarded(cell: str) -> str:
    """For a table that we write. A spreadsheet would run `=1+1`; an apostrophe stops that."""
    is_formula = cell.lstrip().startswith(tuple("=+-@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula and as_number(cell) is None else cell


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and guarded(cell[1:]) == cell else cell


def unify_labels(
    cells: Sequence[tuple[str, str]], *, exact: bool = False, known: Sequence[str] = ()
) -> list[str]:
    """The class of each place's label, spelled as in `known`, or else as its writer mostly did.

    Letter case, spaces and a final full stop make no other class, nor does `1.0` beside `1`.
    """
    if exact:
        return [label for _, label in cells]
    counts = Counter(label for _, label in cells if label)
    keys = {label: _plain(label) for label in (*known, *counts)}
    plain = set(keys.values())
    groups = defaultdict(list)
    for label, key in keys.items():
        whole = _WHOLE.fullmatch(key)  # 250.0 and 250.00 may be two codes, unless there is 250
        groups[whole[1] if whole and whole[1] in plain else key].append(label)

    names: dict[str, str] = {}
    for group in groups.values():
        best = max(group, key=lambda own: (own in known, counts[own], own == " ".join(own.split())))
        names |= {label: label if label in known else best for label in group}
    if merged := [f"{own!r} as {name!r}" for own, name in names.items() if own != name]:
        shown = ", ".join(merged[:5]) + f" and {len(merged) - 5:,} more" * (len(merged) > 5)
        warn(f"read the label {shown}. If they are other classes, give --exact_labels.")

    several = _with_several(set(groups))
    for place, label in cells if several else ():
        if label and names[label] not in known and keys[names[label]] in several:
            raise UserError(
                f"{place}: {label[:60]!r} holds several labels, and a row can have only one. Keep "
                "one, or give --exact_labels if it is a class of its own."
            )
    return [names.get(label, "") for _, label in cells]


def _plain(label: str) -> str:
    folded = _INVISIBLE.sub("", unicodedata.normalize("NFKC", label)).casefold()
    spaced = "\n".join(" ".join(line.split()) for line in folded.strip().splitlines())
    return re.sub(r"(?<=[^\W\d])\.$", "", spaced).replace("\N{MINUS SIGN}", "-")


def _with_several(classes: set[str]) -> set[str]:
    """Those that list others. `Sci/Tech` and `Paris, France` do not, unless a part is a class."""
    parts = {name: re.split(r"\s*[,;|\n\u3001]\s*", name) for name in classes}
    lists = {name: own for name, own in parts.items() if len(own) > 1 and all(own)}
    # In `a;b` beside `b;c`, b is no level of a hierarchy.
    firsts = classes | {own[0] for own in lists.values()}
    found = {n for n, own in lists.items() if own[0] in classes or firsts & {*own[1:]} - {own[0]}}
    joined = {name: re.split(r"\s*[/+&]\s*| and | or ", name) for name in classes}
    found |= {name for name, own in joined.items() if len(own) > 1 and classes.issuperset(own)}
    return found | set(filter(_LISTED.fullmatch, classes))


def rows_to_score(inputs: Sequence[Input], name: str, noun: str = "texts") -> tuple[Rows, str]:
    """The rows that a run is scored on, and what its summary says of them."""
    usable = [(row.content, row.label) for row in inputs if row.content and row.label]
    rows = list(iterate(at_most(ExampleList(usable, ""), MAX_ROWS)))
    classes = Counter(label for _, label in rows)
    if len(classes) < 2 or max(classes.values()) < 2:
        raise UserError(
            f"--labels_file: {name} has {len(rows):,} labelled {noun} in {len(classes):,} classes "
            f"({listing(sorted(classes))}). Scoring needs two classes, and one with two rows. "
            "Add rows, or check --label_column."
        )
    count = f"{len(rows):,}" + f" of {len(usable):,}" * (len(rows) < len(usable))
    notes = [f"{name}: {count} rows in {len(classes):,} classes ({listing(sorted(classes))})"]
    if skipped := len(inputs) - len(usable):
        notes.append(f"{skipped:,} without a {noun[:-1]} or a label skipped")
    if repeats := len(rows) - len({example for example, _ in rows}):
        notes.append(f"{repeats:,} repeat another row's {noun[:-1]}, and count once")
    return rows, "; ".join(notes)
