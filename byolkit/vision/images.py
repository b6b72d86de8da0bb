"""The pictures for a run: those to train on, to evaluate on, and to fit the probes on."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from byolkit.console import listing, warn
from byolkit.data.examples import Examples, Selection, at_most, hold_out, indices_in_whole
from byolkit.readers.columns import Column
from byolkit.vision import sources
from byolkit.vision.decoding import UnreadableImageError, decode
from byolkit.vision.sources import Source
from byolkit.vision.store import ImageStore, Pictures

__all__ = ["Pictures", "load_images"]

_WHERE = {
    "device": "on the device",
    "cache": "in a memory-mapped cache",
    "files": "decoded as needed",
}


@dataclass
class ImageData:
    train: Examples
    evaluation: Examples
    has_labels: bool  # enough of them in the evaluation data to score a classifier
    probe: Examples | None  # labelled training pictures; without them, probes cross-validate
    summary: dict[str, str]


def load_images(options: Any, device: torch.device) -> ImageData:
    """`options` is ImageDataOptions and RunOptions. With no data named: the demo's shapes."""
    training, evaluation = _sources(options)
    named = {
        label for source in (training, evaluation) if source for label in source.labels if label
    }
    classes = {name: number for number, name in enumerate(sorted(named))}

    def stored(source: Source) -> ImageStore:
        side = options.stored_size or _stored_size(source, options.image_size)
        return ImageStore(source, classes, side, options.image_storage, options.cache_dir, device)

    train_store = eval_store = stored(training)
    if evaluation is None:
        limits = {"max_train": options.max_train_samples, "max_eval": options.max_eval_samples}
        train, held_out = hold_out(train_store, **limits)
        about = f"{len(held_out):,} pictures held out from the training data"
    else:
        eval_store = train_store if evaluation is training else stored(evaluation)
        train = at_most(train_store, options.max_train_samples)
        held_out = at_most(eval_store, options.max_eval_samples)
        about = _describe(evaluation.name, len(held_out), eval_store)
        if evaluation is not training and (copies := sources.count_copies(evaluation, training)):
            warn(f"{copies:,} evaluation pictures are copies of training ones, so scores flatter.")

    eval_labels = eval_store.labels[indices_in_whole(held_out)]
    eval_classes = set(eval_labels[eval_labels >= 0].tolist())
    train_rows = indices_in_whole(train)
    train_rows = train_rows[train_store.labels[train_rows] >= 0]
    probe = None
    if len(eval_classes) < 2:
        about += "; no classes, so no accuracy"
    elif evaluation is not training and eval_classes <= set(
        train_store.labels[train_rows].tolist()
    ):
        probe = at_most(Selection(train_store, train_rows), options.max_probe_samples)
        about += f"; {len(eval_classes)} classes, probes fitted on {len(probe):,} training pictures"
    else:
        about += f"; {len(eval_classes)} classes, probes cross-validated"
    summary = {"data": _describe(training.name, len(train), train_store), "evaluation": about}
    if classes:
        summary["classes"] = listing(list(classes))
    return ImageData(train, held_out, len(eval_classes) >= 2, probe, summary)


def _sources(options: Any) -> tuple[Source, Source | None]:
    columns = (
        Column(
            ("image", "img", "jpg", "jpeg", "png", "webp"), "--image_column", options.image_column
        ),
        Column(
            ("label", "labels", "fine_label", "cls", "class"),
            "--label_column",
            options.label_column,
        ),
    )
    evaluation = (
        sources.from_files(options.eval_dir, "--eval_dir", columns) if options.eval_dir else None
    )
    if options.dataset_name:
        training, validation = sources.from_dataset(
            options.dataset_name, options.dataset_config_name, columns, options.cache_dir
        )
        return training, evaluation or validation
    if options.train_dir:
        training = sources.from_files(options.train_dir, "--train_dir", columns)
        # The same pictures on both sides would let each one vote for itself.
        is_same = evaluation is not None and evaluation.content == training.content
        return training, training if is_same else evaluation
    return evaluation or sources.demo(), evaluation


def _stored_size(source: Source, image_size: int) -> int:
    """Half as much again as a view, so that crops stay sharp, unless the pictures are smaller."""
    wanted, largest = round(1.5 * image_size), image_size
    for number in np.unique(np.linspace(0, len(source.labels) - 1, 32).astype(int)).tolist():
        with suppress(UnreadableImageError):
            largest = max(largest, *decode(source.encoded(number), wanted)[1])
        if largest >= wanted:
            return wanted
    return largest


def _describe(name: str, used: int, store: ImageStore) -> str:
    share = f"{used:,}" if used == len(store) else f"{used:,} of {len(store):,}"
    skipped = f"; {len(store.unreadable):,} unreadable ones skipped" if store.unreadable else ""
    return f"{name}: {share} pictures, {_WHERE[store.storage]}{skipped}"
