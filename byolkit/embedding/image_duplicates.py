"""Whether one image repeats another: resized, compressed, slightly cropped or brightened.

The two are aligned, and must then agree everywhere, in colour and in detail. An average over the
whole image would hide a product's colour on a white ground, or the words on a scanned form.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import product

import numpy as np
from PIL import Image

from byolkit.neighbors.search import Floats

_OUTLINE_SIDE = 8  # Candidates are the nearest neighbours at this size.
_ROUGH_SIDE = 32  # All images are kept at this size, to refuse most candidates without decoding.
_ROUGH_CORRELATION = 0.95
_ALIGNED_SIDE = 48  # The crop is searched for at this size.
_FINE_SIDE = 64  # The last comparison is at this size,
_PATCH_SIDE = 4  # in patches of this size,
_DETAIL_PATCH_SIDE = 8  # and of this size for detail.
_KEPT_SIDE = 384  # Decoded images are reduced to this size.
_MAX_CROP = 0.08  # of each edge
_CROP_STEPS = (0.016, 0.008, 0.008, 0.004, 0.004, 0.002)
# The limits are in grey levels, of 255. JPEG at quality 30 stays within them.
_MAX_BRIGHTENING = 48
_MAX_PATCH_ERROR = 16
_MAX_COLOUR_ERROR = 14
_FAINT_DETAIL = 5  # A patch's detail may differ freely up to this level.
_DETAIL_CORRELATION = 0.6

Box = tuple[float, ...]  # The fractions cut from the left, top, right and bottom edges.
_UNCUT = (0.0, 0.0, 0.0, 0.0)


class ImageComparison:
    """Compares the rows of a list of image files.

    Attributes:
        outlines: (images, 192) unit vectors, which are near each other for duplicates.
    """

    def __init__(self, paths: Sequence[str], load: Callable[[str], Image.Image]) -> None:
        self._image = lru_cache(maxsize=16)(lambda row: _reduced(load(paths[row])))
        self._rough = np.empty((len(paths), _ROUGH_SIDE, _ROUGH_SIDE), np.uint8)
        outlines = np.empty((len(paths), _OUTLINE_SIDE, _OUTLINE_SIDE, 3), np.float32)
        for row in range(len(paths)):
            rough = self._image(row).resize((_ROUGH_SIDE, _ROUGH_SIDE))
            self._rough[row] = np.asarray(rough.convert("L"))
            outlines[row] = np.asarray(rough.resize((_OUTLINE_SIDE, _OUTLINE_SIDE)))
        self.outlines = _standardized(outlines)

        # (9, 16, 32): each matrix cuts up to two pixels off either end of a line, and halves it.
        identity = Image.fromarray(np.eye(_ROUGH_SIDE, dtype=np.float32))
        size = (_ROUGH_SIDE, _ROUGH_SIDE // 2)
        boxes = [(0, a, _ROUGH_SIDE, _ROUGH_SIDE - b) for a, b in product(range(3), repeat=2)]
        self._cuts = np.array([identity.resize(size, box=box) for box in boxes])

    def repeats(self, row: int, earlier: int) -> bool:
        """Whether either image is a slight crop of the other, or the whole of it."""
        crops = {number: self._rough_crops(number) for number in (row, earlier)}
        orders = [(earlier, row), (row, earlier)]
        correlations = np.array([crops[whole] @ crops[part][0] for whole, part in orders])
        if correlations.max() < _ROUGH_CORRELATION:
            return False
        order, top, bottom, left, right = np.unravel_index(correlations.argmax(), (2, 3, 3, 3, 3))
        whole, part = orders[order]
        box = tuple(float(cut) / _ROUGH_SIDE for cut in (left, top, right, bottom))
        return _agree(*_aligned(self._image(whole), self._image(part), box))

    def _rough_crops(self, row: int) -> Floats:
        """(81, 256): the image under every pair of cuts. The first is uncut."""
        crops = self._cuts[:, None] @ self._rough[row] @ self._cuts.mT
        return _standardized(crops.reshape(len(self._cuts) ** 2, -1))


def _reduced(image: Image.Image) -> Image.Image:
    image = image.convert("RGB")
    image.thumbnail((_KEPT_SIDE, _KEPT_SIDE))
    return image


def _aligned(whole: Image.Image, part: Image.Image, box: Box) -> tuple[Floats, Floats]:
    """Both as (side, side, 3) pixels, with `whole` cropped where it matches `part` best."""
    grey = whole.convert("L").resize((2 * _ALIGNED_SIDE, 2 * _ALIGNED_SIDE))
    target = _standardized(_cropped(part.convert("L"), _UNCUT, _ALIGNED_SIDE)[None])[0]

    @cache
    def correlation(box: Box) -> float:
        return float(_standardized(_cropped(grey, box, _ALIGNED_SIDE)[None])[0] @ target)

    for step, edge in product(_CROP_STEPS, range(4)):
        cuts = np.clip([box[edge], box[edge] - step, box[edge] + step], 0, _MAX_CROP).tolist()
        box = max(((*box[:edge], cut, *box[edge + 1 :]) for cut in cuts), key=correlation)
    # Both are reduced, since an image's finest detail does not survive compression.
    side = min(_FINE_SIDE, 2 * min(*whole.size, *part.size) // 3)
    side = max(_DETAIL_PATCH_SIDE, side - side % _DETAIL_PATCH_SIDE)
    return _cropped(whole, box, side), _cropped(part, _UNCUT, side)


def _cropped(image: Image.Image, box: Box, side: int) -> Floats:
    left, top, right, bottom = box
    width, height = image.size
    region = (left * width, top * height, (1 - right) * width, (1 - bottom) * height)
    return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR, region), np.float32)


def _agree(first: Floats, second: Floats) -> bool:
    """Whether two aligned images differ by no more than one change of brightness and contrast."""
    if abs(_patch_means(first - second)).max() > _MAX_BRIGHTENING:
        return False
    # Brightening clips, so it is fitted from the darker image to the lighter one.
    dark, light = sorted((first, second), key=np.mean)
    unclipped = (light < 250) | (light.min() >= 250)
    gain = light[unclipped].std() / max(dark[unclipped].std(), 1e-3)
    expected = gain * (dark - dark[unclipped].mean()) + light[unclipped].mean()
    error = expected.clip(0, 255) - light

    colour_error = _patch_means(error - error.mean(2, keepdims=True))
    grey_error = np.sqrt(_patch_means(error.mean(2, keepdims=True) ** 2))
    if abs(colour_error).max() > _MAX_COLOUR_ERROR or grey_error.max() > _MAX_PATCH_ERROR:
        return False
    return _same_detail(_detail(expected.clip(0, 255)), _detail(light))


def _same_detail(first: Floats, second: Floats) -> bool:
    """Whether the details correlate overall, and in each patch that has more than faint ones."""
    mismatch = _patch_means((first - second) ** 2, _DETAIL_PATCH_SIDE)
    allowed = (1 - _DETAIL_CORRELATION) * _patch_means(first**2 + second**2, _DETAIL_PATCH_SIDE)
    return bool(mismatch.sum() <= allowed.sum() and (mismatch <= allowed + _FAINT_DETAIL**2).all())


def _patch_means(pixels: Floats, side: int = _PATCH_SIDE) -> Floats:
    patches = len(pixels) // side
    return pixels.reshape(patches, side, patches, side, -1).mean((1, 3))


def _detail(pixels: Floats) -> Floats:
    """The mixed second differences in grey. Plain areas, gradients and ruled lines have none."""
    grey = np.pad(pixels.mean(2), 1, "edge")
    return grey[2:, 2:] - grey[2:, :-2] - grey[:-2, 2:] + grey[:-2, :-2]


def _standardized(images: Floats) -> Floats:
    """Vectors whose dot products are the images' correlations."""
    values = images.reshape(len(images), -1)
    values = values - values.mean(1, keepdims=True)
    return values / np.linalg.norm(values, axis=1, keepdims=True).clip(1e-6)
