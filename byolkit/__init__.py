"""Parts for training loops that teach encoders from your own data.

The five names below each work alone in any PyTorch loop. They load on first use, so that
`import byolkit` stays quick and needs no framework.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from byolkit.pt.byol import byol_loss, update_ema
    from byolkit.pt.evaluator import Evaluator
    from byolkit.runs.rotation import rotate_checkpoints
    from byolkit.samplers import SequentialDistributedSampler

__version__ = "0.1.0"

__all__ = [
    "Evaluator",
    "SequentialDistributedSampler",
    "byol_loss",
    "rotate_checkpoints",
    "update_ema",
]

_HOMES = {
    "Evaluator": "byolkit.pt.evaluator",
    "SequentialDistributedSampler": "byolkit.samplers",
    "byol_loss": "byolkit.pt.byol",
    "rotate_checkpoints": "byolkit.runs.rotation",
    "update_ema": "byolkit.pt.byol",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'byolkit' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
