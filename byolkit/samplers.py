"""Sharding for evaluation."""

import math
import os
import sys
from collections.abc import Iterator, Sized


class SequentialDistributedSampler:
    """Gives each process one contiguous shard, so that joining the shards restores the order.

    All shards have one length: those that run past the end start again from index 0. The first
    `num_real` indices of a shard are real, and the rest are that padding.
    """

    def __init__(
        self, dataset: Sized, num_replicas: int | None = None, rank: int | None = None
    ) -> None:
        current_size, current_rank = _current_world()
        self.num_replicas = current_size if num_replicas is None else num_replicas
        self.rank = current_rank if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"rank {self.rank} is not one of {self.num_replicas} replicas")
        self.dataset = dataset
        self.num_samples = math.ceil(len(dataset) / self.num_replicas)
        self._first = self.rank * self.num_samples
        self.num_real = min(self.num_samples, max(0, len(dataset) - self._first))

    def __iter__(self) -> Iterator[int]:
        size = len(self.dataset)
        return (index % size for index in range(self._first, self._first + self.num_samples))

    def __len__(self) -> int:
        return self.num_samples


def _current_world() -> tuple[int, int]:
    # A process group can only exist if its owner has imported torch already.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size(), distributed.get_rank()
    return int(os.environ.get("WORLD_SIZE", "1")), int(os.environ.get("RANK", "0"))
