"""The metrics of `--metric_for_best_model`, and which way each is better."""

import re
from collections.abc import Sequence

from byolkit.core.errors import UserError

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
