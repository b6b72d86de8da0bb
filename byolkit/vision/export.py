"""An image model's folder, which the backbone's own library loads without byolkit."""

from pathlib import Path
from typing import Any, Protocol

from torch import nn

from byolkit.formats.cards import write_card
from byolkit.formats.stamps import write_stamp
from byolkit.runs import Run
from byolkit.vision.libraries import save_backbone

_USAGE = """\
import torchvision
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import nn
from torchvision import transforms

{loading}

prepare = transforms.Compose([
    {fitting},
    transforms.ToTensor(),
    transforms.Normalize({image_mean}, {image_std}),
])
image = ImageOps.exif_transpose(Image.open("picture.jpg")).convert("RGB")
features = model(prepare(image)[None])
"""
_FITTING = {
    "crop": "transforms.Resize({0}),\n    transforms.CenterCrop({0})",
    "squash": "transforms.Resize(({0}, {0}))",
    "pad": "lambda image: ImageOps.pad(image, ({0}, {0}), Image.Resampling.BILINEAR)",
}
_LOADING = {
    None: '\nmodel.load_state_dict(load_file("model.safetensors"))\nmodel.eval()',
    "timm": ".eval()",
    "transformers": "",
}
_STORED = ("small_stem", "image_size", "image_fit", "image_mean", "image_std", "pixel_range")


class _Settings(Protocol):
    """And those of `_STORED`."""

    arch: str
    init_from: str | None


def export_image_model(
    folder: Path, backbone: nn.Module, options: _Settings, run: Run | None = None
) -> None:
    """With `run`, the card has its step and scores."""
    recipe, named = getattr(backbone, "recipe", None), vars(options)
    settings: dict[str, Any] = {
        name: list(v) if isinstance(v := named[name], tuple) else v for name in _STORED
    }
    library = save_backbone(folder, backbone, settings)
    loading = (recipe or "model = ...  # built as in the run's script") + _LOADING[library]
    fitting = _FITTING[settings["image_fit"]].format(settings["image_size"])
    results, scores = run.report() if run else ({}, {})
    facts = {
        "Architecture": recipe and options.arch,
        "Started from": options.init_from or "random weights",
        "Teacher": named.get("teacher"),
        "Black and white in deep pictures": any(settings["pixel_range"])
        and settings["pixel_range"],
        **results,
    }
    usage = _USAGE.format(loading=loading, fitting=fitting, **settings)
    title, tags = "An image backbone trained with BYOL", ["image-feature-extraction"]
    library, start = library or "torchvision", options.init_from
    write_card(folder, title, facts, usage, tags, library=library, start=start, scores=scores)
    write_stamp(folder, "image", arch=options.arch if recipe else None, **settings)
