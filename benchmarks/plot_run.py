"""Draw a run's curves, as in the README.

python benchmarks/plot_run.py --run runs/a --output docs/run.png
"""

import json
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt

from byolkit.options import option, parse_options


@dataclass
class Options:
    """The picture."""

    run: Path = option(..., "A run folder.")
    output: Path = option(..., "The picture to write.")
    metrics: tuple[str, ...] = option(
        ("byol_loss", "eval_mlm_loss", "eval_noisy_accuracy", "eval_sts_spearman"), "A plot each."
    )


def draw(options: Options) -> None:
    log = [json.loads(line) for line in (options.run / "metrics.jsonl").read_text().splitlines()]
    count = len(options.metrics)
    figure, plots = plt.subplots(
        1, count, figsize=(2.8 * count, 2.4), layout="tight", squeeze=False
    )
    for plot, name in zip(plots[0], options.metrics, strict=True):
        records = [record for record in log if name in record]
        plot.plot([r["step"] for r in records], [r[name] for r in records], ".-")
        plot.set(title=name, xlabel="step")
        plot.spines[["top", "right"]].set_visible(False)
    figure.savefig(options.output, dpi=100)


if __name__ == "__main__":
    draw(parse_options(Options, description=__doc__))
