"""Finding a module's tensors in its export, so that a checkpoint need not hold them twice.

They are found by their values. An export may rename a tensor, merge an adapter into it, round it or
leave it out, and then that tensor is simply not found.
"""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

Places = dict[str, list[str]]  # for a tensor's name: the file that holds it, and its key there

_OPENING_VALUES = 4  # enough to tell most tensors of one shape apart


def locate_tensors(entries: Mapping[str, object], folder: Path) -> Places:
    """The places of those `entries` that the folder's safetensors files hold exactly."""
    if not entries:
        return {}
    candidates = defaultdict(list)
    for file in sorted(folder.rglob("*.safetensors")):
        for key, stored in load_file(file).items():
            candidates[_signature(stored)].append((file.relative_to(folder), key, stored))
    places = {}
    for name, value in entries.items():
        if not isinstance(value, Tensor):
            continue
        tensor = value.cpu()
        for file, key, stored in candidates[_signature(tensor)]:
            if torch.equal(tensor, stored):
                places[name] = [file.as_posix(), key]
                break
    return places


def read_located(places: Places, folder: Path) -> dict[str, Tensor]:
    files = {file: load_file(folder / file) for file in {file for file, _ in places.values()}}
    return {name: files[file][key] for name, (file, key) in places.items()}


def _signature(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, *tensor.flatten()[:_OPENING_VALUES].tolist()
