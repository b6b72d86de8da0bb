"""An image before it is decoded: a file, its bytes, or an array of pixels."""

import io
import struct
import warnings
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

if TYPE_CHECKING:
    from tifffile import TiffPage

Encoded = Path | bytes | NDArray[np.uint8]

MAX_PIXELS = 150_000_000
# HEIC is listed so that such photos are reported as unreadable, and not skipped as other files.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".webp", ".tif", ".tiff", ".bmp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic"),
}
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "PPM", "AVIF")  # none runs a program
_PAGES_SEARCHED = 8  # writers put the main image right behind its previews
_THUMBNAIL_AREA = 1 / 4  # of the main image, at most; the pages of a scan differ by far less

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS refuses instead


def check_size(pixels: int) -> None:
    """Call this before decoding, with the number of pixels that the header claims."""
    if pixels > MAX_PIXELS:
        raise Image.DecompressionBombError


def open_bytes(source: Encoded) -> io.BufferedReader | io.BytesIO:
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(bytes(source))


def open_in_pillow(source: Encoded) -> Image.Image:
    """Read the header. Pillow decodes the pixels when they are first used."""
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats)
    image.filename = ""  # or Pillow maps a raw TIFF into memory, which scrambles a rotated one
    return image


def without_thumbnail(source: Encoded) -> Encoded:
    """Return a TIFF that begins with a thumbnail as one that begins with its main image.

    A TIFF's header points to its first page. Pointing it to the main image instead works for both
    Pillow and tifffile, and also where that image is a sub-page. Anything else comes back as it is.
    """
    if isinstance(source, np.ndarray):
        return source
    with open_bytes(source) as file:
        if file.read(4) not in TIFF_SIGNATURES:
            return source
        import tifffile

        file.seek(0)
        with tifffile.TiffFile(file) as tiff:
            first = tiff.pages.first
            pages = [*islice(tiff.pages, _PAGES_SEARCHED), *(first.pages or ())]
            areas = [_area(page.aspage()) for page in pages]
            is_small = areas[0] <= _THUMBNAIL_AREA * max(areas)
            if not (is_small or (first.is_reduced and areas[0] < max(areas))):
                return source
            check_size(max(areas))
            pointer = struct.pack(tiff.tiff.offsetformat, pages[areas.index(max(areas))].offset)
        file.seek(0)
        content = file.read()
    # The pointer is bytes 4 to 8 of a classic TIFF, and bytes 8 to 16 of a BigTIFF.
    return content[: len(pointer)] + pointer + content[2 * len(pointer) :]


def _area(page: "TiffPage") -> int:
    return page.imagewidth * page.imagelength
