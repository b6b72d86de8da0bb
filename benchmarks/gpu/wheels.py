"""The packages that an offline GPU machine lacks: fetching them here, and unpacking them there.

    make gpu-wheels GPU_PYTHON=3.12

Such a machine is taken to have torch, transformers and their like. This module needs nothing but
the standard library, since it runs before the others can be imported.
"""

import argparse
import re
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

WHEELS = Path(__file__).resolve().parents[2] / ".gpu-wheels"

_ON_ANY_GPU_MACHINE = """
    accelerate huggingface-hub jinja2 joblib lxml markdown-it-py numpy pillow psutil pyarrow pyyaml
    regex requests rich safetensors scikit-learn scipy setuptools tensorboard threadpoolctl tifffile
    timm tokenizers torch torchvision tqdm transformers typing-extensions
"""
_NOT_NEEDED = "datasets imagecodecs"  # they are large, and the check reads no such input
_GLIBC_VERSIONS = (17, 24, 27, 28, 31, 34)  # pip matches each exactly


def fetch(python: str) -> None:
    """Download the versions that are installed here, for this Python on Linux x86-64."""
    platforms = [f"manylinux_2_{glibc}_x86_64" for glibc in _GLIBC_VERSIONS]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    command += ["--only-binary=:all:", f"--python-version={python}", f"--dest={WHEELS}"]
    command += [f"--platform={platform}" for platform in [*platforms, "manylinux2014_x86_64"]]
    shutil.rmtree(WHEELS, ignore_errors=True)
    subprocess.run([*command, *_missing_requirements(python)], check=True)
    (WHEELS / ".gitignore").write_text("*\n")
    sizes = [wheel.stat().st_size for wheel in WHEELS.glob("*.whl")]
    print(f"{WHEELS} holds {len(sizes)} wheels, of {sum(sizes) / 2**20:.0f} MiB in all.")


def unpack(folder: Path) -> None:
    """Make the fetched packages importable, if they are not installed. Nothing is installed."""
    for wheel in WHEELS.glob("*.whl"):
        name = wheel.name.partition("-")[0]
        if not any(metadata.distributions(name=name)):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
    sys.path.append(str(folder))


def _missing_requirements(python: str) -> list[str]:
    """byolkit's dependencies and theirs, short of those that the machine has."""
    import tomllib

    from packaging.requirements import Requirement

    project = tomllib.loads((WHEELS.parent / "pyproject.toml").read_text())["project"]
    waiting = list(project["dependencies"])
    seen = {*_ON_ANY_GPU_MACHINE.split(), *_NOT_NEEDED.split()}
    target = {"python_version": python, "sys_platform": "linux", "extra": ""}
    pinned = []
    while waiting:
        requirement = Requirement(waiting.pop())
        name = re.sub(r"[-_.]+", "-", requirement.name).lower()
        if name not in seen and (not requirement.marker or requirement.marker.evaluate(target)):
            seen.add(name)
            pinned.append(f"{name}=={metadata.version(name)}")
            waiting += metadata.requires(name) or []
    return pinned


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fetch what an offline GPU machine lacks.")
    parser.add_argument("--python", default="3.12", help="That machine's version of Python.")
    fetch(parser.parse_args().python)
