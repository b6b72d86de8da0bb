"""Parts for training loops that teach encoders from your own data.

The names below are the core API. Each works alone in any PyTorch loop. They load on first use, so
that `import byolkit` stays quick and needs no framework.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from byolkit.checkpoints import rotate_checkpoints
    from byolkit.ema import update_ema
    from byolkit.evaluator import Evaluator
    from byolkit.losses import byol_loss
    from byolkit.samplers import SequentialDistributedSampler

__version__ = "0.4.0"

_MODULES = {
    "Evaluator": "byolkit.evaluator",
    "SequentialDistributedSampler": "byolkit.samplers",
    "byol_loss": "byolkit.losses",
    "rotate_checkpoints": "byolkit.checkpoints",
    "update_ema": "byolkit.ema",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'byolkit' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
