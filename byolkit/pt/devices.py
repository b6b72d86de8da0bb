"""What differs between torch's devices."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from accelerate.utils import send_to_device

T = TypeVar("T")


def to_device(tensors: T, device: torch.device) -> T:
    """Only a copy to CUDA is not waited for. MPS would read a temporary after it was freed."""
    return send_to_device(tensors, device, non_blocking=device.type == "cuda")


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Turns mixed precision off for a block."""
    can_autocast = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if can_autocast else nullcontext()
