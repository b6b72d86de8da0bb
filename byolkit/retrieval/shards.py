"""One shard of an index: passages and their inverted lists, memory-mapped and never changed.

The table has one row for each passage. The vectors and the lists are of pieces: a passage is one
piece, unless it is too long for the encoder.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from byolkit.core.atomic import checksum, whole_folder
from byolkit.formats.index import CHECKSUMS, PASSAGES, Arrays, read_shards
from byolkit.retrieval.inputs import Encoded, Terms
from byolkit.retrieval.word_pieces import Statistics, Words, saturation

# Longer vectors are stored in int8 and in fp16, since their rounding errors average out.
_LARGEST_EXACT_TOKEN = 8
_LARGEST_EXACT_POOLED = 32
_SMALLEST_SCALE = 1e-4  # of an int8 vector, so that it is a normal number in fp16
_ENTRIES_AT_ONCE = 8192  # whose vectors fit the CPU's cache
_LONG_LIST = 0.1  # entries for each piece; above that, a dense row of scores is the faster way


class InvertedLists(NamedTuple):
    """Entries starts[n] to starts[n + 1] are the occurrences of ids[n], piece by piece."""

    ids: NDArray[np.int32]
    starts: np.ndarray
    passages: np.ndarray  # for each entry, its piece
    values: np.ndarray  # for each entry, a count or a vector

    @classmethod
    def of(cls, ids: np.ndarray, owners: np.ndarray, values: np.ndarray) -> "InvertedLists":
        """Invert one (id, piece, value) for each entry. Indices get the smallest type that fits."""
        order = np.lexsort((owners, ids))
        distinct, firsts = np.unique(ids[order], return_index=True)
        starts = np.append(firsts, len(ids)).astype(np.min_scalar_type(len(ids)))
        passages = owners[order].astype(np.min_scalar_type(owners.max(initial=0)))
        return cls(distinct.astype(np.int32), starts, passages, values[order])

    def spans(self, ids: NDArray[np.int64]) -> Iterator[slice]:
        """The entries of each id."""
        narrow_ids = ids.astype(np.int32)  # or NumPy would convert the whole list of ids
        firsts = self.starts[self.ids.searchsorted(narrow_ids, "left")]
        stops = self.starts[self.ids.searchsorted(narrow_ids, "right")]
        return map(slice, firsts.tolist(), stops.tolist())

    def entries(self, chosen: NDArray[np.bool_]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The entries of the chosen pieces, and their ids."""
        entries = np.flatnonzero(chosen[self.passages])
        lists = self.starts.astype(np.int64).searchsorted(entries, "right") - 1
        return entries, self.ids[lists].astype(np.int64)


class Shard:
    """Its passages, and the ways to score their pieces."""

    def __init__(self, table: pa.Table, arrays: Arrays) -> None:
        self.table = table
        self.pooled = arrays["pooled"]  # (pieces, dimensions)
        self.lengths = arrays["lengths"]  # (pieces,) in word pieces, for BM25
        self.owners = arrays["owners"]  # (pieces,) rows of the table
        self.keys = arrays["keys"]  # (pieces,) hashes of their texts
        self.largest_norm = float(arrays["longest"][0])  # of the pooled vectors
        self.tokens = InvertedLists(*(arrays[f"token_{name}"] for name in InvertedLists._fields))
        self.words = InvertedLists(*(arrays[f"word_{name}"] for name in InvertedLists._fields))
        self._scales = arrays.get("scales")  # of the token vectors, if they are in int8

    def add_bm25(self, scores: Tensor, queries: Words, statistics: Statistics) -> None:
        """Add BM25 to `scores`, of shape (queries, pieces)."""
        length_norms = statistics.length_norms(self.lengths)
        rows = scores.numpy()
        spans = self.words.spans(queries.ids)
        for entries, query, weight in zip(spans, queries.owners, queries.values, strict=True):
            pieces = self.words.passages[entries].astype(np.intp)
            frequencies = saturation(self.words.values[entries], length_norms.take(pieces))
            np.add.at(rows[query], pieces, weight * frequencies)

    def add_tokens(self, scores: Tensor, queries: Encoded) -> None:
        """Add the token matches. Each list is read once, for all query tokens that need it."""
        by_id = np.argsort(queries.terms.ids, kind="stable")
        vectors = queries.tokens.numpy()[by_id]
        owners = queries.terms.owners[by_id]
        ids, firsts = np.unique(queries.terms.ids[by_id], return_index=True)
        bounds = pairwise([*firsts, len(by_id)])
        for entries, (first, stop) in zip(self.tokens.spans(ids), bounds, strict=True):
            if density := (entries.stop - entries.start) / len(self.pooled):
                add = self._add_long_list if density > _LONG_LIST else self._add_short_list
                add(scores, entries, torch.from_numpy(vectors[first:stop]), owners[first:stop])

    def encoded(self, chosen: NDArray[np.bool_]) -> Encoded:
        """The chosen pieces' vectors again, though their terms are no longer in order."""
        entries, ids = self.tokens.entries(chosen)
        owners = (chosen.cumsum() - 1)[self.tokens.passages[entries]]
        pooled = torch.from_numpy(self.pooled[chosen]).float()
        return Encoded(Terms(ids, owners, len(pooled)), self._vectors(entries), pooled)

    def sparse_weights(self, statistics: Statistics) -> list[dict[int, float]]:
        """For each piece: BM25's weights at their token ids, and uniCOIL's at vocabulary + id."""
        everything = np.ones(len(self.pooled), bool)
        length_norms = statistics.length_norms(self.lengths)[self.words.passages]
        bm25 = (
            self.words.passages,
            self.words.entries(everything)[1],
            saturation(self.words.values, length_norms),
        )
        unicoil = (
            self.tokens.passages,
            self.tokens.entries(everything)[1] + len(statistics.frequencies),
            self.tokens.values[:, :1].flatten(),
        )
        weights: list[dict[int, float]] = [{} for _ in everything]
        for columns in (bm25, unicoil):
            for piece, token, weight in zip(*(column.tolist() for column in columns), strict=True):
                weights[piece][token] = max(weight, weights[piece].get(token, 0.0))
        return weights

    def _vectors(self, entries: slice | NDArray[np.int64]) -> Tensor:
        vectors = self.tokens.values[entries].astype(np.float32, copy=False)
        if self._scales is not None:
            vectors *= self._scales[entries, None].astype(np.float32)
        return torch.from_numpy(vectors)

    def _add_long_list(
        self, scores: Tensor, entries: slice, vectors: Tensor, owners: NDArray[np.int64]
    ) -> None:
        """Through a dense row for each query token, which needs no look-ups."""
        best = scores.new_zeros(len(vectors), scores.shape[1])
        for start in range(entries.start, entries.stop, _ENTRIES_AT_ONCE):
            part = slice(start, min(start + _ENTRIES_AT_ONCE, entries.stop))
            products = vectors @ self._vectors(part).T
            pieces = torch.from_numpy(self.tokens.passages[part].astype(np.int64))
            best.scatter_reduce_(1, pieces.expand_as(products), products, "amax")
        scores.index_add_(0, torch.from_numpy(owners), best)

    def _add_short_list(
        self, scores: Tensor, entries: slice, vectors: Tensor, owners: NDArray[np.int64]
    ) -> None:
        """In NumPy, whose calls cost less than torch's. Most lists are short."""
        pieces = self.tokens.passages[entries]
        products = torch.mm(vectors, self._vectors(entries).T).numpy()
        firsts = np.flatnonzero(np.concatenate([[True], pieces[1:] != pieces[:-1]]))
        best = np.maximum.reduceat(products, firsts, axis=1)
        cells = owners[:, None] * scores.shape[1] + pieces[firsts]
        np.add.at(scores.numpy().ravel(), cells.ravel(), np.maximum(best, 0).ravel())


def write_shard(
    folder: Path,
    table: pa.Table,
    encoded: Encoded,
    counts: Words,
    *,
    owners: np.ndarray,
    keys: np.ndarray,
) -> None:
    """Write it whole or not at all. For each piece, `owners` has its row and `keys` its hash."""
    pooled = encoded.pooled.numpy()
    is_compact = pooled.shape[1] > _LARGEST_EXACT_POOLED
    arrays = {
        "owners": owners,
        "keys": keys,
        "lengths": np.bincount(counts.owners, counts.values, len(pooled)).astype(np.int32),
        "pooled": pooled.astype(np.float16 if is_compact else np.float32),
        "longest": np.linalg.norm(pooled, axis=1).max(keepdims=True),
    }
    tokens = InvertedLists.of(encoded.terms.ids, encoded.terms.owners, encoded.tokens.numpy())
    if tokens.values.shape[1] > _LARGEST_EXACT_TOKEN:
        scales = (abs(tokens.values).max(1) / 127).clip(_SMALLEST_SCALE).astype(np.float16)
        rounded = (tokens.values / scales[:, None]).round().clip(-127, 127).astype(np.int8)
        tokens = tokens._replace(values=rounded)
        arrays["scales"] = scales
    for kind, lists in {"token": tokens, "word": InvertedLists.of(*counts)}.items():
        arrays |= {f"{kind}_{name}": array for name, array in lists._asdict().items()}
    with whole_folder(folder) as staging:
        for name, array in arrays.items():
            np.save(staging / f"{name}.npy", array)
        with pa.ipc.new_stream(str(staging / PASSAGES), table.schema) as writer:
            writer.write_table(table.combine_chunks())
        checksums = {path.name: checksum(path) for path in sorted(staging.iterdir())}
        (staging / CHECKSUMS).write_text(json.dumps(checksums))


def open_shards(folder: Path, names: Iterable[str]) -> list[Shard]:
    return [Shard(table, arrays) for table, arrays in read_shards(folder, names, _mapped)]


def _mapped(path: Path) -> np.ndarray:
    """Map it through torch. NumPy's map keeps the file open, and an index may have thousands."""
    layout = np.load(path, mmap_mode="r")
    content = torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8).numpy()
    return np.ndarray(layout.shape, layout.dtype, content, layout.offset, layout.strides)
