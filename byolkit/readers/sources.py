"""Where examples come from: files, a split of a Hugging Face dataset, or texts in memory."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from byolkit.core.data.cache import digest, hash_files
from byolkit.core.errors import UserError, refusing
from byolkit.core.paths import data_suffix, find_data_files
from byolkit.readers.columns import Column
from byolkit.readers.records import Record, class_names, with_class_names
from byolkit.readers.tables import Row, read_records, read_rows

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

Finder = Callable[[str, str], list[Path]]  # from a pattern and its flag


@dataclass
class Source:
    """One of `files`, `split` and `texts` is set."""

    name: str
    files: Sequence[Path] = ()
    split: Dataset | IterableDataset | None = None
    texts: Sequence[str] = ()

    def rows(self, columns: Sequence[Column], *, by_position: bool = False) -> Iterator[Row]:
        if self.split is not None:
            return read_records(self._records(self.split), columns)
        if self.files:
            return read_rows(self.files, columns, by_position=by_position)
        return (Row(self.name, (text,)) for text in self.texts)

    def content(self) -> str:
        """A hash of the data. Do not ask it of a split that is streamed."""
        if self.split is not None:
            return digest(hash_files(split_files(self.split)), len(self.split))
        return digest(hash_files(self.files), list(map(data_suffix, self.files)), self.texts)

    def _records(self, split: Dataset | IterableDataset) -> Iterator[tuple[str, Record]]:
        """Each row with its place. Sounds and images beside the texts stay undecoded."""
        classes = class_names(split.features or {})
        for key, kind in (split.features or {}).items():
            if getattr(kind, "decode", False):
                undecoded = copy.copy(kind)
                undecoded.decode = False
                split = split.cast_column(key, undecoded)
        with refusing(f"{self.name}: a part cannot be read", "Mend or remove it."):
            for number, row in enumerate(split, 1):
                yield f"{self.name}, row {number}", with_class_names(row, classes)


def split_files(split: Dataset) -> list[Path]:
    """The Arrow files behind a split that is not streamed."""
    return [Path(entry["filename"]) for entry in split.cache_files]


def file_source(pattern: str | None, flag: str, find: Finder = find_data_files) -> Source | None:
    return Source(pattern, find(pattern, flag)) if pattern else None


def dataset_sources(
    name: str, config: str | None, *, streaming: bool = False
) -> tuple[Source, Source | None]:
    """`--dataset_name`'s training split, and its validation split if it has one."""
    import datasets

    cure = "Check the name, --dataset_config_name and the connection."
    with refusing(f"--dataset_name: cannot load {name}", cure):
        if (Path(name) / "dataset_dict.json").exists() or (Path(name) / "state.json").exists():
            splits = datasets.load_from_disk(name)
        else:
            splits = datasets.load_dataset(name, config, streaming=streaming)
    if not isinstance(splits, dict):
        return Source(name, split=splits), None
    if "train" not in splits and len(splits) > 1:
        raise UserError(
            f"--dataset_name: {name} has no train split, only {', '.join(splits)}. "
            "Export the one that you want, and give it as a file."
        )
    train = splits["train"] if "train" in splits else next(iter(splits.values()))
    for key in ("validation", "valid", "dev"):
        if key in splits and splits[key] is not train:
            return Source(name, split=train), Source(f"{name} (validation)", split=splits[key])
    return Source(name, split=train), None
