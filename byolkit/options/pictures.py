"""Where the pictures are, and how they become pixels."""

from dataclasses import dataclass
from typing import Literal

from byolkit.base.errors import UserError
from byolkit.options.data_groups import CacheOptions, DatasetOptions
from byolkit.options.fields import adjustable, option
from byolkit.options.groups import OptionGroup, ProofOptions


@dataclass(frozen=True)
class PixelOptions(OptionGroup):
    """From a picture to a square of 8-bit pixels. A model stores these."""

    image_size: int = option(None, "A view's side. Default: the model's own, or 224.", at_least=8)
    image_fit: Literal["squash", "pad", "crop"] = option(
        None, "crop sees only the central square. Default: a run's own, or squash."
    )
    pixel_range: tuple[float, ...] = option(
        None, "Black and white in pictures of over 8 bits, as in 0 4095. Default: by the set."
    )

    def check(self) -> None:
        super().check()
        ends = self.pixel_range
        if ends and not (len(ends) == 2 and (ends[0] < ends[1] or not any(ends))):
            raise UserError("--pixel_range takes two numbers: black, and then a higher white.")


@dataclass(frozen=True)
class ImageDataOptions(PixelOptions, DatasetOptions, CacheOptions, ProofOptions):
    """Pictures."""

    train_dir: str | None = adjustable(
        None, "A tree of pictures, flat or by class; or parquet or tar shards."
    )
    eval_dir: str | None = adjustable(
        None, "The same; classes give accuracies. Default: hold some out."
    )
    image_column: str | None = adjustable(None, "In shards and datasets.")
    label_column: str | None = adjustable(None, "There, and in --labels_file.")
    stored_size: int | None = option(None, "Pictures' side. Default: 1.5 views.", at_least=8)
    image_storage: Literal["auto", "device", "cache", "files"] = adjustable(
        "auto", "Keep pixels on the device, in a cache on disk, or nowhere."
    )
    max_probe_samples: int = option(10_000, "Training pictures to fit probes on.", at_least=2)

    sources = "train_dir", "eval_dir"
