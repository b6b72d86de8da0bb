"""What differs between torch's devices."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import torch
from accelerate.utils import send_to_device

from byolkit.core.errors import UserError

T = TypeVar("T")

# Only CUDA's has a class of its own. The CPU, MPS and gloo raise a plain RuntimeError.
_NO_MEMORY = ("allocate memory", "MPS backend out of memory", "Invalid buffer size")
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")


def to_device(tensors: T, device: torch.device) -> T:
    """Only a copy to CUDA is not waited for. MPS would read a temporary after it was freed."""
    return send_to_device(tensors, device, non_blocking=device.type == "cuda")


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Turns mixed precision off for a block."""
    can_autocast = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if can_autocast else nullcontext()


@contextmanager
def device_errors(memory_advice: str) -> Iterator[None]:
    """Turn a lack of memory, or the loss of another process, into a UserError."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if is_memory or any(sign in str(error) for sign in _NO_MEMORY):
            raise UserError(f"out of memory. {memory_advice}") from None
        if torch.distributed.is_initialized() and any(sign in str(error) for sign in _LOST_PEER):
            raise UserError(
                "another process of this run has ended; its own output says why. "
                "The same command resumes from the last checkpoint."
            ) from None
        raise
