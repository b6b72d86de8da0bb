"""Tables of labelled rows: the user's own, and the sheets that explore.py offers for labelling."""

import glob
import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from byolkit.core.console import counted, listing, remark, say, warn
from byolkit.core.data.examples import ExampleList, at_most, iterate
from byolkit.core.errors import UserError, suggestion
from byolkit.core.paths import WORKBOOK_SUFFIXES, data_suffix, find_data_files
from byolkit.readers.cells import has_letters
from byolkit.readers.classes import NO_CLASS as NO_CLASS
from byolkit.readers.classes import folded, unify_labels
from byolkit.readers.classes import join_labels as join_labels
from byolkit.readers.classes import split_labels as split_labels
from byolkit.readers.columns import ID, LABEL, PURPOSE, TEXT, Column, ColumnNames, as_number
from byolkit.readers.inputs import Input
from byolkit.readers.tables import column_names, read_rows, sample_rows

MAX_ROWS = 20_000  # to score, since every row is compared with every other

# Why a row is in a sheet.
FIT = "fit"  # it was chosen to teach a classifier most
CHECK = "check"  # it was drawn at random, to measure the classifier
BULK = "bulk"  # it was labelled together with its cluster or selection, so it trains only
_PURPOSES = (FIT, CHECK, BULK)

Rows = list[tuple[str, str]]  # a text or an image's path, and its label

_HARMLESS_ID = re.compile(r"[-+@][\w-]*")  # without brackets, bars or operators, nothing can run
_WORDS_OF_A_CLASS = 2
_SHEETS = "to_label*"
_TOO_UNLIKELY = 0.01  # for blank rows to end a sheet by chance

# The file unless it is a sheet; the id and the text; and which of the file's such rows it is.
_RowKey = tuple[Path | None, tuple[str | None, str], int]


class _Entry(NamedTuple):
    row: Input  # with its label as it is written
    was_checked: bool  # the user has looked at it, so a blank label means that it has no class


def read_labels(
    pattern: str,
    *,
    text_column: ColumnNames = None,
    label_column: str | None = None,
    id_column: str | None = None,
    exact: bool = False,
    known: Sequence[str] = (),
    content: Column = TEXT,
    multi_label: bool = False,
    has_corpus: bool = True,
) -> list[Input]:
    """Every row of `--labels_file`, with its label as `unify_labels` gives it.

    The label is empty if the row is not filled in. It is NO_CLASS if the row belongs to no class,
    which a blank check row among labelled ones also says. A row that stands in several sheets
    comes once, with the label that was saved last.

    - `content`: the column of a table that holds other things than texts, such as paths.
    - `has_corpus`: the command reads another table too, to which the column flags may refer.
    """
    label = LABEL.named(label_column)
    tables = {}
    for file in label_files(pattern):
        text = text_column_in(file, content.named(text_column), label, has_corpus=has_corpus)
        ids = _id_column(id_column, must_fit=not (has_corpus or _is_sheet(file, content)))
        rows = _read_table(file, (text, label, ids, PURPOSE))
        tables[file] = rows if exact else _without_notes(rows)

    entries = _merged(tables, multi_label)
    classes = unify_labels(
        [(row.name, row.label) for row, _ in entries],
        exact=exact,
        known=known,
        multi_label=multi_label,
        texts=[row.content or "" for row, _ in entries],
    )
    return [
        row._replace(label=name or (NO_CLASS if was_checked else ""))
        for (row, was_checked), name in zip(entries, classes, strict=True)
    ]


def label_files(pattern: str) -> list[Path]:
    """The files that `--labels_file` names. A folder of explore.py stands for its sheets."""
    return sheets_in(Path(pattern)) or find_data_files(pattern, "--labels_file")


def labels_pattern(pattern: str) -> str:
    """A pattern for all that `label_files` could read, sheets of later rounds included."""
    if sheets_in(Path(pattern)):
        return str(Path(glob.escape(pattern), _SHEETS))
    return pattern


def sheets_in(folder: Path) -> list[Path]:
    """The sheets of all rounds, if explore.py wrote this folder."""
    if not (folder / "report.html").is_file():
        return []
    suffixes = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
    sheets = [file for file in folder.glob(_SHEETS) if data_suffix(file) in suffixes]
    return sorted(sorted(sheets), key=_round_number)


def text_column_in(file: Path, flagged: Column, label: Column, *, has_corpus: bool) -> Column:
    """The text column of a labels file, given `--text_column`, which may be meant for the corpus.

    A name that the file lacks is refused when the file is read, unless it plainly is the corpus's.
    """
    if not flagged.given:
        return flagged
    usual = flagged.named(None)
    parts = flagged.parts()
    names = column_names(file, (usual, label), by_position=True)
    if _is_sheet(file, usual):
        sheet_columns = {column.find(names) for column in (ID, LABEL, PURPOSE)}
        is_present = all(part.find(names) not in {None, *sheet_columns} for part in parts)
        return flagged if is_present else usual
    if any(part.position is not None and part.find(names) is None for part in parts):
        return _numbered_text_column(file, flagged, label)

    absent = [part.name for part in parts if part.find(names) is None]
    rivals = [name for name in names if name.casefold() != usual.name]
    is_for_this_file = any(suggestion(part.name, rivals) for part in parts)
    if not absent or not has_corpus or is_for_this_file:
        return flagged
    if not sample_rows(file, (usual, label), by_position=True):
        return flagged
    remark(f"{file} has no column {absent[0]!r}, so its own column of texts is read.")
    return usual


def guarded(cell: str) -> str:
    """A cell for a table that we write. A spreadsheet would run `=1+1`; an apostrophe stops that.

    A cell that only looks guarded gets one too, so that `unguarded` restores every cell.
    """
    rest = cell.lstrip("'")
    is_formula = rest.lstrip().startswith(tuple("=+-@")) or rest.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula and as_number(rest) is None else cell


def guarded_id(cell: str) -> str:
    """As `guarded`, for an id that the user joins on. A harmless one, such as `-kX9a`, stays."""
    return cell if _HARMLESS_ID.fullmatch(cell) else guarded(cell)


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and guarded(cell[1:]) == cell else cell


def rows_to_score(inputs: Sequence[Input], name: str, noun: str = "texts") -> tuple[Rows, str]:
    """The rows of a labels file that a run is scored on, and what its summary says of them."""
    # A cluster that was labelled at once would only show that the encoder agrees with itself.
    inputs = [row for row in inputs if row.purpose != BULK]
    usable = [(row.content, row.label) for row in inputs if row.content and split_labels(row.label)]
    rows = list(iterate(at_most(ExampleList(usable, ""), MAX_ROWS)))
    classes = Counter(label for _, label in rows)
    if len(classes) < 2 or max(classes.values()) < 2:
        raise UserError(
            f"--labels_file: {name} has {len(rows):,} labelled {noun} in {len(classes):,} classes "
            f"({listing(sorted(classes))}). Scoring needs two classes, and one with two rows. "
            "Add rows, or check --label_column."
        )
    count = f"{len(rows):,} of {len(usable):,}" if len(rows) < len(usable) else f"{len(rows):,}"
    notes = [f"{name}: {count} rows in {len(classes):,} classes ({listing(sorted(classes))})"]
    singular = noun.removesuffix("s")
    if skipped := len(inputs) - len(usable):
        notes.append(f"{skipped:,} without a {singular} or a label skipped")
    if repeats := len(rows) - len({example for example, _ in rows}):
        notes.append(f"{repeats:,} repeat another row's {singular}, and count once")
    return rows, "; ".join(notes)


def _id_column(flagged: str | None, *, must_fit: bool) -> Column:
    """Unless it `must_fit`, the flag may be meant for the corpus, and counts only as a name."""
    ids = replace(ID, kind="text")
    if must_fit or not flagged:
        return ids.named(flagged)
    return ids if flagged.isdecimal() else replace(ids, usual=(flagged, *ids.usual))


def _read_table(file: Path, columns: Sequence[Column]) -> list[Input]:
    rows = []
    for place, cells in read_rows([file], columns, by_position=True):
        content, label, row_id, purpose = (unguarded(cell or "") for cell in cells)
        purpose = _purpose(purpose)
        rows.append(Input(place, content or None, "blank", row_id or None, label, purpose))
    return rows


def _is_sheet(file: Path, content: Column) -> bool:
    rows = sample_rows(file, (content, LABEL, PURPOSE))
    return any(_purpose(row.values[-1] or "") for row in rows)


def _purpose(cell: str) -> str:
    """Empty for anything but ours, since a user's table may have a column of that name too."""
    word = folded(cell).removesuffix(".") if cell else ""
    return word if word in _PURPOSES else ""


def _numbered_text_column(file: Path, flagged: Column, label: Column) -> Column:
    """A column's number says nothing about another table, so here it must fit the cells."""
    if label.position is not None:
        return flagged
    usual = flagged.named(None)

    def sample(text: Column) -> list[tuple[str, ...]]:
        return [row.values for row in sample_rows(file, (text, label, ID), by_position=True)]

    if sample(usual) in ([], sample(flagged)):
        return flagged
    for part in flagged.parts():
        if not any(has_letters(text) for text, *others in sample(part) if text not in others):
            return usual  # here the number is that of the labels, the ids or nothing
    raise UserError(
        f"{file}: {flagged.flag} {flagged.given} also counts here, where another column looks "
        "like the text. Give the column's name instead."
    )


def _without_notes(rows: list[Input]) -> list[Input]:
    """Leave out remarks such as "done up to here", which would otherwise name a class.

    A note has a label that no example has, and nothing else. That alone may be the name of a class
    without examples, so the table must also have ids, or the note more words than any class.
    """
    examples = [row for row in rows if row.content]
    classes = {folded(row.label) for row in examples}
    is_sheet = any(row.purpose for row in examples)
    has_ids = is_sheet or any(row.id for row in examples)
    most_words = max(map(_word_count, classes), default=0)

    def is_note(row: Input) -> bool:
        is_a_row = row.content or (row.purpose if is_sheet else row.id)
        if is_a_row or not row.label or folded(row.label) in classes or not examples:
            return False
        return has_ids or _word_count(row.label) > max(most_words, _WORDS_OF_A_CLASS)

    notes = [row for row in rows if is_note(row)]
    if notes:
        warn(
            f"{notes[0].name}: took {listing([row.label for row in notes])} for a note, since it "
            "has no text. If it is a class, give it an example."
        )
    return [row for row in rows if not is_note(row)]


def _word_count(label: str) -> int:
    return len(label.split())


def _merged(tables: Mapping[Path, list[Input]], multi_label: bool) -> list[_Entry]:
    """All rows in the files' order. Of a row in several sheets, the newest label counts."""
    keys = {file: _row_keys(file, rows) for file, rows in tables.items()}
    newest: dict[_RowKey, _Entry] = {}
    # Files that were copied together have one time, and then their order by name decides.
    for file in sorted(tables, key=lambda file: round(file.stat().st_mtime)):
        checked = _checked_rows(tables[file], multi_label)
        for key, row in zip(keys[file], tables[file], strict=True):
            was_checked = row.name in checked
            earlier = newest.get(key)
            # The report writes a label that the user took back as a blank bulk row.
            is_decided = row.label or row.purpose == BULK
            if earlier is None or is_decided or (was_checked and not earlier.row.label):
                newest[key] = _Entry(row, was_checked)
    return [newest[key] for key in dict.fromkeys(itertools.chain(*keys.values()))]


def _row_keys(file: Path, rows: list[Input]) -> list[_RowKey]:
    """Rows of different sheets have the same key if they are the same row."""
    scope = None if any(row.purpose for row in rows) else file
    seen = Counter[tuple[str | None, str]]()
    keys = []
    for row in rows:
        identity = row.id, " ".join((row.content or "").split())
        seen[identity] += 1
        keys.append((scope, identity, seen[identity]))
    return keys


def _checked_rows(rows: list[Input], multi_label: bool) -> set[str]:
    """The places of the rows in which a blank label means that the row has no class.

    Those are a sheet's check rows. With `multi_label`, they are all rows of another table, unless
    most are blank: then it is rather a corpus of which a few rows are labelled.
    """
    examples = [row for row in rows if row.content]
    blank = [row for row in examples if not row.label]
    if not multi_label or any(row.purpose for row in rows):
        checked = _reached([row for row in examples if row.purpose == CHECK])
    elif 2 * len(blank) > len(examples):
        say(
            f"Most rows have a blank label, as in {blank[0].name}, and count as not labelled "
            f"yet. Write {NO_CLASS} or [] for a row that has no class."
        )
        checked = []
    else:
        checked = [row for row in _reached(examples) if not row.label]
    if taken := [row for row in checked if not row.label]:
        say(f"Took {counted(len(taken), 'blank label')} for {NO_CLASS}, as in {taken[0].name}.")
    return {row.name for row in checked}


def _reached(rows: list[Input]) -> list[Input]:
    """Those of the rows that the user has looked at, whether labelled or left blank.

    That is all of them, or none if none is labelled. Only if they end in more blanks than chance
    explains has the user stopped there.
    """
    labels = [folded(row.label) for row in rows if row.label]
    if not labels:
        return []
    reached = max(number for number, row in enumerate(rows, 1) if row.label)
    blank_rate = (reached - len(labels) + 1) / (reached + 2)  # Laplace's rule of succession
    has_stopped = blank_rate ** (len(rows) - reached) < _TOO_UNLIKELY
    # Sorting by label also moves the blanks to the end.
    is_sorted = len(set(labels)) > 1 and len(list(itertools.groupby(labels))) == len(set(labels))
    if has_stopped and not (is_sorted and len(labels) >= 2 * len(set(labels))):
        say(
            f"The {len(rows) - reached:,} rows from {rows[reached].name} on are blank, "
            f"and are left out. Write {NO_CLASS} for a row that belongs to no class."
        )
        return rows[:reached]
    return rows


def _round_number(sheet: Path) -> list[int]:
    """`to_label.csv` comes before `to_label (1).csv`, `to_label-2.csv` and `to_label-10.csv`."""
    number = re.match(r"to_label-(\d+)", sheet.name)
    copy = re.search(r"\((\d+)\)", sheet.name)
    return [int(number[1]) if number else 1, int(copy[1]) if copy else 0]
