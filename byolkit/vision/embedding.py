"""From picture files to a stored backbone's vectors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import transforms

from byolkit.readers.inputs import Input
from byolkit.vision.augment import MOSTLY_CROPPED, normalize, warn_of_cropping
from byolkit.vision.backbones import feature_size
from byolkit.vision.decoding import UnreadableImageError, decode, square
from byolkit.vision.sources import picture_files
from byolkit.vision.starting import known_settings, load_backbone


class PictureEncoder(nn.Module):
    """From images of 0 to 1 to features. `changes` overrule the model's own settings."""

    def __init__(self, name: str, flag: str = "--model", **changes: Any) -> None:
        super().__init__()
        source, own = known_settings(name, flag)
        self.settings = own | changes
        self.backbone = load_backbone(source, self.settings, flag)
        self.size = feature_size(self.backbone, self.settings["image_size"])
        self.eval().to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(
            normalize(images, self.settings["image_mean"], self.settings["image_std"])
        )

    @torch.no_grad()
    def embed(self, images: Sequence[Tensor]) -> Tensor:
        return self(torch.stack(list(images)).to(next(self.parameters()).device))


def picture_inputs(paths: Iterable[Path], settings: dict[str, Any]) -> Iterator[Input]:
    """Each picture as the model wants it: a square of its size."""
    size, fit, has_warned = settings["image_size"], settings["image_fit"], False
    central = transforms.Compose([transforms.Resize(size), transforms.CenterCrop(size)])
    for path in paths:
        try:
            image, _ = decode(path, 4 * size, settings["pixel_range"])
        except UnreadableImageError as error:
            yield Input(str(path), None, str(error))
            continue
        stretch = max(image.size) / min(image.size)
        if fit == "crop" and stretch > MOSTLY_CROPPED and not has_warned:
            warn_of_cropping(f"{path} and any picture of its shape")
            has_warned = True
        if fit == "crop" and stretch > 10:  # resizing a thin strip whole could fill memory
            image = transforms.CenterCrop(min(image.size))(image)
        fitted = central(image) if fit == "crop" else square(image, size, fit)
        yield Input(str(path), transforms.functional.to_tensor(fitted))


def load_image_embedder(name: str, device: torch.device) -> Callable[[Sequence[Tensor]], Tensor]:
    """A function from what `images_to_embed` yields to feature vectors."""
    return PictureEncoder(name).to(device).embed


def images_to_embed(pattern: str, model: str) -> Iterator[Input]:
    """In path order."""
    return picture_inputs(picture_files(pattern, "--input"), known_settings(model, "--model")[1])
