"""What a model of train_tf.py says about itself."""

from pathlib import Path
from typing import Any

from byolkit.formats.models import TASKS
from byolkit.formats.stamps import read_stamp


def stored_task_settings(folder: Path) -> dict[str, Any]:
    """The options that it was trained with; nothing for any other folder."""
    stamp = {"cut_texts": True} | read_stamp(folder)  # earlier releases always did
    if stamp.get("kind") not in TASKS:
        return {}
    return {"task": stamp["kind"]} | {name: stamp[name] for name in ("max_seq_length", "cut_texts")}
