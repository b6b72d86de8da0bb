"""From `accelerate launch` or plain `python` to an Accelerator and a Run, and back out."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import is_torch_xla_available

from byolkit.console import warn
from byolkit.errors import MEMORY_ADVICE, UserError, plain_errors
from byolkit.hardware import keep_freed_memory, threads_per_process
from byolkit.options import RunOptions
from byolkit.pt.collectives import TorchProcesses, leave_process_group, world_size
from byolkit.pt.tracking import check_trackers, open_trackers, record_trace
from byolkit.runs import Run
from byolkit.runs.lifetime import EarlyExit, end_with_launcher, launcher_command

_SUPPORTED = ("NO", "MULTI_", "XLA")
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")


@contextmanager
def launch(options: RunOptions, script: str) -> Iterator[tuple[Accelerator, Run]]:
    """Join the processes, claim the run folder, and turn the block's faults into plain messages."""
    with plain_errors(), device_errors(MEMORY_ADVICE):
        accelerator = start_accelerator(options.num_threads)
        check_trackers(options.report_to)
        trackers = partial(open_trackers, accelerator)
        processes = TorchProcesses(accelerator)
        try:
            with closing(Run(options, Path(script), processes, trackers, record_trace)) as run:
                torch.manual_seed(options.seed)
                yield accelerator, run
        except EarlyExit:
            leave_process_group(processes.patient_group)
            raise
        leave_process_group(processes.patient_group)


def start_accelerator(num_threads: int | None) -> Accelerator:
    end_with_launcher()
    # Unless told to use the CPU, several processes without a GPU would each train on their own.
    on_cpu = not (torch.accelerator.is_available() or is_torch_xla_available())
    # Buffers need no broadcast: BatchNorm's statistics come from all processes.
    ddp = DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)
    accelerator = Accelerator(cpu=on_cpu, kwargs_handlers=[ddp])
    _check_launch(accelerator)
    torch.set_num_threads(
        num_threads or threads_per_process(launched=launcher_command() is not None)
    )
    if accelerator.device.type == "cpu":
        keep_freed_memory()
    return accelerator


@contextmanager
def launch_job(
    *, several_processes: bool = False, num_threads: int | None = None
) -> Iterator[Accelerator]:
    """As `launch`, for a script that trains nothing and so has no run folder."""
    with plain_errors(), device_errors("Lower --batch_size."):
        accelerator = start_accelerator(num_threads)
        if accelerator.num_processes > 1 and not several_processes:
            raise UserError("this command runs as one process. Start it with plain `python`.")
        yield accelerator
        leave_process_group()


def _check_launch(accelerator: Accelerator) -> None:
    launched = int(os.environ.get("WORLD_SIZE", accelerator.num_processes))
    if launched != accelerator.num_processes:
        raise UserError(
            f"{launched} processes were started, but they did not connect. Launch with "
            "`accelerate launch --multi_gpu`, on CPUs too."
        )
    if not accelerator.distributed_type.value.startswith(_SUPPORTED):
        raise UserError(
            f"{accelerator.distributed_type.value} shards the model, and these scripts replicate "
            "it. Launch with distributed_type NO or MULTI_GPU."
        )
    if accelerator.gradient_accumulation_steps != 1:
        raise UserError("--gradient_accumulation_steps is the script's. Put it after its name.")
    if accelerator.mixed_precision == "fp16" and not accelerator.native_amp:
        warn("fp16 needs a GPU, so this runs in fp32. bf16 works on CPUs.")


@contextmanager
def device_errors(memory_advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(
            error
        ):
            raise UserError(f"out of memory. {memory_advice}") from None
        if world_size() > 1 and any(sign in str(error) for sign in _LOST_PEER):
            raise UserError(
                "another process of this run has ended; its own output says why. "
                "The same command resumes from the last checkpoint."
            ) from None
        raise
