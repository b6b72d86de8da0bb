"""What a contest is given, and the rows that it gives back."""

import os
import statistics
import tarfile
from dataclasses import dataclass
from pathlib import Path

from turns import ROOT, Record

from byolkit.core.console import format_bytes
from byolkit.core.errors import UserError
from byolkit.core.options import option
from byolkit.tokens.default_models import SENTENCE_ENCODER

_DATA = Path(os.environ.get("BYOLKIT_TEST_DATA", ROOT.parent / "shared" / "data"))


Row = list[str]  # of the table, under HEADER


@dataclass
class Settings:
    """The benchmark."""

    data_dir: Path = option(_DATA, "The public data sets, laid out as docs/results.md says.")
    contests: tuple[str, ...] = option((), "The contests to run. Default: all.")
    turns: int = option(5, "The number of timed turns, after one to warm up.", at_least=1)
    cpu_time: bool = option(
        False,
        "Give each contender one thread, and count its CPU time. It suits a busy machine, but "
        "leaves out the time of a loader's workers.",
    )
    other_checkout: Path | None = option(
        None, "A copy of byolkit, such as the last release, to time whole commands against."
    )
    text_model: str = option("roberta-base", "The model of the text script's contests.")
    small_model: str = option(SENTENCE_ENCODER, "The model for embedding, COIL and TensorFlow.")
    onnx_model: str = option("Xenova/all-MiniLM-L6-v2", "The same model as public ONNX files.")
    text_batch_size: int = option(32, "The number of texts in a step.", at_least=1)
    passages: int = option(200_000, "The number of passages in the made-up index.", at_least=1000)
    large_index: int = option(
        1_000_000, "The number of passages that one query searches.", at_least=20_000
    )
    files: int = option(
        10_000,
        "The number of documents in a folder, of which one changes.",
        at_least=10,
        at_most=14_000,
    )

    def data(self, name: str) -> Path:
        path = self.data_dir.resolve() / name
        if not path.exists():
            raise UserError(f"--data_dir: there is no {path}. docs/results.md lists the files.")
        return path

    def unpacked(self, name: str, folder: str) -> Path:
        with tarfile.open(self.data(name)) as archive:
            archive.extractall(folder, filter="data")
        return Path(folder)


HEADER = ["work", "beside", "result", "spread", "target", "", "our peak", "theirs"]


def speed_row(work: str, beside: str, ours: Record, peer: Record, target: float | None) -> Row:
    """Our rate over the peer's, turn by turn."""
    ratios = [our / their for our, their in zip(ours.rates, peer.rates, strict=True)]
    median = statistics.median(ratios)
    verdict = ["", ""] if target is None else [f"{target:g}x", met(median >= target)]
    memory = [format_bytes(each.peak_bytes) if each.peak_bytes else "" for each in (ours, peer)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return [work, beside, f"{median:.2f}x", spread, *verdict, *memory]


def figure_row(
    work: str,
    beside: str,
    value: float,
    form: str,
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> Row:
    """A figure that is no ratio of speeds, in the format `form`, beside its target."""
    target = at_most if at_least is None else at_least
    if target is None:
        return [work, beside, form.format(value), "", "", "", "", ""]
    is_met = value <= target if at_least is None else value >= target
    return [work, beside, form.format(value), "", form.format(target), met(is_met), "", ""]


def fastest(*records: Record) -> Record:
    """A peer counts at its best settings."""
    return max(records, key=lambda record: statistics.median(record.rates))


def met(is_met: bool) -> str:
    return "met" if is_met else "missed"
