"""A backbone from wherever it is: a run, a weights file, torchvision, timm or transformers."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from byolkit.base.errors import UserError
from byolkit.formats.models import model_folder, stored_image_settings
from byolkit.pt.optimizers import freeze_unused
from byolkit.vision import backbones, libraries

Settings = dict[str, Any]  # what a model stores, with the keys of USUAL

USUAL: Settings = {"arch": "resnet18", "small_stem": False, "image_size": 224, **libraries.IMAGENET}
USUAL |= {"image_fit": "squash", "pixel_range": ()}


class Found(NamedTuple):
    source: str  # empty for random weights
    own: Settings  # as far as its files tell
    flag: str

    def untouched(self, used: Settings) -> Settings:
        """The settings that it has by default, where a run gives it those `used`."""
        own = {"image_fit": USUAL["image_fit"], **self.own, "pixel_range": used["pixel_range"]}
        return used | own if self.source else used

    def load(self, settings: Settings) -> nn.Module:
        source, own, flag = self.source, self.own.get("arch", ""), self.flag
        arch, size = settings["arch"], settings["image_size"]
        backbone: nn.Module
        if own.startswith("transformers/"):
            if arch != own:
                raise UserError(f"{flag}: {source} is a {own}, and no {arch}. Leave --arch out.")
            backbone = libraries.TransformersBackbone(source, flag)
        elif arch == own and arch.startswith("timm/"):
            backbone = libraries.timm_backbone(arch, size, source)
        else:
            backbone = backbones.build_backbone(arch, size, small_stem=settings["small_stem"])
            backbones.load_backbone_weights(backbone, source, arch, flag)
        backbones.feature_size(backbone, size)  # refuses a size that it cannot take
        freeze_unused(backbone, lambda: backbone(torch.zeros(1, 3, size, size)))
        return backbone


def find_model(name: str | Path | None, flag: str) -> Found:
    """What a name means, without loading any weights."""
    if not name:
        return Found("", {}, flag)
    source = model_folder(str(name), flag, "train")
    if backbones.is_torchvisions(source):
        return Found(source, {"image_size": 224, **libraries.IMAGENET}, flag)
    own = stored_image_settings(Path(source)) or libraries.library_settings(source, flag)
    return Found(source, own, flag)


def looks_trained(backbone: nn.Module) -> bool:
    """A norm's gains and variances all start alike, and only training sets them apart."""
    norms = (module for module in backbone.modules() if "Norm" in type(module).__name__)
    states = (getattr(norm, name, None) for norm in norms for name in ("weight", "running_var"))
    return any(torch.is_tensor(state) and bool(state.min() < state.max()) for state in states)
