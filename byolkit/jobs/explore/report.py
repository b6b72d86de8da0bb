"""report.html: one offline page, in which a corpus is read and labelled.

The page holds its data as compressed JSON Lines: a summary, and then one line for each row.
page/data.js reads them.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from byolkit.core.atomic import write_whole
from byolkit.jobs.explore.inlining import inlined_page, project_of
from byolkit.jobs.explore.thumbnails import file_digest, thumbnail
from byolkit.neighbors.search import Floats, Rows
from byolkit.readers.inputs import Input
from byolkit.readers.labels import CHECK, FIT

if TYPE_CHECKING:
    from PIL.Image import Image

# Compressed. Base64 adds a third, which leaves the page under 10 MB and small enough to mail.
MAX_DATA_BYTES = 7_000_000
# How full the page may be after each kind of row, so that room remains for a random sample.
FULL_AFTER_QUEUE = 0.6  # this only sizes the images: the rows to label are never left out
FULL_AFTER_KNOWN = 0.75
FULL_AFTER_EXAMPLES = 0.85
# When a corpus must be sampled, each list still gets its first rows.
EXAMPLES_PER_LIST = 12
DUPLICATE_SETS = 50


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
    write_whole(path, inlined_page(_packed(report), project_of(path)))


def _packed(report: Report) -> bytes:
    """Every row if all fit, and otherwise those that matter most. No text is ever cut."""
    rows = _PageRows(report)
    data = _CompressedLines()
    data.add(_json_line(_summary(report)))

    queue = list(dict.fromkeys([*map(int, report.sheet), *rows.suspects()]))
    large_image_bytes = FULL_AFTER_QUEUE * MAX_DATA_BYTES / max(len(queue), 1)
    for row in queue:
        data.add(rows.line(row, large_image_bytes))

    seen = set(queue)
    image_bytes = (MAX_DATA_BYTES - data.size) / max(len(rows.items) - len(queue), 1)
    shuffled = np.random.default_rng(0).permutation(len(report.items)).tolist()
    for candidates, fullness in (
        (list(rows.known), FULL_AFTER_KNOWN),
        (_examples(report), FULL_AFTER_EXAMPLES),
        (shuffled, 1.0),
    ):
        limit = fullness * MAX_DATA_BYTES
        for row in candidates:
            if data.size >= limit:
                break
            if row in seen:
                continue
            line = rows.line(row, image_bytes)
            if data.size + len(line) <= MAX_DATA_BYTES + _CompressedLines.SLACK:
                data.add(line)
                seen.add(row)
    return data.finish()


def _summary(report: Report) -> dict[str, object]:
    """What holds for the whole corpus, whichever rows the page has room for."""
    sizes = np.bincount(report.cluster_of, minlength=len(report.clusters)).tolist()
    copies = np.bincount(report.first_duplicate)
    return {
        "corpus": _corpus_digest(report),
        "total": len(report.items),
        "hasImages": report.load_image is not None,
        "clusters": [
            {"name": cluster.name, "size": size, "isNew": bool(cluster.is_new)}
            for cluster, size in zip(report.clusters, sizes, strict=True)
        ],
        "duplicateCount": int((copies - 1).clip(0).sum()),
        "duplicateSets": [[row, int(copies[row])] for row in _most_repeated(report)],
        "outliers": report.outliers.tolist(),
        "boilerplate": [{"text": text, "count": int(rows)} for text, rows in report.boilerplate],
        "sheet": [[int(row), purpose] for row, purpose in report.sheet.items()],
        "sheetName": report.sheet_name,
        "knownCount": len(_labelled_rows(report)),
        "classes": list(report.classes),
        "multiLabel": report.multi_label,
    }


def _corpus_digest(report: Report) -> str:
    digest = hashlib.sha256()
    for item in report.items:
        file_size = os.path.getsize(item.content) if report.load_image else 0
        digest.update(_json_line([item.id, str(item.content), file_size]))
    return digest.hexdigest()[:16]


def _labelled_rows(report: Report) -> list[KnownLabel]:
    """A class that was given by its name alone is no row."""
    return [known for known in report.known if known.item.purpose != "name"]


def _most_repeated(report: Report) -> list[int]:
    """The first row of each set of duplicates, the largest set first."""
    copies = np.bincount(report.first_duplicate)
    return np.argsort(-copies, kind="stable")[: (copies > 1).sum()].tolist()


def _examples(report: Report) -> list[int]:
    """The first rows of every list, taken in turn so that each list gets some."""
    lists = [cluster.rows for cluster in report.clusters]
    for first in _most_repeated(report)[:DUPLICATE_SETS]:
        lists.append(np.flatnonzero(report.first_duplicate == first))
    openings = [rows[:EXAMPLES_PER_LIST].tolist() for rows in lists]
    turns = zip_longest(report.outliers.tolist(), *openings)
    return [row for turn in turns for row in turn if row is not None]


class _PageRows:
    """The rows of the corpus, followed by the labelled rows that are not in it."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.items = list(report.items)
        self.known: dict[int, KnownLabel] = {}
        for known in _labelled_rows(report):
            if known.row is None or known.row in self.known:
                self.known[len(self.items)] = known
                self.items.append(known.item)
            else:
                self.known[int(known.row)] = known
        self.points = _map_points(report)

    def suspects(self) -> list[int]:
        return [row for row, known in self.known.items() if known.suspected]

    def line(self, row: int, image_bytes: float) -> bytes:
        report = self.report
        item = self.items[row]
        fields: dict[str, object] = {"row": row, "id": item.id or "", "content": str(item.content)}
        if row < len(report.items):
            fields["point"] = self.points[row].tolist()
            if report.first_duplicate[row] != row:
                fields["first"] = int(report.first_duplicate[row])
            if len(report.guesses) and report.sheet.get(row) != CHECK:
                fields["guess"] = report.guesses[row]
        if known := self.known.get(row):
            fields["known"] = _known_fields(known, item)
        if report.load_image:
            fields["image"] = thumbnail(report.load_image, str(item.content), image_bytes)
            fields["digest"] = file_digest(str(item.content))
        return _json_line(fields)


def _known_fields(known: KnownLabel, in_corpus: Input) -> dict[str, str]:
    """A row is saved as its own sheet has it, so that a new label replaces the old one there."""
    item = known.item
    fields = {
        "label": item.label,
        "purpose": item.purpose or FIT,
        "suspected": known.suspected,
        "id": item.id or "",
    }
    if item.content != in_corpus.content:
        fields["content"] = str(item.content)
    return fields


def _map_points(report: Report) -> Rows:
    """(rows, 4): x and y from 0 to 9,999, the cluster, and the rank in it from 0 to 999.

    Short whole numbers take the least room.
    """
    offsets = report.positions - report.positions.min(0)
    extent = offsets.max(0)
    fractions = np.divide(offsets, extent, out=np.full(offsets.shape, 0.5), where=extent > 0)
    ranks = np.zeros(len(report.items))
    for cluster in report.clusters:
        ranks[cluster.rows] = np.linspace(0, 999, len(cluster.rows))
    columns = [9999 * fractions, report.cluster_of, ranks[report.first_duplicate]]
    return np.column_stack(columns).round().astype(np.int64)


def _json_line(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace") + b"\n"  # JSON's own escape for a lone surrogate


class _CompressedLines:
    SLACK = 100_000  # the last line may pass the limit by this much

    def __init__(self) -> None:
        self._compressor = zlib.compressobj()
        self._output = bytearray()

    @property
    def size(self) -> int:
        """So far. It lags by what zlib holds back, which is some tens of kilobytes."""
        return len(self._output)

    def add(self, line: bytes) -> None:
        self._output += self._compressor.compress(line)

    def finish(self) -> bytes:
        return bytes(self._output + self._compressor.flush())
