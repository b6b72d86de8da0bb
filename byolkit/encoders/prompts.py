"""The text that a sentence encoder expects before each input, such as E5's `query: `."""

import re
from pathlib import Path
from typing import NamedTuple

from byolkit.core.manifests import MANIFEST
from byolkit.hub.files import model_json


class Prompts(NamedTuple):
    """Each is empty if the model takes none."""

    text: str = ""  # for embedding, clustering and classifying
    query: str = ""  # for search
    passage: str = ""


# These models were trained with prompts, but only their model cards say so.
_PUBLISHED_PROMPTS = {
    r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?": Prompts(
        text="query: ", query="query: ", passage="passage: "
    ),
    r"bge-(small|base|large)-en(-v1\.5)?": Prompts(
        query="Represent this sentence for searching relevant passages: "
    ),
}
_CARD_NAME = re.compile(r"^model-index:\s*\n\s*- name: (\S+)", re.MULTILINE)


def default_prompts(name: str | Path) -> Prompts:
    """The prompts to use where the user gives none.

    Those in the model's files come first. Failing that, a well-known model gets the ones that its
    authors publish. A model that byolkit saved keeps what it was trained with, even no prompt.
    """
    stored = stored_prompts(name)
    if any(stored) or Path(name, MANIFEST).is_file():
        return stored
    for model_name in _model_names(name):
        for pattern, prompts in _PUBLISHED_PROMPTS.items():
            if re.fullmatch(pattern, model_name, re.IGNORECASE):
                return prompts
    return stored


def stored_prompts(name: str | Path) -> Prompts:
    """The prompts in the model's files. Up to release 0.3, these were the only default."""
    settings = model_json(name, "config_sentence_transformers.json")
    by_name = settings.get("prompts") or {}
    text = by_name.get(settings.get("default_prompt_name")) or ""
    passage = by_name.get("document") or by_name.get("passage") or by_name.get("corpus")
    return Prompts(text=text, query=by_name.get("query") or text, passage=passage or text)


def _model_names(name: str | Path) -> list[str]:
    """What the model is called on the Hub, without its owner. A copy in a folder gives hints."""
    folder = Path(name)
    if not folder.is_dir():
        return [folder.name]
    folder = folder.resolve()
    if folder.parent.name == "snapshots":  # the Hub's cache: models--OWNER--NAME/snapshots/COMMIT
        folder = folder.parents[1]
    names = [re.split("--|_", folder.name)[-1]]  # also OWNER_NAME, as older downloads have it
    card = Path(name, "README.md")
    if card.is_file():
        names += _CARD_NAME.findall(card.read_text(encoding="utf-8", errors="replace"))
    return names
