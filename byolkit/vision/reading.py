"""From image files to the tensors that an `ImageEncoder` takes, on several threads."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import center_crop, resize

from byolkit.core.errors import UserError
from byolkit.core.pt.parallel import in_parallel
from byolkit.readers.inputs import Input
from byolkit.vision.decoding import (
    DECODER_VERSION,
    UnreadableImageError,
    decode,
    square,
    warn_of_cropping,
)
from byolkit.vision.deep import range_if_blank, sample_deep_images
from byolkit.vision.settings import ImageSettings

FilePath = str | Path

_SURVEYED_IMAGES = 32
_DEEP_FRACTION = 1 / 2  # of that sample, above which the files are a deep set
_OVERSAMPLING = 4  # a JPEG that is decoded at this many model sizes resizes as the full one does
_MAX_RESIZED_ASPECT = 10  # a thinner strip is cropped first, since resized it could fill memory


@dataclass(frozen=True)
class ImageReader:
    """Reads image files as a model with these settings sees them.

    Where the model has no `pixel_range`, the images of a deep set share their type's whole scale,
    so that a dark one stays dark. A deep image among ordinary ones has no set to share a scale
    with, and gets its own if it would otherwise be nearly blank.
    """

    settings: ImageSettings
    is_deep_set: bool = False

    @classmethod
    def for_files(
        cls, paths: Sequence[FilePath], settings: ImageSettings, *, may_refuse: bool = True
    ) -> Self:
        """Look at a sample of the files. Refuse a deep set that the model would see as blank."""
        if settings.pixel_range or not paths:
            return cls(settings)
        # The seed is fixed, so the same files always get the same answer.
        chosen = np.random.RandomState(0).permutation(len(paths))[:_SURVEYED_IMAGES]
        samples = list(sample_deep_images(Path(paths[index]) for index in chosen))
        is_deep_set = len(samples) > _DEEP_FRACTION * len(chosen)
        if is_deep_set and may_refuse and (needed := range_if_blank(samples)):
            raise UserError(
                "the images have more than 8 bits, and would be nearly blank on their "
                f"type's whole scale. Give --pixel_range {needed[0]:g} {needed[1]:g}."
            )
        return cls(settings, is_deep_set)

    def read(self, paths: Sequence[FilePath]) -> list[Input]:
        """Decode a batch of files in parallel, and return them in order.

        Each `content` is a tensor of shape (3, size, size) from 0 to 1. For a file that cannot be
        read it is None, and `fault` says why.
        """
        return in_parallel(self._read_one, paths)

    def keys(self, paths: Sequence[FilePath]) -> list[bytes]:
        """Hash a batch of files in parallel. Files with equal keys give equal pixels."""
        return in_parallel(self._key, paths)

    def thumbnail(self, path: FilePath, min_side: int) -> Image.Image:
        """Decode a readable image quickly, perhaps at not much more than `min_side` pixels."""
        pixel_range = self.settings.pixel_range
        return decode(Path(path), min_side, pixel_range, rescale_blank=not self.is_deep_set).image

    def _key(self, path: FilePath) -> bytes:
        try:
            with open(path, "rb") as file:
                content = hashlib.file_digest(file, "sha256").digest()
        except OSError:  # `read` reports it
            return b""
        return content + bytes([DECODER_VERSION, self.is_deep_set])

    def _read_one(self, path: FilePath) -> Input:
        size = self.settings.image_size
        try:
            image = self.thumbnail(path, _OVERSAMPLING * size)
        except UnreadableImageError as error:
            return Input(str(path), None, str(error))
        if self.settings.image_fit == "crop":
            warn_of_cropping(image.size)
            if max(image.size) > _MAX_RESIZED_ASPECT * min(image.size):
                image = center_crop(image, min(image.size))
            image = center_crop(resize(image, size), size)
        # In numpy, because torch would start a pool of threads within each of ours.
        pixels = np.asarray(square(image, size, self.settings.image_fit)).transpose(2, 0, 1)
        return Input(str(path), torch.from_numpy(pixels.astype(np.float32, order="C") / 255))
