"""Pictures of more than 8 bits or 4 bands, as microscopes and satellites write them."""

import io
import math
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

MAX_PIXELS = 150_000_000
EACH_BY_ITSELF = (0, 0)  # the `pixel_range` of models that were stored without one

Encoded = Path | bytes | NDArray[np.uint8]

_MAX_BANDS = 4  # for each of MAX_PIXELS
_NO_DATA, _ORIENTATION = 42113, 274  # TIFF tags; the first is GDAL's


def opened(source: Encoded) -> Any:
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(bytes(source))


def deep_values(source: Encoded) -> NDArray[Any] | None:
    """(height, width, bands), with 1 or 3 bands and any opacity. None for an ordinary picture."""
    if isinstance(source, np.ndarray):
        return None
    with opened(source) as file:
        head = file.read(26)
        file.seek(0)
        if head.startswith(b"\x89PNG") and head[24:25] == b"\x10":
            from imagecodecs import png_decode

            _check_size(math.prod(struct.unpack(">II", head[16:24])))
            return np.atleast_3d(png_decode(file.read()))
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
        values = values[(0,) * (values.ndim - 3)][..., : 3 if bands > 2 else 1]
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and values.dtype.kind == "u":
            values = 2**page.bitspersample - 1 - values
        if (missing := page.tags.valueof(_NO_DATA)) is not None:
            values = np.ma.masked_equal(values, values.dtype.type(float(missing)))
        turn = int(page.tags.valueof(_ORIENTATION, 1)) - 1
    values = values.swapaxes(0, 1) if turn > 3 else values
    return values[:: -1 if turn % 4 > 1 else 1, :: -1 if turn % 4 in (1, 2) else 1]


def eight_bits(values: NDArray[Any], pixel_range: Sequence[float]) -> NDArray[np.uint8]:
    """Without a `pixel_range`, all that the type holds, or 0 to 1. Missing values are black."""
    is_whole = values.dtype.kind in "iu"
    full = (np.iinfo(values.dtype).min, np.iinfo(values.dtype).max) if is_whole else (0, 1)
    low, high = pixel_range if pixel_range and values.dtype != np.uint8 else full
    shares = np.ma.filled((values.astype(np.float32) - low) / (high - low), 0)
    if values.shape[2] in (2, 4):
        shares[..., -1] = values[..., -1] / full[1]
    pixels = (np.nan_to_num(shares).clip(0, 1) * 255).round().astype(np.uint8)
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def find_pixel_range(sample: Iterable[Encoded]) -> tuple[float, ...]:
    """One scale for a set, which hot pixels do not move. Empty if the sample is not deep."""
    ends, is_whole = [], True
    for source in sample:
        with suppress(Exception):  # it is named when it is decoded
            values = deep_values(source)
            if values is not None and values.dtype != np.uint8:
                step = 1 + max(values.shape) // 512
                colours = values[::step, ::step, : 3 if values.shape[2] > 2 else 1]
                known = np.ma.masked_invalid(colours).compressed()
                ends.append(np.percentile(known, [2, 98], method="nearest"))
                is_whole = is_whole and values.dtype.kind in "iu"
    if not ends:
        return ()
    low, high = float(np.min(ends)), float(np.max(ends))
    if low < 0 or high / 2 < low < high:  # heights, or temperatures far from 0
        margin = (high - low) / 20 or 1
        return float(f"{low - margin:.6g}"), float(f"{high + margin:.6g}")
    if is_whole:  # cameras store 10 to 14 bits in 16
        return 0.0, float(2 ** max(8, int(high).bit_length()) - 1)
    return 0.0, 1.0 if 0.1 < high <= 1 or high == 0 else float(f"{1.05 * high:.6g}")
