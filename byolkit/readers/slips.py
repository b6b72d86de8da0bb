"""Labels that were probably not meant as classes: non-answers, and slips of the hand."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence

import regex

# `none`, `other` and `unknown` are not here, since they are real classes in many data sets.
_NON_ANSWER = re.compile(
    r"[?!\u00bf ]*\?[?! ]*|\.\.+|--+|[\u2013\u2014]|#(n/a|name\?|ref!|value!|div/0!)"
    r"|\(?(n/a|n\.a|nan|null|tbd|idk|dunno|(i )?(don'?t|do not) know|no idea|(not |un)sure)[.?!)]*"
)
_HEDGE = re.compile(r"\b(maybe|probably|perhaps|i think|i guess|not sure|unsure)\b|\?")
_CODE_WORD = re.compile(r"[ivx]+|.{0,2}")  # as in `stage ii` and `plan b`
_LONGEST_ACRONYM = 4
_MAX_EDITS = 2  # in a typo
_MAX_CLASSES = 1000  # every class is compared with every other

# A label is suspect only if the class that it resembles has this many times its rows. The less
# likely it is that two real classes are so alike, the lower the ratio.
_SURE = 1  # pla_music for play_music, sports for sport, crad for card
_LIKELY = 3  # biling for billing
_POSSIBLE = 8  # car for cat, mouse for house, neg for negative
_NEVER = float("inf")
_RARE_ROWS = 3  # a label with more rows than this needs a higher ratio
_OVERWHELMING = 20
_LONG_NAME = 8  # letters; real names this long seldom differ in just one


def is_non_answer(name: str, all_names: Collection[str]) -> bool:
    """Whether a lower-cased label says that its writer had no answer."""
    if name == "-":
        return "+" not in all_names
    if name == "na":  # among short codes, it is North America
        return any(len(other) > _LONGEST_ACRONYM for other in all_names)
    return bool(_NON_ANSWER.fullmatch(name))


def likely_slips(
    texts_of: Mapping[str, Sequence[str]], known: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Each label that looks like a slip, and the class that was probably meant.

    `texts_of` has a text for each row of each class. A trained model's classes, `known`, are never
    slips, and count as common even without a row.
    """
    sizes = dict.fromkeys(known, _POSSIBLE) | {name: len(texts) for name, texts in texts_of.items()}
    if len(sizes) > _MAX_CLASSES:
        return
    words = {name: re.findall(r"[^\W_]+|[+#]+", name.casefold()) for name in sizes}
    letters = {name: set("".join(words[name])) for name in sizes}
    hedged = {name for name in sizes if _HEDGE.search(name.casefold())}

    def is_slip_for(label: str, name: str) -> bool:
        if label in hedged and _is_hedged(label, name):
            return True
        if len(letters[label] - letters[name]) > _MAX_EDITS or _are_acronyms(label, name):
            return False
        needed = _ratio_for_a_slip(words[label], words[name], texts_of[label])
        if sizes[label] > _RARE_ROWS:  # a spreadsheet's autocomplete can repeat a slip
            needed = _LIKELY if needed == _SURE else max(needed, _OVERWHELMING)
        return sizes[name] >= needed * sizes[label]

    def plausibility(name: str) -> tuple[int, bool, bool, int]:
        return sizes[name], name in known, name not in hedged, len(name)

    ranked = sorted(sizes, key=plausibility, reverse=True)
    for rank, label in enumerate(ranked):
        if label not in known:
            candidates = (name for name in ranked[:rank] if is_slip_for(label, name))
            yield from ((label, name) for name in itertools.islice(candidates, 1))


def _is_hedged(label: str, name: str) -> bool:
    """Such as `billing?` or `maybe billing`, beside `billing`."""
    return _HEDGE.sub("", label.casefold()).strip(" ,.()") == name.casefold()


def _are_acronyms(*names: str) -> bool:
    return all(name.isupper() and len(name) <= _LONGEST_ACRONYM for name in names)


def _ratio_for_a_slip(typed: list[str], meant: list[str], texts: Sequence[str]) -> float:
    """How much commoner `meant` must be for `typed` to count as a slip. Both are lists of words."""
    if typed == meant:  # they differ in punctuation alone, which matters in codes such as A-
        letters = "".join(typed)
        return _SURE if letters.isalpha() and len(letters) > _LONGEST_ACRONYM else _NEVER
    if sorted(typed) == sorted(meant):
        return _POSSIBLE if all(map(str.isalpha, typed)) else _NEVER
    # Only the words in which the two differ are compared.
    wrong = "".join(word for word in typed if word not in meant)
    right = "".join(word for word in meant if word not in typed)
    if not (_is_spelled(wrong) and _is_spelled(right)):
        return _NEVER
    if _CODE_WORD.fullmatch(wrong) and _CODE_WORD.fullmatch(right):
        return _NEVER
    if right in (f"{wrong}s", wrong.removesuffix("s")):
        return _SURE if min(len(wrong), len(right)) > 3 else _LIKELY
    if len(meant) == 1 and 3 <= len(wrong) < len(right) - 1 and right.startswith(wrong):
        ratio: float = _POSSIBLE  # an abbreviation
    else:
        ratio = _ratio_for_a_typo(wrong, right, is_long=len("".join(meant)) >= _LONG_NAME)
    if ratio < _NEVER and any(re.search(rf"\b{wrong}\b", text.casefold()) for text in texts):
        return _NEVER  # a word of its own texts is a real word, as `timer` is beside `time`
    return ratio


def _ratio_for_a_typo(wrong: str, right: str, *, is_long: bool) -> float:
    if abs(len(wrong) - len(right)) > _MAX_EDITS:
        return _NEVER
    match = regex.fullmatch(f"(?b)(?:{right}){{e<={_MAX_EDITS}}}", wrong)  # by edit distance
    if match is None:
        return _NEVER
    has_same_start = wrong[0] == right[0]
    if sum(match.fuzzy_counts) == 1:
        if len(right) <= 3 or not has_same_start:
            return _LIKELY if is_long else _POSSIBLE
        return _SURE if is_long else _LIKELY
    if sorted(wrong) == sorted(right):  # two letters were swapped
        return _SURE
    # Real names that are two edits apart mostly differ at an end: import and export, on and off.
    is_alike = has_same_start and wrong[-1] == right[-1] and len(right) > 6
    return _LIKELY if is_alike else _NEVER


def _is_spelled(word: str) -> bool:
    """Codes differ in a digit, and Chinese words in a character, without any slip."""
    return word.isalpha() and all(unicodedata.east_asian_width(c) != "W" for c in word)
