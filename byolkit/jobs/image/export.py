"""An image model's folder, which the backbone's own library loads without byolkit."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, nn

from byolkit.core.runs import Run
from byolkit.encoders.pretrained import quietly
from byolkit.formats.manifests import write_manifest
from byolkit.hub.cards import write_card
from byolkit.vision.backbones import ModelSource
from byolkit.vision.pretrained import Config, TransformersBackbone, processor_config
from byolkit.vision.settings import ImageSettings

_USAGE = """\
import torchvision
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import nn
from torchvision import transforms

{loading}

prepare = transforms.Compose([
    {resizing},
    transforms.ToTensor(),
    transforms.Normalize({settings.image_mean}, {settings.image_std}),
])
image = ImageOps.exif_transpose(Image.open("image.jpg")).convert("RGB")
features = model(prepare(image)[None])
"""
_LOADING_WEIGHTS = '\nmodel.load_state_dict(load_file("model.safetensors"))\nmodel.eval()'
_RESIZING = {
    "crop": "transforms.Resize({size}),\n    transforms.CenterCrop({size})",
    "squash": "transforms.Resize(({size}, {size}))",
    "pad": "lambda image: ImageOps.pad(image, ({size}, {size}), Image.Resampling.BILINEAR)",
}
_TIMM_CROP_MODES = {"crop": "center", "squash": "squash", "pad": "border"}


@dataclass(frozen=True)
class ImageModel:
    """A backbone with its settings: what a run scores and exports."""

    backbone: nn.Module
    settings: ImageSettings
    # For the model card:
    run: Run
    base_model: str | None
    teacher: str | None

    def describe(self) -> str:
        weights = sum(weight.numel() for weight in self.backbone.parameters())
        return f"{self.settings.arch} ({weights / 1e6:.1f}M weights) at {self.settings.describe()}"

    def loaded_from(self, source: ModelSource, settings: ImageSettings) -> "ImageModel":
        """Return another model of the same run, such as its base model."""
        return replace(self, backbone=source.load(settings), settings=settings)

    def export(self, folder: Path) -> None:
        """Write the model in the format of the library that the backbone came from."""
        # A backbone that an edited script has built has no such code, and no name to be built by.
        known_code = getattr(self.backbone, "loading_code", None)
        code = known_code or "model = ...  # built as in the run's script"
        if isinstance(self.backbone, TransformersBackbone):
            library = "transformers"
            network = self.backbone.model
            with quietly():
                network.save_pretrained(folder, state_dict=_weights(network))
            (folder / "preprocessor_config.json").write_text(processor_config(self.settings))
        elif timm_config := getattr(self.backbone, "timm_config", None):
            library = "timm"
            save_file(_weights(self.backbone), folder / "model.safetensors")
            (folder / "config.json").write_text(_timm_config_json(timm_config, self.settings))
        else:
            library = "torchvision"
            save_file(_weights(self.backbone), folder / "model.safetensors")
            code += _LOADING_WEIGHTS
        arch = self.settings.arch if known_code else None
        self._write_card(folder, library, arch, code)
        write_manifest(folder, "image", **self.settings.as_dict() | {"arch": arch})

    def _write_card(self, folder: Path, library: str, arch: str | None, code: str) -> None:
        settings = self.settings
        results, scores = self.run.report()
        is_local = self.teacher and Path(self.teacher).exists()  # then its path may be private
        facts = {
            "Architecture": arch,
            "Black and white, if deep": settings.pixel_range if any(settings.pixel_range) else None,
            "Teacher": "a local model" if is_local else self.teacher,
            **results,
        }
        resizing = _RESIZING[settings.image_fit].format(size=settings.image_size)
        write_card(
            folder,
            "An image backbone trained with BYOL",
            facts,
            _USAGE.format(loading=code, resizing=resizing, settings=settings),
            ["image-feature-extraction"],
            library=library,
            base_model=self.base_model,
            scores=scores,
        )


def _weights(network: nn.Module) -> dict[str, Tensor]:
    return {name: value.cpu().contiguous() for name, value in network.state_dict().items()}


def _timm_config_json(config: Config, settings: ImageSettings) -> str:
    data_config = {
        "mean": settings.image_mean,
        "std": settings.image_std,
        "num_classes": 0,
        "input_size": [3, settings.image_size, settings.image_size],
        "crop_pct": 1.0,
        "interpolation": "bilinear",
        "crop_mode": _TIMM_CROP_MODES[settings.image_fit],
        **config["pretrained_cfg"],
    }
    return json.dumps({**config, "pretrained_cfg": data_config}, indent=2)
