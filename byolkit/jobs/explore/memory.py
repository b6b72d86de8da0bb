"""Giving freed memory back, between stages whose peaks would otherwise add up."""

import ctypes
import gc
import platform


def release_freed_memory() -> None:
    """`pt.launch_job` has glibc keep all freed blocks, which makes an encoder quicker."""
    gc.collect()  # A model holds reference cycles.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL("libc.so.6").malloc_trim(0)
