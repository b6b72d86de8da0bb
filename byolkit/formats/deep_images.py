"""Models of format 1 saw each deep image scaled by itself, and must go on seeing it so."""

import sys
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps

_SENSOR_DEPTHS = (8, 10, 12, 14, 16)
_DARK = 64  # high bytes below this mean 14 bits or fewer


def scaled_by_itself(image: Image.Image, open_again: Callable[[], Image.Image]) -> Image.Image:
    """Return a deep image in 8 bits, and any other as it is."""
    if image.mode.startswith(("I", "F")):
        return Image.fromarray(_eight_bits(np.asarray(image)))
    may_be_deep = image.mode == "RGB" and image.format in ("PNG", "TIFF")
    is_dark = may_be_deep and np.max(image.getextrema()) < _DARK
    if is_dark and (low_bytes := _low_bytes(open_again())) is not None:
        return Image.fromarray(_eight_bits(np.asarray(image).astype(np.uint16) << 8 | low_bytes))
    return image


def _eight_bits(values: NDArray) -> NDArray[np.uint8]:
    """Cameras store 10 to 14 bits in 16, so the scale is the smallest depth that holds them."""
    samples = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low = min(0.0, float(samples.min()))
    high = float(samples.max())
    if values.dtype.kind == "f":
        high = max(high, 1.0)
    elif low == 0:
        high = next((2**bits - 1 for bits in _SENSOR_DEPTHS if high < 2**bits), high)
    return np.round((samples - low) * (255 / max(high - low, 1))).astype(np.uint8)


def _low_bytes(image: Image.Image) -> NDArray[np.uint8] | None:
    """Of 16-bit colour Pillow keeps the high bytes. Told the other byte order, it keeps the low."""
    other_order = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B"}
    other_order["RGB;16N"] = "RGB;16B" if sys.byteorder == "little" else "RGB;16L"
    if not isinstance(image, ImageFile.ImageFile):
        return None
    tiles = []
    for tile in image.tile:
        mode, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if mode not in other_order:
            return None
        tiles.append(tile._replace(args=(other_order[mode], *rest) if rest else other_order[mode]))
    if not tiles:
        return None
    image.tile = tiles
    return np.asarray(ImageOps.exif_transpose(image))
