"""What a run says about itself before its first step and after its last."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from byolkit.core.console import escaped, format_bytes, format_number, format_table, say, warn
from byolkit.core.data.order import DataOrder
from byolkit.core.runs.checkpoints import Writer
from byolkit.core.runs.monitor import Monitor
from byolkit.formats.models import best_model

Metrics = Mapping[str, float]


def show_lines(lines: Mapping[str, str]) -> None:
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


def describe_disk(folder: Path, checkpoint_bytes: int, kept: int, step: int) -> dict[str, str]:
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
    sentence: str
    verdict: str | None = None  # better, no clear change, or worse
    intervals: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # of each change
    note: str = ""
    before: Metrics = field(default_factory=dict)  # the start's scores, where nothing is trained
    reevaluation: Reevaluation | None = None
    failure: str = ""  # why the final model is useless, if it is: it collapsed, or is constant

    def results(self) -> dict[str, Any]:
        results: dict[str, Any] = {"verdict": self.verdict} if self.verdict else {}
        for name, (low, high) in self.intervals.items():
            results |= {f"change_{name}_low": low, f"change_{name}_high": high}
        return results

    def paragraphs(self, before: Metrics, after: Metrics) -> list[str]:
        """A table with the metrics down its side, and what it means."""
        columns = {"before": before, "after": after} if before else {"value": after}
        rows = [["", *columns, "change, 95% interval" * bool(self.intervals)]]
        for name in {**before, **after}:
            interval = self.intervals.get(name)
            change = "{:+.3f} to {:+.3f}".format(*interval) if interval else ""
            rows.append([name, *(format_number(m.get(name)) for m in columns.values()), change])
        return [format_table(rows), self.note, self.sentence]


def closing_words(
    first: Metrics, final: Metrics, conclusion: Conclusion, monitor: Monitor, folder: Path
) -> list[str]:
    """The paragraphs that end a training run."""
    *paragraphs, sentence = conclusion.paragraphs(first, final)
    name, where = monitor.leading or "", f"The model is in {folder / 'model'}"
    is_worse = name in first and name in final and monitor.beats(name, first[name], final[name])
    if is_worse and not conclusion.verdict:
        before, after = format_number(first[name]), format_number(final[name])
        sentence = f"{name} got worse, from {before} to {after}. {sentence}".strip()
    if name in monitor.records and best_model(folder)[0].name == "best":
        value, step = monitor.records[name]
        why = f"had a better {name}, {format_number(value)},"
        if not monitor.beats(name, value, final.get(name, value)):  # as the verdict has it
            why = "is the better model,"
        where = (
            f"Step {step:,}{' (the starting model)' * (step == 0)} {why} and is in "
            f"{folder / 'best'}\nNaming {folder} as a model means that one. The last step's is in "
            f"{folder / 'model'}"
        )
    return [*paragraphs, sentence, where]
