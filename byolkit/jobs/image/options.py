"""Where a run's images are, and how it keeps their pixels."""

from dataclasses import dataclass
from typing import Literal

from byolkit.core.options import WrittenConfig
from byolkit.core.options.data_groups import CacheOptions, DatasetOptions
from byolkit.core.options.fields import adjustable, option
from byolkit.core.options.groups import ScoringOptions
from byolkit.formats.configs import upgrade_image_config
from byolkit.vision.options import PixelOptions


@dataclass(frozen=True)
class ImageDataOptions(PixelOptions, DatasetOptions, CacheOptions, ScoringOptions):
    """The images."""

    train_dir: str | None = adjustable(
        None, "A folder of images, flat or with a folder for each class; or parquet or tar shards."
    )
    eval_dir: str | None = adjustable(
        None,
        "Images to evaluate on, in the same forms. Their classes give accuracies. Default: some "
        "training images are held out.",
    )
    image_column: str | None = adjustable(
        None, "The column of images in a dataset or parquet shards, or their suffix in tar shards."
    )
    label_column: str | None = adjustable(
        None, "The column of labels in a dataset, in shards, or in --labels_file."
    )
    stored_size: int | None = option(
        None, "The side at which decoded images are kept. Default: 1.5 x --image_size.", at_least=8
    )
    image_storage: Literal["auto", "device", "cache", "files"] = adjustable(
        "auto", "Keep decoded images on the device or in a cache on disk, or decode them anew."
    )
    max_probe_samples: int = option(
        10_000, "Fit the kNN and linear probes on at most this many training images.", at_least=2
    )

    sources = "train_dir", "eval_dir"
    model_option = "init_from"

    @property
    def is_demo(self) -> bool:
        return not (self.has_data or self.labels_file)

    @classmethod
    def migrate_config(cls, values: WrittenConfig, version: int) -> WrittenConfig:
        values = super().migrate_config(values, version)
        return upgrade_image_config(values) if version < 3 else values
