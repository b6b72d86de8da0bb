"""The images for a run: those to train on, to evaluate on, and to prove the gain on."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from byolkit.core.console import listing, warn
from byolkit.core.data.cache import digest
from byolkit.core.data.examples import Examples, Selection, at_most, hold_out, indices_in_whole
from byolkit.core.paths import find_files
from byolkit.formats.labels import as_fingerprinted
from byolkit.jobs.image.store import ImageStore, Look
from byolkit.metrics.before_after import BeforeAfter
from byolkit.readers.columns import Column
from byolkit.readers.labels import rows_to_score
from byolkit.readers.sources import dataset_sources, file_source
from byolkit.vision import sources
from byolkit.vision.decoding import UnreadableImageError, decode, find_pixel_range
from byolkit.vision.labelled import image_labels
from byolkit.vision.options import ImageDataOptions
from byolkit.vision.sources import PictureSet

_IMAGES = ("image", "img", "jpg", "jpeg", "png", "webp")
_LABELS = ("label", "labels", "fine_label", "cls", "class")
_WHERE = {"device": "on the device", "cache": "in a cache on disk", "files": "decoded as needed"}


@dataclass
class ImageData:
    train: Examples
    evaluation: Examples
    pixel_range: tuple[float, ...]
    summary: dict[str, str]
    has_labels: bool = False  # enough of them in the evaluation data to score a classifier
    luck: float = 0.0  # the accuracy that guessing may reach, with two standard errors
    probe: Examples | None = None  # labelled training images, or else probes cross-validate
    labelled: Examples | None = None  # of --labels_file
    before_after: BeforeAfter | None = None

    @property
    def fingerprint(self) -> str:
        """Of all that is evaluated."""
        return self.evaluation.fingerprint + (self.labelled.fingerprint if self.labelled else "")

    @property
    def metric(self) -> str | None:
        """For `best/`. Without labels nothing tells which model is the better."""
        return "eval_map" if self.before_after else "eval_knn_accuracy" if self.has_labels else None

    def can_judge(self, metrics: dict[str, float]) -> bool:
        """Folders may be no classes at all, as a camera's are. Their probes then score by luck."""
        return self.before_after is not None or metrics.get("eval_knn_accuracy", 1) >= self.luck

    def seen_with(self, settings: dict[str, Any]) -> "ImageData":
        """For a model of another size or fit. Enlarging the stored pixels would be unfair to it."""
        fit = settings["image_fit"]

        def anew(part: Any) -> Any:
            if isinstance(part, ImageStore):
                return part.seen_as(settings["image_size"] * (2 if fit == "crop" else 1), fit)
            return part and replace(part, whole=anew(part.whole))

        evaluation, probe, labelled = map(anew, (self.evaluation, self.probe, self.labelled))
        return replace(self, evaluation=evaluation, probe=probe, labelled=labelled)


def load_images(
    options: ImageDataOptions, device: torch.device, largest_view: int = 0
) -> ImageData:
    """With no data named, the demo's shapes."""
    labelled, about_labels = _labelled_set(options) if options.labels_file else (None, "")
    training, evaluation = _sets(options, labelled)
    given = [source for source in (training, evaluation) if source]
    named = sorted({label for source in given for label in source.labels if label})
    spelled = str if options.exact_labels else str.casefold
    numbers = {key: number for number, key in enumerate(dict.fromkeys(map(spelled, named)))}
    classes = {name: numbers[spelled(name)] for name in named}
    ends = options.pixel_range or find_pixel_range(map(training.encoded, _spread(training, 256)))

    def stored(source: PictureSet) -> ImageStore:
        side = options.stored_size or _stored_size(source, options.image_size, largest_view, ends)
        look = Look(side, options.image_fit, ends)
        return ImageStore(source, classes, look, options.image_storage, options.cache_dir, device)

    store = eval_store = stored(training)
    store.details = digest([source.labels for source in given]) + "*" * (len(numbers) < len(named))
    if evaluation and evaluation is not training:
        eval_store = stored(evaluation)
        if copies := np.isin(eval_store.hashes, store.hashes).sum():
            warn(f"{copies:,} evaluation images are copies of training ones, so scores flatter.")
        store.labels[np.isin(store.hashes, eval_store.hashes)] = -1
    for own in (store, eval_store):  # in a probe, a copy would vote for its twin
        own.labels[np.setdiff1d(range(len(own)), np.unique(own.hashes, return_index=True)[1])] = -1
    limits = {"max_train": options.max_train_samples, "max_eval": options.max_eval_samples}
    train, held_out = hold_out(store, eval_store if evaluation else None, **limits)
    summary = {"data": _describe(training.name, len(train), store)}
    summary["evaluation"] = f"{len(held_out):,} images held out from the training data"
    if evaluation:
        summary["evaluation"] = _describe(evaluation.name, len(held_out), eval_store)
    if any(ends):
        summary["pixels"] = f"{ends[0]:g} is black and {ends[1]:g} white (--pixel_range)"
    if classes:
        summary["classes"] = listing(named)
    data, rows = ImageData(train, held_out, ends, summary), indices_in_whole(train)
    store.rows[rows] = range(len(rows))

    asked = Counter(eval_store.labels[indices_in_whole(held_out)].tolist())
    del asked[-1]
    if len(asked) >= 2:
        share = max(asked.values()) / asked.total()
        data.luck = min(1, share + 2 * (share * (1 - share) / asked.total()) ** 0.5)
        data.has_labels, probes = True, "cross-validated"
        if evaluation is not training and not labelled and asked.keys() <= set(store.labels[rows]):
            known = Selection(store, rows[store.labels[rows] >= 0])
            data.probe = at_most(known, options.max_probe_samples)
            probes = f"fitted on {len(data.probe):,} training images"
        summary["evaluation"] += f"; {len(asked)} classes, probes {probes}"
    elif not labelled:
        summary["evaluation"] += "; no classes, so no accuracy"

    if labelled:
        data.labelled = scored = stored(labelled)
        labels = [labelled.labels[number] or "" for number in scored.numbers]
        scored.fingerprint += digest(list(map(as_fingerprinted, labels)))
        shared = int(np.isin(scored.hashes, store.hashes[rows]).sum()) * options.do_train
        data.before_after = BeforeAfter(labels, shared, "images", scored.hashes.tolist())
        summary["labels"] = about_labels + f"; {data.before_after.describe()}" * options.do_train
    return data


def _labelled_set(options: ImageDataOptions) -> tuple[PictureSet, str]:
    name, folders = str(options.labels_file), (options.eval_dir, options.train_dir)
    inputs = image_labels(name, options.label_column, folders, exact=options.exact_labels)
    rows, about = rows_to_score(inputs, name, "images")
    paths, labels = [Path(path) for path, _ in rows], [label for _, label in rows]
    return PictureSet(name, sources.files_key(paths), labels, paths.__getitem__, paths), about


def _sets(
    options: ImageDataOptions, labelled: PictureSet | None
) -> tuple[PictureSet, PictureSet | None]:
    image = Column(_IMAGES, "--image_column", options.image_column)
    columns = image, Column(_LABELS, "--label_column", options.label_column)
    flags = {"--train_dir": options.train_dir, "--eval_dir": options.eval_dir}
    training, evaluation = (
        sources.picture_set(file_source(name, flag, find_files), flag, columns)
        for flag, name in flags.items()
    )
    if name := options.dataset_name:
        training, own = sources.torchvision_sets(name, options.cache_dir) or (
            sources.picture_set(split, "--dataset_name", columns)
            for split in dataset_sources(name, options.dataset_config_name)
        )
        evaluation = evaluation or own
    if training is None:
        return evaluation or labelled or sources.demo(), evaluation or labelled
    # The same images on both sides would let each one vote for itself.
    is_same = evaluation and evaluation.content == training.content
    return training, training if is_same else evaluation


def _spread(source: PictureSet, count: int) -> list[int]:
    return np.unique(np.linspace(0, len(source.labels) - 1, count).astype(int)).tolist()


def _stored_size(source: PictureSet, view: int, largest_view: int, ends: Sequence[float]) -> int:
    """Half as much again as a view, so that crops stay sharp, unless the images are smaller."""
    wanted, largest = max(round(1.5 * view), largest_view), view
    for number in _spread(source, 32):
        with suppress(UnreadableImageError):
            largest = max(largest, *decode(source.encoded(number), wanted, ends)[1])
        if largest >= wanted:
            return wanted
    return largest


def _describe(name: str, used: int, store: ImageStore) -> str:
    share = f"{used:,}" if used == len(store) else f"{used:,} of {len(store):,}"
    skipped = f"; {len(store.unreadable):,} unreadable ones skipped" if store.unreadable else ""
    return f"{name}: {share} images, {_WHERE[store.storage]}{skipped}"
