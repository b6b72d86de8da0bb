"""A config of the main job on one corpus: every score before and after, and the time that it takes.

    python benchmarks/adapt_quality.py --train_file train.csv --test_file test.csv --output_dir a

The test rows are only scored. A run that has finished is kept, and then takes no time.
"""

import json
import time
from dataclasses import dataclass
from pathlib import Path

from equal_time import ROOT, read_log, run_script

from byolkit.core.console import format_table
from byolkit.core.options import option, parse_options

_COLUMNS = {
    "1-shot": "eval_1shot_accuracy",
    "5-shot": "eval_5shot_accuracy",
    "MAP": "eval_map",
    "1-NN": "eval_1nn_accuracy",
    "kNN": "eval_knn_accuracy",
    "STS-B": "eval_sts_spearman",
    "masked-LM loss": "eval_mlm_loss",
    "seconds": "seconds",
}


@dataclass(frozen=True)
class Options:
    """The corpus and the config."""

    train_file: str = option(..., "The texts to train on. Their labels are not read.")
    test_file: str = option(..., "Labelled texts to score.")
    output_dir: Path = option(..., "The folder for the runs.")
    sts_file: str | None = option(None, "STS-B's test pairs, to show what adapting costs.")
    run_config: Path = option(ROOT / "configs/text_adapt.yaml", "The config of the runs.")
    model: str | None = option(None, "The base model. Default: the config's.")
    teacher: str | None = option(
        None, "The teacher, or none. Default: the config's.", verbatim=True
    )
    seeds: tuple[int, ...] = option((42, 43), "One run for each.", at_least=0)
    num_threads: int = option(2, "CPU threads for each run.", at_least=1)


def main(options: Options) -> None:
    rows: dict[str, dict[str, float]] = {}
    for seed in options.seeds:
        folder = options.output_dir / str(seed)
        began = time.monotonic()
        run_script(
            "pretrain_roberta_byol.py",
            config=options.run_config,
            model_name_or_path=options.model,
            teacher=options.teacher,
            train_file=options.train_file,
            labels_file=options.test_file,
            sts_file=options.sts_file,
            num_threads=options.num_threads,
            seed=seed,
            output_dir=folder,
        )
        seconds = {"seconds": time.monotonic() - began}
        rows["base model"] = read_log(folder)[0]
        rows[f"seed {seed}"] = seconds | json.loads((folder / "results.json").read_text())
    table = [["", *_COLUMNS]]
    for name, row in rows.items():
        table.append(
            [name, *(f"{row[key]:.3f}" if key in row else "" for key in _COLUMNS.values())]
        )
    print(format_table(table))


if __name__ == "__main__":
    main(parse_options(Options, description=__doc__))
