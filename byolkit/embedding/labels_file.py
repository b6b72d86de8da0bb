"""From `--labels_file` to vectors that a classifier can be fitted on."""

import re
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from byolkit.core.console import counted, listing, say, warn
from byolkit.core.errors import UserError
from byolkit.embedding.classifier import Mask
from byolkit.embedding.duplicates import first_duplicates
from byolkit.embedding.embedders import Embedder, ImageEmbedder
from byolkit.embedding.labelled import CLASS_NAME, LabelledVectors
from byolkit.embedding.matching import match_labels, refuse_lost_texts, text_key
from byolkit.embedding.options import InputOptions
from byolkit.formats.trained_rows import read_trained_rows, text_hash
from byolkit.neighbors.search import Floats
from byolkit.readers.columns import LABEL, TEXT, Column
from byolkit.readers.inputs import Input
from byolkit.readers.labels import CHECK, NO_CLASS, label_files, read_labels
from byolkit.readers.tables import read_rows

_MAX_CLASS_NAMES = 500
_MAX_NAME_LENGTH = 80


class UserLabels(NamedTuple):
    items: list[Input]  # the distinct rows that the model can read
    labelled: LabelledVectors  # of the same rows
    label_of: dict[int, str]  # the user's label for each row of the corpus that has one
    all_items: list[Input]  # every labelled row, with duplicates and unreadable ones


def load_labels(
    options: InputOptions,
    embedder: Embedder,
    corpus: Sequence[Input] = (),
    other_corpus: Sequence[Input] = (),
) -> UserLabels:
    """Read and embed the labelled rows, and find them in `corpus`.

    A text that a spreadsheet has damaged is restored from either corpus, by its id.
    """
    has_images = isinstance(embedder, ImageEmbedder)
    rows = _read_images(options) if has_images else _read_texts(options, corpus or other_corpus)
    key = embedder.key if has_images else text_key
    matches = match_labels(rows, corpus, key)
    rows = matches.labelled
    if not has_images:
        lost = matches.unmatched
        if lost and other_corpus:
            found = match_labels(lost, other_corpus)
            restored = dict(zip(map(id, lost), found.labelled, strict=True))
            rows = [restored.get(id(row), row) for row in rows]
            lost = found.unmatched
        refuse_lost_texts(lost, len(rows), "--input")

    items, vectors = _embed_readable(rows, embedder)
    if not any(item.label != NO_CLASS for item in items):
        raise UserError(
            f"--labels_file: no usable row of {options.labels_file} has a label. Fill some in, or "
            "check --label_column."
        )
    kept, trained_encoder = _distinct(items, vectors, embedder)
    if len(kept) < len(items):
        say(f"Labelled rows that repeat another, and count once: {len(items) - len(kept):,}.")
    items = [items[row] for row in kept]
    labelled = LabelledVectors.of(
        [item.label for item in items],
        vectors[kept],
        purposes=[item.purpose for item in items],
        trained_encoder=trained_encoder[kept].tolist(),
        multi_label=options.multi_label,
    )
    return UserLabels(items, labelled, matches.label_of, rows)


def _read_texts(options: InputOptions, corpus: Sequence[Input]) -> list[Input]:
    """All rows. A label without a text stands for its class by its name."""
    pattern = options.labels_file or ""
    rows = _class_names(pattern, options.label_column) or read_labels(
        pattern,
        text_column=options.text_column,
        label_column=options.label_column,
        id_column=options.id_column,
        exact=options.exact_labels,
        multi_label=options.multi_label,
        has_corpus=bool(corpus),
    )
    found = []
    for row in rows:
        has_class = row.label not in ("", NO_CLASS)
        if row.content or (row.purpose and has_class):  # a sheet's id may yet lead to the text
            found.append(row)
        elif has_class:
            found.append(row._replace(content=row.label.replace("_", " "), purpose=CLASS_NAME))
    return found


def _class_names(pattern: str, label_column: str | None) -> list[Input]:
    """The rows of a file that is one column of a few short and distinct names. Else nothing."""
    label = Column((*LABEL.usual, *LABEL.likely, "name"), LABEL.flag, label_column)
    text = Column((*TEXT.usual, *TEXT.likely), required=False)  # so that it is not taken for names
    places = {}
    try:
        for row in read_rows(label_files(pattern), [label, text], quiet=True, with_rest=True):
            name, *other_cells = row.values
            if not name:
                continue
            if any(other_cells) or name in places or len(name) > _MAX_NAME_LENGTH:
                return []
            places[name] = row.place
    except UserError:  # `read_labels` names the fault
        return []
    is_table = sum(bool(re.search("[\t,;]", name)) for name in places) > len(places) / 2
    if is_table or not 0 < len(places) <= _MAX_CLASS_NAMES:
        return []
    say(f"Taking the {counted(len(places), 'row')} of {pattern} for the names of classes.")
    return [Input(place, None, label=name) for name, place in places.items()]


def _read_images(options: InputOptions) -> list[Input]:
    from byolkit.vision.labelled import image_labels

    rows = image_labels(
        options.labels_file or "",
        options.label_column,
        exact=options.exact_labels,
        multi_label=options.multi_label,
    )
    return [row._replace(content=row.name, id=row.name) for row in rows]


def _embed_readable(rows: list[Input], embedder: Embedder) -> tuple[list[Input], Floats]:
    """To the model all unreadable texts look alike, so they would teach it nonsense."""
    items, vectors = embedder.encode(rows)  # which refuses a model that cannot read most of them
    can_read = embedder.can_read(items)
    if can_read.all():
        return items, vectors
    unread = [item.id or item.name for item in compress(items, ~can_read)]
    warn(
        f"the model cannot read {counted(len(unread), 'labelled row')} ({listing(unread)}). "
        "They keep their labels, and the classifier does not learn from them."
    )
    return list(compress(items, can_read)), vectors[can_read]


def _distinct(items: list[Input], vectors: Floats, embedder: Embedder) -> tuple[list[int], Mask]:
    """One of each set of near-duplicates with one label, since they would vouch for each other.

    Also whether the encoder was trained on each row, or on a near-duplicate of it.
    """
    firsts = first_duplicates(embedder, items, vectors)
    hashes = read_trained_rows(embedder.name)
    is_trained = [bool(hashes) and text_hash(item.content) in hashes for item in items]
    kept: dict[tuple[int, str], int] = {}
    for row in sorted(range(len(items)), key=lambda row: items[row].purpose != CHECK):
        kept.setdefault((firsts[row], items[row].label), row)
    return sorted(kept.values()), np.isin(firsts, firsts[is_trained])
