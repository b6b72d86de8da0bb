"""Any common picture file to upright 8-bit RGB."""

import io
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from byolkit.console.errors import first_line

MAX_PIXELS = 150_000_000

# HEIC is listed so that such photos are named as unreadable, and not passed over as strays.
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".webp", ".tif", ".tiff", ".bmp"}
SUFFIXES |= {".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic"}
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "PPM", "AVIF")  # none runs a program
_DEEP_COLOUR_FORMATS = ("PNG", "TIFF")
_SENSOR_DEPTHS = (8, 10, 12, 14, 16)

Encoded = Path | bytes | NDArray[np.uint8]

warnings.filterwarnings("ignore", module=r"PIL\.")  # odd metadata; the size has its own limit


class UnreadableImageError(Exception):
    pass


def decode(source: Encoded, at_least: int) -> tuple[Image.Image, tuple[int, int]]:
    """The first frame, and its full height and width. A JPEG may shrink to `at_least` pixels."""
    try:
        image = _open(source)
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if (
            image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
            and image.format != "TIFF"
        ):
            width, height = height, width
        image.draft(None, (at_least, at_least))
        ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image, source), (height, width)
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


def _as_rgb(image: Image.Image, source: Encoded) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return Image.fromarray(_eight_bits(np.asarray(image))).convert("RGB")
    may_be_deep = image.mode == "RGB" and image.format in _DEEP_COLOUR_FORMATS
    is_dark = may_be_deep and np.max(image.getextrema()) < 64
    if is_dark and (low_bytes := _low_bytes(source)) is not None:
        return Image.fromarray(_eight_bits(np.asarray(image).astype(np.uint16) << 8 | low_bytes))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bits(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Cameras store 10 to 14 bits in 16, so the scale is the smallest depth that holds them."""
    samples = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = min(0.0, float(samples.min())), float(samples.max())
    if values.dtype.kind == "f":
        high = max(high, 1.0)
    elif low == 0:
        high = next((2**bits - 1 for bits in _SENSOR_DEPTHS if high < 2**bits), high)
    return np.round((samples - low) * (255 / max(high - low, 1))).astype(np.uint8)


def _low_bytes(source: Encoded) -> NDArray[np.uint8] | None:
    """Of 16-bit colour Pillow keeps the high bytes. Told the other byte order, it keeps the low."""
    image = _open(source)
    other_order = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B"}
    other_order["RGB;16N"] = "RGB;16B" if sys.byteorder == "little" else "RGB;16L"
    tiles = []
    for tile in getattr(image, "tile", ()):
        mode, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if mode not in other_order:
            return None
        tiles.append(tile._replace(args=(other_order[mode], *rest) if rest else other_order[mode]))
    if not tiles:
        return None
    image.tile = tiles
    return np.asarray(ImageOps.exif_transpose(image))
