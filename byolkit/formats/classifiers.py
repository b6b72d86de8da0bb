"""Classifiers of format 1: a softmax over a linear map of the unit vector."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from byolkit.formats.models import stored_image_settings

Arrays = dict[str, NDArray[np.float32]]


def migrate_classifier(arrays: Arrays) -> Arrays:
    """The same scores in today's terms: nothing is centred, no anchor votes, no row is far."""
    nothing = 0 * arrays["weight"]
    added = {"centre": nothing[0], "anchors": nothing[:1], "votes": nothing[:, :1].T}
    added |= {"directions": nothing, "calibration": np.array([1, -100, 1], np.float32)}
    return arrays | added


def encoder_of_format_1(name: str) -> tuple[str, str]:
    """The model that `--model` meant then, and how it took an image by default."""
    path = Path(name)
    if (path / "environment.json").is_file() and (path / "model").is_dir():
        path, name = path / "model", str(path / "model")
    return name, stored_image_settings(path).get("image_fit", "crop")
