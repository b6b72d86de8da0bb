"""Where the images are, and how they become pixels."""

from dataclasses import dataclass
from typing import Literal

from byolkit.core.errors import UserError
from byolkit.core.options.data_groups import CacheOptions, DatasetOptions
from byolkit.core.options.fields import adjustable, option
from byolkit.core.options.groups import OptionGroup, ScoringOptions


@dataclass(frozen=True)
class PixelOptions(OptionGroup):
    """From an image to a square of 8-bit pixels. A model stores these."""

    image_size: int = option(None, "A view's side. Default: the model's own, or 224.", at_least=8)
    image_fit: Literal["squash", "pad", "crop"] = option(
        None, "crop sees only the central square. Default: a run's own, or squash."
    )
    pixel_range: tuple[float, ...] = option(
        None, "Black and white in images of over 8 bits, as in 0 4095. Default: by the set."
    )

    def check(self) -> None:
        super().check()
        ends = self.pixel_range
        if ends and not (len(ends) == 2 and (ends[0] < ends[1] or not any(ends))):
            raise UserError("--pixel_range takes two numbers: black, and then a higher white.")


@dataclass(frozen=True)
class ImageDataOptions(PixelOptions, DatasetOptions, CacheOptions, ScoringOptions):
    """Pictures."""

    train_dir: str | None = adjustable(
        None, "A tree of images, flat or by class; or parquet or tar shards."
    )
    eval_dir: str | None = adjustable(
        None, "The same; classes give accuracies. Default: hold some out."
    )
    image_column: str | None = adjustable(None, "In shards and datasets.")
    label_column: str | None = adjustable(None, "There, and in --labels_file.")
    stored_size: int | None = option(None, "Images' side. Default: 1.5 views.", at_least=8)
    image_storage: Literal["auto", "device", "cache", "files"] = adjustable(
        "auto", "Keep pixels on the device, in a cache on disk, or nowhere."
    )
    max_probe_samples: int = option(10_000, "Training images to fit probes on.", at_least=2)

    sources = "train_dir", "eval_dir"
