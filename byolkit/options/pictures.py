"""Where the pictures are, and how they become pixels."""

from dataclasses import dataclass
from typing import Literal

from byolkit.base.errors import UserError
from byolkit.options.data_groups import CacheOptions, DatasetOptions
from byolkit.options.fields import option
from byolkit.options.groups import OptionGroup


@dataclass
class PixelOptions(OptionGroup):
    """From a picture to a square of 8-bit pixels. A model stores these."""

    image_size: int = option(
        224, "The side of a view. Default: the model's own, else 224.", at_least=8, inferred=True
    )
    image_fit: Literal["crop", "squash", "pad"] = option(
        "crop", "crop sees only the central square. The others see all.", inferred=True
    )
    pixel_range: tuple[float, ...] = option(
        (),
        "Black and white in pictures of over 8 bits, as in 0 4095. Default: found for the set.",
        before=(0.0, 0.0),
    )

    def check(self) -> None:
        super().check()
        ends = self.pixel_range
        if ends and not (len(ends) == 2 and (ends[0] < ends[1] or not any(ends))):
            raise UserError("--pixel_range takes two numbers: black, and then a higher white.")


@dataclass
class ImageDataOptions(PixelOptions, DatasetOptions, CacheOptions):
    """Pictures."""

    train_dir: str | None = option(
        None, "A tree of pictures, flat or by class; or parquet or tar shards.", may_change=True
    )
    eval_dir: str | None = option(
        None,
        "The same for evaluation; classes give accuracies. Default: hold some out.",
        may_change=True,
    )
    image_column: str | None = option(
        None, "In shards and datasets. Default: image.", may_change=True
    )
    label_column: str | None = option(
        None, "In shards, datasets and --labels_file. Default: label.", may_change=True
    )
    stored_size: int | None = option(
        None,
        "The side at which pictures are kept. Default: 1.5 x --image_size at most.",
        at_least=8,
    )
    image_storage: Literal["auto", "device", "cache", "files"] = option(
        "auto", "Keep pixels on the device, in a cache on disk, or nowhere.", may_change=True
    )
    max_probe_samples: int = option(
        10_000, "Labelled training pictures for the kNN and linear probes.", at_least=2
    )

    @property
    def has_data(self) -> bool:
        return bool(self.train_dir or self.dataset_name or self.eval_dir)

    def check(self) -> None:
        super().check()
        self._check_sources("train_dir", "eval_dir")
