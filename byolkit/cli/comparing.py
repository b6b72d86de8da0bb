"""Where two runs first differ, bit for bit."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors

from byolkit.checkpoints import checkpoint_step, list_checkpoints
from byolkit.core.manifests import read_any_manifest

_TIMINGS = ("step_seconds", "data_seconds", "tokens_per_second", "examples_per_second")


class Place(NamedTuple):
    step: int
    name: str  # of a tensor or of a logged number


class RunContents(NamedTuple):
    """All that a run has computed. It is small, so the run's folder need not be kept."""

    tensors: dict[Place, str]  # a hash of each
    numbers: dict[Place, object]


class Difference(NamedTuple):
    step: int
    description: str


def read_contents(run: Path) -> RunContents:
    """Of the run's checkpoints, its `best/` and `model/`, and its log."""
    folders = {path: checkpoint_step(path) for path in list_checkpoints(run)}
    for path in (run / "best", run / "model"):
        if manifest := read_any_manifest(path):
            folders[path] = manifest["step"]
    tensors = {}
    for folder, step in folders.items():
        for file, name, content in _tensors_in(folder):
            place = Place(step, f"{name} (in {file.relative_to(run)})")
            tensors[place] = hashlib.sha256(content).hexdigest()

    numbers: dict[Place, object] = {}
    for line in (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines():
        record = json.loads(line)
        step = record.pop("step")
        numbers |= {Place(step, name): v for name, v in record.items() if name not in _TIMINGS}
    results = json.loads((run / "results.json").read_bytes())
    numbers |= {Place(results["step"], f"the final {name}"): v for name, v in results.items()}
    return RunContents(tensors, numbers)


def first_differences(expected: RunContents, found: RunContents) -> list[Difference]:
    """The first tensor and the first logged number that differ, the earlier step first."""
    differences = []
    if place := _first_unequal(expected.tensors, found.tensors):
        differences.append(Difference(place.step, f"the tensor {place.name} differs"))
    if place := _first_unequal(expected.numbers, found.numbers):
        values = f"{found.numbers.get(place)} in place of {expected.numbers.get(place)}"
        differences.append(Difference(place.step, f"{place.name} is {values}"))
    return sorted(differences, key=lambda difference: difference.step)


def _first_unequal(first: Mapping[Place, object], second: Mapping[Place, object]) -> Place | None:
    unequal = [place for place in {**first, **second} if first.get(place) != second.get(place)]
    return min(unequal, key=lambda place: place.step, default=None)


def _tensors_in(folder: Path) -> Iterator[tuple[Path, str, bytes]]:
    """Each tensor's file, name and bytes. The exported weights come first."""
    for file in sorted(folder.rglob("*.safetensors")):
        tensors = dict(safetensors.deserialize(file.read_bytes()))
        yield from ((file, name, tensors[name]["data"]) for name in sorted(tensors))
    for file in sorted(folder.glob("training_state.pt")):
        import torch

        state = torch.load(file, map_location="cpu", weights_only=True)
        yield from ((file, name, content) for name, content in _nested_tensors(state, ""))


def _nested_tensors(value: object, name: str) -> Iterator[tuple[str, bytes]]:
    import torch

    if isinstance(value, torch.Tensor):
        flat = value.detach().flatten().contiguous()
        yield name, flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _nested_tensors(item, f"{name}.{key}" if name else str(key))
