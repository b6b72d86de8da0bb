"""Model cards."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from byolkit.base.console import escaped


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
    start: str | None = None,
    scores: Mapping[str, float] | None = None,
) -> None:
    """The first of `tags` is the task. `start` is the model that training began from."""
    about: dict[str, object] = {"tags": ["byolkit", *tags], "pipeline_tag": tags[0]}
    about |= {"library_name": library, "base_model": _hub_name(start)}
    if measured := [{"type": n, "value": v} for n, v in (scores or {}).items() if math.isfinite(v)]:
        data = {"name": "The run's evaluation data", "type": "private"}
        results = [{"task": {"type": tags[0]}, "dataset": data, "metrics": measured}]
        about["model-index"] = [{"name": title, "results": results}]
    front_matter = yaml.safe_dump({name: value for name, value in about.items() if value})
    listed = "\n".join(f"- {name}: {literal(fact)}" for name, fact in facts.items() if fact)
    code = textwrap.dedent(usage).strip()
    card = f"---\n{front_matter}---\n\n# {title}\n\n{listed}\n\n```python\n{code}\n```\n"
    (folder / "README.md").write_text(card, encoding="utf-8")


def _hub_name(start: str | None) -> str | None:
    """The Hub takes no path as a base model, so a folder's own card is asked for its."""
    if start and Path(start).exists():
        card = Path(start, "README.md")
        text = card.read_text("utf-8", "replace") if card.is_file() else ""
        found = re.search(r"^base_model: ([\w./-]+)$", text, re.MULTILINE)
        return found[1] if found else None
    is_name = start and re.fullmatch(r"(\w[\w.-]*/)?[\w.-]+", start)
    return (
        start
        if is_name and start and not start.upper().startswith(("DEFAULT", "IMAGENET"))
        else None
    )
