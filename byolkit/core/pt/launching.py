"""From `accelerate launch` or plain `python` to an Accelerator and a Run, and back out."""

import inspect
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import is_torch_xla_available

from byolkit.core.atomic import write_whole
from byolkit.core.console import warn
from byolkit.core.errors import MEMORY_ADVICE, UserError, plain_errors
from byolkit.core.options import RunOptions
from byolkit.core.pt.collectives import TorchProcesses, join_patient_group, leave_process_group
from byolkit.core.pt.devices import device_errors
from byolkit.core.pt.seeding import seed_everything
from byolkit.core.runs import Run
from byolkit.core.runs.hardware import (
    faster_precision,
    is_cpu_requested,
    keep_freed_memory,
    threads_per_process,
    warn_of_unused_gpu,
)
from byolkit.core.runs.lifetime import EarlyExit, Stopped, end_with_launcher
from byolkit.core.runs.precision import choose_precision, requested_precision

_PROFILED_OPERATIONS = 40


@contextmanager
def launch(options: RunOptions, script: str) -> Iterator[tuple[Accelerator, Run]]:
    """Start a training script: join the processes, claim the run's folder, and seed.

    A UserError in the block ends the program with its message. `script` is the caller's
    `__file__`, of which the run keeps a copy.
    """
    with plain_errors(), device_errors(MEMORY_ADVICE):
        precision = choose_precision(options, has_native_bf16=_has_native_bf16())
        accelerator = start_accelerator(options.num_threads, precision)
        processes = TorchProcesses(accelerator)
        try:
            with closing(Run(options, Path(script), processes, _record_trace)) as run:
                seed_everything(options.seed)
                yield accelerator, run
        except (EarlyExit, Stopped):
            leave_process_group()
            raise
        leave_process_group()


@contextmanager
def launch_job(
    *, several_processes: bool = False, num_threads: int | None = None
) -> Iterator[Accelerator]:
    """As `launch`, for a script that trains nothing. It has no run, and uses fp32 unless asked."""
    with plain_errors(), device_errors("Lower --batch_size."):
        accelerator = start_accelerator(num_threads)
        if accelerator.num_processes > 1 and not several_processes:
            raise UserError("this command runs as one process. Start it with plain `python`.")
        yield accelerator
        leave_process_group()


def start_accelerator(num_threads: int | None, precision: str | None = None) -> Accelerator:
    """An Accelerator whose processes have connected, on a device that is set up for speed."""
    end_with_launcher()
    _refuse_sharding()
    # Unless told to use the CPU, several processes without a GPU would each train on their own.
    on_cpu = not (torch.accelerator.is_available() or is_torch_xla_available())
    accelerator = Accelerator(cpu=on_cpu, mixed_precision=precision or requested_precision())
    accelerator.ddp_handler = _Replication()
    _check_launch(accelerator)
    join_patient_group()
    torch.set_num_threads(num_threads or threads_per_process())
    if accelerator.device.type == "cpu":
        keep_freed_memory()
        warn_of_unused_gpu(
            f"torch {torch.__version__} is built without CUDA, or for a newer driver than "
            "nvidia-smi shows. Install the build that pytorch.org/get-started names for your GPU."
        )
    elif accelerator.device.type == "cuda":
        torch.backends.cudnn.benchmark = True  # views have one size
        torch.backends.cuda.enable_cudnn_sdp(False)  # it takes a second to plan each new shape
    return accelerator


class _Replication(DistributedDataParallelKwargs):
    def to_kwargs(self) -> dict[str, bool]:
        """Buffers need no broadcast: BatchNorm's statistics come from all processes."""
        known = inspect.signature(torch.nn.parallel.DistributedDataParallel).parameters
        name = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
        return {name: False, "gradient_as_bucket_view": True}


def _has_native_bf16() -> bool:
    """Of the device that the Accelerator is going to choose."""
    if is_cpu_requested() or not (torch.accelerator.is_available() or is_torch_xla_available()):
        return faster_precision("cpu") == "bf16"
    if torch.cuda.is_available():
        return faster_precision("cuda", torch.cuda.get_device_capability(0)) == "bf16"
    return False


def _refuse_sharding() -> None:
    """From the launcher's variables, since Accelerator fails on them in its own words."""
    for name in ("DEEPSPEED", "MEGATRON_LM", "FSDP"):
        if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() in ("1", "true"):
            raise UserError(
                f"{name} shards the model, and these scripts replicate it. Launch with "
                "distributed_type NO or MULTI_GPU."
            )


def _check_launch(accelerator: Accelerator) -> None:
    launched = int(os.environ.get("WORLD_SIZE", accelerator.num_processes))
    if launched != accelerator.num_processes:
        raise UserError(
            f"{launched} processes were started, but they did not connect. Launch with "
            "`accelerate launch --multi_gpu`, on CPUs too."
        )
    if accelerator.gradient_accumulation_steps != 1:
        raise UserError("--gradient_accumulation_steps is the script's. Put it after its name.")
    if accelerator.mixed_precision == "fp16" and not accelerator.native_amp:
        warn("fp16 needs a GPU, so this runs in fp32. bf16 works on CPUs.")


@contextmanager
def _record_trace(folder: Path) -> Iterator[None]:
    """A timeline for Perfetto or chrome://tracing, and a table of the costliest operations."""
    with torch.profiler.profile() as profile:
        yield
    profile.export_chrome_trace(str(folder / "trace.json"))
    cost = "self_device_time_total" if torch.cuda.is_initialized() else "self_cpu_time_total"
    table = profile.key_averages().table(cost, row_limit=_PROFILED_OPERATIONS)
    write_whole(folder / "operations.txt", table)
