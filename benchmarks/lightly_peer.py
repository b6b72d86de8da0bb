"""BYOL as lightly's examples put it together, on a backbone of ours and channels-last."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from lightly import transforms
from lightly.loss import NegativeCosineSimilarity
from lightly.models.modules import BYOLPredictionHead, BYOLProjectionHead
from lightly.models.utils import deactivate_requires_grad, update_momentum
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import ImageFolder

from byolkit.vision.backbones import build_backbone, feature_size

_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Learner(nn.Module):
    def __init__(self, arch: str, image_size: int, hidden_size: int, projection_size: int) -> None:
        super().__init__()
        self.backbone = build_backbone(arch, image_size)
        features = feature_size(self.backbone, image_size)
        projector = BYOLProjectionHead(features, hidden_size, projection_size)
        self.online = nn.Sequential(self.backbone, projector)
        self.predictor = BYOLPredictionHead(projection_size, hidden_size, projection_size)
        self.target = copy.deepcopy(self.online)
        self.distance = NegativeCosineSimilarity()
        deactivate_requires_grad(self.target)
        self.to(_DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def step(self, views: list[Tensor], optimizer: torch.optim.Optimizer, decay: float) -> None:
        update_momentum(self.online, self.target, decay)
        first, second = (
            self.distance(self.predictor(self.online(one)), self.target(other))
            for one, other in itertools.permutations(views)
        )
        ((first + second) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()


def view_batches(
    folder: str | Path,
    image_size: int,
    view_settings: Sequence[Mapping[str, float]],
    batch_size: int,
    *,
    workers: int = 0,
    epoch_steps: int | None = None,
) -> Iterator[list[Tensor]]:
    """Yield pairs of views, without end. No worker runs ahead past an epoch's last step."""
    classes = transforms.BYOLView1Transform, transforms.BYOLView2Transform
    chains = [
        chain(image_size, **settings)
        for chain, settings in zip(classes, view_settings, strict=True)
    ]
    images = ImageFolder(folder, transforms.BYOLTransform(*chains))
    if image_size <= 64:  # small sets are held decoded, as torchvision's CIFAR is
        decoded = {path: images.loader(path) for path, _ in images.samples}
        images.loader = decoded.__getitem__
    steps = epoch_steps or max(1, len(images) // batch_size)
    loader = DataLoader(
        images,
        batch_size,
        sampler=RandomSampler(images, num_samples=batch_size * steps),
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context="fork" if workers else None,
    )
    return (
        [view.to(_DEVICE, memory_format=torch.channels_last) for view in views]
        for _ in itertools.count()
        for views, _ in loader
    )
