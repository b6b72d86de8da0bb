"""From any common image file to upright 8-bit RGB, and from there to a square."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFilter, ImageOps

from byolkit.core.console import warn
from byolkit.core.errors import first_line
from byolkit.formats.deep_images import scaled_by_itself
from byolkit.vision import deep
from byolkit.vision.encoded import (
    MAX_PIXELS,
    Encoded,
    check_size,
    open_in_pillow,
    without_thumbnail,
)

DECODER_VERSION = 2  # in cache keys: raise it whenever some file would give other pixels

_WHITE, _BLACK, _GREY = 255, 0, 128
_VISIBLE_ALPHA = 16  # fainter pixels are shadows and halos
_SAME_SHADE = 32  # of 255: a pixel that is this near to its background is hard to see
_MAX_HIDDEN = 1 / 4  # of a shape and of its outline, before another background is tried
_JUDGED_SIDE = 256

_warn_once = cache(warn)


class UnreadableImageError(Exception):
    """Its message says why, without the file's name."""


class Decoded(NamedTuple):
    image: Image.Image  # RGB
    full_size: tuple[int, int]  # height and width, of which a JPEG's `image` may have a fraction


def decode(
    source: Encoded, min_side: int, pixel_range: Sequence[float], *, rescale_blank: bool = False
) -> Decoded:
    """Decode an image, or the first frame of an animation.

    A JPEG is decoded at 1/2, 1/4 or 1/8 of its size, which is quicker, as long as both sides keep
    `min_side` pixels. `pixel_range` is black and white in an image of more than 8 bits; (0, 0)
    scales each by itself. With `rescale_blank` and an empty range, such an image gets a range of
    its own if it would otherwise be nearly blank.
    """
    scales_by_itself = tuple(pixel_range) == (0, 0)
    try:
        source = without_thumbnail(source)
        values = None if scales_by_itself else deep.read_values(source)
        if values is None:
            return _decode_with_pillow(source, min_side, scales_by_itself)
        if rescale_blank and not pixel_range and len(sample := deep.sample_values(values)):
            pixel_range = deep.range_if_blank([sample])
        image = Image.fromarray(deep.to_eight_bits(values, pixel_range))
        return Decoded(_as_rgb(image), (image.height, image.width))
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"more than {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImageError("not an image in a known format") from None
    except Exception as error:  # decoders raise all kinds on damaged files
        raise UnreadableImageError(first_line(error)) from None


def _decode_with_pillow(source: Encoded, min_side: int, scales_by_itself: bool) -> Decoded:
    image = open_in_pillow(source)
    width, height = image.size
    check_size(width * height)
    is_sideways = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
    if is_sideways and image.format != "TIFF":  # Pillow already reports a TIFF's upright size
        width, height = height, width
    image.draft(None, (min_side, min_side))
    ImageOps.exif_transpose(image, in_place=True)
    if scales_by_itself:
        image = scaled_by_itself(image, lambda: open_in_pillow(source))
    return Decoded(_as_rgb(image), (height, width))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = image.convert("RGBA")
        shade = _background_shade(image)
        image = Image.alpha_composite(Image.new("RGBA", image.size, (shade, shade, shade)), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _background_shade(image: Image.Image) -> int:
    """Choose white, or else black, or else grey: the first on which an RGBA image's shape shows.

    A shape is lost if much of it has the background's colour and reaches the background. So a
    white fill inside a dark outline stays on white, as does a cut-out photo with a pale fringe.
    """
    width, height = (min(side, _JUDGED_SIDE) for side in image.size)
    small = image.resize((width, height), Image.Resampling.NEAREST)
    alpha = small.getchannel("A")
    is_shape = np.asarray(alpha) >= _VISIBLE_ALPHA
    is_outline = is_shape & (np.asarray(alpha.filter(ImageFilter.MinFilter(3))) < 255)
    if not is_outline.any():
        return _WHITE
    colours = np.asarray(small)[..., :3].astype(np.int16)
    for shade in (_WHITE, _BLACK):
        is_hidden = abs(colours - shade).max(2) < _SAME_SHADE
        if min(is_hidden[is_shape].mean(), is_hidden[is_outline].mean()) <= _MAX_HIDDEN:
            return shade
    return _GREY


def square(image: Image.Image, side: int, fit: str) -> Image.Image:
    """Resize the whole image to a square: between black bars if `fit` is "pad", else squashed."""
    if fit != "pad":
        return image.resize((side, side), Image.Resampling.BILINEAR)
    width, height = (max(1, round(side * length / max(image.size))) for length in image.size)
    padded = Image.new("RGB", (side, side))
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    padded.paste(resized, ((side - width) // 2, (side - height) // 2))
    return padded


def warn_of_cropping(size: Sequence[int]) -> None:
    """Warn, once, if the central square is under half of an image of this size."""
    if max(size) > 2 * min(size):
        _warn_once("--image_fit is crop, which sees under half of some images. Give it squash.")
