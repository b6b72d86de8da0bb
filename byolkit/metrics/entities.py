"""CoNLL's entity scores, for tags in any of the usual schemes."""

import itertools
import re
from collections.abc import Collection, Sequence

_PREFIXED = re.compile(r"(?P<place>[BIMESLU])(?:[-_.:](?P<kind>.+))?", re.IGNORECASE)
_SUFFIXED = re.compile(r"(?P<kind>.+)[-_](?P<place>[BIMESLU])", re.IGNORECASE)
_OUTSIDE = ("O", "o")


def tag_scheme(tags: Collection[str]) -> re.Pattern[str] | None:
    """How these tags mark an entity's place: IOB1, BIO, BIOES, BMES or BILOU, before or after.

    None if they mark no entities, as parts of speech and bare numbers do. A ValueError names a
    tag that does not fit the scheme of the others.
    """
    inside = sorted(tag for tag in tags if tag not in _OUTSIDE)
    scheme = max((_PREFIXED, _SUFFIXED), key=lambda s: sum(bool(s.fullmatch(t)) for t in inside))
    odd = [tag for tag in inside if not scheme.fullmatch(tag)]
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
    found, wanted = (
        {(number, *span) for number, row in enumerate(side) for span in _entities(row, scheme)}
        for side in (predicted, true)
    )
    right = len(found & wanted)
    return {
        "f1": 2 * right / max(len(found) + len(wanted), 1),
        "precision": right / max(len(found), 1),
        "recall": right / max(len(wanted), 1),
        **accuracy,
    }


def _entities(tags: Sequence[str], scheme: re.Pattern[str]) -> list[tuple[int, int, str]]:
    """Start, stop and type."""
    spans: list[tuple[int, int, str]] = []
    open_kind = None
    for position, tag in enumerate(tags):
        parts = scheme.fullmatch(tag)
        place, kind = (parts["place"].upper(), parts["kind"] or "") if parts else ("O", "")
        if parts:
            continues = place in "IMEL" and kind == open_kind
            spans.append((spans.pop()[0] if continues else position, position + 1, kind))
        open_kind = kind if place in "BIM" else None
    return spans
