"""CoNLL's entity scores, for tags in any of the usual schemes."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

_PREFIXED = re.compile(r"(?P<place>[BIMESLU])(?:[-_.:](?P<kind>.+))?", re.IGNORECASE)
_SUFFIXED = re.compile(r"(?P<kind>.+)[-_](?P<place>[BIMESLU])", re.IGNORECASE)
_OUTSIDE = ("O", "o")


class _Entity(NamedTuple):
    sentence: int
    start: int
    stop: int
    kind: str


def tag_scheme(tags: Collection[str]) -> re.Pattern[str] | None:
    """How these tags mark an entity's place: IOB1, BIO, BIOES, BMES or BILOU, before or after.

    None if they mark no entities, as parts of speech and bare numbers do. A ValueError names a
    tag that does not fit the scheme of the others.
    """
    inside = sorted(tag for tag in tags if tag not in _OUTSIDE)

    def misfits(scheme: re.Pattern[str]) -> list[str]:
        return [tag for tag in inside if not scheme.fullmatch(tag)]

    scheme = min((_PREFIXED, _SUFFIXED), key=lambda scheme: len(misfits(scheme)))
    odd = misfits(scheme)
    if not odd:
        return scheme
    if len(odd) > len(inside) / 2:
        return None
    raise ValueError(odd[0])


def entity_metrics(
    predicted: Sequence[Sequence[str]], true: Sequence[Sequence[str]], tags: Collection[str] = ()
) -> dict[str, float]:
    """As conlleval: an entity counts only with its exact span and type. Accuracy is by word.

    `tags` are all that the model has. If they mark no entities, there is accuracy alone.
    """
    words = list(zip(itertools.chain(*predicted), itertools.chain(*true), strict=True))
    accuracy = {"accuracy": sum(guess == tag for guess, tag in words) / len(words)}
    scheme = tag_scheme({*tags, *itertools.chain(*words)})
    if scheme is None:
        return accuracy
    found = _entities(predicted, scheme)
    expected = _entities(true, scheme)
    right = len(found & expected)
    return {
        "f1": 2 * right / max(len(found) + len(expected), 1),
        "precision": right / max(len(found), 1),
        "recall": right / max(len(expected), 1),
        **accuracy,
    }


def _entities(sentences: Sequence[Sequence[str]], scheme: re.Pattern[str]) -> set[_Entity]:
    entities: list[_Entity] = []
    for sentence, tags in enumerate(sentences):
        open_kind = None  # the type of the entity that the next tag may continue
        for position, tag in enumerate(tags):
            parts = scheme.fullmatch(tag)
            if parts is None:
                open_kind = None
                continue
            place = parts["place"].upper()
            kind = parts["kind"] or ""
            if place in "IMEL" and kind == open_kind:
                entities[-1] = entities[-1]._replace(stop=position + 1)
            else:
                entities.append(_Entity(sentence, position, position + 1, kind))
            open_kind = kind if place in "BIM" else None
    return set(entities)
