"""A plain torch Dataset as the loaders need it: fingerprinted, and seeded for each example."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Generic, Protocol, TypeVar

import numpy as np
import torch

from byolkit.core.errors import UserError
from byolkit.core.pt.seeding import host_generators_restored, seed_host

_FINGERPRINTED_EXAMPLES = 100  # each may be a file to decode

Example = TypeVar("Example", covariant=True)


class MapDataset(Protocol[Example]):
    """A map-style torch Dataset, a list, or anything else with a length and indices."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...


class DatasetExamples(Generic[Example]):
    """The `Examples` of a Dataset. The loaders wrap a Dataset in it by themselves."""

    def __init__(self, dataset: MapDataset[Example]) -> None:
        if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
            raise UserError(
                f"{type(dataset).__name__} cannot be read by index, so a resume would not find its "
                "place. Give it __len__ and __getitem__."
            )
        if len(dataset) == 0:
            raise UserError(f"the {type(dataset).__name__} holds no examples. Check its source.")
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, indices: Sequence[int]) -> list[Example]:
        return [self.dataset[index] for index in indices]

    @cached_property
    def fingerprint(self) -> str:
        """The dataset's own `fingerprint`, or else a hash of its length and of some examples."""
        if hasattr(self.dataset, "fingerprint"):
            return str(self.dataset.fingerprint)
        content = hashlib.sha256(str(len(self)).encode())
        spread = np.linspace(0, len(self) - 1, min(len(self), _FINGERPRINTED_EXAMPLES))
        with host_generators_restored():
            for index in spread.round().astype(int).tolist():
                seed_host(index)
                for piece in _content_of(self.dataset[index]):
                    content.update(piece)
        return content.hexdigest()[:24]


def _content_of(value: object) -> Iterator[bytes]:
    """An object of an unknown class counts only by its class, since its repr may be an address."""
    if isinstance(value, torch.Tensor):
        yield value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, str | bytes | int | float | None):
        yield repr(value).encode()
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _content_of(item)
    elif dataclasses.is_dataclass(value):
        yield from _content_of([getattr(value, f.name) for f in dataclasses.fields(value)])
    elif hasattr(value, "__array_interface__"):  # an array, or a PIL image
        array = np.asarray(value)
        yield from _content_of(array.tolist() if array.dtype.hasobject else array.tobytes())
    else:
        yield type(value).__name__.encode()
