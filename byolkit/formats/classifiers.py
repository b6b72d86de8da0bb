"""The file that `classify.py --save_classifier` writes: safetensors, with a version.

- Format 1: a softmax over a linear map of the unit vector.
- Format 2: class means and a kernel ridge regression, with a calibration.
- Format 3: adds the vectors of unrelated inputs, several labels a row, and "none of these".
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from byolkit.core.errors import UserError
from byolkit.core.outputs import output_file
from byolkit.formats.models import stored_image_settings
from byolkit.formats.outputs import CLASSIFIER

Arrays = dict[str, NDArray[np.float32]]

FORMAT_VERSION = 3
ARRAY_NAMES = (
    *("centre", "anchors", "votes", "weight", "bias"),
    *("directions", "unrelated", "calibration"),
)
NO_DOMAIN_LIMIT = (-100.0, 1.0)  # an edge and a width under which no input is out of domain


class StoredClassifier(NamedTuple):
    """All that the file holds. It has no text, id or path."""

    version: int
    labels: list[str]
    arrays: Arrays
    encoder: str  # the fingerprint of the encoder whose vectors it takes
    threshold: float
    multi_label: bool
    num_pseudo_labelled: int  # of the last anchors; 0 in files from before it was recorded


def read_classifier(path: Path) -> StoredClassifier:
    """Read a file of any version. Its arrays come back in today's layout."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
            arrays = {name: file.get_tensor(name) for name in list(file.keys())}
        version = int(metadata["format_version"])
        if version > FORMAT_VERSION:
            raise UserError(f"--classifier: {path} has a newer format. Upgrade byolkit.")
        if version == 1:
            arrays = _arrays_of_format_1(arrays)
        if version <= 2:
            arrays["unrelated"] = np.zeros_like(arrays["centre"])[None]
        return StoredClassifier(
            version=version,
            labels=json.loads(metadata["labels"]),
            arrays={name: arrays[name] for name in ARRAY_NAMES},
            encoder=metadata["encoder"],
            threshold=float(metadata.get("threshold", 0)),
            multi_label=json.loads(metadata.get("multi_label", "false")),
            num_pseudo_labelled=int(metadata.get("num_pseudo_labelled", 0)),
        )
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        raise UserError(
            f"--classifier: {path} is not one that --save_classifier wrote, or is damaged. "
            "Give --labels_file to fit it again."
        ) from None


def write_classifier(path: Path, stored: StoredClassifier) -> None:
    metadata = {
        "format_version": str(stored.version),
        "labels": json.dumps(stored.labels),
        "encoder": stored.encoder,
        "threshold": str(stored.threshold),
        "multi_label": json.dumps(stored.multi_label),
        "num_pseudo_labelled": str(stored.num_pseudo_labelled),
    }
    with output_file(path, CLASSIFIER) as staging:
        staging.write_bytes(save(stored.arrays, metadata))


def _arrays_of_format_1(arrays: Arrays) -> Arrays:
    """The same scores in format 2's layout: no centring, no anchor's vote, and no domain limit."""
    num_labels, size = arrays["weight"].shape
    return arrays | {
        "centre": np.zeros(size, np.float32),
        "anchors": np.zeros((1, size), np.float32),
        "votes": np.zeros((1, num_labels), np.float32),
        "directions": np.zeros((num_labels, size), np.float32),
        "calibration": np.array([1, *NO_DOMAIN_LIMIT], np.float32),
    }


def encoder_of_format_1(name: str) -> tuple[str, str]:
    """The model that `--model NAME` meant for format 1, and its default `--image_fit` then."""
    path = Path(name)
    if (path / "environment.json").is_file() and (path / "model").is_dir():
        path = path / "model"
        name = str(path)
    return name, stored_image_settings(path).get("image_fit", "crop")
