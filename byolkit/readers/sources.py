"""Where examples come from: files, a split of a Hugging Face dataset, or texts in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from byolkit.base.paths import data_suffix, find_data_files
from byolkit.data.cache import digest, hash_files
from byolkit.readers.columns import Column
from byolkit.readers.hub import load_splits, split_files, split_rows
from byolkit.readers.tables import Row, read_rows

Finder = Callable[[str, str], list[Path]]  # from a pattern and its flag


@dataclass
class Source:
    name: str
    files: Sequence[Path] = ()
    split: Any = None
    texts: Sequence[str] = ()

    def rows(self, columns: Sequence[Column], *, by_position: bool = False) -> Iterator[Row]:
        if self.split is not None:
            return split_rows(self.split, self.name, columns)
        if self.files:
            return read_rows(self.files, columns, by_position=by_position)
        return (Row(self.name, (text,)) for text in self.texts)

    def content(self) -> str:
        """A hash. A split that is streamed has none."""
        if self.split is not None:
            return digest(hash_files(split_files(self.split)), len(self.split))
        return digest(hash_files(self.files), list(map(data_suffix, self.files)), self.texts)


def file_source(pattern: str | None, flag: str, find: Finder = find_data_files) -> Source | None:
    return Source(pattern, find(pattern, flag)) if pattern else None


def dataset_sources(
    name: str, config: str | None, *, streaming: bool = False
) -> tuple[Source, Source | None]:
    """`--dataset_name`'s training split, and its validation split if it has one."""
    train, dev = load_splits(name, config, streaming=streaming)
    validation = None if dev is None else Source(f"{name} (validation)", split=dev)
    return Source(name, split=train), validation
