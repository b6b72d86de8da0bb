"""Data sets that `datasets` loads: from the Hub, or from a folder in its layout."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from byolkit.base.errors import UserError, refusing
from byolkit.readers.columns import Column
from byolkit.readers.tables import Row, class_names, converted, keyed_rows, with_names

_EVALUATION_SPLITS = ("validation", "valid", "dev")


def load_splits(name: str, config: str | None, *, streaming: bool = False) -> tuple[Any, Any]:
    """The training split, and the validation split or None. A test split is left alone."""
    import datasets

    cure = "Check the name, --dataset_config_name and the connection."
    with refusing(f"--dataset_name: cannot load {name}", cure):
        if (Path(name) / "dataset_dict.json").exists() or (Path(name) / "state.json").exists():
            splits = datasets.load_from_disk(name)
        else:
            splits = datasets.load_dataset(name, config, streaming=streaming)
    if not isinstance(splits, dict):
        return splits, None
    if "train" not in splits and len(splits) > 1:
        raise UserError(
            f"--dataset_name: {name} has no train split, only {', '.join(splits)}. "
            "Export the one that you want, and give it as a file."
        )
    training = splits["train"] if "train" in splits else next(iter(splits.values()))
    others = [splits[split] for split in _EVALUATION_SPLITS if split in splits]
    return training, next((split for split in others if split is not training), None)


def load_shards(builder: str, files: Sequence[Path], flag: str) -> Any:
    """Local files of one of `datasets`' formats, as one split."""
    import datasets

    with refusing(f"{flag}: cannot read {files[0]}", "Unpack it to a folder."):
        return datasets.load_dataset(builder, data_files=list(map(str, files)), split="train")


def split_files(split: Any) -> list[Path]:
    """The Arrow files behind a split that is not streamed."""
    return [Path(entry["filename"]) for entry in split.cache_files]


def split_rows(split: Any, name: str, columns: Sequence[Column]) -> Iterator[Row]:
    classes = class_names(split.features or {})
    numbered = enumerate(_records(split, name), 1)
    records = ((f"{name}, row {n}", with_names(row, classes)) for n, row in numbered)
    return (converted(row, columns) for row in keyed_rows(records, columns))


def _records(split: Any, name: str) -> Iterator[dict[str, Any]]:
    """Sounds and pictures beside the texts stay undecoded."""
    for key, kind in (split.features or {}).items():
        if getattr(kind, "decode", False):
            undecoded = copy.copy(kind)
            undecoded.decode = False
            split = split.cast_column(key, undecoded)
    with refusing(f"{name}: a part cannot be read", "Mend or remove it."):
        yield from split
