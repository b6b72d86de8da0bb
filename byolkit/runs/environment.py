"""What a run ran on, for environment.json."""

import platform
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import byolkit

_TORCH = ("torch", "torchvision", "accelerate", "transformers", "tokenizers", "datasets", "numpy")
_TENSORFLOW = ("tensorflow", "tensorflow-cpu", "keras")


def describe_environment(script: Path, hardware: Mapping[str, str]) -> dict[str, object]:
    versions = {}
    for package in _TORCH + _TENSORFLOW:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "byolkit": byolkit.__version__,
        "script": script.name,
        "git_commit": _git_commit(script.parent),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "versions": versions,
        **hardware,
    }


def _git_commit(folder: Path) -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None
