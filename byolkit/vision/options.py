"""The options of every script that turns image files into pixels."""

from dataclasses import dataclass
from typing import Literal

from byolkit.core.errors import UserError
from byolkit.core.options.fields import option
from byolkit.core.options.groups import OptionGroup


@dataclass(frozen=True)
class PixelOptions(OptionGroup):
    """How an image becomes a square of 8-bit pixels. A model stores these."""

    image_size: int = option(
        None, "The side of the square, in pixels. Default: the model's own, or 224.", at_least=8
    )
    image_fit: Literal["squash", "pad", "crop"] = option(
        None,
        "Stretch an image to a square, put it between black bars, or keep only its central "
        "square. Default: a run's own, or squash.",
    )
    pixel_range: tuple[float, ...] = option(
        None,
        "The values that are black and white in images of more than 8 bits, as in 0 4095. "
        "Default: a run's own; training finds it from the images.",
    )

    def check(self) -> None:
        super().check()
        given = self.pixel_range
        if given and not (len(given) == 2 and (given[0] < given[1] or given == (0, 0))):
            raise UserError("--pixel_range takes two numbers: black, and then a higher white.")
