"""One text or picture that is to be embedded or labelled."""

from typing import Any, NamedTuple


class Input(NamedTuple):
    name: str
    content: Any  # None if it is unusable
    fault: str = ""
    id: str | None = None  # if it is not the name
    label: str = ""
