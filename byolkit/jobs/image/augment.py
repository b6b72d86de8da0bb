"""Augmentations on whole batches, on their device. Each equals torchvision's for one image.

Images are floats from 0 to 1, of shape (batch, 3, height, width). A parameter has one value for
each image. Nothing here is random: `Draws` decides which image gets what.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from byolkit.jobs.image.filters import filtered, gaussian_taps, resampling_taps
from byolkit.vision.tensors import on_device


def resized_crop(pixels: Tensor, boxes: NDArray[np.float64], size: int) -> Tensor:
    """Cut a box out of each uint8 image, and resize it bilinearly with antialiasing.

    A box is top, left, height and width, as fractions of the image's sides.
    """
    top, left, height, width = on_device(boxes, pixels).unbind(1)
    rows = resampling_taps(top, height, pixels.shape[2], size)
    columns = resampling_taps(left, width, pixels.shape[3], size)
    return filtered(pixels, rows._replace(weights=rows.weights / 255), columns).clamp_(0, 1)


def centre_crop(pixels: Tensor, sizes: NDArray[np.int64], size: int) -> Tensor:
    """The largest central square of images whose original heights and widths were `sizes`."""
    extent = sizes.min(axis=1, keepdims=True) / sizes
    return resized_crop(pixels, np.hstack([(1 - extent) / 2, extent]), size)


def flip_horizontally(images: Tensor) -> Tensor:
    return images.flip(3)


def flip_vertically(images: Tensor) -> Tensor:
    return images.flip(2)


def quarter_turn(images: Tensor, turns: Tensor) -> Tensor:
    """Anticlockwise, by the whole part of `turns` right angles."""
    turns = _each(turns.floor() % 4)
    images = torch.where(turns % 2 == 1, images.rot90(1, (2, 3)), images)
    return torch.where(turns >= 2, images.flip(2, 3), images)


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return (images * _each(factor)).clamp_(0, 1)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    mean = _luminance(images.mean((2, 3), keepdim=True))
    return torch.lerp(mean, images, _each(factor)).clamp_(0, 1)


def saturation(images: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(_luminance(images), images, _each(factor)).clamp_(0, 1)


def hue(images: Tensor, shift: Tensor) -> Tensor:
    """Turn the colour wheel by `shift` of a full turn, keeping HSV's value and saturation."""
    red, green, blue = images.split(1, dim=1)
    value = torch.maximum(torch.maximum(red, green), blue)
    chroma = value - torch.minimum(torch.minimum(red, green), blue)
    rising = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, rising) / chroma.clamp(min=1e-12)
    # A channel falls away from `value` with the hue's distance from its own place on the wheel.
    places = torch.arange(0, 6, 2, device=images.device).view(1, 3, 1, 1)
    offset = sixths + (6 * _each(shift) - places)
    distance = offset.sub_((offset / 6).round_(), alpha=6).abs_()
    return torch.addcmul(value, chroma, distance.sub_(1).clamp_(0, 1), value=-1)


def grey(images: Tensor) -> Tensor:
    return _luminance(images).expand_as(images)


def blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Gaussian, with a kernel a tenth of the side and mirrored edges. Images must be square."""
    side = images.shape[3]
    taps = gaussian_taps(sigma, side, radius=max(1, side // 20))
    return filtered(images, taps, taps)


def solarize(images: Tensor, threshold: Tensor) -> Tensor:
    return torch.where(images >= _each(threshold), 1 - images, images)


def _each(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def _luminance(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
