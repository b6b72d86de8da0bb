"""Python objects from every process of a PyTorch job."""

from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")

# `launch` puts a group here whose members may wait for days while one of them works alone.
PATIENT_GROUP: list["dist.ProcessGroup"] = []


def gather_objects(value: T) -> list[T]:
    """Every process's value, in rank order, on all."""
    if not dist.is_initialized():
        raise RuntimeError("the sampler has several replicas, but there is no process group")
    gathered = [value] * dist.get_world_size()
    dist.all_gather_object(gathered, value, group=next(iter(PATIENT_GROUP), None))
    return gathered
