"""A passage as an index keeps it."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

import pyarrow as pa

from byolkit.formats.index import NUMBERED, text_key

Fields = Mapping[str, object]

_HASH_DIGITS = 12  # in an id; two passages of one file share them once in 10^14 times


class Passage(NamedTuple):
    """A text with its id, and where it stands. Lines and pages count from 1."""

    id: str
    text: str
    path: str = ""
    heading: str = ""
    metadata: Fields = {}  # noqa: RUF012 (a Mapping is never changed)
    source: int = 0  # see formats/index.py
    line_start: int | None = None
    line_end: int | None = None
    page: int | None = None

    @classmethod
    def from_fields(cls, name: str, text: str, fields: Fields, source: int = 0) -> "Passage":
        """The fields that are filled become its metadata. BEIR nests them under `metadata`."""
        nested = fields.get("metadata")
        if isinstance(nested, Mapping):
            fields = {**nested, **{key: fields[key] for key in fields if key != "metadata"}}
        metadata = {key: value for key, value in fields.items() if value not in (None, "")}
        path = _spelled(metadata.get("path", ""))
        heading = _spelled(metadata.get("heading", ""))
        return cls(name, text, path, heading, metadata, source)

    @classmethod
    def from_table(cls, table: pa.Table) -> list["Passage"]:
        """The inverse of `stored`, for each row."""
        rows = table.select(list(cls._fields)).to_pylist()
        return [cls(**row | {"metadata": json.loads(row["metadata"])}) for row in rows]

    def stored(self) -> dict[str, object]:
        """Its row in a shard's table."""
        row = self._asdict() | {"metadata": json.dumps(dict(self.metadata), default=str)}
        return row | {
            "facets": list(facets(self.metadata)),
            "key": text_key(self.text),
            "id_key": text_key(self.id),
            "record": text_key(repr(row)),
        }

    def content_id(self) -> str:
        """An id from its path and its text, which does not depend on what stands above it."""
        path = re.sub(r"[\s%]", lambda found: quote(found[0]), self.path)
        return f"{path}#{text_key(self.text) % 16**_HASH_DIGITS:0{_HASH_DIGITS}x}"

    def stable_id(self) -> str:
        """Under which its deletion is recorded. A row's number may pass to another text."""
        return self.content_id() if self.source == NUMBERED else self.id


def facets(fields: Fields) -> Iterator[str]:
    """Each field as `key=value`; a list gives one for each of its items."""
    for key, value in fields.items():
        items: Iterable[object] = [value]
        if isinstance(value, Sequence | set) and not isinstance(value, str | bytes):
            items = value
        for item in items:
            yield _spelled(f"{key}={_spelled(item)}")


def _spelled(value: object) -> str:
    """As on a command line: `true`, and `3` for 3.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).lower() if isinstance(value, bool) else str(value).strip()
    return text.encode("utf-8", "replace").decode()
