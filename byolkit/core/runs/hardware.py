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
from byolkit.core.launcher import users_setting

_M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
_M_MMAP_MAX = -4
_RECORDED_PACKAGES = (
    "torch",
    "torchvision",
    "accelerate",
    "transformers",
    "tokenizers",
    "datasets",
    "numpy",
    "tensorflow",
    "tensorflow-cpu",
    "keras",
)
_VOLTA = (7, 0)  # the compute capability of the first NVIDIA GPUs with fp16 tensor cores
_AMPERE = (8, 0)  # and with bf16


def threads_per_process() -> int:
    """The number of threads that the user asked for, or else this process's part of the cores."""
    asked = users_setting("OMP_NUM_THREADS", "num_cpu_threads_per_process") or ""
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # a container's quota; "max" means none
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def faster_precision(device_type: str, capability: tuple[int, int] | None = None) -> str | None:
    """What this device has natively that beats fp32, if anything. `capability` is a GPU's."""
    if capability is not None and capability >= _VOLTA:
        return "bf16" if capability >= _AMPERE else "fp16"
    is_cpu = device_type.lower() == "cpu"
    return "bf16" if is_cpu and cpu_flags() & {"avx512_bf16", "amx_bf16"} else None


def describe_precision(in_use: str, faster: str | None) -> str:
    """The summary's line. A resume reads the precision back from its first word."""
    if in_use == faster == "bf16":
        return "bf16 (native on this hardware; for fp32: accelerate launch --mixed_precision no)"
    if in_use == "fp32" and faster:
        return f"fp32 (this hardware is faster with: accelerate launch --mixed_precision {faster})"
    return in_use


def is_cpu_requested() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")


def warn_of_unused_gpu(cause: str) -> None:
    """Warn, giving the framework's `cause`, if a job on the CPU has an NVIDIA GPU beside it."""
    if is_cpu_requested() or not _has_nvidia_gpu():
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
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Give those blocks back, between stages whose peaks would otherwise add up."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL("libc.so.6") if platform.libc_ver()[0] == "glibc" else None


def describe_environment(script: Path, hardware: Mapping[str, str]) -> dict[str, object]:
    versions = {}
    for package in _RECORDED_PACKAGES:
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
