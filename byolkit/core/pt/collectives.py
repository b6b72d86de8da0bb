"""Exchanges between processes. With one process each is the identity."""

from collections.abc import Sequence
from datetime import timedelta
from typing import SupportsFloat, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor

from byolkit.core.console import counted
from byolkit.core.errors import UserError, first_line
from byolkit.core.gathering import PATIENT_GROUP, gather_objects
from byolkit.core.pt.devices import to_device
from byolkit.core.pt.seeding import seed_everything
from byolkit.core.runs.hardware import describe_precision, faster_precision
from byolkit.core.runs.processes import Processes

T = TypeVar("T")

_KEPT_UNTIL_EXIT: list[object] = []


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def join_patient_group() -> None:
    """Waiting for one process to tokenize a corpus or fit a probe must not time out as NCCL does.

    Gloo still notices at once when a peer has died.
    """
    if world_size() == 1 or PATIENT_GROUP:
        return
    try:
        group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    except RuntimeError as error:
        raise UserError(
            f"the processes cannot reach each other through gloo ({first_line(error)}), which "
            "does not follow --main_process_ip. On each machine, set GLOO_SOCKET_IFNAME to the "
            "interface of that network, such as eth0."
        ) from None
    assert isinstance(group, dist.ProcessGroup)
    PATIENT_GROUP.append(group)


def leave_process_group() -> None:
    """Wait for all processes, and make it safe for Python to end.

    A gloo thread that frees a finished exchange needs the GIL, and aborts the process if Python
    ends meanwhile. `destroy_process_group` does not stop those threads while a model refers to the
    group. A barrier holds the exchanges before it, so while we hold it the threads free nothing.
    """
    if world_size() == 1:
        return
    for group in (*PATIENT_GROUP, None):
        if dist.get_backend(group) == "gloo":
            barrier = dist.barrier(group, async_op=True)
            assert barrier is not None
            barrier.wait()
            _KEPT_UNTIL_EXIT.append(barrier)
        else:
            dist.barrier(group)
    dist.destroy_process_group()
    _KEPT_UNTIL_EXIT.extend(PATIENT_GROUP)
    PATIENT_GROUP.clear()


def mean_over_processes(accelerator: Accelerator, value: Tensor) -> Tensor:
    """On the device, without a gradient and without waiting for it."""
    return accelerator.reduce(value.detach().float(), "sum") / accelerator.num_processes


def gather_with_gradients(tensor: Tensor) -> Tensor:
    """All processes' tensors, of one shape, joined in rank order along the first dimension.

    Each part's gradient is summed over the processes that used it. After DDP's averaging, the
    weights get the gradient of the mean of the processes' losses.
    """
    return tensor if world_size() == 1 else _Gather.apply(tensor)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: Tensor) -> Tensor:
        parts = [tensor.new_empty(tensor.shape) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, tensor.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: object, *gradients: Tensor) -> Tensor:
        total = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.chunk(dist.get_world_size())[dist.get_rank()]


class TorchProcesses(Processes):
    """The processes of an Accelerator."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self.rank = accelerator.process_index
        self.count = accelerator.num_processes
        self.scales_loss = accelerator.scaler is not None

    def describe(self) -> dict[str, str]:
        accelerator = self._accelerator
        device = accelerator.device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
        precision = accelerator.mixed_precision if accelerator.native_amp else "fp32"
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
        return {
            "devices": f"{self.count} x {name}, {counted(torch.get_num_threads(), 'thread')} each",
            "precision": describe_precision(precision, faster_precision(device.type, capability)),
        }

    def seed(self, seed: int) -> None:
        seed_everything(seed)

    def gather(self, value: T) -> list[T]:
        return gather_objects(value) if self.count > 1 else [value]

    def mean(self, values: Sequence[SupportsFloat]) -> list[float]:
        device = self._accelerator.device
        tensors = [torch.as_tensor(value).detach().float().mean() for value in values]
        stacked = torch.stack([to_device(tensor, device) for tensor in tensors])
        return mean_over_processes(self._accelerator, stacked).tolist()
