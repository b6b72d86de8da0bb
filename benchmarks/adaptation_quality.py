"""A pretrained backbone adapted to a small folder: the defaults, beside those for random weights.

    python benchmarks/adaptation_quality.py --train_dir cifar10/train --test_dir cifar10/test \\
        --output_dir runs/adaptation

Both see the same pictures for the same epochs. The probes are fitted on those pictures.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from equal_time import ROOT, draw_curves, read_log, run_script, sample
from image_quality import CURVES, SCRIPT, accuracies, link_pictures

from byolkit.console import format_table
from byolkit.options import option, parse_options
from byolkit.vision.sources import picture_files

sys.path.insert(0, str(ROOT / "scripts"))
import pretrain_image_byol as script


@dataclass
class Options:
    """The benchmark."""

    train_dir: Path = option(..., "Pictures in a folder for each class.")
    test_dir: Path = option(..., "Likewise.")
    output_dir: Path = option(..., "For the runs and curves.png.")
    init_from: str = option("timm/resnet18.a1_in1k", "Weights of a ResNet-18.")
    image_size: int = option(64, "The side of a view.", at_least=32)
    train_pictures: int = option(500, "The size of the small folder.", at_least=2)
    test_pictures: int = option(2000, "To score.", at_least=2)


def main(options: Options) -> None:
    shared = {"init_from": options.init_from, "image_size": options.image_size}
    for flag, folder, count in (
        ("train_dir", options.train_dir, options.train_pictures),
        ("eval_dir", options.test_dir, options.test_pictures),
    ):
        shared[flag] = options.output_dir / flag
        chosen = sample(picture_files(str(folder), "a folder"), count)
        link_pictures(chosen, folder, options.output_dir / flag)
    anew = parse_options(script.Options, ["--train_dir", str(options.train_dir)])
    changed = {*script.PRETRAINED, "optimizer", "learning_rate"} - {"num_train_epochs"}
    undone = {name: getattr(anew, name) for name in changed}
    logs = {}
    for name, recipe in {"as-for-random-weights": undone, "defaults": {}}.items():
        folder = options.output_dir / name
        logging = {"logging_steps": 1, "eval_steps": 80, "save_steps": 80, "report_to": "none"}
        run_script(SCRIPT, output_dir=folder, **shared | recipe | logging)
        logs[name] = read_log(folder)
    records = {"pretrained": logs["defaults"][0]} | {name: log[-1] for name, log in logs.items()}
    rows = [[name, *(f"{v:.3f}" for v in accuracies(r).values())] for name, r in records.items()]
    print(format_table([["test", *CURVES], *rows]))
    draw_curves(logs, CURVES, options.output_dir / "curves.png")


if __name__ == "__main__":
    main(parse_options(Options, description=__doc__))
