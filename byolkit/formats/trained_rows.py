"""The record of which labelled texts an encoder was trained on.

Such a text says nothing about how well the encoder does on new ones, so classify.py leaves it out
of its figures. The record holds hashes, which can confirm a guessed text, so it is never uploaded.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

TRAINED_ROWS_FILE = "trained_rows.sha256"


def text_hash(text: str) -> str:
    """Equal for texts that differ only in letter case and white space."""
    plain = " ".join(text.casefold().split())
    return hashlib.sha256(plain.encode(errors="replace")).hexdigest()


def write_trained_rows(folder: Path, hashes: Iterable[str]) -> None:
    """Record these values of `text_hash` in a model's folder. Without any, no file is written."""
    lines = [f"{digest}\n" for digest in sorted(set(hashes))]
    if lines:
        (folder / TRAINED_ROWS_FILE).write_text("".join(lines), encoding="ascii")


def read_trained_rows(model: str | Path) -> frozenset[str]:
    """The recorded values of `text_hash`. A Hub model, or one that saw no labels, has none."""
    path = Path(model, TRAINED_ROWS_FILE)
    return frozenset(path.read_text(encoding="ascii").split()) if path.is_file() else frozenset()
