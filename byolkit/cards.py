"""Model cards."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from byolkit.console import escaped


def literal(text: object) -> str:
    """A user's words as Markdown code, so that nothing in them becomes a link, tag or heading."""
    flat = escaped(" ".join(str(text).split()))
    fence = "`" * (max(map(len, re.findall("`+", flat)), default=0) + 1)
    return f"{fence} {flat} {fence}" if "`" in flat else f"`{flat}`"


def write_card(
    folder: Path, title: str, facts: Mapping[str, object], usage: str, tags: Sequence[str]
) -> None:
    front_matter = yaml.safe_dump({"tags": ["byolkit", *tags]})
    listed = "\n".join(f"- {name}: {literal(fact)}" for name, fact in facts.items() if fact)
    code = textwrap.dedent(usage).strip()
    card = f"---\n{front_matter}---\n\n# {title}\n\n{listed}\n\n```python\n{code}\n```\n"
    (folder / "README.md").write_text(card, encoding="utf-8")
