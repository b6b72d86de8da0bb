"""Independent pieces of work on a CPU's cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Map over the items on as many threads as torch has, in the caller's grad and autocast modes.

    A core that computes a whole item by itself never waits for another, as it does after each
    operation that torch divides among them. torch, Pillow and hashlib release the GIL as they work.
    """
    threads = torch.get_num_threads()
    workers = min(threads, len(items))
    if workers <= 1:
        return [function(item) for item in items]

    has_gradients = torch.is_grad_enabled()
    has_autocast = torch.is_autocast_enabled("cpu")
    autocast_dtype = torch.get_autocast_dtype("cpu")

    def start_worker() -> None:
        """torch keeps these for each thread, so a new one would start with the defaults."""
        torch.set_num_threads(threads // workers)
        torch.set_grad_enabled(has_gradients)
        torch.set_autocast_enabled("cpu", has_autocast)
        torch.set_autocast_dtype("cpu", autocast_dtype)

    try:
        with ThreadPoolExecutor(workers, initializer=start_worker) as pool:
            return list(pool.map(function, items))
    finally:
        # A worker's call has also changed the number that any new thread of the program gets.
        torch.set_num_threads(threads)
