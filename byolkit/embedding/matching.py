"""Which rows of a corpus the labelled rows are, however a spreadsheet has saved them.

A spreadsheet damages ids (`007` becomes `7`) and texts (letters become `?`), but seldom both. An id
alone proves nothing, since row numbers fit any file. So a file's ids count only if the texts that
they lead to agree with the file's own.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from byolkit.core.errors import UserError
from byolkit.readers.inputs import Input

_TRUSTED_AGREEMENT = 0.8  # the rest may be texts that the user has edited
_EDITED_SIMILARITY = 0.8
_COMPARED_CHARACTERS = 1000
_MAX_LOST_FRACTION = 0.05  # of the labelled texts. So many may really be "????".
# Single-byte code pages, in which misread text ends up, have no letters from here on.
_FIRST_EAST_ASIAN = "\u2e80"
_PLACE_IN_FILE = re.compile(r", (line|row|item) \d+$")
# What a spreadsheet makes of a text that it takes for a formula, a number or a date.
_COMPUTED = re.compile(r"#[A-Z/0]+[!?]?|[\d\s.,:/%+E-]+|\d+-\w{3}|\w{3}-\d+")

Key = Callable[[Input], Hashable]


class Matches(NamedTuple):
    labelled: list[Input]  # the rows that have a label, each with the corpus's text if it is there
    unmatched: list[Input]  # those of them that are not in the corpus
    label_of: dict[int, str]  # the user's label for each row of the corpus that has one


def text_key(item: Input) -> str:
    """Equal for texts that differ only in line ends, spaces, or a spreadsheet's apostrophe."""
    return " ".join(unicodedata.normalize("NFC", item.content or "").lstrip("' ").split())


def match_labels(rows: Sequence[Input], corpus: Sequence[Input], key: Key = text_key) -> Matches:
    """Match all `rows` of a labels file, the blank ones too, by id and then by content.

    Rows with equal contents are paired in order, if both sides have as many. Any other copy of a
    labelled row gets the label that most of its copies have. For images, `key` is their hash.
    """
    partner = _match_by_id(rows, corpus) if key is text_key else {}
    keys = [key(row) for row in rows]
    restored = {number: key(corpus[place]) for number, place in partner.items()}
    copies: dict[Hashable, list[int]] = {content: [] for content in (*keys, *restored.values())}
    for place, item in enumerate(corpus):
        if item.content and (content := key(item)) in copies:
            copies[content].append(place)
    for number, content in restored.items():
        if content != keys[number] and copies[keys[number]]:
            del partner[number]  # its own text is there under another id: the rows have moved
        else:
            keys[number] = content

    numbers_with = defaultdict(list)
    for number, content in enumerate(keys):
        numbers_with[content].append(number)
    label_of: dict[int, str] = {}
    for content, numbers in numbers_with.items():
        places = copies[content]
        if label := _commonest([rows[number].label for number in numbers]):
            label_of |= dict.fromkeys(places, label)
        pairs = _pair_copies(numbers, places, rows, corpus, partner)
        label_of |= {place: rows[number].label for number, place in pairs if rows[number].label}

    labelled = []
    unmatched = []
    for row, content in zip(rows, keys, strict=True):
        if row.label and copies[content]:
            labelled.append(row._replace(content=corpus[copies[content][0]].content))
        elif row.label:
            labelled.append(row)
            unmatched.append(row)
    return Matches(labelled, unmatched, label_of)


def refuse_lost_texts(unmatched: Sequence[Input], num_labelled: int, corpus_flag: str) -> None:
    """Raise UserError if many labelled texts have lost their letters, and no corpus has them."""
    lost = [row for row in unmatched if _has_lost_its_letters(row.content or "")]
    if len(lost) > max(1, _MAX_LOST_FRACTION * num_labelled):
        raise UserError(
            f"{lost[0].name}: this text and {len(lost) - 1:,} more have question marks for "
            f"letters, as when Excel saves plain CSV. Give {corpus_flag} the file that the sheet "
            "was drawn from, and they are restored by their ids. Or save the sheet as CSV UTF-8."
        )


def _has_lost_its_letters(text: str) -> bool:
    """Whether it is mostly the question marks that stand for what an encoding lacks."""
    lost = text.count("?") + text.count("\N{REPLACEMENT CHARACTER}")
    return lost > max(3, sum(map(str.isalpha, text)))


def _commonest(labels: list[str]) -> str:
    """Empty if there is a tie."""
    counts = Counter(filter(None, labels)).most_common(2)
    if not counts or (len(counts) == 2 and counts[0][1] == counts[1][1]):
        return ""
    return counts[0][0]


def _pair_copies(
    numbers: list[int],
    places: list[int],
    rows: Sequence[Input],
    corpus: Sequence[Input],
    partner: dict[int, int],
) -> list[tuple[int, int]]:
    """Pair rows of the labels file with rows of the corpus, all of which have one content."""
    pairs = list(zip(numbers, places, strict=True)) if len(numbers) == len(places) else []
    place_of = {corpus[place].id: place for place in places}
    if len(place_of) == len(places):  # the ids tell the copies apart, and so have the last word
        for number in numbers:
            place = partner.get(number, place_of.get(rows[number].id))
            if place is not None:
                pairs.append((number, place))
    return pairs


def _match_by_id(rows: Sequence[Input], corpus: Sequence[Input]) -> dict[int, int]:
    """The corpus row of each row of the labels file whose id can be trusted."""
    places_of: dict[str, list[int]] = {_id_key(row.id): [] for row in rows if row.id}
    for place, item in enumerate(corpus):
        if item.id and item.content and _id_key(item.id) in places_of:
            places_of[_id_key(item.id)].append(place)
    files = defaultdict(list)
    for number, row in enumerate(rows):
        if row.id and places_of[_id_key(row.id)]:
            files[_PLACE_IN_FILE.sub("", row.name)].append(number)

    partner: dict[int, int] = {}
    for numbers in files.values():
        found = {}
        others = {}
        for number in numbers:
            text = text_key(rows[number])
            places = places_of[_id_key(rows[number].id or "")]
            agreeing = [place for place in places if _agree(text_key(corpus[place]), text)]
            if agreeing:
                same_id = (place for place in agreeing if corpus[place].id == rows[number].id)
                found[number] = next(same_id, agreeing[0])
            elif len(places) == 1:
                others[number] = places[0]
        if len(found) < _TRUSTED_AGREEMENT * len(numbers):
            continue
        partner |= found
        # The other texts were edited, unless their ids are row numbers that have shifted since.
        last_in_place = max(found.values())
        for number, place in others.items():
            may_have_shifted = place > last_in_place and corpus[place].id == str(place + 1)
            original, saved = text_key(corpus[place]), text_key(rows[number])
            if not may_have_shifted or _is_edited_to(original, saved):
                partner[number] = place
    return partner


def _id_key(row_id: str) -> str:
    plain = row_id.lstrip("'")
    return plain.removesuffix(".0").lstrip("0") if plain[:1].isdecimal() else plain


def _agree(original: str, saved: str) -> bool:
    """One text may be a part of the other, as when one side joins a subject to the body."""
    shorter, longer = sorted((original, saved), key=len)
    is_part = shorter and (longer.startswith(f"{shorter} ") or longer.endswith(f" {shorter}"))
    return bool(is_part) or _is_saved_as(original, saved)


def _is_saved_as(original: str, saved: str) -> bool:
    """Whether saving in the wrong encoding can have turned the one text into the other.

    A character beyond ASCII becomes one other, or one for each of its UTF-16 units or UTF-8 bytes.
    """
    if original == saved or original.isascii():
        return original == saved
    for encoding, unit_size in (("utf-32-le", 4), ("utf-16-le", 2), ("utf-8", 1)):
        widths = [len(letter.encode(encoding, "replace")) // unit_size for letter in original]
        if sum(widths) == len(saved):
            letters = "".join(c * width for c, width in zip(original, widths, strict=True))
            if all(map(_may_become, letters, saved)):
                return True
    return False


def _may_become(letter: str, saved: str) -> bool:
    is_stand_in = saved < _FIRST_EAST_ASIAN or saved == "\N{REPLACEMENT CHARACTER}"
    return letter == saved or (is_stand_in and not letter.isascii())


def _is_edited_to(original: str, saved: str) -> bool:
    """By the user, or by a spreadsheet that cut the text short or computed it."""
    first, second = original[:_COMPARED_CHARACTERS], saved[:_COMPARED_CHARACTERS]
    similarity = SequenceMatcher(None, first, second, autojunk=False).ratio()
    return similarity >= _EDITED_SIMILARITY or bool(_COMPUTED.fullmatch(saved))
