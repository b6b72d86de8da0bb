"""The images inside report.html."""

import base64
import hashlib
import io
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

MIN_SIDE = 96  # a smaller image cannot be recognised, so the page rather holds fewer
MAX_SIDE = 768  # as large as the page shows one
FINE_QUALITY = 92  # a small image is shown enlarged, and its artefacts with it
PLAIN_QUALITY = 75
BYTES_PER_PIXEL = 0.15  # of a simple photo at the plain quality: the first size to try


def thumbnail(load_image: "Callable[[str, int], Image]", path: str, max_bytes: float) -> str:
    """A JPEG in base64, as large as `max_bytes` allows, and without the file's metadata."""
    side = int((max(max_bytes, 0) / BYTES_PER_PIXEL) ** 0.5)
    side = min(max(side, MIN_SIDE), MAX_SIDE)
    image = load_image(path, side)
    image.thumbnail((side, side))
    jpeg = _jpeg(image, FINE_QUALITY)
    if len(jpeg) > max_bytes:
        jpeg = _jpeg(image, PLAIN_QUALITY)
    while len(jpeg) > max_bytes and max(image.size) > MIN_SIDE:
        side = max(int(0.8 * max(image.size)), MIN_SIDE)
        image.thumbnail((side, side))
        jpeg = _jpeg(image, PLAIN_QUALITY)
    return base64.b64encode(jpeg).decode()


def _jpeg(image: "Image", quality: int) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality, comment=b"")
    return file.getvalue()


def file_digest(path: str) -> str:
    """With it, the page does not give an image's label to another that takes its path."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]
