"""The best value so far of each monitored metric."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from byolkit.base.errors import UserError, suggestion
from byolkit.options.monitored import parse_monitored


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
