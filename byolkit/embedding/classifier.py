"""A classifier on an encoder's vectors, and its file. classify.py calibrates it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor, nn
from torch.nn.functional import normalize

from byolkit.core.atomic import whole_file
from byolkit.core.errors import UserError
from byolkit.formats.classifiers import migrate_classifier
from byolkit.neighbors.search import Floats, Rows, condensed

_FORMAT_VERSION = 2
_ARRAYS = ("centre", "anchors", "votes", "weight", "bias", "directions", "calibration")
_RIDGE, _MOST_ANCHORS = 0.1, 2000


class Classifier(nn.Module):
    """A class's logit is the cosine to its mean, plus the votes of the anchors nearby.

    The mean is steady where labels are few. The votes, from a kernel ridge regression, follow a
    class that has several parts.
    """

    centre: Tensor  # (size,), which is taken from each unit vector
    anchors: Tensor  # (anchors, size): known rows, or the means of a few, at unit length
    votes: Tensor  # (anchors, labels)
    weight: Tensor  # (labels, size): the centred class means
    bias: Tensor
    directions: Tensor  # the class means without centring, which tell how far off a row is
    calibration: Tensor  # the softmax's sharpness; the edge of the classes, and its width

    def __init__(self, labels: Sequence[str], arrays: Mapping[str, Any]) -> None:
        super().__init__()
        self.labels, self.threshold, self.encoder = list(labels), 0.0, ""
        self.version = _FORMAT_VERSION
        for name in _ARRAYS:
            self.register_buffer(name, torch.as_tensor(arrays[name]).float())

    @classmethod
    def fit(cls, labels: Sequence[str], vectors: Floats, targets: Floats) -> "Classifier":
        """Each unit vector's target has a share for each label. A label without any never wins."""
        anchors, wanted = map(torch.from_numpy, condensed(vectors, targets, _MOST_ANCHORS))
        centre = anchors.mean(0)
        centred = normalize(anchors - centre)
        kernel = _kernel(centred, centred) + _RIDGE * torch.eye(len(anchors))
        arrays = {"centre": centre, "anchors": anchors, "votes": torch.linalg.solve(kernel, wanted)}
        arrays |= {"weight": normalize(wanted.T @ centred), "bias": -100.0 * (wanted.sum(0) == 0)}
        arrays |= {"directions": normalize(wanted.T @ anchors)}
        return cls(labels, arrays | {"calibration": torch.tensor([8, -100, 1])})

    def evidence(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's logits, and its nearness: the plain cosine to the nearest class."""
        vectors = normalize(vectors)
        centred, anchors = normalize(vectors - self.centre), normalize(self.anchors - self.centre)
        logits = centred @ self.weight.T + self.bias + _kernel(centred, anchors) @ self.votes
        return logits, (vectors @ self.directions.T).amax(1)

    def chances(self, logits: Tensor, nearness: Tensor) -> Tensor:
        """Which class, if any, times whether any. What a row lacks of 1 is "none of these"."""
        sharpness, edge, width = self.calibration.unbind()
        return (sharpness * logits).softmax(1) * ((nearness - edge) / width).sigmoid()[:, None]

    def forward(self, vectors: Tensor) -> Tensor:
        return self.chances(*self.evidence(vectors))

    def scores(self, vectors: Any) -> Floats:
        """`forward` for numpy, in bounded memory."""
        blocks = torch.tensor(np.asarray(vectors), dtype=torch.float32).split(4096)
        return torch.cat([self(block) for block in blocks]).numpy()

    @classmethod
    def load(cls, path: Path) -> "Classifier":
        try:
            with safe_open(path, "numpy") as file:
                about, arrays = file.metadata(), {n: file.get_tensor(n) for n in list(file.keys())}
            version = int(about["format_version"])
            if version > _FORMAT_VERSION:
                raise UserError(f"--classifier: {path} has a newer format. Upgrade byolkit.")
            arrays = migrate_classifier(arrays) if version == 1 else arrays
            loaded = cls(json.loads(about["labels"]), arrays)
            loaded.version, loaded.encoder = version, about["encoder"]
            loaded.threshold = float(about.get("threshold", 0))
        except (OSError, SafetensorError, KeyError, TypeError, ValueError):
            raise UserError(
                f"--classifier: {path} is not one that --save_classifier wrote, or is damaged. "
                "Give --labels_file to fit it again."
            ) from None
        return loaded

    def save(self, path: Path) -> None:
        arrays = {name: array.contiguous().numpy() for name, array in self.state_dict().items()}
        about = {"format_version": str(self.version), "labels": json.dumps(self.labels)}
        about |= {"encoder": self.encoder, "threshold": str(self.threshold)}
        with whole_file(path) as staging:
            staging.write_bytes(save(arrays, about))


def one_hot(classes: Rows, count: int) -> Floats:
    return np.eye(count, dtype=np.float32)[classes]


def _kernel(first: Tensor, second: Tensor) -> Tensor:
    return torch.exp(2 * (first @ second.T - 1))
