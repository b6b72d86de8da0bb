"""The pictures for a run: those to train on, to evaluate on, and to prove the gain on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from byolkit.base.console import listing, warn
from byolkit.base.paths import find_files
from byolkit.data.cache import digest, hash_sample
from byolkit.data.examples import Examples, Selection, at_most, indices_in_whole, split_examples
from byolkit.encoders.proof import Proof
from byolkit.options import ImageDataOptions, ProofOptions
from byolkit.options.stored import options_for_resuming
from byolkit.readers.columns import Column
from byolkit.readers.labels import usable_rows
from byolkit.readers.sources import find_sources, named_source
from byolkit.vision import sources
from byolkit.vision.augment import MOSTLY_CROPPED, warn_of_cropping
from byolkit.vision.decoding import UnreadableImageError, decode
from byolkit.vision.deep import find_pixel_range
from byolkit.vision.labelled import find_metadata, labelled_pictures
from byolkit.vision.sources import PictureSet
from byolkit.vision.store import ImageStore, Look, Pictures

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
    labelled: Examples | None = None  # of --labels_file
    proof: Proof | None = None

    @property
    def fingerprint(self) -> str:
        """Of all that is evaluated."""
        return self.evaluation.fingerprint + (self.labelled.fingerprint if self.labelled else "")


class NumberedPictures(NamedTuple):
    pixels: Tensor
    sizes: NDArray[np.int64]
    labels: Tensor
    rows: Tensor


@dataclass
class Numbered:
    """Pictures that know their rows, to look up what a bank holds for them."""

    whole: Examples

    @property
    def fingerprint(self) -> str:
        return self.whole.fingerprint

    def __len__(self) -> int:
        return len(self.whole)

    def take(self, indices: Sequence[int]) -> NumberedPictures:
        return NumberedPictures(*self.whole.take(indices), rows=torch.tensor(list(indices)))  # type: ignore[misc]


def load_images(
    options: ImageDataOptions, device: torch.device, largest_view: int = 0
) -> ImageData:
    """With no data named, the demo's shapes. It settles `pixel_range`, and any `labels_file`."""
    labelled, about_labels = _labelled_set(options)
    training, evaluation = _sets(options, labelled)
    given = [source for source in (training, evaluation) if source]
    named = {label for source in given for label in source.labels if label}
    classes = {name: number for number, name in enumerate(sorted(named))}
    if not options.pixel_range:
        options.pixel_range = find_pixel_range(map(training.encoded, _spread(training, 256)))

    def stored(source: PictureSet) -> ImageStore:
        side = options.stored_size or _stored_size(source, options, largest_view)
        look = Look(side, options.image_fit, tuple(options.pixel_range))
        return ImageStore(source, classes, look, options.image_storage, options.cache_dir, device)

    train_store = eval_store = stored(training)
    if evaluation is not None and evaluation is not training:
        eval_store = stored(evaluation)
        if copies := sources.count_copies(evaluation, training):
            warn(f"{copies:,} evaluation pictures are copies of training ones, so scores flatter.")
    train, held_out = split_examples(train_store, eval_store if evaluation else None, options)
    about = f"{len(held_out):,} pictures held out from the training data"
    if evaluation:
        about = _describe(evaluation.name, len(held_out), eval_store)
    train_store.details = digest([source.labels for source in given])
    sizes = train_store.sizes
    if (cropped := int((sizes.max(1) > MOSTLY_CROPPED * sizes.min(1)).sum())) > len(sizes) / 20:
        warn_of_cropping(f"{cropped:,} pictures")

    eval_labels = eval_store.labels[indices_in_whole(held_out)]
    eval_classes = set(eval_labels[eval_labels >= 0].tolist())
    train_rows = indices_in_whole(train)
    known_rows = train_rows[train_store.labels[train_rows] >= 0]
    can_fit = evaluation is not training and eval_classes <= set(train_store.labels[known_rows])
    probe = None
    if len(eval_classes) < 2:
        about += "; no classes, so no accuracy" * (labelled is None)
    elif can_fit and labelled is None:
        probe = at_most(Selection(train_store, known_rows), options.max_probe_samples)
        about += f"; {len(eval_classes)} classes, probes fitted on {len(probe):,} training pictures"
    else:
        about += f"; {len(eval_classes)} classes, probes cross-validated"
    summary = {"data": _describe(training.name, len(train), train_store), "evaluation": about}
    if any(options.pixel_range):
        summary["pixels"] = "{:g} is black and {:g} white (--pixel_range)".format(
            *options.pixel_range
        )
    if classes:
        summary["classes"] = listing(list(classes))
    data = ImageData(train, held_out, len(eval_classes) >= 2, probe, summary)
    if labelled:
        store = data.labelled = stored(labelled)
        shared = 0
        if options.do_train and training.names:
            trained_on = [training.names[number] for number in train_store.numbers[train_rows]]
            shared = sources.count_copies(labelled, replace(training, names=trained_on))
        labels = [labelled.labels[number] or "" for number in store.numbers]
        store.fingerprint += digest(labels)
        data.proof = Proof(labels, shared, "pictures")
        summary["labels"] = about_labels + f"; {data.proof.describe()}" * options.do_train
    return data


def _labelled_set(options: ImageDataOptions) -> tuple[PictureSet | None, str]:
    if not isinstance(options, ProofOptions):
        return None, ""
    began = options_for_resuming(options) if options.do_train else {}
    if not options.labels_file and began.get("labels_file", not began):
        options.labels_file = find_metadata(options.eval_dir, options.train_dir)
    if not (name := options.labels_file):
        return None, ""
    cells = labelled_pictures(name, options.label_column, (options.eval_dir, options.train_dir))
    rows, about = usable_rows(cells, name, "pictures")
    paths, labels = [Path(path) for path, _ in rows], [label for _, label in rows]
    return PictureSet(name, hash_sample(paths), labels, paths.__getitem__, paths), about


def _sets(
    options: ImageDataOptions, labelled: PictureSet | None
) -> tuple[PictureSet, PictureSet | None]:
    images = ("image", "img", "jpg", "jpeg", "png", "webp")
    labels = ("label", "labels", "fine_label", "cls", "class")
    columns = (
        Column(images, "--image_column", options.image_column),
        Column(labels, "--label_column", options.label_column),
    )
    if pair := sources.torchvision_sets(options.dataset_name, options.cache_dir):
        own = named_source(options, "eval_dir", find_files)
        return pair[0], sources.picture_set(own, "--eval_dir", columns) if own else pair[1]
    found = find_sources(options, "train_dir", "eval_dir", find_files)
    training, evaluation = (
        sources.picture_set(source, flag, columns) if source else None
        for source, flag in zip(found, ("--train_dir", "--eval_dir"), strict=True)
    )
    if training is None:
        evaluation = evaluation or labelled
        return evaluation or sources.demo(), evaluation
    # The same pictures on both sides would let each one vote for itself.
    return (
        training,
        training if evaluation and evaluation.content == training.content else evaluation,
    )


def _spread(source: PictureSet, count: int) -> list[int]:
    return np.unique(np.linspace(0, len(source.labels) - 1, count).astype(int)).tolist()


def _stored_size(source: PictureSet, options: ImageDataOptions, largest_view: int) -> int:
    """Half as much again as a view, so that crops stay sharp, unless the pictures are smaller."""
    wanted, largest = max(round(1.5 * options.image_size), largest_view), options.image_size
    for number in _spread(source, 32):
        with suppress(UnreadableImageError):
            largest = max(largest, *decode(source.encoded(number), wanted, options.pixel_range)[1])
        if largest >= wanted:
            return wanted
    return largest


def _describe(name: str, used: int, store: ImageStore) -> str:
    share = f"{used:,}" if used == len(store) else f"{used:,} of {len(store):,}"
    skipped = f"; {len(store.unreadable):,} unreadable ones skipped" if store.unreadable else ""
    return f"{name}: {share} pictures, {_WHERE[store.storage]}{skipped}"
