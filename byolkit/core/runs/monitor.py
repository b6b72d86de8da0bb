"""The best value so far of each monitored metric."""

import math
from collections.abc import Mapping, Sequence

from byolkit.core.errors import UserError, suggestion
from byolkit.core.manifests import Manifest
from byolkit.core.options.monitored import parse_monitored


class Monitor:
    """Follows the metrics of `--metric_for_best_model`. The first, `leading`, decides `best/`."""

    def __init__(self, specs: Sequence[str]) -> None:
        self._higher_is_better = parse_monitored(specs)
        self.leading = next(iter(self._higher_is_better), None)
        self.records: dict[str, list[float]] = {}  # metric: value and step

    def resume(self, records: dict[str, list[float]], best: Manifest) -> None:
        """Keep the records in a checkpoint's dict. `best/` may be newer, so its manifest wins."""
        self.records = records
        if self.leading:
            records.pop(self.leading, None)
            if best.get("metric") == self.leading:
                records[self.leading] = [best["value"], best["step"]]

    def beats(self, name: str, value: float, other: float) -> bool:
        """Whether `value` is the better of the two, for this metric."""
        return value > other if self._higher_is_better[name] else value < other

    def improved(self, metrics: Mapping[str, float], step: int, *, may_lead: bool = True) -> bool:
        """Take note of an evaluation. True if the first monitored metric is at its best yet."""
        improved = set()
        for name in self._higher_is_better:
            if name not in metrics:
                raise UserError(
                    f"--metric_for_best_model: this run has no {name}.{suggestion(name, metrics)} "
                    f"It measures {', '.join(metrics)}."
                )
            value = metrics[name]
            record = self.records.get(name)
            counts = math.isfinite(value) and (may_lead or name != self.leading)
            if counts and (record is None or self.beats(name, value, record[0])):
                self.records[name] = [value, step]
                improved.add(name)
        return self.leading in improved

    def results(self) -> dict[str, float]:
        results: dict[str, float] = {}
        for name, (value, step) in self.records.items():
            results |= {f"best_{name}": value, f"best_{name}_step": step}
        return results
