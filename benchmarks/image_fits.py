"""Which way of making an image square costs an ImageNet classifier least.

    python benchmarks/image_fits.py --photos photos

The photos are ImageNet's, and each file's name starts with its class, as in n01440764_tench.JPEG.
"""

from dataclasses import dataclass
from pathlib import Path

import timm
import torch
from PIL import Image
from timm.data import ImageNetInfo

from byolkit.core.console import format_table
from byolkit.core.errors import plain_errors
from byolkit.core.options import option, parse_options
from byolkit.core.runs.hardware import keep_freed_memory
from byolkit.vision.reading import ImageReader
from byolkit.vision.settings import ImageSettings
from byolkit.vision.tensors import normalize

_LONG_ASPECT = 1.45  # from 3:2 on


@dataclass(frozen=True)
class Options:
    """The data."""

    photos: Path = option(..., "The folder of photos.")
    models: tuple[str, ...] = option(("resnet18.a1_in1k", "resnet50.a1_in1k"), "timm's names.")


@torch.no_grad()
def main(options: Options) -> None:
    keep_freed_memory()
    paths = sorted(options.photos.iterdir())
    classes = ImageNetInfo().label_names()
    truth = torch.tensor([classes.index(path.name.partition("_")[0]) for path in paths])
    sizes = [Image.open(path).size for path in paths]
    is_long = torch.tensor([max(size) >= _LONG_ASPECT * min(size) for size in sizes])
    rows = [
        ["model", "fit", "top-1", "probability of the class", f"in {is_long.sum()} long photos"]
    ]
    for name in options.models:
        model = timm.create_model(name, pretrained=True).eval()
        config = timm.data.resolve_model_data_config(model)
        for fit in ("crop", "squash", "pad"):
            reader = ImageReader(ImageSettings(image_size=config["input_size"][-1], image_fit=fit))
            images = torch.stack([item.content for item in reader.read(paths)])
            batches = normalize(images, config["mean"], config["std"]).split(8)
            probabilities = torch.cat([model(batch) for batch in batches]).softmax(1)
            right = probabilities[range(len(paths)), truth]
            figures = (probabilities.argmax(1) == truth).float(), right, right[is_long]
            rows.append([name, fit, *(f"{figure.mean():.3f}" for figure in figures)])
    print(format_table(rows))


if __name__ == "__main__":
    with plain_errors():
        main(parse_options(Options, description=__doc__))
