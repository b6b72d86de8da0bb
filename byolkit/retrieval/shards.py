"""One shard of an index: passages and their inverted lists, memory-mapped and never changed."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from byolkit.core.atomic import checksum, whole_folder
from byolkit.formats.index import CHECKSUMS, PASSAGES, read_shards
from byolkit.retrieval.model import Encoded, Terms
from byolkit.retrieval.word_pieces import Statistics, Words, saturation

_LARGEST_EXACT_TOKEN, _LARGEST_EXACT_POOLED = 8, 32  # longer vectors are kept in int8 and fp16
_ENTRIES_AT_ONCE = 1 << 13
_LONG_LIST_SHARE = 0.1  # of entries for each passage


class Lists(NamedTuple):
    """Entries starts[n] to starts[n + 1] are the occurrences of ids[n], passage by passage."""

    ids: NDArray[np.int32]
    starts: NDArray[Any]
    passages: NDArray[Any]
    values: NDArray[Any]  # a count or a vector for each entry

    @classmethod
    def inverted(cls, ids: NDArray[Any], owners: NDArray[Any], values: NDArray[Any]) -> "Lists":
        order = np.lexsort((owners, ids))
        distinct, firsts = np.unique(ids[order], return_index=True)
        starts = np.append(firsts, len(ids)).astype(np.min_scalar_type(len(ids)))
        passages = owners[order].astype(np.min_scalar_type(owners.max(initial=0)))
        return cls(distinct.astype(np.int32), starts, passages, values[order])

    def spans(self, ids: NDArray[np.int64]) -> Iterator[slice]:
        ids32 = ids.astype(np.int32)
        firsts, lasts = (self.starts[self.ids.searchsorted(ids32, s)] for s in ("left", "right"))
        return map(slice, firsts.tolist(), lasts.tolist())

    def entries(self, passages: NDArray[np.bool_]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The entries of the chosen passages, and their ids."""
        entries = np.flatnonzero(passages[self.passages])
        places = self.starts.astype(np.int64).searchsorted(entries, "right") - 1
        return entries, self.ids[places].astype(np.int64)


def write_shard(
    folder: Path, table: pa.Table, encoded: Encoded, counted: Words, **arrays: Any
) -> None:
    """`arrays` are each piece's row of the table, `owners`, and the hash of its text, `keys`."""
    terms, tokens, pooled = encoded.terms, encoded.tokens.numpy(), encoded.pooled.numpy()
    arrays["lengths"] = np.bincount(counted.owners, counted.values, terms.texts).astype(np.int32)
    arrays["pooled"] = pooled.astype(
        np.float16 if pooled.shape[1] > _LARGEST_EXACT_POOLED else "f4"
    )
    arrays["longest"] = np.linalg.norm(pooled, axis=1).max(keepdims=True)
    lists = Lists.inverted(terms.ids, terms.owners, tokens)
    if tokens.shape[1] > _LARGEST_EXACT_TOKEN:
        scales = (abs(lists.values).max(1, keepdims=True) / 127).clip(1e-4).astype(np.float16)
        steps = (lists.values / scales).round().clip(-127, 127).astype(np.int8)
        lists, arrays["scales"] = lists._replace(values=steps), scales[:, 0]
    for kind, own in {"token": lists, "word": Lists.inverted(*counted)}.items():
        arrays |= {f"{kind}_{name}": array for name, array in own._asdict().items()}
    with whole_folder(folder) as staging:
        for name, array in arrays.items():
            np.save(staging / f"{name}.npy", array)
        with pa.ipc.new_stream(str(staging / PASSAGES), table.schema) as writer:
            writer.write_table(table.combine_chunks())
        sums = {path.name: checksum(path) for path in sorted(staging.iterdir())}
        (staging / CHECKSUMS).write_text(json.dumps(sums))


def open_shards(folder: Path, names: Iterable[str]) -> list["Shard"]:
    return [Shard(table, arrays) for table, arrays in read_shards(folder, names, _mapped)]


def _mapped(path: Path) -> Any:
    """NumPy's own map keeps the file open, and an index may have thousands."""
    layout = np.load(path, mmap_mode="r")
    content = torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8).numpy()
    order: Any = "C" if layout.flags.c_contiguous else "F"
    return np.ndarray(layout.shape, layout.dtype, content, layout.offset, order=order)


class Shard:
    """Its table has passages. Its vectors and lists are of pieces: one each, unless it is long."""

    def __init__(self, table: pa.Table, arrays: Mapping[str, Any]) -> None:
        self.table, self.pooled, self.lengths = table, arrays["pooled"], arrays["lengths"]
        self.owners, self.keys = arrays["owners"], arrays["keys"]
        self.longest, self._scales = float(arrays["longest"][0]), arrays.get("scales")
        self.tokens, self.words = (
            Lists(*(arrays[f"{kind}_{name}"] for name in Lists._fields))
            for kind in ("token", "word")
        )

    def sparse_weights(self, statistics: Statistics) -> list[dict[int, float]]:
        """For each piece: BM25's weights under their token ids, and uniCOIL's above those."""
        everything, words, tokens = np.ones(len(self.pooled), bool), self.words, self.tokens
        shares = saturation(words.values, statistics.damping(self.lengths)[words.passages])
        token_ids = tokens.entries(everything)[1] + len(statistics.frequencies)
        weights: list[dict[int, float]] = [{} for _ in everything]
        for columns in [
            (words.passages, words.entries(everything)[1], shares),
            (tokens.passages, token_ids, tokens.values[:, :1].flatten()),
        ]:
            for piece, token, weight in zip(*(column.tolist() for column in columns), strict=True):
                weights[piece][token] = max(weight, weights[piece].get(token, 0.0))
        return weights

    def encoded(self, chosen: NDArray[np.bool_]) -> Encoded:
        """The chosen passages' vectors again, though their terms are no longer in order."""
        entries, ids = self.tokens.entries(chosen)
        owners = (chosen.cumsum() - 1)[self.tokens.passages[entries]]
        pooled = torch.from_numpy(self.pooled[chosen]).float()
        return Encoded(Terms(ids, owners, len(pooled)), self._vectors(entries), pooled)

    def add_bm25(self, scores: Tensor, asked: Words, statistics: Statistics) -> None:
        damping, rows = statistics.damping(self.lengths), scores.numpy()
        for entries, owner, weight in zip(self.words.spans(asked.ids), *asked[1:], strict=True):
            passages = self.words.passages[entries].astype(np.intp)
            shares = saturation(self.words.values[entries], damping.take(passages))
            np.add.at(rows[owner], passages, weight * shares)

    def add_tokens(self, scores: Tensor, queries: Encoded) -> None:
        """Each list is read once for all the query tokens that need it."""
        by_id = np.argsort(queries.terms.ids, kind="stable")
        vectors, owners = queries.tokens.numpy()[by_id], queries.terms.owners[by_id]
        ids, firsts = np.unique(queries.terms.ids[by_id], return_index=True)
        bounds = pairwise([*firsts, len(by_id)])
        for entries, (first, last) in zip(self.tokens.spans(ids), bounds, strict=True):
            if share := (entries.stop - entries.start) / len(self.pooled):
                add = self._add_long_list if share > _LONG_LIST_SHARE else self._add_short_list
                add(scores, entries, torch.from_numpy(vectors[first:last]), owners[first:last])

    def _vectors(self, entries: Any) -> Tensor:
        vectors = self.tokens.values[entries].astype(np.float32, copy=False)
        if self._scales is not None:
            vectors *= self._scales[entries, None].astype(np.float32)
        return torch.from_numpy(vectors)

    def _add_long_list(self, scores: Tensor, entries: slice, vectors: Tensor, owners: Any) -> None:
        """Through a place for every passage, which needs no look-ups."""
        best = scores.new_zeros(len(vectors), scores.shape[1])
        for start in range(entries.start, entries.stop, _ENTRIES_AT_ONCE):
            part = slice(start, min(start + _ENTRIES_AT_ONCE, entries.stop))
            products = vectors @ self._vectors(part).T
            passages = torch.from_numpy(self.tokens.passages[part].astype(np.int64))
            best.scatter_reduce_(1, passages.expand_as(products), products, "amax")
        scores.index_add_(0, torch.from_numpy(owners), best)

    def _add_short_list(self, scores: Tensor, entries: slice, vectors: Tensor, owners: Any) -> None:
        """In NumPy, whose calls cost less, as most lists are short."""
        passages = self.tokens.passages[entries]
        products = torch.mm(vectors, self._vectors(entries).T).numpy()
        firsts = np.flatnonzero(np.concatenate([[True], passages[1:] != passages[:-1]]))
        best = np.maximum.reduceat(products, firsts, axis=1)
        cells = owners[:, None] * scores.shape[1] + passages[firsts]
        np.add.at(scores.numpy().ravel(), cells.ravel(), np.maximum(best, 0).ravel())
