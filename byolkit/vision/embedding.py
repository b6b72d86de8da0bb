"""A stored image model, from pixels to vectors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from byolkit.core.data.cache import digest
from byolkit.core.errors import UserError
from byolkit.encoders.pretrained import weights_digest
from byolkit.vision.backbones import feature_size, find_model
from byolkit.vision.settings import ImageSettings
from byolkit.vision.tensors import memory_format, normalize


class ImageEncoder(nn.Module):
    """A run, or a timm or transformers model, with its normalisation and in evaluation mode.

    The keyword arguments, where given, overrule the model's own settings. `ImageReader` reads
    files for it.
    """

    def __init__(
        self,
        name: str,
        flag: str = "--model",
        *,
        image_size: int | None = None,
        image_fit: str | None = None,
        pixel_range: tuple[float, ...] | None = None,
    ) -> None:
        super().__init__()
        source = find_model(name, flag)
        if "arch" not in source.stated:
            if "small_stem" in source.stated:  # the export of an edited script
                raise UserError(
                    f"{flag}: {name} has a backbone of your own. Load it as its README.md shows."
                )
            raise UserError(
                f"{flag}: cannot load {name}. Name an image run, or a timm or transformers "
                "model in a folder or on the Hub, such as facebook/dinov2-small."
            )
        stored = ImageSettings(**source.stated)
        self.settings = replace(
            stored,
            image_size=image_size or stored.image_size,
            image_fit=image_fit or stored.image_fit,
            pixel_range=pixel_range or stored.pixel_range,
        )
        self.backbone = source.load(self.settings)
        self.size = feature_size(self.backbone, self.settings.image_size)
        likely_device = torch.accelerator.current_accelerator() or torch.device("cpu")
        self.eval().to(memory_format=memory_format(likely_device))

    @cached_property
    def weights_fingerprint(self) -> str:
        return weights_digest(self)

    @property
    def fingerprint(self) -> str:
        """Equal for two encoders that give the same vectors. Stored classifiers hold it."""
        return digest(self.weights_fingerprint, self.settings.as_dict())

    def forward(self, images: Tensor) -> Tensor:
        """From (batch, 3, image_size, image_size), with values from 0 to 1, to (batch, size)."""
        return self.backbone(normalize(images, self.settings.image_mean, self.settings.image_std))

    @torch.no_grad()
    def embed(self, images: Sequence[Tensor]) -> Tensor:
        """As `forward`, for a list of images on any device."""
        return self(torch.stack(list(images)).to(next(self.parameters()).device))
