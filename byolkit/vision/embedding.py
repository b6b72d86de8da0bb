"""From images to a backbone's vectors."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms.functional import center_crop, resize, to_tensor

from byolkit.core.errors import UserError
from byolkit.encoders.pretrained import weights_digest
from byolkit.readers.inputs import Input
from byolkit.vision.backbones import USUAL, Settings, feature_size, find_model
from byolkit.vision.decoding import UnreadableImageError, decode, square, warn_of_cropping
from byolkit.vision.tensors import memory_format, normalize


class ImageEncoder(nn.Module):
    """From images of 0 to 1 to features. `changes` that are set overrule the model's settings."""

    def __init__(self, name: str, flag: str = "--model", **changes: Any) -> None:
        super().__init__()
        found = find_model(name, flag)
        if "arch" not in found.own:
            raise UserError(
                f"{flag}: {name} has a backbone of your own. Load it as its README.md shows."
                if "small_stem" in found.own
                else f"{flag}: cannot load {name}. Name an image run, or a timm or transformers "
                "model in a folder or on the Hub, such as facebook/dinov2-small."
            )
        self.settings = USUAL | found.own | {key: new for key, new in changes.items() if new}
        self.backbone = found.load(self.settings)
        self.size = feature_size(self.backbone, self.settings["image_size"])
        device = torch.accelerator.current_accelerator() or torch.device("cpu")  # it may go there
        self.eval().to(memory_format=memory_format(device))

    @cached_property
    def weights_fingerprint(self) -> str:
        return weights_digest(self)

    def forward(self, images: Tensor) -> Tensor:
        mean, std = self.settings["image_mean"], self.settings["image_std"]
        return self.backbone(normalize(images, mean, std))

    @torch.no_grad()
    def embed(self, images: Sequence[Tensor]) -> Tensor:
        return self(torch.stack(list(images)).to(next(self.parameters()).device))


def image_inputs(paths: Iterable[Path], settings: Settings) -> Iterator[Input]:
    """Each image as the model wants it: a square of its size."""
    size, fit = settings["image_size"], settings["image_fit"]
    for path in paths:
        try:
            image, _ = decode(path, 4 * size, settings["pixel_range"])
        except UnreadableImageError as error:
            yield Input(str(path), None, str(error))
            continue
        if fit == "crop":
            warn_of_cropping(image.size)
            if max(image.size) > 10 * min(image.size):  # a thin strip, resized, could fill memory
                image = center_crop(image, min(image.size))
            image = center_crop(resize(image, size), size)
        yield Input(str(path), to_tensor(square(image, size, fit)))
