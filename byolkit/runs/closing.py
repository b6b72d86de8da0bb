"""What a run says about itself after its last step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from byolkit.base.console import format_number, format_table
from byolkit.formats.models import best_model
from byolkit.runs.monitor import Monitor

Metrics = Mapping[str, float]


@dataclass
class Conclusion:
    sentence: str
    verdict: str | None = None  # better, no clear change, or worse
    intervals: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # of each change
    note: str = ""

    def results(self) -> dict[str, Any]:
        results: dict[str, Any] = {"verdict": self.verdict} if self.verdict else {}
        for name, (low, high) in self.intervals.items():
            results |= {f"change_{name}_low": low, f"change_{name}_high": high}
        return results


def comparison_table(
    columns: Mapping[str, Metrics], intervals: Mapping[str, tuple[float, float]] | None = None
) -> str:
    """Metrics down the side; a column for each evaluation, such as before and after."""
    names = dict.fromkeys(name for metrics in columns.values() for name in metrics)
    rows = [[name, *(format_number(m.get(name)) for m in columns.values())] for name in names]
    if not intervals:
        return format_table([["", *columns], *rows])
    for row in rows:
        row.append("{:+.3f} to {:+.3f}".format(*intervals[row[0]]) if row[0] in intervals else "")
    return format_table([["", *columns, "change, 95% interval"], *rows])


def closing_words(
    first: Metrics, final: Metrics, conclusion: Conclusion, monitor: Monitor, folder: Path
) -> list[str]:
    """The paragraphs that end a training run."""
    sentence, name = conclusion.sentence, monitor.leading or ""
    is_worse = name in first and name in final and monitor.beats(name, first[name], final[name])
    if is_worse and not conclusion.verdict:
        before, after = format_number(first[name]), format_number(final[name])
        sentence = f"{name} got worse, from {before} to {after}. {sentence}".strip()
    where, best = f"The model is in {folder / 'model'}", monitor.records.get(name)
    if best and best_model(folder)[0].name == "best":
        untrained = " (the starting model)" * (best.step == 0)
        where = (
            f"Step {best.step:,}{untrained} had a better {name}, {format_number(best.value)}, "
            f"and is in {folder / 'best'}\nNaming {folder} as a model means that one. The last "
            f"step's is in {folder / 'model'}"
        )
    table = comparison_table({"before": first, "after": final}, conclusion.intervals)
    return [table, conclusion.note, sentence, where]
