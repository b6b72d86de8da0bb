"""Any common picture file to upright 8-bit RGB."""

import io
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from byolkit.base.console import warn
from byolkit.base.errors import first_line
from byolkit.formats.deep_pictures import scaled_by_itself
from byolkit.vision.deep import EACH_BY_ITSELF, MAX_PIXELS, Encoded, deep_values, eight_bits

# HEIC is listed so that such photos are named as unreadable, and not passed over as strays.
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".webp", ".tif", ".tiff", ".bmp"}
SUFFIXES |= {".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic"}
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "PPM", "AVIF")  # none runs a program

_warn_once = cache(warn)
warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS refuses instead


class UnreadableImageError(Exception):
    pass


def decode(
    source: Encoded, at_least: int, pixel_range: Sequence[float]
) -> tuple[Image.Image, tuple[int, int]]:
    """The first frame, and its full height and width. A JPEG may shrink to `at_least` pixels.

    In a picture of more than 8 bits, `pixel_range` is black and white.
    """
    is_by_itself = tuple(pixel_range) == EACH_BY_ITSELF
    try:
        if not is_by_itself and (values := deep_values(source)) is not None:
            return _as_rgb(Image.fromarray(eight_bits(values, pixel_range))), values.shape[:2]
        image = _open(source)
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise Image.DecompressionBombError
        is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        if is_turned and image.format != "TIFF":
            width, height = height, width
        image.draft(None, (at_least, at_least))
        ImageOps.exif_transpose(image, in_place=True)
        if is_by_itself:
            image = scaled_by_itself(image, lambda: _open(source))
        return _as_rgb(image), (height, width)
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"more than {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImageError("not a picture in a known format") from None
    except Exception as error:  # Pillow's decoders raise all kinds on damaged files
        raise UnreadableImageError(first_line(error)) from None


def _open(source: Encoded) -> Any:
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def square(image: Image.Image, side: int, fit: str) -> Image.Image:
    """The whole picture: squashed, or with `fit` "pad" between black bars."""
    if fit != "pad":
        return image.resize((side, side), Image.Resampling.BILINEAR)
    width, height = (max(1, round(side * length / max(image.size))) for length in image.size)
    framed = Image.new("RGB", (side, side))
    inner = image.resize((width, height), Image.Resampling.BILINEAR)
    framed.paste(inner, ((side - width) // 2, (side - height) // 2))
    return framed


def warn_of_cropping(size: Sequence[int]) -> None:
    if max(size) > 2 * min(size):
        _warn_once("--image_fit is crop, which sees under half of some pictures. Give it squash.")
