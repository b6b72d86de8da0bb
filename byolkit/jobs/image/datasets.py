"""A run's images: those to train on, those to evaluate on, and the labelled ones."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from byolkit.core.console import listing, warn
from byolkit.core.data.cache import digest
from byolkit.core.data.examples import at_most, hold_out, indices_in_whole
from byolkit.core.errors import UserError
from byolkit.formats.labels import as_fingerprinted
from byolkit.jobs.image.options import ImageDataOptions
from byolkit.jobs.image.sources import ImageSource, demo_source, find_sources
from byolkit.jobs.image.store import NO_LABEL, Images, PixelFormat, PixelStore
from byolkit.metrics.before_after import BeforeAfter
from byolkit.readers.labels import NO_CLASS, rows_to_score, unify_labels
from byolkit.vision.decoding import UnreadableImageError, decode
from byolkit.vision.deep import PixelRange, find_pixel_range
from byolkit.vision.files import files_key
from byolkit.vision.labelled import image_labels
from byolkit.vision.settings import ImageSettings

_STORED_SIZE_FACTOR = 1.5  # of a view's side, so that crops stay sharp
_SAMPLED_FOR_RANGE = 256
_SAMPLED_FOR_SIZE = 32
_STORAGE_NAMES = {
    "device": "on the device",
    "cache": "in a cache on disk",
    "files": "decoded as needed",
}


@dataclass(frozen=True)
class ImageData:
    train: Images
    evaluation: Images
    probe: Images | None  # labelled training images; without them, probes are cross-validated
    labelled: Images | None  # those of --labels_file
    before_after: BeforeAfter | None  # which scores those
    pixel_range: PixelRange
    summary: dict[str, str]

    @property
    def has_classes(self) -> bool:
        """Whether the evaluation images have two classes or more, which probes need."""
        return len(_class_sizes(self.evaluation)) >= 2

    @property
    def fingerprint(self) -> str:
        """Of all that is evaluated."""
        return self.evaluation.fingerprint + (self.labelled.fingerprint if self.labelled else "")

    @property
    def default_metric(self) -> str | None:
        """What `best/` follows. Without labels, nothing tells which model is the better one."""
        if self.before_after:
            return "eval_map"
        return "eval_knn_accuracy" if self.has_classes else None

    def can_judge(self, metrics: Mapping[str, float]) -> bool:
        """Whether the default metric means anything.

        Folders need not be classes: a camera's are not. Their probes then do no better than always
        naming the largest one, give or take two standard errors.
        """
        if self.before_after or not self.has_classes:
            return True
        sizes = _class_sizes(self.evaluation)
        majority = max(sizes.values()) / sizes.total()
        standard_error = (majority * (1 - majority) / sizes.total()) ** 0.5
        return metrics["eval_knn_accuracy"] >= min(1, majority + 2 * standard_error)

    def resized_for(self, settings: ImageSettings) -> "ImageData":
        """Decode anew for a model of another size or fit, since enlarged pixels would be unfair."""
        fit = settings.image_fit
        side = settings.image_size * (2 if fit == "crop" else 1)  # a crop uses only a part
        return replace(
            self,
            evaluation=self.evaluation.resized(side, fit),
            probe=self.probe.resized(side, fit) if self.probe else None,
            labelled=self.labelled.resized(side, fit) if self.labelled else None,
        )


class _LabelsFile(NamedTuple):
    source: ImageSource
    description: str


def load_images(
    options: ImageDataOptions, device: torch.device, min_stored_size: int = 0
) -> ImageData:
    """Decode the images that the options name, or else the demo's shapes, and split them.

    `min_stored_size` is for a model that sees the images at more than `--image_size`.
    """
    labels_file = _read_labels_file(options) if options.labels_file else None
    training, evaluation = _choose_sources(options, labels_file)
    sources = [source for source in (training, evaluation) if source is not None]
    pixel_range = options.pixel_range or find_pixel_range(
        map(training.encoded, _evenly_spaced(training, _SAMPLED_FOR_RANGE))
    )

    def store_of(source: ImageSource) -> PixelStore:
        side = options.stored_size or _stored_size(source, options, min_stored_size, pixel_range)
        pixel_format = PixelFormat(side, options.image_fit, pixel_range)
        return PixelStore(source, pixel_format, options.image_storage, options.cache_dir, device)

    classes = _class_names(sources, exact=options.exact_labels)
    all_training = _with_labels(store_of(training), training, classes)
    all_evaluation = None
    if evaluation is training:
        all_evaluation = all_training
    elif evaluation is not None:
        all_evaluation = _with_labels(store_of(evaluation), evaluation, classes)
        all_training = _without_labels_of_copies(all_training, all_evaluation)
    train, held_out = _split(all_training, all_evaluation, options)
    train = replace(train, details=_labels_fingerprint(sources, exact=options.exact_labels))
    probe = None
    if evaluation is not training and not labels_file:
        probe = _probe_images(train, held_out, options.max_probe_samples)

    summary = {"data": _describe(training, train)}
    summary["evaluation"] = _describe_evaluation(evaluation, held_out, probe, bool(labels_file))
    if any(pixel_range):
        black, white = pixel_range
        summary["pixels"] = f"{black:g} is black and {white:g} white (--pixel_range)"
    if classes:
        summary["classes"] = listing(sorted(set(classes.values())))

    labelled = before_after = None
    if labels_file:
        store = store_of(labels_file.source)
        labelled, before_after = _scored_images(store, labels_file.source, train, options.do_train)
        summary["labels"] = labels_file.description
        if options.do_train:
            summary["labels"] += f"; {before_after.describe()}"
    return ImageData(train, held_out, probe, labelled, before_after, pixel_range, summary)


def _read_labels_file(options: ImageDataOptions) -> _LabelsFile:
    name = str(options.labels_file)
    folders = options.eval_dir, options.train_dir
    inputs = image_labels(name, options.label_column, folders, exact=options.exact_labels)
    rows, description = rows_to_score(inputs, name, "images")
    paths = [Path(path) for path, _ in rows]
    labels = [label for _, label in rows]
    source = ImageSource(name, files_key(paths), labels, paths.__getitem__, paths)
    return _LabelsFile(source, description)


def _choose_sources(
    options: ImageDataOptions, labels_file: _LabelsFile | None
) -> tuple[ImageSource, ImageSource | None]:
    """Return the training and evaluation images. If they are the same, they are one object."""
    training, evaluation = find_sources(options)
    has_columns = any(source.has_columns for source in (training, evaluation) if source)
    if options.do_train and not has_columns and not options.fallbacks():
        cure = "does nothing, since these images are not in a table. Leave it out."
        if options.image_column:
            raise UserError(f"--image_column {cure}")
        if options.label_column and not labels_file:
            raise UserError(f"--label_column {cure} A table of labels is given as --labels_file.")
    if training is None:  # only an evaluation, or the demo
        if evaluation is None and labels_file:
            evaluation = labels_file.source
        return (demo_source(), None) if evaluation is None else (evaluation, evaluation)
    if evaluation is not None and evaluation.key == training.key:
        return training, training
    return training, evaluation


def _evenly_spaced(source: ImageSource, count: int) -> list[int]:
    return np.unique(np.linspace(0, len(source) - 1, count).astype(int)).tolist()


def _stored_size(
    source: ImageSource, options: ImageDataOptions, at_least: int, pixel_range: PixelRange
) -> int:
    """Choose a side somewhat larger than a view's, unless the images themselves are smaller."""
    ideal = max(round(_STORED_SIZE_FACTOR * options.image_size), at_least)
    largest = options.image_size
    for row in _evenly_spaced(source, _SAMPLED_FOR_SIZE):
        with suppress(UnreadableImageError):
            largest = max(largest, *decode(source.encoded(row), ideal, pixel_range).full_size)
        if largest >= ideal:
            return ideal
    return largest


def _class_names(sources: Sequence[ImageSource], *, exact: bool) -> dict[str, str]:
    """Map each label as it is written to its class, by the same rule as in a labels file.

    Training does not use these labels, and folders need not be classes. So where a labels file
    would be refused, these are taken as they are written.
    """
    cells = [(source.name, label) for source in sources for label in source.labels if label]
    try:
        names = unify_labels(cells, exact=exact)
    except UserError as doubt:
        warn(f"{doubt} For now, the probes take them as they are written.")
        names = unify_labels(cells, exact=True)
    classes = {label: name for (_, label), name in zip(cells, names, strict=True)}
    return {
        label: classes[label] for label in sorted(classes) if classes[label] not in ("", NO_CLASS)
    }


def _labels_fingerprint(sources: Sequence[ImageSource], *, exact: bool) -> str:
    """Checkpoints hold this. The star says that some labels differ only by letter case."""
    labels = {label for source in sources for label in source.labels if label}
    merges_cases = not exact and len({label.casefold() for label in labels}) < len(labels)
    return digest([source.labels for source in sources]) + ("*" if merges_cases else "")


def _with_labels(store: PixelStore, source: ImageSource, classes: Mapping[str, str]) -> Images:
    """Of several copies only the first gets a label, since in a probe it would vote for itself."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(classes.values()))}
    labels = np.full(len(store), NO_LABEL, dtype=np.int64)
    for row in np.unique(store.hashes, return_index=True)[1]:
        if name := classes.get(source.labels[store.source_rows[row]] or ""):
            labels[row] = numbers[name]
    return Images(store, np.arange(len(store)), labels, store.fingerprint)


def _without_labels_of_copies(training: Images, evaluation: Images) -> Images:
    """Keep the training copies of evaluation images out of the probes."""
    if copies := np.isin(evaluation.hashes, training.hashes).sum():
        warn(f"{copies:,} evaluation images are copies of training ones, so scores are too high.")
    is_copy = np.isin(training.hashes, evaluation.hashes)
    return replace(training, labels=np.where(is_copy, NO_LABEL, training.labels))


def _split(
    training: Images, evaluation: Images | None, options: ImageDataOptions
) -> tuple[Images, Images]:
    train, held_out = hold_out(
        training, evaluation, max_train=options.max_train_samples, max_eval=options.max_eval_samples
    )
    train_images = training.select(indices_in_whole(train))
    held_out_images = (evaluation or training).select(indices_in_whole(held_out))
    return (
        replace(train_images, fingerprint=train.fingerprint),
        replace(held_out_images, fingerprint=held_out.fingerprint),
    )


def _class_sizes(images: Images) -> Counter[int]:
    return Counter(images.labels[images.labels != NO_LABEL].tolist())


def _probe_images(train: Images, held_out: Images, limit: int) -> Images | None:
    """Choose labelled training images to fit probes on, if they have every class that is asked."""
    asked = _class_sizes(held_out).keys()
    if len(asked) < 2 or not asked <= _class_sizes(train).keys():
        return None
    labelled = train.select(np.flatnonzero(train.labels != NO_LABEL))
    return labelled.select(indices_in_whole(at_most(labelled, limit)))


def _scored_images(
    store: PixelStore, source: ImageSource, train: Images, do_train: bool
) -> tuple[Images, BeforeAfter]:
    labels = [source.labels[row] or "" for row in store.source_rows]
    fingerprint = store.fingerprint + digest(list(map(as_fingerprinted, labels)))
    images = Images(store, np.arange(len(store)), np.full(len(store), NO_LABEL), fingerprint)
    also_trained_on = int(np.isin(images.hashes, train.hashes).sum()) if do_train else 0
    return images, BeforeAfter(labels, also_trained_on, "images", images.hashes.tolist())


def _describe(source: ImageSource, images: Images) -> str:
    store = images.store
    count = (
        f"{len(images):,}" if len(images) == len(store) else f"{len(images):,} of {len(store):,}"
    )
    description = f"{source.name}: {count} images, {_STORAGE_NAMES[store.storage]}"
    if store.unreadable:
        description += f"; {len(store.unreadable):,} unreadable ones skipped"
    return description


def _describe_evaluation(
    source: ImageSource | None, images: Images, probe: Images | None, has_labels_file: bool
) -> str:
    if source is None:
        description = f"{len(images):,} images held out from the training data"
    else:
        description = _describe(source, images)
    if (classes := len(_class_sizes(images))) >= 2:
        probes = f"fitted on {len(probe):,} training images" if probe else "cross-validated"
        return f"{description}; {classes} classes, probes {probes}"
    return description if has_labels_file else f"{description}; no classes, so no accuracy"
