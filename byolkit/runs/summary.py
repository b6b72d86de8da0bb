"""What a run says about itself before its first step."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from byolkit.base.console import escaped, format_bytes, say, warn
from byolkit.data.order import DataOrder


def show_summary(lines: Mapping[str, str]) -> None:
    for name, line in lines.items():
        say(f"{name:<12}{escaped(line)}")


def describe_steps(order: DataOrder, checkpoint: Path | None) -> dict[str, str]:
    accumulation, devices, per_device = order.layout
    steps = f"{order.total_steps:,}"
    if order.steps_per_epoch:
        steps += f" ({order.total_steps / order.steps_per_epoch:.3g} epochs)"
    return {
        "batch": f"{order.global_batch} = {per_device} per device x {accumulation} accumulated "
        f"x {devices} device{'s' * (devices > 1)}",
        "steps": steps + (f", resuming from {checkpoint}" if checkpoint else ""),
    }


def describe_disk(folder: Path, checkpoint_bytes: int, kept: int, *, is_new: bool) -> str:
    each = f"{format_bytes(checkpoint_bytes)} for each checkpoint"
    if not kept:
        return f"{folder} ({each})"
    needed = checkpoint_bytes * (kept + 2)  # one being written, and the exported models
    if is_new and folder.exists() and shutil.disk_usage(folder).free < needed:
        warn(f"the disk of {folder} lacks the {format_bytes(needed)} that this run needs.")
    return f"{folder} ({each}, about {format_bytes(needed)} in all)"
