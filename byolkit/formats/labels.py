"""Labels as a checkpoint's fingerprint spells them, which must not change."""

import re


def as_fingerprinted(label: str) -> str:
    whole = re.fullmatch(r"([-\N{MINUS SIGN}]?\d+)[.,]0+|(\N{MINUS SIGN}\d+)", label)
    return str(int((whole[1] or whole[2]).replace("\N{MINUS SIGN}", "-"))) if whole else label
