"""Whole commands, from launch to exit, beside the same commands of another checkout."""

import csv
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from report import Row, Settings, figure_row, speed_row
from turns import ROOT, Record

Command = Sequence[str]  # what follows `python`; {root} stands for the checkout

_SMALL_ROWS = 20
_STRIDE = 25  # the file is sorted by class, and every 25th row gives a few of those
_SPEED_UP = 1.5  # the target: two thirds of the other checkout's time
_THEIR_EMBEDDING = """
import csv, sys, numpy
from sentence_transformers import SentenceTransformer
texts = [row["text"] for row in csv.DictReader(open(sys.argv[2]))]
numpy.save("vectors.npy", SentenceTransformer(sys.argv[1]).encode(texts))
"""


def start_up(settings: Settings) -> Iterator[Row]:
    """The slowest answer of any script to --help, or to a mistake."""
    timings = [
        statistics.median(_seconds([str(script), flag], status) for _ in range(settings.turns))
        for script in (ROOT / "scripts").glob("*.py")
        for flag, status in (("--help", 0), ("--no_such_flag", 2))
    ]
    yield figure_row("slowest --help or error", "", max(timings), "{:.2f} s", at_most=1)


def small_runs(settings: Settings) -> Iterator[Row]:
    """So few rows that nearly all of the time is start-up."""
    with tempfile.TemporaryDirectory() as scratch:
        rows = f"{scratch}/rows.csv"
        with settings.data("banking77/train.csv").open() as source, open(rows, "w") as target:
            spread = itertools.islice(csv.reader(source), 0, _STRIDE * (_SMALL_ROWS + 1), _STRIDE)
            csv.writer(target).writerows(spread)  # with the header
        flags = {
            "embed.py": ["--output", "vectors.npy"],
            "classify.py": ["--labels_file", rows, "--output", "out.csv", "--cache_dir", "cache"],
            "explore.py": ["--output_dir", "seen", "--cache_dir", "cache"],
        }
        peers = {
            "sentence-transformers": ["-c", _THEIR_EMBEDDING, settings.small_model, rows],
            "importing torch and BERT": ["-c", "from transformers import BertModel"],
        }
        for script, own_flags in flags.items():
            command = [f"{{root}}/scripts/{script}", "--model", settings.small_model]
            command += ["--input", rows, *own_flags]
            work = f"{script} on {_SMALL_ROWS} rows"
            yield from _contest(work, command, peers if script == "embed.py" else {}, settings)


def main_job(settings: Settings) -> Iterator[Row]:
    command = ["-m", "accelerate.commands.launch", "{root}/scripts/pretrain_roberta_byol.py"]
    command += ["--config", "{root}/configs/text_adapt.yaml", "--output_dir", "run"]
    command += ["--train_file", str(settings.data("banking77/train.csv")), "--cache_dir", "cache"]
    yield from _contest("adapting to Banking77", command, {}, settings)


def _contest(
    work: str, command: Command, peers: dict[str, list[str]], settings: Settings
) -> Iterator[Row]:
    contenders = {"ours": (command, ROOT)} | {name: (peers[name], ROOT) for name in peers}
    other = settings.other_checkout
    if other:
        contenders[str(other)] = (command, other.resolve())
    records = {name: Record() for name in contenders}
    for _ in range(settings.turns):
        for name, (words, root) in contenders.items():
            records[name].rates.append(1 / _seconds(words, root=root))
    ours = records.pop("ours")
    yield figure_row(work, "", 1 / statistics.median(ours.rates), "{:.1f} s")
    for name, record in records.items():
        yield speed_row(work, name, ours, record, None if name in peers else _SPEED_UP)


def _seconds(command: Command, status: int = 0, root: Path = ROOT) -> float:
    """In a new folder, with the library of the checkout `root`."""
    words = [sys.executable, *(word.replace("{root}", str(root)) for word in command)]
    environment = os.environ | {"PYTHONPATH": str(root)}
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - began
    if done.returncode != status:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr}")
    return seconds
