"""Seeding the global generators of torch, NumPy and Python, from which a user's code may draw."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from byolkit.core.data.randomness import seed_global_generators


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    seed_global_generators(seed)


def seed_host(seed: int) -> None:
    """Leave the devices' generators out, which is quick enough to do for each example."""
    torch.default_generator.manual_seed(seed)
    seed_global_generators(seed)


@contextmanager
def host_generators_restored() -> Iterator[None]:
    """Undo what the block does to the generators that `seed_host` seeds."""
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
