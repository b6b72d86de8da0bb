"""The files of an index. Every stored format is read as if it were the newest.

An index is a folder with a manifest, a copy of its model, shards, and one file with the order of
its passages. Format 1 has one table of passages, and shards of fp32 vectors without BM25. Format 2
has no line or page numbers, does not record edits, and encodes each passage as one piece.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypedDict, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from byolkit.core.atomic import checksum
from byolkit.formats.manifests import read_manifest

CHECKSUMS = "checksums.json"
PASSAGES = "passages.arrow"
HEADS_FILE = "heads.safetensors"

# A passage's `source` is the positive hash of its document, 0 for a row with an id, or else:
ADDED = -1  # by `Index.add`
NUMBERED = -2  # from a file without ids

SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "text": pa.large_string(),
        "path": pa.string(),
        "heading": pa.string(),
        "metadata": pa.string(),  # JSON
        "facets": pa.list_(pa.string()),  # the metadata as `key=value`, to filter by
        "line_start": pa.int32(),
        "line_end": pa.int32(),
        "page": pa.int32(),
        "key": pa.int64(),  # a hash of the text
        "id_key": pa.int64(),  # a hash of the id
        "source": pa.int64(),
        "record": pa.int64(),  # a hash of the whole passage
    }
)
# For the columns that an older format lacks. The others are null.
_BLANKS = {"path": "", "heading": "", "metadata": "{}", "facets": [], "source": 0, "record": 0}

Arrays = dict[str, np.ndarray]  # of one shard, by their files' stems


class IndexManifest(TypedDict):
    """An index's byolkit.json. A folder without one gives these keys with empty values."""

    kind: str
    complete: bool
    model: str | None  # the fingerprint of its copy of the model
    model_name: str | None  # where that came from
    request: str | None  # a hash of the flags that chose the model
    source: str | None  # a hash of the path that was indexed
    files: str | None  # a hash of the documents, if the index holds them all as they are
    deleted: list[str]  # by `Index.delete`
    shards: dict[str, str | None]  # for each, the checksum of its list of checksums
    order: str | None  # the name of the file with each passage's slot
    order_checksum: str | None


def index_manifest(folder: Path) -> IndexManifest:
    empty = {"kind": "", "complete": False, "deleted": [], "shards": {}}
    manifest = dict.fromkeys(IndexManifest.__annotations__) | empty | read_manifest(folder)
    if isinstance(count := manifest["shards"], int):  # format 1
        manifest["shards"] = dict.fromkeys(map(shard_name, range(count)))
    return cast(IndexManifest, manifest)


def text_key(text: str) -> int:
    """A hash of 63 bits that stands for a text."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def shard_name(number: int) -> str:
    return f"shard-{number:05d}"


def fits_manifest(folder: Path, manifest: IndexManifest) -> bool:
    """Whether the shards and their order are those that the manifest was written for."""
    expected = {f"{name}/{CHECKSUMS}": value for name, value in manifest["shards"].items()}
    if manifest["order"]:
        expected[manifest["order"]] = manifest["order_checksum"]
    with suppress(OSError):
        return all(checksum(folder / name) == value for name, value in expected.items() if value)
    return False


def is_intact(shard: Path) -> bool:
    """Whether the shard's files are as they were written, and its vectors are finite."""
    with suppress(OSError, ValueError, AttributeError):
        stored = json.loads((shard / CHECKSUMS).read_text())
        files = {name if "." in name else f"{name}.npy": value for name, value in stored.items()}
        if all(checksum(shard / name) == value for name, value in files.items()):
            # Earlier releases stored whatever an overflow in fp16 gave. It shows in these two.
            summaries = files.keys() & {"longest.npy", "scales.npy"}
            return all(np.isfinite(np.load(shard / name)).all() for name in summaries)
    return False


def are_added(sources: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Which passages came from `Index.add`. Among documents, format 2 left their source at 0."""
    return (sources == ADDED) | ((sources == 0) & (sources > 0).any())


def read_shards(
    folder: Path, names: Iterable[str], map_array: Callable[[Path], np.ndarray]
) -> Iterator[tuple[pa.Table, Arrays]]:
    """Yield each shard's passages and arrays, memory-mapped."""
    first = 0
    for shard in (folder / name for name in names):
        files = json.loads((shard / CHECKSUMS).read_text())
        stems = (name.removesuffix(".npy") for name in files if name != PASSAGES)
        arrays = {stem: map_array(shard / f"{stem}.npy") for stem in stems}
        size = len(arrays["pooled"])
        if PASSAGES in files:
            table = mapped_table(shard / PASSAGES)
        else:
            table = mapped_table(folder / "passages/rows.arrow").slice(first, size)
            table, arrays = _from_format_1(table, arrays)
        first += size
        yield (table, arrays) if "owners" in arrays else _from_format_2(table, arrays)


def mapped_table(path: Path) -> pa.Table:
    with pa.memory_map(str(path)) as file:  # the map outlives the file
        return pa.ipc.open_stream(file).read_all()


def _from_format_1(table: pa.Table, arrays: Arrays) -> tuple[pa.Table, Arrays]:
    id_keys = pa.array(map(text_key, table["id"].to_pylist()), pa.int64())
    nothing = np.zeros(0, np.int32)
    return table.append_column("id_key", id_keys), {
        "pooled": arrays["pooled"],
        "lengths": np.zeros(len(table), np.int32),
        "longest": np.zeros(1),
        "token_ids": np.arange(len(arrays["starts"]) - 1, dtype=np.int32),
        "token_starts": arrays["starts"],
        "token_passages": arrays["passages"],
        "token_values": arrays["vectors"],
        "word_ids": nothing,
        "word_starts": np.zeros(1, np.int32),
        "word_passages": nothing,
        "word_values": nothing,
    }


def _from_format_2(table: pa.Table, arrays: Arrays) -> tuple[pa.Table, Arrays]:
    columns = {
        field.name: pa.repeat(pa.scalar(_BLANKS.get(field.name), field.type), len(table))
        for field in SCHEMA
    }
    columns |= zip(table.column_names, table, strict=True)
    pieces = {"owners": np.arange(len(table)), "keys": table["key"].to_numpy()}
    return pa.table(columns, SCHEMA), arrays | pieces
