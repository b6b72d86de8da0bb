"""The machine that a run is on: getting the most out of it, and describing it."""

import ctypes
import math
import os
import platform
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

import byolkit
from byolkit.core.console import warn

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_TORCH = ("torch", "torchvision", "accelerate", "transformers", "tokenizers", "datasets", "numpy")
_TENSORFLOW = ("tensorflow", "tensorflow-cpu", "keras")


def threads_per_process(*, launched: bool = True) -> int:
    """This process's share of the cores.

    The launchers export OMP_NUM_THREADS=1 unasked, so under one only a higher value is the user's.
    """
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # a container's quota; "max" means none
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    exported = os.environ.get("OMP_NUM_THREADS", "")
    if exported.isdecimal() and int(exported) > launched:
        return int(exported)
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def faster_precision(device_type: str, capability: tuple[int, int] | None = None) -> str | None:
    """What beats fp32 on this device, if anything. `capability` is an NVIDIA GPU's."""
    if capability is not None and capability >= (7, 0):
        return "bf16" if capability >= (8, 0) else "fp16"
    is_cpu = device_type.lower() == "cpu"
    return "bf16" if is_cpu and cpu_flags() & {"avx512_bf16", "amx_bf16"} else None


def describe_precision(in_use: str, faster: str | None) -> str:
    if in_use != "fp32" or faster is None:
        return in_use
    return f"fp32 (this hardware is faster with: accelerate launch --mixed_precision {faster})"


def warn_of_unused_gpu(cause: str) -> None:
    """For a job on the CPU. `cause` is the framework's, for when the user did not ask for that."""
    was_asked = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    if was_asked or not _has_nvidia_gpu():
        return
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        cause = "CUDA_VISIBLE_DEVICES hides it. Unset that to use it."
    warn(f"this runs on the CPU, though there is a GPU: {cause}")


def _has_nvidia_gpu() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/nvidia-smi").exists()


def cpu_flags() -> set[str]:
    with suppress(OSError):
        return set(Path("/proc/cpuinfo").read_text().split())
    return set()


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, instead of faulting each step's tensors in page by page."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def describe_environment(script: Path, hardware: Mapping[str, str]) -> dict[str, object]:
    versions = {}
    for package in _TORCH + _TENSORFLOW:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "byolkit": byolkit.__version__,
        "script": script.name,
        "git_commit": _git_commit(script.parent),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "versions": versions,
        **hardware,
    }


def _git_commit(folder: Path) -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None
