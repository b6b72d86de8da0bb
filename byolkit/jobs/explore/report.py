"""report.html: one offline page, in which a corpus is read and labelled."""

import base64
import io
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from byolkit.core.atomic import write_whole
from byolkit.neighbors.search import Floats, Rows, sample
from byolkit.readers.inputs import Input

if TYPE_CHECKING:
    from PIL.Image import Image


class Cluster(NamedTuple):
    name: str
    rows: Rows  # the most typical first; duplicates may be left out
    is_new: bool = False  # no known class explains it


class KnownLabel(NamedTuple):
    """A filled-in row of `--labels_file`."""

    item: Input  # with its id, content, label and purpose
    row: int | None  # the same row in the corpus, if it is there
    suspected: str = ""  # the label that it seems to deserve, if its own looks wrong


class Boilerplate(NamedTuple):
    text: str
    rows: int  # how many rows of the corpus hold it


@dataclass(frozen=True)
class Report:
    """What the page shows. A row is an index into `items`."""

    items: Sequence[Input]  # the usable rows of the corpus
    positions: Floats  # (rows, 2): each row's place on the map
    cluster_of: Rows  # (rows,): an index into `clusters`
    first_duplicate: Rows  # (rows,): the first row that each repeats, or else itself
    clusters: Sequence[Cluster]
    outliers: Rows  # the most unusual first
    sheet: Mapping[int, str]  # the rows to label, in order, each with "fit" or "check"
    sheet_name: str = "to_label.csv"  # the file that holds those rows
    known: Sequence[KnownLabel] = ()
    classes: Sequence[str] = ()  # of the labels or the classifier
    guesses: Sequence[str] = ()  # the classifier's label for each row, or "" for no guess
    multi_label: bool = False
    boilerplate: Sequence[Boilerplate] = ()
    # For images: decodes a path, at no less than the given side if the image is that large.
    load_image: "Callable[[str, int], Image] | None" = None


def write_report(path: Path, report: Report) -> None:
    counts = np.bincount(report.first_duplicate)
    repeated = np.argsort(-counts, kind="stable")[: min(50, (counts > 1).sum())]
    copies = [np.flatnonzero(report.first_duplicate == first)[:5].tolist() for first in repeated]
    members = [cluster.rows[:12].tolist() for cluster in report.clusters]
    listed = [*report.sheet, *report.outliers, *(row for some in members + copies for row in some)]
    listed += np.random.default_rng(0).permutation(sample(len(report.items), 30_000)).tolist()
    rows = {}
    room = 8_000_000
    for row in dict.fromkeys(map(int, listed)):
        item = report.items[row]
        position = [round(value, 3) for value in report.positions[row].tolist()]
        shown = [*position, int(report.cluster_of[row]), item.id, _shown(item, report)]
        room -= len(json.dumps(shown))
        if room < 0:
            break
        rows[row] = shown
    data = {
        "rows": rows,
        "pictures": report.load_image is not None,
        "members": members,
        "sizes": np.bincount(report.cluster_of).tolist(),
        "names": [cluster.name for cluster in report.clusters],
        "areNew": [cluster.is_new for cluster in report.clusters],
        "outliers": report.outliers.tolist(),
        "copies": copies,
        "repeats": counts[repeated].tolist(),
        "copyCount": int((counts - 1).clip(0).sum()),
        "sheet": [int(row) for row in report.sheet],
    }
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    write_whole(path, template.replace("FINDINGS", json.dumps(data).replace("<", r"\u003c")))


def _shown(item: Input, report: Report) -> str:
    if report.load_image is None:
        return item.content[:300]
    image = report.load_image(item.content, 96)
    image.thumbnail((96, 96))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=70, comment=b"")
    return base64.b64encode(file.getvalue()).decode()
