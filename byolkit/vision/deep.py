"""Deep images, which have more than 8 bits or more bands than RGB: their values and their scale.

A pixel range is the pair of values that become black and white. An empty one means all that the
image's integer type holds, or 0 to 1 for floats.
"""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from byolkit.vision.encoded import (
    TIFF_SIGNATURES,
    Encoded,
    check_size,
    open_bytes,
    open_in_pillow,
    without_thumbnail,
)

if TYPE_CHECKING:
    from tifffile import TiffPage

Values = NDArray  # integers or floats, as the file holds them; masked where it marks them missing
PixelRange = tuple[float, ...]

_MAX_BANDS = 4  # for each of MAX_PIXELS
_GDAL_NO_DATA_TAG = 42113
_SAMPLED_SIDE = 512  # enough pixels to know an image's range
_PERCENTILES = 2, 98  # so that hot and dead pixels do not move a range
_BLANK_CONTRAST = 1 / 5  # of the contrast that images have in a range of their own


def read_values(source: Encoded) -> Values | None:
    """Return upright values of shape (height, width, bands), or None for an ordinary image.

    There are one or three bands of colour, and after them any alpha band.
    """
    if isinstance(source, np.ndarray):
        return None
    with open_bytes(source) as file:
        header = file.read(26)
        file.seek(0)
        if header.startswith(b"\x89PNG") and header[24:25] == b"\x10":  # 16 bits
            check_size(math.prod(struct.unpack(">II", header[16:24])))
            return _png_values(file.read())
        if header[:4] in TIFF_SIGNATURES:
            return _tiff_values(file)
        if header[:2] in (b"P2", b"P5", b"Pf"):
            return _netpbm_values(file)
    return None


def to_eight_bits(values: Values, pixel_range: Sequence[float]) -> NDArray[np.uint8]:
    """Scale values for `Image.fromarray`. Missing ones become black."""
    is_integer = values.dtype.kind in "iu"
    limits = (np.iinfo(values.dtype).min, np.iinfo(values.dtype).max) if is_integer else (0, 1)
    black, white = pixel_range if pixel_range and values.dtype != np.uint8 else limits
    scaled = np.ma.filled((values.astype(np.float32) - black) / (white - black), 0)
    if values.shape[2] in (2, 4):  # alpha always spans its type
        scaled[..., -1] = values[..., -1] / limits[1]
    pixels = (np.nan_to_num(scaled).clip(0, 1) * 255).round().astype(np.uint8)
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def sample_values(values: Values) -> Values:
    """Return some of an image's finite colour values, flat. An 8-bit image gives none."""
    if values.dtype == np.uint8:
        return np.empty(0, np.uint8)
    step = 1 + max(values.shape) // _SAMPLED_SIDE
    return np.ma.masked_invalid(_colour_bands(values)[::step, ::step]).compressed()


def sample_deep_images(sources: Iterable[Encoded]) -> Iterator[Values]:
    """Yield `sample_values` of each image that has more than 8 bits."""
    for source in sources:
        with suppress(Exception):  # a damaged file is reported when it is decoded
            values = read_values(without_thumbnail(source))
            if values is not None and len(sample := sample_values(values)):
                yield sample


def find_pixel_range(sources: Iterable[Encoded]) -> PixelRange:
    """Return one range for a set of images, which is empty if none of them is deep."""
    return _range_of(sample_deep_images(sources))


def range_if_blank(samples: Sequence[Values]) -> PixelRange:
    """Return the range of these images if they would be nearly blank without one, or else ()."""

    def contrast(pixel_range: PixelRange) -> float:
        return sum(to_eight_bits(sample[:, None, None], pixel_range).std() for sample in samples)

    found = _range_of(samples)
    return found if contrast(()) < _BLANK_CONTRAST * contrast(found) else ()


def _range_of(samples: Iterable[Values]) -> PixelRange:
    extremes = []
    are_integers = True
    for sample in samples:
        extremes.append(np.percentile(sample, _PERCENTILES, method="nearest"))
        are_integers = are_integers and sample.dtype.kind in "iu"
    if not extremes:
        return ()
    low, high = float(np.min(extremes)), float(np.max(extremes))
    if low < 0 or high / 2 < low < high:  # elevations, or temperatures far from 0
        margin = (high - low) / 20 or 1
        return _rounded(low - margin), _rounded(high + margin)
    if are_integers:  # cameras store 10 to 14 bits in 16
        return 0.0, float(2 ** max(8, int(high).bit_length()) - 1)
    if 0.1 < high <= 1 or high == 0:
        return 0.0, 1.0
    return 0.0, _rounded(1.05 * high)


def _rounded(value: float) -> float:
    """Round to the digits that a message shows, so that a user can type the same range."""
    return float(f"{value:.6g}")


def _png_values(content: bytes) -> Values:
    from imagecodecs import png_decode

    orientation = 1
    if b"eXIf" in content:
        orientation = open_in_pillow(content).getexif().get(ExifTags.Base.Orientation, 1)
    return _upright(np.atleast_3d(png_decode(content)), orientation)


def _netpbm_values(file: IO[bytes]) -> Values | None:
    image = Image.open(file, formats=["PPM"])
    check_size(image.width * image.height)
    if image.mode == "L":
        return None
    return np.atleast_3d(np.asarray(image).astype(np.float32 if image.mode == "F" else np.uint16))


def _tiff_values(file: IO[bytes]) -> Values | None:
    """Read the first three bands. A stack in time or depth gives its first plane."""
    from tifffile import PHOTOMETRIC, TiffFile

    with TiffFile(file) as tiff:
        series = tiff.series[0]
        page = tiff.pages.first
        axis = _band_axis(series.axes, series.shape)
        bands = 1 if axis is None else series.shape[axis]
        if _is_ordinary(page, bands):
            return None
        is_one_page = axis is None or bands == page.samplesperpixel
        size = page.size if is_one_page else series.size
        check_size(max(page.imagewidth * page.imagelength, size // _MAX_BANDS))
        values = page.asarray() if is_one_page else series.asarray()
        if axis is not None:
            values = np.moveaxis(values, page.axes.index("S") if is_one_page else axis, -1)
        values = np.atleast_3d(values)
        while values.ndim > 3:
            values = values[0]
        values = _colours_and_alpha(values, page)
        if page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind == "u":
            values = 2**page.bitspersample - 1 - values
        if (missing := page.tags.valueof(_GDAL_NO_DATA_TAG)) is not None:
            values = np.ma.masked_equal(values, values.dtype.type(float(missing)))
        return _upright(values, int(page.tags.valueof(ExifTags.Base.Orientation, 1)))


def _band_axis(axes: str, shape: Sequence[int]) -> int | None:
    """`axes` has tifffile's letter for each axis: S for samples, and C for channels."""
    for letter in "SC":
        if letter in axes and shape[axes.index(letter)] > 1:
            return axes.index(letter)
    if len(shape) == 3 and shape[2] < min(shape[:2]):
        return 2  # an array of (height, width, bands) that was written as it is
    return None


def _is_ordinary(page: "TiffPage", bands: int) -> bool:
    """Whether Pillow reads this TIFF correctly."""
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    if page.photometric == PHOTOMETRIC.PALETTE:
        return True
    has_alpha = bool({EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA} & set(page.extrasamples))
    is_grey = page.photometric in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK)
    max_bands = 1 if is_grey and not has_alpha else 4
    return page.dtype in (np.uint8, bool) and bands <= max_bands


def _colour_bands(values: Values) -> Values:
    return values[..., : 3 if values.shape[2] > 2 else 1]


def _colours_and_alpha(values: Values, page: "TiffPage") -> Values:
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    colours = _colour_bands(values)
    if values.dtype.kind != "u":
        return colours
    full = np.iinfo(values.dtype).max
    if page.photometric == PHOTOMETRIC.SEPARATED:  # CMYK
        colours = ((full - colours) * (1 - values[..., 3:4] / full)).round().astype(values.dtype)
    is_marked = page.extrasamples in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
    if not is_marked or page.photometric == PHOTOMETRIC.MINISWHITE:
        return colours
    # Writers also mark an infrared band as alpha. A real one is mostly all or nothing.
    last = values[..., -1:]
    is_alpha = last.max() == full and np.isin(last, (0, full)).mean() > 0.5
    return np.dstack([colours, last]) if is_alpha else colours


def _upright(values: Values, orientation: int) -> Values:
    """Undo an EXIF orientation, which is a number from 1 to 8."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (3, 4, 7, 8):
        values = values[::-1]
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    return values
