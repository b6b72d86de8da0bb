"""A training batch: each query with one positive and its hard negatives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from byolkit.core.data.randomness import Seeds, mix
from byolkit.core.pt.devices import to_device
from byolkit.core.runs.processes import Processes
from byolkit.retrieval.collection import Collection
from byolkit.retrieval.model import Inputs, Preprocessor, WholeTexts

_POSITIVE, _NEGATIVE, _FILLER = range(3)


@dataclass(frozen=True)
class _Keys:
    passages: NDArray[np.int64]
    positives: list[list[int]]  # for each query, all that are known


class TrainingBatch(NamedTuple):
    inputs: Inputs  # passages stand group by group, each group's positive first
    keys: _Keys


class GroupSampler:
    """Draws each query's passages. Random ones fill a group that has too few hard negatives."""

    def __init__(self, collection: Collection, preprocess: Preprocessor, group_size: int) -> None:
        self._collection, self._preprocess, self._size = collection, preprocess, group_size

    def draw(
        self, queries: list[dict[str, Any]], seeds: Seeds
    ) -> tuple[list[list[int]], WholeTexts | None, _Keys]:
        """The passages' tokens, what BM25 needs of them, and what tells the positives."""
        pairs, collection = zip(queries, seeds, strict=True), self._collection
        rows = [row for query, seed in pairs for row in self._group(query, seed)]
        positives = [query["positive_keys"] for query in queries]
        keys = _Keys(np.array(collection.column("key", rows)), positives)
        tokens = collection.column("tokens", rows)
        return tokens, collection.whole_texts(rows, self._preprocess), keys

    def _group(self, query: dict[str, Any], seed: np.uint64) -> list[int]:
        positives, negatives = query["positives"], query["negatives"]
        positive = positives[int(mix(seed, _POSITIVE)[0]) % len(positives)]
        order = mix(seed, _NEGATIVE, np.arange(len(negatives))).argsort()
        fillers = mix(seed, _FILLER, np.arange(self._size)) % np.uint64(len(self._collection))
        group = [positive, *(negatives[i] for i in order[: self._size]), *fillers.tolist()]
        return group[: self._size]


def contrastive_targets(
    batches: Sequence[TrainingBatch], device: torch.device, processes: Processes | None = None
) -> tuple[Tensor, Tensor]:
    """For the scores of these batches' queries against `join`'s passages: each query's target
    column, and a mask of its other known positives, which must not count as negatives."""
    keys = np.concatenate([batch.keys.passages for batch in batches])
    positives = [known for batch in batches for known in batch.keys.positives]
    targets = np.arange(0, len(keys), len(keys) // len(positives))
    if processes is not None:
        targets += processes.rank * len(keys)
        keys = np.concatenate(processes.gather(keys))
    also_positive = np.stack([np.isin(keys, known) for known in positives])
    also_positive[np.arange(len(targets)), targets] = False
    return to_device((torch.from_numpy(targets), torch.from_numpy(also_positive)), device)
