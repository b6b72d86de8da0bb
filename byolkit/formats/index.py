"""The files of an index, in whichever format, as the newest has them.

Format 1 has one table of passages, and shards of fp32 vectors without BM25. Format 2 has no
lines or pages, keeps no edits, and has one piece for each passage, however long.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from byolkit.core.atomic import checksum
from byolkit.core.manifests import read_manifest

CHECKSUMS, PASSAGES, HEADS_FILE = "checksums.json", "passages.arrow", "heads.safetensors"
ADDED, NUMBERED = -1, -2  # as a passage's source: `Index.add`, or a file that gives no ids

SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "text": pa.large_string(),
        **dict.fromkeys(("path", "heading", "metadata"), pa.string()),  # the last is JSON
        "facets": pa.list_(pa.string()),  # the metadata as `key=value`, to filter by
        **dict.fromkeys(("line_start", "line_end", "page"), pa.int32()),
        # Hashes: of the text, of the id, of the document that it is from, and of all the above.
        **dict.fromkeys(("key", "id_key", "source", "record"), pa.int64()),
    }
)
_BLANKS = {"path": "", "heading": "", "metadata": "{}", "facets": [], "source": 0, "record": 0}


def text_key(text: str) -> int:
    """63 bits that stand for a text."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def shard_name(number: int) -> str:
    return f"shard-{number:05d}"


def index_manifest(folder: Path) -> dict[str, Any]:
    manifest = {"complete": False, "shards": {}, "deleted": [], "order": None} | read_manifest(
        folder
    )
    if isinstance(manifest["shards"], int):
        manifest["shards"] = dict.fromkeys(map(shard_name, range(manifest["shards"])))
    return manifest


def fits_manifest(folder: Path, manifest: dict[str, Any]) -> bool:
    """Whether the shards and their order are those that the manifest was written for."""
    sums = {f"{name}/{CHECKSUMS}": own for name, own in manifest["shards"].items()}
    sums[manifest["order"]] = manifest.get("order_checksum")
    with suppress(OSError):
        return all(checksum(folder / name) == own for name, own in sums.items() if own)
    return False


def is_whole(shard: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        sums = json.loads((shard / CHECKSUMS).read_text())
        files = {name if "." in name else f"{name}.npy": own for name, own in sums.items()}
        return all(checksum(shard / name) == own for name, own in files.items())
    return False


def are_added(sources: Any) -> Any:
    """Format 2 did not mark them, but among documents they are those without a source."""
    return (sources == ADDED) | ((sources == 0) & (sources > 0).any())


def read_shards(
    folder: Path, names: Iterable[str], map_array: Callable[[Path], Any]
) -> Iterator[tuple[pa.Table, dict[str, Any]]]:
    """Each one's passages and arrays, memory-mapped."""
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
            keys = pa.array(map(text_key, table["id"].to_pylist()), pa.int64())
            table, arrays = table.append_column("id_key", keys), _first_arrays(**arrays)
        first += size
        if "owners" not in arrays:
            arrays |= {"owners": np.arange(size), "keys": table["key"].to_numpy()}
            blanks = {
                f.name: pa.repeat(pa.scalar(_BLANKS.get(f.name), f.type), size) for f in SCHEMA
            }
            table = pa.table(blanks | dict(zip(table.column_names, table, strict=True)), SCHEMA)
        yield table, arrays


def _first_arrays(starts: Any, passages: Any, vectors: Any, pooled: Any) -> dict[str, Any]:
    none, ids = np.zeros(0, np.int32), np.arange(len(starts) - 1, dtype=np.int32)
    arrays = {"pooled": pooled, "lengths": np.zeros(len(pooled), np.int32), "longest": [0]}
    arrays |= {"token_ids": ids, "token_starts": starts, "token_passages": passages}
    arrays |= {"token_values": vectors, "word_starts": np.zeros(1, np.int32)}
    return arrays | {"word_ids": none, "word_passages": none, "word_values": none}


def mapped_table(path: Path) -> pa.Table:
    with pa.memory_map(str(path)) as file:  # the map outlives the file
        return pa.ipc.open_stream(file).read_all()
