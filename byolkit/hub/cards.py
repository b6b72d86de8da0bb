"""Model cards. They get uploaded, so they hold no path and no file's name."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from huggingface_hub import EvalResult, ModelCard, ModelCardData, try_to_load_from_cache

from byolkit.core.console import escaped

_FACTS_THAT_NAME_MODELS = ("Started from", "Teacher")
_TORCHVISION_OR_RANDOM = re.compile(r"random weights|DEFAULT|IMAGENET1K_\w+")
_HUB_NAME = re.compile(r"(\w+([.-]\w+)*/)?\w+([.-]\w+)*")
_PATHS_IN_OLDER_CARDS = re.compile(r"^- (Started from|Teacher|Trained on|Scored on): .*\n", re.M)
_TASKS_OF_OLDER_CARDS = {  # the library and the task, by the model's kind
    "text": ("sentence-transformers", "sentence-similarity"),
    "image": ("torchvision", "image-feature-extraction"),
    "coil": (None, "feature-extraction"),
}


def literal(text: object) -> str:
    """A user's words as Markdown code, so that nothing in them becomes a link, tag or heading."""
    flat = escaped(" ".join(str(text).split()))
    fence = "`" * (max(map(len, re.findall("`+", flat)), default=0) + 1)
    return f"{fence} {flat} {fence}" if "`" in flat else f"`{flat}`"


def write_card(
    folder: Path,
    title: str,
    facts: Mapping[str, object],
    usage: str,
    tags: Sequence[str],
    *,
    library: str | None = None,
    base_model: str | None = None,
    scores: Mapping[str, float] | None = None,
) -> None:
    """Write the folder's README.md, with the metadata that the Hub shows.

    `facts` become a list, and `usage` a block of Python. The first of `tags` is the task. The
    base model is named only if it is public.
    """
    measured = [
        EvalResult(tags[0], "private", "The run's evaluation data", name, float(value))
        for name, value in (scores or {}).items()
        if math.isfinite(value)
    ]
    about = ModelCardData(
        tags=["byolkit", *tags],
        pipeline_tag=tags[0],
        library_name=library,
        base_model=_base_model(base_model) if base_model else None,
        model_name=title if measured else None,
        eval_results=measured or None,
        byolkit_card=2,
    )
    facts = {"Started from": base_model, **facts}
    for name in filter(facts.get, _FACTS_THAT_NAME_MODELS):
        facts[name] = _public_name(str(facts[name]))
    listed = "\n".join(f"- {name}: {literal(fact)}" for name, fact in facts.items() if fact)
    code = textwrap.dedent(usage).strip()
    card = f"---\n{about}\n---\n\n# {title}\n\n{listed}\n\n```python\n{code}\n```\n"
    (folder / "README.md").write_text(card, encoding="utf-8")


def migrate_card(path: Path, kind: str) -> None:
    """An older card loses the lines that named files, and the oldest gains its task."""
    card = ModelCard.load(path)
    if not card.data.get("byolkit_card"):
        card.text = _PATHS_IN_OLDER_CARDS.sub("", card.text)
        if not card.data.pipeline_tag:
            task = _TASKS_OF_OLDER_CARDS.get(kind, ("transformers", kind))
            card.data.library_name, card.data.pipeline_tag = task
        card.save(path)


def _public_name(name: str) -> str:
    is_public = _TORCHVISION_OR_RANDOM.fullmatch(name) or _is_on_the_hub(name)
    return name if is_public else "a local model"


def _is_on_the_hub(name: str) -> bool:
    """Only the cache tells a Hub model's name from the path of a folder that has gone."""
    is_name = _HUB_NAME.fullmatch(name) and not Path(name).exists()
    return bool(is_name and try_to_load_from_cache(name, "config.json"))


def _base_model(name: str) -> str | None:
    """The Hub takes no path as a base model, so a folder's own card is asked for its."""
    if _is_on_the_hub(name):
        return name
    card = Path(name, "README.md")
    text = card.read_text("utf-8", "replace") if card.is_file() else ""
    found = re.search(r"^base_model: (\w[\w.-]*(/[\w.-]+)?)$", text, re.MULTILINE)
    return found[1] if found and not Path(found[1]).exists() else None
