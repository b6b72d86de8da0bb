"""A training batch: each query with one positive and its hard negatives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from byolkit.core.data.randomness import Seeds, mix
from byolkit.core.pt.devices import to_device
from byolkit.core.runs.processes import Processes
from byolkit.retrieval.collection import Collection
from byolkit.retrieval.inputs import BM25Inputs, Inputs

# Each kind of draw has a random stream of its own.
_POSITIVE, _NEGATIVE, _FILLER = range(3)


class TrainingQuery(TypedDict):
    """One training example."""

    tokens: list[int]
    positives: list[int]  # rows of the collection
    positive_keys: list[int]  # hashes of their texts
    negatives: list[int]  # rows of the collection


@dataclass(frozen=True)
class TextKeys:
    """Hashes of texts, which tell a query's positives among all the passages of a step."""

    passages: NDArray[np.int64]
    positives: list[list[int]]  # for each query, all that are known


class Groups(NamedTuple):
    """The passages that were drawn for a batch: group by group, each group's positive first."""

    tokens: list[list[int]]
    bm25: BM25Inputs | None
    keys: TextKeys


class TrainingBatch(NamedTuple):
    inputs: Inputs
    keys: TextKeys


class GroupSampler:
    """Draws each query's passages. Random ones fill a group that has too few hard negatives."""

    def __init__(self, collection: Collection, group_size: int) -> None:
        self._collection = collection
        self._size = group_size

    def draw(self, queries: Sequence[TrainingQuery], seeds: Seeds) -> Groups:
        """`seeds` has one for each query, and nothing else is random."""
        collection = self._collection
        pairs = zip(queries, seeds, strict=True)
        rows = [row for query, seed in pairs for row in self._group(query, seed)]
        positives = [query["positive_keys"] for query in queries]
        keys = TextKeys(np.array(collection.column("key", rows)), positives)
        return Groups(collection.column("tokens", rows), collection.bm25_inputs(rows), keys)

    def _group(self, query: TrainingQuery, seed: np.uint64) -> list[int]:
        positives, negatives = query["positives"], query["negatives"]
        positive = positives[int(mix(seed, _POSITIVE)[0]) % len(positives)]
        order = mix(seed, _NEGATIVE, np.arange(len(negatives))).argsort()
        fillers = mix(seed, _FILLER, np.arange(self._size)) % np.uint64(len(self._collection))
        group = [positive, *(negatives[i] for i in order[: self._size]), *fillers.tolist()]
        return group[: self._size]


def contrastive_targets(
    batches: Sequence[TrainingBatch], device: torch.device, processes: Processes | None = None
) -> tuple[Tensor, Tensor]:
    """For the scores of these batches' queries against the passages that `join` gives.

    Return each query's target column, of shape (queries,), and a mask of shape (queries, passages)
    of its other known positives, which must not count as negatives.
    """
    keys = np.concatenate([batch.keys.passages for batch in batches])
    positives = [known for batch in batches for known in batch.keys.positives]
    targets = np.arange(0, len(keys), len(keys) // len(positives))
    if processes is not None:
        targets += processes.rank * len(keys)
        keys = np.concatenate(processes.gather(keys))
    also_positive = np.stack([np.isin(keys, known) for known in positives])
    also_positive[np.arange(len(targets)), targets] = False
    return to_device((torch.from_numpy(targets), torch.from_numpy(also_positive)), device)
