"""What every job's data options share."""

from dataclasses import dataclass
from typing import ClassVar

from byolkit.core.errors import UserError
from byolkit.core.options.fields import adjustable
from byolkit.core.options.groups import OptionGroup, SampleOptions
from byolkit.core.paths import check_exists


@dataclass(frozen=True)
class CacheOptions(OptionGroup):
    """The cache."""

    cache_dir: str | None = adjustable(
        None, "The folder in which prepared data is kept. Default: ~/.cache/byolkit."
    )


@dataclass(frozen=True)
class DatasetOptions(SampleOptions):
    """Hugging Face datasets."""

    dataset_name: str | None = adjustable(
        None, "Train on this dataset, from the Hub or from a folder, in place of files."
    )
    dataset_config_name: str | None = adjustable(None, "The configuration of that dataset.")

    sources: ClassVar[tuple[str, ...]] = ()  # the options that name data; the first is trained on

    @property
    def has_data(self) -> bool:
        return any(getattr(self, name) for name in ("dataset_name", *self.sources))

    def check(self) -> None:
        super().check()
        if self.dataset_config_name and not self.dataset_name:
            raise UserError("--dataset_config_name needs --dataset_name.")
        training, *others = self.sources
        if getattr(self, training) and self.dataset_name:
            raise UserError(f"--{training} and --dataset_name are both given. Choose one.")
        if self.do_train and self.has_data and not (getattr(self, training) or self.dataset_name):
            given = next(name for name in others if getattr(self, name))
            raise UserError(f"--{given} needs --{training}, or --do_train false to only evaluate.")
        check_files(self, *self.sources)


def check_files(options: object, *names: str) -> None:
    """Raise UserError if one of these options is set, and names no file."""
    for name in names:
        if pattern := getattr(options, name):
            check_exists(pattern, f"--{name}")
