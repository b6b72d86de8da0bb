"""What a run says about itself before its first step and after its last."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from byolkit.core.console import (
    counted,
    escaped,
    format_bytes,
    format_number,
    format_table,
    say,
    warn,
)
from byolkit.core.data.order import DataOrder
from byolkit.core.runs.checkpoints import Writer
from byolkit.core.runs.monitor import Monitor

Metrics = Mapping[str, float]


def show_lines(lines: Mapping[str, str]) -> None:
    for name, line in lines.items():
        say(f"{name:<11} {escaped(line)}")


def describe_steps(order: DataOrder, checkpoint: Path | None) -> dict[str, str]:
    accumulation, devices, per_device = order.layout
    batch = (
        f"{order.global_batch} = {per_device} per device x {accumulation} accumulated "
        f"x {counted(devices, 'device')}"
    )
    steps = f"{order.total_steps:,}"
    if order.steps_per_epoch:
        steps += f" ({order.total_steps / order.steps_per_epoch:.3g} epochs)"
    if checkpoint:
        steps += f", resuming from {checkpoint}"
    return {"batch": batch, "steps": steps}


def describe_disk(folder: Path, checkpoint_bytes: int, kept: int, step: int) -> dict[str, str]:
    """The folder's line. It also warns if a new run will not fit on its disk."""
    if not checkpoint_bytes:
        return {"folder": str(folder)}
    sizes = f"{format_bytes(checkpoint_bytes)} for each checkpoint"
    if kept:
        needed = checkpoint_bytes * (kept + 2)  # one being written, and the exported models
        sizes += f", about {format_bytes(needed)} in all"
        if step == 0 and folder.exists() and shutil.disk_usage(folder).free < needed:
            warn(f"the disk of {folder} lacks the {format_bytes(needed)} that this run needs.")
    return {"folder": f"{folder} ({sizes})"}


class Reevaluation(NamedTuple):
    """A finished run's model was compared with its base model, on labels that came later."""

    model: Path
    export_base_model: Writer


@dataclass
class Conclusion:
    """What a run's scores mean."""

    sentence: str
    verdict: str | None = None  # "better", "no clear change" or "worse"
    intervals: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # of each change
    note: str = ""
    before: Metrics = field(default_factory=dict)  # the baseline, where nothing is trained
    reevaluation: Reevaluation | None = None
    failure: str = ""  # why the final model is useless, if it is: it collapsed, or is constant

    def results(self) -> dict[str, str | float]:
        """What results.json stores of it."""
        results: dict[str, str | float] = {}
        if self.verdict:
            results["verdict"] = self.verdict
        if self.failure:
            results["failure"] = self.failure
        for name, (low, high) in self.intervals.items():
            results |= {f"change_{name}_low": low, f"change_{name}_high": high}
        return results

    def paragraphs(self, before: Metrics, after: Metrics, monitor: Monitor) -> list[str]:
        """A table with the metrics down its side, and what it means."""
        table = self._table(before, after)
        if self.failure:
            return [table]
        sentence = self.sentence
        name = monitor.leading or ""
        is_comparable = not self.verdict and name in before and name in after
        if is_comparable and monitor.beats(name, before[name], after[name]):
            first, last = _distinguishable(before[name], after[name])
            sentence = f"{name} got worse, from {first} to {last}. {sentence}".strip()
        return [table, self.note, sentence]

    def _table(self, before: Metrics, after: Metrics) -> str:
        if not (before or after):
            return ""
        columns = {"before": before, "after": after} if before else {"value": after}
        rows = [["", *columns, "change, 95% interval" if self.intervals else ""]]
        for name in {**before, **after}:
            values = [format_number(metrics.get(name)) for metrics in columns.values()]
            interval = self.intervals.get(name)
            change = f"{interval[0]:+.3f} to {interval[1]:+.3f}" if interval else ""
            rows.append([name, *values, change])
        return format_table(rows)


def describe_outcome(folder: Path, stands_for: str | None, monitor: Monitor, final: Metrics) -> str:
    """Where the run's model is, and why it is that one."""
    name = monitor.leading or ""
    if stands_for == "model":
        return f"The model is in {folder / 'model'}"
    if stands_for is None or name not in monitor.records:
        return (
            f"The last step's model is in {folder / 'model'}, but {folder} does not stand for it."
        )
    value, step = monitor.records[name]
    which = f"Step {step:,}" if step else "Step 0 (the base model)"
    if monitor.beats(name, value, final.get(name, value)):
        reason = f"had a better {name}, {_distinguishable(value, final[name])[0]},"
    else:  # the verdict, or a failure, ruled the last step out
        reason = "is the better model,"
    return (
        f"{which} {reason} and is in {folder / 'best'}\n"
        f"Naming {folder} as a model means that one. The last step's is in {folder / 'model'}"
    )


def _distinguishable(first: float, second: float) -> tuple[str, str]:
    """Two unequal numbers, with as many digits as it takes to tell them apart."""
    shown = format_number(first), format_number(second)
    for digits in range(5, 18):
        if shown[0] == shown[1]:
            shown = f"{first:.{digits}g}", f"{second:.{digits}g}"
    return shown
