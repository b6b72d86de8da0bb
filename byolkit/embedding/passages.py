"""The lines and sentences of texts, and which of them many texts have in common."""

import re
from collections import Counter
from collections.abc import Iterable

# A passage that this many different texts hold is boilerplate: a signature, a footer, a greeting.
BOILERPLATE_TEXTS = 5

_BREAK = re.compile(r"[\r\n]+|(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])")
_NUMBER = re.compile(r"\b\d+\b")
# How mail programs introduce an earlier message, in English, German, French and Spanish.
_QUOTE = re.compile(
    r"^[ \t]*>"
    r"|-{2,} ?(Original Message|Forwarded message|Ursprüngliche Nachricht|Message d'origine)"
    r"|^(From|Von|De) ?: .+\s+(Sent|Date|To|Gesendet|Envoyé|Enviado( el)?) ?: "
    r"|\b(On|Am|Le|El) [^\n]{0,30}\d[^\n]{0,100}?\s(wrote|schrieb[^\n:]{0,80}|a écrit|escribió) ?:",
    re.MULTILINE,
)


def passages_of(text: str) -> list[str]:
    """The lines of a text, split into sentences, without the marks of a quotation."""
    pieces = (piece.lstrip("> \t").rstrip() for piece in _BREAK.split(text))
    return [piece for piece in pieces if piece]


def passage_key(passage: str) -> int:
    """Within one process, equal for passages that differ only in case, spacing or numbers."""
    return hash(" ".join(_NUMBER.sub("0", passage.casefold()).split()))


def count_passages(texts: Iterable[str]) -> Counter[int]:
    """For each `passage_key`, the number of texts that hold it."""
    counts = Counter[int]()
    for text in texts:
        counts.update({passage_key(passage) for passage in passages_of(text)})
    return counts


def quote_start(text: str) -> int | None:
    """Where a text begins to quote an earlier message, if it does."""
    found = _QUOTE.search(text)
    return found.start() if found else None
