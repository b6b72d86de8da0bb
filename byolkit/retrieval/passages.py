"""A passage as an index keeps it, and the filters that choose among passages."""

import fnmatch
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from byolkit.retrieval.texts import text_key

SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "text": pa.large_string(),
        "path": pa.string(),
        "heading": pa.string(),
        "metadata": pa.string(),  # JSON
        "facets": pa.list_(pa.string()),  # the same as `key=value`, to filter by
        # Hashes: of the text, of the id, of the file that it came from, and of all of the above.
        **dict.fromkeys(("key", "id_key", "source", "record"), pa.int64()),
    }
)

Where = Mapping[str, Any]  # a field, and the value or any of the values that it must have


class Passage(NamedTuple):
    id: str
    text: str
    path: str = ""
    heading: str = ""
    metadata: Mapping[str, Any] = {}
    source: int = 0

    @classmethod
    def from_fields(cls, name: str, text: str, fields: Mapping[str, Any]) -> "Passage":
        """BEIR keeps its further fields under `metadata`."""
        inner = fields.get("metadata")
        if isinstance(inner, Mapping):
            fields = {**inner, **{k: v for k, v in fields.items() if k != "metadata"}}
        metadata = {key: value for key, value in fields.items() if value not in (None, "")}
        path, heading = (_spelled(metadata.get(key, "")) for key in ("path", "heading"))
        return cls(name, text, path, heading, metadata)

    def stored(self) -> dict[str, Any]:
        metadata = json.dumps(dict(self.metadata), default=str)
        row = self._asdict() | {"metadata": metadata}
        keys = {"key": self.text, "id_key": self.id, "record": repr(row)}
        facets = list(_facets(self.metadata))
        return row | {"facets": facets} | {name: text_key(text) for name, text in keys.items()}


def passing(table: pa.Table, path: str | None, where: Where) -> NDArray[np.bool_]:
    """For each row: whether its path matches the pattern or lies below it, and its fields fit."""
    chosen = np.ones(len(table), bool)
    if path is not None:
        pattern = path.removeprefix("./").rstrip("/")
        paths = table["path"].unique().to_pylist()
        fitting = [p for p in paths if f"{p}/".startswith(f"{pattern}/")]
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
