"""From labels as people type them to classes.

Spellings that are plainly one class are merged. A cell such as `?` is no label. A rare label that
looks like a slip for another is refused, since only the user knows.
"""

import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from byolkit.core.console import counted, warn
from byolkit.core.errors import UserError
from byolkit.readers.slips import is_non_answer, likely_slips

NO_CLASS = "(none)"  # the label of a row that was looked at, and belongs to none of the classes

_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
# Between two digits a separator may matter: 1-2 is not 12.
_WORD_SEPARATOR = re.compile(r"(?<=[^\W\d_])[ _-]+(?=[^\W_])|(?<=\d)[ _-]+(?=[^\W\d_])")
_STRAY_PUNCTUATION = re.compile(r"""^\[?['"]|['"]\]?$|(?<=[^\W\d])[.,;]$""")
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9]\d*))[.,]00?")
_QUOTED_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LIST_ITEM = rf"{_QUOTED_ITEM}|-?[\d.]+"
# As JSON, Python and NumPy print a list.
_LIST = re.compile(rf"\[\s*(?:(?>{_LIST_ITEM})\s*,?\s*)*\]")
_SHOWN = 5  # examples in a message
# A non-answer that is commoner than both of these may be a class, as in a survey.
_FEW_ROWS = 3
_SMALL_FRACTION = 0.1


def split_labels(label: str) -> list[str]:
    """The classes of a row that was read with `multi_label`."""
    return [] if label in ("", NO_CLASS) else label.split("|")


def join_labels(names: Iterable[str]) -> str:
    return "|".join(sorted(set(names)))


def unify_labels(
    cells: Sequence[tuple[str, str]],
    *,
    exact: bool = False,
    known: Sequence[str] = (),
    multi_label: bool = False,
    texts: Sequence[str] = (),
    checks_slips: bool = True,
) -> list[str]:
    """The class of each cell, which is given as its place and its label.

    A class is spelled as in `known`, or else as its writer mostly did. The result is empty for a
    row that is not labelled, and may be NO_CLASS. With `multi_label` it is a sorted `a|b`.
    `exact` takes the labels as they are written. `texts`, the rows' own, are for `refuse_slips`.
    """
    rows = [_names_in(label, place, multi_label) for place, label in cells]
    places: dict[str, str] = {}  # where each name first stands
    for (place, _), names in zip(cells, rows, strict=True):
        for name in names:
            places.setdefault(name, place)
    counts = Counter(name for names in rows for name in names if name != NO_CLASS)

    classes = {name: name for name in counts}
    if not exact:
        for name in _non_answers(counts, places, known):
            del counts[name]
        classes = _merged_spellings(counts, known)
        _refuse_lists(classes, places, known, multi_label)

    labels = []
    for names in rows:
        label = join_labels(classes[name] for name in names if name in classes)
        labels.append(label or (NO_CLASS if NO_CLASS in names else ""))
    if checks_slips and not exact:
        unified = [(place, label) for (place, _), label in zip(cells, labels, strict=True)]
        refuse_slips(unified, known, texts, multi_label=multi_label)
    return labels


def refuse_slips(
    cells: Sequence[tuple[str, str]],
    known: Sequence[str] = (),
    texts: Sequence[str] = (),
    *,
    multi_label: bool = False,
) -> None:
    """Ask about each rare class that resembles a commoner one. `cells` hold unified labels."""
    places: dict[str, str] = {}
    texts_of = defaultdict(list)
    for (place, label), text in itertools.zip_longest(cells, texts):
        for name in split_labels(label) if multi_label else {label} - {"", NO_CLASS}:
            places.setdefault(name, place)
            texts_of[name].append(text or "")
    slips = [
        f"{places[slip]}: the label {slip[:60]!r} looks like a slip. Did you mean {meant[:60]!r}?"
        for slip, meant in likely_slips(texts_of, known)
    ]
    if slips:
        more = f" {len(slips) - _SHOWN:,} more follow." if len(slips) > _SHOWN else ""
        raise UserError(
            f"{' '.join(slips[:_SHOWN])}{more} Mend the labels, or give --exact_labels if they are "
            "classes of their own."
        )


def folded(label: str) -> str:
    """The label without its letter case, invisible characters and doubled spaces."""
    visible = _INVISIBLE.sub("", unicodedata.normalize("NFKC", label)).casefold()
    lines = (" ".join(line.split()) for line in visible.strip().splitlines())
    return "\n".join(lines).replace("\N{MINUS SIGN}", "-").replace("\u2019", "'")


def _names_in(label: str, place: str, multi_label: bool) -> list[str]:
    if label.casefold() == NO_CLASS or (multi_label and label == "[]"):
        return [NO_CLASS]
    if not multi_label:
        return [] if label in ("", "[]") else [label]
    if _LIST.fullmatch(label):
        names = [_unquoted(item) for item in re.findall(_LIST_ITEM, label)]
        is_vector = len(names) > 2 and set(names) <= {"0", "1", "0.0", "1.0"}
        if is_vector or any("|" in name for name in names):
            raise UserError(
                f"{place}: {label[:60]!r} is not a list of classes. Name the row's classes, as in "
                '["card", "refund"] or card|refund. A name cannot hold a |.'
            )
    elif label.startswith("[") and label.endswith("]"):
        names = re.split("[,|]", label[1:-1])
    else:
        names = label.split("|")
    names = [name.strip() for name in names]
    return [NO_CLASS if name.casefold() == NO_CLASS else name for name in names if name]


def _unquoted(item: str) -> str:
    if item[0] not in "'\"":
        return item
    return item[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")


def _non_answers(
    counts: Counter[str], places: Mapping[str, str], known: Sequence[str]
) -> list[str]:
    """The labels that say that their writer had none, such as `?` and `n/a`."""
    all_names = set(map(folded, counts))
    found = [n for n in counts if n not in known and is_non_answer(folded(n), all_names)]
    garbled = [name for name in found if "??" in name]
    if sum(counts[name] for name in garbled) > min(_FEW_ROWS, counts.total() / 2):
        raise UserError(
            f"{places[garbled[0]]}: labels such as {garbled[0]!r} have lost their letters, as "
            "happens when Excel saves plain CSV. Save the sheet as CSV UTF-8 or as .xlsx. If they "
            "mean that you do not know, empty those cells."
        )
    for name in found:
        is_common = counts[name] > max(_FEW_ROWS, _SMALL_FRACTION * counts.total())
        if is_common and name.strip("?"):
            raise UserError(
                f"{places[name]}: {name!r} is the label of {counts[name]:,} rows. If it is a "
                f"class, give --exact_labels. If not, empty those cells, or write {NO_CLASS}."
            )
    if found:
        rows = counted(sum(counts[name] for name in found), "row")
        warn(
            f"took {_first_few([repr(name) for name in found])} for no label, in {rows} such as "
            f"{places[found[0]]}. To keep them as classes, give --exact_labels."
        )
    return found


def _merged_spellings(counts: Counter[str], known: Sequence[str]) -> dict[str, str]:
    """The class of each label. Case, spacing and a final full stop make no other class."""
    keys = {
        label: _WORD_SEPARATOR.sub("", _STRAY_PUNCTUATION.sub("", folded(label)))
        for label in (*known, *counts)
    }
    all_keys = set(keys.values())
    spellings = defaultdict(list)
    for label, key in keys.items():
        # 1.0 is 1, but 250.0 and 250.00 may be two codes unless there is a 250.
        whole = _WHOLE_NUMBER.fullmatch(key)
        spellings[whole[1] if whole and whole[1] in all_keys else key].append(label)

    def preference(label: str) -> tuple[bool, int, bool]:
        return label in known, counts[label], label == " ".join(label.split())

    classes: dict[str, str] = {}
    for labels in spellings.values():
        best = max(labels, key=preference)
        classes |= {label: label if label in known else best for label in labels}
    if merged := [f"{label!r} as {name!r}" for label, name in classes.items() if label != name]:
        shown = _first_few(merged)
        warn(f"read the label {shown}. If they are other classes, give --exact_labels.")
    return classes


def _refuse_lists(
    classes: Mapping[str, str], places: Mapping[str, str], known: Sequence[str], multi_label: bool
) -> None:
    plain = {label: folded(label).removesuffix(".") for label in classes}
    lists = _lists_among(set(plain.values()))
    for label, place in places.items():
        if label in classes and classes[label] not in known and plain[classes[label]] in lists:
            if multi_label:
                cure = "Separate them with |"
            else:
                cure = "Keep one, or give --multi_label to classify.py or finetune_text.py"
            raise UserError(
                f"{place}: {label[:60]!r} holds several labels. {cure}. If it is a class of its "
                "own, give --exact_labels."
            )


def _lists_among(names: set[str]) -> set[str]:
    """Those that list others. `Sci/Tech` and `Paris, France` do not, unless a part is a class."""
    found = {n for n in names if _LIST.fullmatch(n) and len(re.findall(_LIST_ITEM, n)) > 1}
    split = {name: re.split(r"\s*[,;|\n\u3001]\s*", name) for name in names}
    split = {name: parts for name, parts in split.items() if len(parts) > 1 and all(parts)}
    # `a|x` beside `b|x` may be a hierarchy. In `a|b` beside `b|c`, b is on two levels.
    top_level = names | {parts[0] for parts in split.values()}
    for name, (first, *others) in split.items():
        if first in names or top_level & set(others) - {first}:
            found.add(name)
    for name in names:
        parts = re.split(r"\s*[/+&]\s*| and | or ", name)
        if len(parts) > 1 and names.issuperset(parts):
            found.add(name)
    return found


def _first_few(items: Sequence[str]) -> str:
    shown = ", ".join(items[:_SHOWN])
    return f"{shown} and {len(items) - _SHOWN:,} more" if len(items) > _SHOWN else shown
