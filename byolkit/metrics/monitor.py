"""The best value so far of each monitored metric."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from byolkit.console.errors import UserError, suggestion

_LOWER_IS_BETTER = re.compile(r"(loss|perplexity|error|mse|mae)$")
_HIGHER_IS_BETTER = re.compile(
    r"(accuracy|f1|exact_match|spearman|pearson|precision|recall|matthews|_map|@\d+)$"
)


def parse_monitored(specs: Sequence[str]) -> dict[str, bool]:
    """`["loss", "eval_x:max"]` as {metric: whether higher is better}."""
    monitored = {}
    for spec in specs:
        name, _, direction = spec.partition(":")
        name = name if name.startswith("eval_") else f"eval_{name}"
        if not direction and _LOWER_IS_BETTER.search(name):
            direction = "min"
        elif not direction and _HIGHER_IS_BETTER.search(name):
            direction = "max"
        if direction not in ("min", "max"):
            raise UserError(
                f"--metric_for_best_model {spec}: is lower or higher better? "
                f"Write {name}:min or {name}:max."
            )
        monitored[name] = direction == "max"
    return monitored


@dataclass
class Record:
    value: float
    step: int


class Monitor:
    def __init__(self, specs: Sequence[str]) -> None:
        self._higher_is_better = parse_monitored(specs)
        self.leading = next(iter(self._higher_is_better), None)
        self.records: dict[str, Record] = {}

    def beats(self, name: str, value: float, other: float) -> bool:
        return value > other if self._higher_is_better[name] else value < other

    def fall_back(self, metrics: Mapping[str, float], name: str) -> None:
        """Follow `name`, if it is measured and the leading one is not: some tags have no F1."""
        if self.leading and self.leading not in metrics and name in metrics:
            self._higher_is_better, self.leading = parse_monitored([name]), name

    def improved(self, metrics: Mapping[str, float], step: int) -> bool:
        """Take note of an evaluation. True if the first monitored metric is at its best yet."""
        improved = set()
        for name in self._higher_is_better:
            if name not in metrics:
                raise UserError(
                    f"--metric_for_best_model: this run has no {name}.{suggestion(name, metrics)} "
                    f"It measures {', '.join(metrics)}."
                )
            value, record = metrics[name], self.records.get(name)
            if math.isfinite(value) and (record is None or self.beats(name, value, record.value)):
                self.records[name] = Record(value, step)
                improved.add(name)
        return self.leading in improved

    def results(self) -> dict[str, float]:
        results: dict[str, float] = {}
        for name, record in self.records.items():
            results |= {f"best_{name}": record.value, f"best_{name}_step": record.step}
        return results
