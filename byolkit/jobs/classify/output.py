"""From scores to the output table, and to a folder of images for each label."""

import csv
import json
import math
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from byolkit.core.atomic import disk_errors, unused_path
from byolkit.core.console import counted, listing, say, warn
from byolkit.core.errors import UserError, suggestion
from byolkit.core.outputs import output_file
from byolkit.core.paths import find_data_files
from byolkit.embedding.classifier import Classifier
from byolkit.embedding.embedders import Embedder
from byolkit.embedding.options import InputOptions
from byolkit.formats.outputs import LABEL_TABLE
from byolkit.neighbors.search import Floats
from byolkit.readers.columns import ID, TEXT
from byolkit.readers.inputs import Input
from byolkit.readers.labels import NO_CLASS, guarded, guarded_id, join_labels, split_labels
from byolkit.readers.tables import read_rows

_COLUMNS = ("id", "label", "score", "guess", "runner_up")
_LIKELY = 0.5  # with several labels a row, the guess holds every label from this score on
_MAX_NAME_BYTES = 200  # file systems allow 255


class Prediction(NamedTuple):
    item: Input
    label: str = ""
    score: float | None = None  # None for an input without a vector
    guess: str = ""
    runner_up: str = ""


@dataclass
class RowCounts:
    """What became of the input's rows. The field names are keys of `--metrics_file`."""

    labelled: int = 0
    labelled_by_you: int = 0
    left_for_review: int = 0
    unreadable: int = 0  # texts that are lost on the model
    empty: int = 0  # blank texts and broken images

    def describe(self) -> str:
        total = self.labelled + self.left_for_review + self.unreadable
        sentences = [
            f"Labelled {self.labelled:,} of {counted(total, 'row')} "
            f"({self.labelled / max(total, 1):.0%})."
        ]
        others = {
            "Left for review": self.left_for_review,
            "Left because the model cannot read them": self.unreadable,
            "Further rows that keep your own label": self.labelled_by_you,
            "Empty or broken": self.empty,
        }
        sentences += [f"{name}: {count:,}." for name, count in others.items() if count]
        return " ".join(sentences)


def draining(items: list[Input]) -> Iterator[Input]:
    """Yield the items in order while emptying the list, so that their memory is given back."""
    items.reverse()
    while items:
        yield items.pop()


def predict(
    inputs: Iterable[Input],
    embedder: Embedder,
    classifier: Classifier,
    label_of: Mapping[int, str],
    counts: RowCounts,
) -> Iterator[Prediction]:
    """A prediction for every input, in order, which is also added to `counts`.

    `label_of` has the user's own labels, by the inputs' numbers. Those always stay.
    """
    start = 0
    for items, vectors in embedder.batches(inputs):
        rows = zip(items, classifier.scores(vectors), embedder.can_read(items), strict=True)
        for number, (item, scores, is_readable) in enumerate(rows, start):
            prediction = _prediction(item, scores, classifier)
            if not is_readable and prediction.score is not None:
                prediction = prediction._replace(label="", score=0.0)
            if number in label_of:
                counts.labelled_by_you += 1
                label = label_of[number]
                prediction = prediction._replace(label="" if label == NO_CLASS else label)
            elif prediction.score is None:
                counts.empty += 1
            elif not is_readable:
                counts.unreadable += 1
            elif prediction.label:
                counts.labelled += 1
            else:
                counts.left_for_review += 1
            yield prediction
        start += len(items)
    if counts.empty == start:
        raise UserError("--input holds nothing that can be classified. Check the path.")


class KeptColumns:
    """The columns of `--keep_columns`. No other column of the input reaches the output."""

    def __init__(self, names: Sequence[str], options: InputOptions) -> None:
        """Read the input through, so that a wrong name is refused before any long work."""
        self._options = options
        self.names: list[str] = []
        if not names:
            return
        present = list(dict.fromkeys(name for cells in self._other_cells() for name in cells))
        if list(names) == ["all"] and "all" not in present:
            self.names = present
            return
        for name in names:
            if name not in present:
                raise UserError(
                    f"--keep_columns: beside its text and its id, which are always kept, --input "
                    f"has no column {name!r}.{suggestion(name, present)} It has {listing(present)}."
                )
        self.names = list(dict.fromkeys(names))

    def header(self, taken: Sequence[str]) -> list[str]:
        """A name that the output already has gets the prefix `input_`."""
        header = list(taken)
        for name in self.names:
            free = name
            while free.casefold() in map(str.casefold, header):
                free = f"input_{free}"
            header.append(free)
        return header

    def rows(self) -> Iterator[list[str]]:
        if not self.names:
            return repeat([])
        return ([_as_text(row.get(name)) for name in self.names] for row in self._other_cells())

    def _other_cells(self) -> Iterator[dict[str, object]]:
        files = find_data_files(self._options.input or "", "--input")
        columns = TEXT.named(self._options.text_column), ID.named(self._options.id_column)
        return (row.values[-1] for row in read_rows(files, columns, quiet=True, with_rest=True))


def write_table(
    path: Path, predictions: Iterable[Prediction], content_column: str, kept: KeptColumns
) -> None:
    """A CSV file in which a spreadsheet runs nothing."""
    changed_ids = []
    with (
        output_file(path, LABEL_TABLE) as staging,
        staging.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(guarded, kept.header([*_COLUMNS, content_column])))
        for row, kept_cells in zip(predictions, kept.rows(), strict=False):
            row_id = row.item.id or ""
            if guarded_id(row_id) != row_id:
                changed_ids.append(row_id)
            score = "" if row.score is None else f"{row.score:.6f}"
            cells = [row.label, score, row.guess, row.runner_up, row.item.content or ""]
            writer.writerow([guarded_id(row_id), *map(guarded, cells + kept_cells)])
    if changed_ids:
        warn(
            f"a spreadsheet would run {counted(len(changed_ids), 'id')} as a formula "
            f"({listing(changed_ids, 3)}), so in {path} each has an apostrophe before it."
        )
    say(f"The labels are in {path}")


def with_copies(
    predictions: Iterable[Prediction], folder: Path, *, multi_label: bool
) -> Iterator[Prediction]:
    """Copy each image into the folder of each of its labels as it passes, or into `_unsure`."""
    for row in predictions:
        if row.score is not None:
            labels = split_labels(row.label) if multi_label else [row.label]
            for label in labels or [""]:
                _copy(Path(row.item.content), folder / _folder_name(label))
        yield row


def _prediction(item: Input, scores: Floats, classifier: Classifier) -> Prediction:
    """`scores` is (labels,). The score of a guess with several labels is that of its weakest."""
    if np.isnan(scores[0]):
        return Prediction(item)
    order = np.argsort(-scores, kind="stable")
    ranked = [classifier.labels[column] for column in order]
    num_given = int(classifier.decide(scores[None]).sum())
    num_guessed = 1
    if classifier.multi_label:
        num_guessed = max(1, num_given, int((scores >= _LIKELY).sum()))
    return Prediction(
        item,
        label=join_labels(ranked[:num_given]),
        score=float(scores[order[num_guessed - 1]]),
        guess=join_labels(ranked[:num_guessed]),
        runner_up=join_labels(ranked[num_guessed : num_guessed + 1]),
    )


def _as_text(cell: object) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, dict | list | bool):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell)


def _folder_name(label: str) -> str:
    """One plain folder's name, whatever the label's spelling."""
    name = re.sub(r'[\x00-\x1f/\\:*?"<>|%]|^[._]', lambda found: f"%{ord(found[0]):02X}", label)
    return name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore") or "_unsure"


def _copy(image: Path, folder: Path) -> None:
    copy = folder / image.name
    if copy.exists():
        stem = image.stem.replace("{", "{{").replace("}", "}}")
        copy = unused_path(folder, f"{stem}-{{}}{image.suffix}")
    with disk_errors(copy):
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy2(image, copy)
