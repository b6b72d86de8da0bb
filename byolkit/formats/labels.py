"""Labels as a checkpoint's fingerprint spells them, which must not change."""

import re

# A whole number with zeros for decimals, or with a typographic minus sign.
_WHOLE_NUMBER = re.compile(r"([-\N{MINUS SIGN}]?\d+)[.,]0+|(\N{MINUS SIGN}\d+)")


def as_fingerprinted(label: str) -> str:
    """The label, with a whole number such as `1.0` spelled as `1`."""
    match = _WHOLE_NUMBER.fullmatch(label)
    if match is None:
        return label
    digits = match[1] or match[2]
    return str(int(digits.replace("\N{MINUS SIGN}", "-")))
