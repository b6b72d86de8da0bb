"""A passage as an index keeps it, and the filters that choose among passages."""

import fnmatch
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from byolkit.formats.index import NUMBERED, text_key

Where = Mapping[str, Any]  # a field, and the value or any of the values that it must have


class Passage(NamedTuple):
    id: str
    text: str
    path: str = ""
    heading: str = ""
    metadata: Mapping[str, Any] = {}
    source: int = 0
    line_start: int | None = None
    line_end: int | None = None
    page: int | None = None

    @classmethod
    def from_fields(
        cls, name: str, text: str, fields: Mapping[str, Any], source: int = 0
    ) -> "Passage":
        """BEIR keeps its further fields under `metadata`."""
        inner = fields.get("metadata")
        if isinstance(inner, Mapping):
            fields = {**inner, **{k: v for k, v in fields.items() if k != "metadata"}}
        metadata = {key: value for key, value in fields.items() if value not in (None, "")}
        path, heading = (_spelled(metadata.get(key, "")) for key in ("path", "heading"))
        return cls(name, text, path, heading, metadata, source)

    @classmethod
    def from_stored(cls, row: Mapping[str, Any]) -> "Passage":
        return cls(*map(row.get, cls._fields))._replace(metadata=json.loads(row["metadata"]))  # type: ignore[arg-type]

    def stored(self) -> dict[str, Any]:
        row = self._asdict() | {"metadata": json.dumps(dict(self.metadata), default=str)}
        keys = {"key": self.text, "id_key": self.id, "record": repr(row)}
        facets = list(_facets(self.metadata))
        return row | {"facets": facets} | {name: text_key(text) for name, text in keys.items()}

    def content_id(self) -> str:
        """An id that does not depend on what stands above the passage."""
        spaceless = re.sub(r"[\s%]", lambda found: quote(found[0]), self.path)
        return f"{spaceless}#{text_key(self.text) % 16**12:012x}"

    def lasting_name(self) -> str:
        """Under which its deletion is kept. A row's number may pass to another text."""
        return self.content_id() if self.source == NUMBERED else self.id


def passing(table: pa.Table, patterns: Sequence[str] | None, where: Where) -> NDArray[np.bool_]:
    """For each row: whether its path matches a pattern or lies below it, and its fields fit."""
    chosen = np.ones(len(table), bool)
    if patterns is not None:
        paths, fitting = table["path"].unique().to_pylist(), []
        for pattern in map(os.path.normpath, patterns):
            fitting += [p for p in paths if pattern == "." or f"{p}/".startswith(f"{pattern}/")]
            fitting += fnmatch.filter(paths, pattern)
        chosen &= pc.is_in(table["path"], pa.array(fitting, pa.string())).to_numpy()
    for key, values in where.items():
        facets, wanted = table["facets"], pa.array(_facets({key: values}), pa.string())
        has_it = np.zeros(len(table), bool)
        owners = pc.list_parent_indices(facets).filter(pc.is_in(pc.list_flatten(facets), wanted))
        has_it[owners.to_numpy()] = True
        chosen &= has_it
    return chosen


def _facets(fields: Mapping[str, Any]) -> Iterator[str]:
    for key, value in fields.items():
        is_many = isinstance(value, Sequence | set) and not isinstance(value, str | bytes)
        yield from (_spelled(f"{key}={_spelled(item)}") for item in (value if is_many else [value]))


def _spelled(value: Any) -> str:
    """As on a command line: `true`, and `3` for 3.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).lower() if isinstance(value, bool) else str(value).strip()
    return text.encode("utf-8", "replace").decode()
