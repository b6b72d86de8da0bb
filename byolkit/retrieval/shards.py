"""One shard of an index: inverted lists for a run of passages, as memory-mapped .npy files."""

import json
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from byolkit.atomic import checksum, whole_folder
from byolkit.retrieval.model import Encoded
from byolkit.retrieval.scoring import join
from byolkit.stamps import DamagedError

# For token id t, entries starts[t] to starts[t + 1] are its occurrences, passage by passage.
_ARRAYS = ("starts", "passages", "vectors", "pooled")
_CHECKSUMS = "checksums.json"
_ENTRIES_AT_ONCE = 1 << 13
_LONG_LIST_SHARE = 0.1  # of entries for each passage


def shard_folder(index_dir: Path, number: int) -> Path:
    return index_dir / f"shard-{number:05d}"


def write_shard(folder: Path, batches: Iterable[Encoded], vocabulary_size: int) -> None:
    terms, tokens, pooled = join([Encoded(t, v.cpu(), p.cpu()) for t, v, p in batches])
    order = np.argsort(terms.ids, kind="stable")
    arrays: dict[str, Any] = {
        "starts": np.searchsorted(terms.ids[order], np.arange(vocabulary_size + 1)),
        "passages": terms.owners[order].astype(np.int32),
        "vectors": tokens.numpy()[order],
        "pooled": pooled.numpy(),
    }
    with whole_folder(folder) as staging:
        for name, array in arrays.items():
            np.save(staging / f"{name}.npy", array)
        sums = {name: checksum(staging / f"{name}.npy") for name in arrays}
        (staging / _CHECKSUMS).write_text(json.dumps(sums))


def is_whole(folder: Path) -> bool:
    try:
        sums = json.loads((folder / _CHECKSUMS).read_text())
        return all(checksum(folder / f"{name}.npy") == sums[name] for name in _ARRAYS)
    except (OSError, ValueError, KeyError):
        return False


def _mapped(path: Path) -> Any:
    """NumPy's own map keeps the file open, and an index may have thousands."""
    layout = np.load(path, mmap_mode="r")
    content = torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8).numpy()
    order: Any = "C" if layout.flags.c_contiguous else "F"
    return np.ndarray(layout.shape, layout.dtype, content, layout.offset, order=order)


class Shard:
    def __init__(self, folder: Path) -> None:
        try:
            arrays = [_mapped(folder / f"{name}.npy") for name in _ARRAYS]
        except (OSError, ValueError, EOFError):
            raise DamagedError(
                f"{folder} is missing or cut short. Run the index command again, which mends it."
            ) from None
        self.starts, self.passages, self.vectors, self.pooled = arrays

    def scores(self, queries: Encoded) -> Tensor:
        """(queries, passages). Each list is read once for all the query tokens that need it."""
        scores = queries.pooled @ torch.from_numpy(self.pooled).T
        by_id = np.argsort(queries.terms.ids, kind="stable")
        vectors, owners = queries.tokens.numpy()[by_id], queries.terms.owners[by_id]
        tokens, firsts = np.unique(queries.terms.ids[by_id], return_index=True)
        for token, (first, last) in zip(tokens, pairwise([*firsts, len(by_id)]), strict=True):
            entries = slice(self.starts[token], self.starts[token + 1])
            if share := (entries.stop - entries.start) / len(self.pooled):
                add = self._add_long_list if share > _LONG_LIST_SHARE else self._add_short_list
                add(scores, entries, torch.from_numpy(vectors[first:last]), owners[first:last])
        return scores

    def _add_long_list(self, scores: Tensor, entries: slice, vectors: Tensor, owners: Any) -> None:
        """Through a place for every passage, which needs no look-ups."""
        best = scores.new_zeros(len(vectors), scores.shape[1])
        for start in range(entries.start, entries.stop, _ENTRIES_AT_ONCE):
            part = slice(start, min(start + _ENTRIES_AT_ONCE, entries.stop))
            products = vectors @ torch.from_numpy(self.vectors[part]).T
            passages = torch.from_numpy(self.passages[part]).long()
            best.scatter_reduce_(1, passages.expand_as(products), products, "amax")
        scores.index_add_(0, torch.from_numpy(owners), best)

    def _add_short_list(self, scores: Tensor, entries: slice, vectors: Tensor, owners: Any) -> None:
        """In NumPy, whose calls cost less, as most lists are short."""
        passages = self.passages[entries]
        products = torch.mm(vectors, torch.from_numpy(self.vectors[entries].T)).numpy()
        firsts = np.flatnonzero(np.concatenate([[True], passages[1:] != passages[:-1]]))
        best = np.maximum.reduceat(products, firsts, axis=1)
        cells = owners[:, None] * scores.shape[1] + passages[firsts]
        np.add.at(scores.numpy().ravel(), cells.ravel(), np.maximum(best, 0).ravel())


def best_passages(shards: Sequence[Shard], queries: Encoded, top_k: int) -> tuple[Tensor, Tensor]:
    """Each query's best scores, falling, and their passages' rows in the corpus."""
    scores = torch.empty(queries.terms.texts, 0)
    rows, first = scores.long(), 0
    for shard in shards:
        size = len(shard.pooled)
        new_scores, new_rows = shard.scores(queries).topk(min(top_k, size), sorted=False)
        scores, rows = torch.cat([scores, new_scores], 1), torch.cat([rows, new_rows + first], 1)
        scores, kept = scores.topk(min(top_k, scores.shape[1]))
        rows, first = rows.gather(1, kept), first + size
    return scores, rows
