"""Any common image file to upright 8-bit RGB, also one of more bits or bands."""

import io
import math
import struct
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from byolkit.core.console import warn
from byolkit.core.errors import UserError, first_line
from byolkit.formats.deep_images import scaled_by_itself

Encoded = Path | bytes | NDArray[np.uint8]

MAX_PIXELS = 150_000_000
# HEIC is listed so that such photos are named as unreadable, and not passed over as strays.
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".webp", ".tif", ".tiff", ".bmp"}
SUFFIXES |= {".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic"}
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "PPM", "AVIF")  # none runs a program
_MAX_BANDS = 4  # for each of MAX_PIXELS
_NO_DATA, _ORIENTATION = 42113, 274  # TIFF tags; the first is GDAL's
_CMYK = 5  # among TIFF's kinds of colour

_warn_once = cache(warn)
warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS refuses instead


class UnreadableImageError(Exception):
    pass


def decode(
    source: Encoded, at_least: int, pixel_range: Sequence[float]
) -> tuple[Image.Image, tuple[int, int]]:
    """The first frame, and its full height and width. A JPEG may shrink to `at_least` pixels.

    In an image of more than 8 bits, `pixel_range` is black and white.
    """
    is_by_itself = tuple(pixel_range) == (0, 0)  # as models of format 1 have it
    try:
        if not is_by_itself and (values := _deep_values(source)) is not None:
            return _as_rgb(Image.fromarray(_eight_bits(values, pixel_range))), values.shape[:2]
        image = _open(source)
        width, height = image.size
        _check_size(width * height)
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
        raise UnreadableImageError("not an image in a known format") from None
    except Exception as error:  # Pillow's decoders raise all kinds on damaged files
        raise UnreadableImageError(first_line(error)) from None


def _open(source: Encoded) -> Any:
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats)
    image.filename = ""  # or Pillow maps a raw TIFF into memory, which scrambles a turned one
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def square(image: Image.Image, side: int, fit: str) -> Image.Image:
    """The whole image: squashed, or with `fit` "pad" between black bars."""
    if fit != "pad":
        return image.resize((side, side), Image.Resampling.BILINEAR)
    width, height = (max(1, round(side * length / max(image.size))) for length in image.size)
    framed = Image.new("RGB", (side, side))
    inner = image.resize((width, height), Image.Resampling.BILINEAR)
    framed.paste(inner, ((side - width) // 2, (side - height) // 2))
    return framed


def opened(source: Encoded) -> Any:
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(bytes(source))


def _deep_values(source: Encoded) -> NDArray[Any] | None:
    """(height, width, bands), with 1 or 3 bands and any opacity. None for an ordinary image."""
    if isinstance(source, np.ndarray):
        return None
    with opened(source) as file:
        head = file.read(26)
        file.seek(0)
        if head.startswith(b"\x89PNG") and head[24:25] == b"\x10":
            from imagecodecs import png_decode

            _check_size(math.prod(struct.unpack(">II", head[16:24])))
            content = file.read()
            exif = _open(content).getexif() if b"eXIf" in content else {}
            return _upright(np.atleast_3d(png_decode(content)), exif.get(_ORIENTATION, 1))
        if head[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
            return _tiff_values(file)
        if head[:2] in (b"P2", b"P5", b"Pf"):
            image = Image.open(file, formats=["PPM"])
            _check_size(image.width * image.height)
            if image.mode != "L":
                return np.atleast_3d(np.asarray(image).astype("f4" if image.mode == "F" else "u2"))
    return None


def _check_size(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise Image.DecompressionBombError


def _tiff_values(file: IO[bytes]) -> NDArray[Any] | None:
    """The first three bands; of a stack in time or depth, the first plane."""
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        series, page = tiff.series[0], tiff.pages.first
        sizes = dict(zip(series.axes, series.shape, strict=True))
        axis = next((series.axes.index(a) for a in "SC" if sizes.get(a, 1) > 1), None)
        if axis is None and series.ndim == 3 and series.shape[2] < min(series.shape[:2]):
            axis = 2  # an array of (height, width, bands) that was written as it is
        bands = 1 if axis is None else series.shape[axis]
        is_grey = page.photometric in (0, 1) and not {1, 2} & set(page.extrasamples)
        is_ordinary = page.dtype in (np.uint8, bool) and bands <= (1 if is_grey else 4)
        if is_ordinary or page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            return None
        whole = page if axis is None or bands == page.samplesperpixel else series
        _check_size(max(page.imagewidth * page.imagelength, whole.size // _MAX_BANDS))
        values = whole.asarray()
        if axis is not None:
            values = np.moveaxis(values, axis if whole is series else page.axes.index("S"), -1)
        values = np.atleast_3d(values)
        values = _colours(values[(0,) * (values.ndim - 3)], page)
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and values.dtype.kind == "u":
            values = 2**page.bitspersample - 1 - values
        if (missing := page.tags.valueof(_NO_DATA)) is not None:
            values = np.ma.masked_equal(values, values.dtype.type(float(missing)))
        return _upright(values, int(page.tags.valueof(_ORIENTATION, 1)))


def _colours(values: NDArray[Any], page: Any) -> NDArray[Any]:
    """One band or three, and any opacity."""
    colours = values[..., : 3 if values.shape[2] > 2 else 1]
    if values.dtype.kind != "u":
        return colours
    full, last = np.iinfo(values.dtype).max, values[..., -1:]
    if page.photometric == _CMYK:
        colours = ((full - colours) * (1 - values[..., 3:4] / full)).round().astype(values.dtype)
    # Writers also mark infrared as opacity. A real one is mostly all or nothing.
    is_marked = page.extrasamples in ((1,), (2,)) and page.photometric != 0 and last.max() == full
    is_opacity = is_marked and np.isin(last, (0, full)).mean() > 0.5
    return np.dstack([colours, last]) if is_opacity else colours


def _upright(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    turn = orientation - 1
    values = values.swapaxes(0, 1) if turn > 3 else values
    return values[:: -1 if turn % 4 > 1 else 1, :: -1 if turn % 4 in (1, 2) else 1]


def _eight_bits(values: NDArray[Any], pixel_range: Sequence[float]) -> NDArray[np.uint8]:
    """Without a `pixel_range`, all that the type holds, or 0 to 1. Missing values are black."""
    is_whole = values.dtype.kind in "iu"
    full = (np.iinfo(values.dtype).min, np.iinfo(values.dtype).max) if is_whole else (0, 1)
    low, high = pixel_range if pixel_range and values.dtype != np.uint8 else full
    shares = np.ma.filled((values.astype(np.float32) - low) / (high - low), 0)
    if values.shape[2] in (2, 4):
        shares[..., -1] = values[..., -1] / full[1]
    pixels = (np.nan_to_num(shares).clip(0, 1) * 255).round().astype(np.uint8)
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def _deep_samples(sources: Iterable[Encoded]) -> Iterator[NDArray[Any]]:
    """Of each deep image, some of its known values."""
    for source in sources:
        with suppress(Exception):  # it is named when it is decoded
            values = _deep_values(source)
            if values is not None and values.dtype != np.uint8:
                step = 1 + max(values.shape) // 512
                colours = values[::step, ::step, : 3 if values.shape[2] > 2 else 1]
                if len(known := np.ma.masked_invalid(colours).compressed()):
                    yield known


def check_contrast(sample: Sequence[Path]) -> None:
    """For a model that has no scale of its own, and so takes all that an image's type holds."""
    values = [known[:, None, None] for known in _deep_samples(sample)]
    if len(values) > len(sample) / 2:
        ends = _range_of(values)
        usual, found = (sum(_eight_bits(v, scale).std() for v in values) for scale in ((), ends))
        if usual < found / 5:
            raise UserError(
                "the images have more than 8 bits, and would be nearly blank on their "
                f"type's whole scale. Give --pixel_range {ends[0]:g} {ends[1]:g}."
            )


def find_pixel_range(sample: Iterable[Encoded]) -> tuple[float, ...]:
    """One scale for a set, which hot pixels do not move. Empty if the sample is not deep."""
    return _range_of(_deep_samples(sample))


def _range_of(pictures: Iterable[NDArray[Any]]) -> tuple[float, ...]:
    ends, is_whole = [], True
    for known in pictures:
        ends.append(np.percentile(known, [2, 98], method="nearest"))
        is_whole = is_whole and known.dtype.kind in "iu"
    if not ends:
        return ()
    low, high = float(np.min(ends)), float(np.max(ends))
    if low < 0 or high / 2 < low < high:  # heights, or temperatures far from 0
        margin = (high - low) / 20 or 1
        return float(f"{low - margin:.6g}"), float(f"{high + margin:.6g}")
    if is_whole:  # cameras store 10 to 14 bits in 16
        return 0.0, float(2 ** max(8, int(high).bit_length()) - 1)
    return 0.0, 1.0 if 0.1 < high <= 1 or high == 0 else float(f"{1.05 * high:.6g}")


def warn_of_cropping(size: Sequence[int]) -> None:
    if max(size) > 2 * min(size):
        _warn_once("--image_fit is crop, which sees under half of some images. Give it squash.")
