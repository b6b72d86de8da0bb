"""An image model's folder, which the backbone's own library loads without byolkit."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import nn

from byolkit.core.manifests import write_manifest
from byolkit.core.runs import Run
from byolkit.encoders.pretrained import quietly
from byolkit.hub.cards import write_card
from byolkit.vision.backbones import Settings
from byolkit.vision.pretrained import TransformersBackbone, processor_config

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
image = ImageOps.exif_transpose(Image.open("image.jpg")).convert("RGB")
features = model(prepare(image)[None])
"""
_FITTING = {
    "crop": "transforms.Resize({0}),\n    transforms.CenterCrop({0})",
    "squash": "transforms.Resize(({0}, {0}))",
    "pad": "lambda image: ImageOps.pad(image, ({0}, {0}), Image.Resampling.BILINEAR)",
}
Name = str | None
_TIMMS_FITS = {"crop": "center", "squash": "squash", "pad": "border"}


def export_image_model(
    folder: Path, backbone: nn.Module, settings: Settings, run: Run, start: Name, teacher: Name
) -> None:
    """In the format of the library that the backbone came from."""
    inner: Any = backbone.model if isinstance(backbone, TransformersBackbone) else backbone
    weights = {name: value.cpu().contiguous() for name, value in inner.state_dict().items()}
    recipe, size = getattr(backbone, "recipe", None), settings["image_size"]
    loading = recipe or "model = ...  # built as in the run's script"
    if inner is not backbone:
        library = "transformers"
        with quietly():
            inner.save_pretrained(folder, state_dict=weights)
        (folder / "preprocessor_config.json").write_text(processor_config(settings))
    elif config := getattr(inner, "timm_config", None):
        library, loading = "timm", f"{loading}.eval()"
        save_file(weights, folder / "model.safetensors")
        data = {"mean": settings["image_mean"], "std": settings["image_std"], "num_classes": 0}
        data |= {"input_size": [3, size, size], "crop_pct": 1.0, "interpolation": "bilinear"}
        data |= {"crop_mode": _TIMMS_FITS[settings["image_fit"]], **config["pretrained_cfg"]}
        (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": data}, indent=2))
    else:
        library = "torchvision"
        loading += '\nmodel.load_state_dict(load_file("model.safetensors"))\nmodel.eval()'
        save_file(weights, folder / "model.safetensors")

    settings = settings | {"arch": recipe and settings["arch"]}
    (results, scores), ends = run.report(), settings["pixel_range"]
    facts = {"Architecture": settings["arch"], "Black and white, if deep": any(ends) and ends}
    fitting = _FITTING[settings["image_fit"]].format(size)
    usage = _USAGE.format(loading=loading, fitting=fitting, **settings)
    title, tags = "An image backbone trained with BYOL", ["image-feature-extraction"]
    is_local = teacher and Path(teacher).exists()
    facts |= {"Teacher": "a local model" if is_local else teacher, **results}
    write_card(folder, title, facts, usage, tags, library=library, start=start, scores=scores)
    write_manifest(folder, "image", **settings)
