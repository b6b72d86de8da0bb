"""A backbone from wherever it is: a run, a weights file, torchvision, timm or transformers."""

import inspect
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchvision
from safetensors.torch import load_file
from torch import Tensor, nn

from byolkit.core.errors import UserError, refusing, suggestion
from byolkit.core.pt.optimizers import freeze_unused
from byolkit.evaluator import evaluation_mode
from byolkit.formats.models import model_folder, stored_image_settings
from byolkit.hub.files import model_file
from byolkit.vision.pretrained import (
    IMAGENET,
    TransformersBackbone,
    library_settings,
    timm_backbone,
)

Settings = dict[str, Any]  # what a model stores, with the keys of USUAL

USUAL: Settings = {"arch": "resnet18", "small_stem": False, "image_size": 224, **IMAGENET}
USUAL |= {"image_fit": "squash", "pixel_range": ()}
_CLASSIFIERS = ("fc.", "classifier.", "head.", "heads.", "aux", "AuxLogits.")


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
            backbone = TransformersBackbone(source, flag)
        elif arch == own and arch.startswith("timm/"):
            backbone = timm_backbone(arch, size, source)
        else:
            backbone = build_backbone(arch, size, small_stem=settings["small_stem"])
            load_backbone_weights(backbone, source, arch, flag)
        feature_size(backbone, size)  # refuses a size that it cannot take
        freeze_unused(backbone, lambda: backbone(torch.zeros(1, 3, size, size)))
        return backbone


def find_model(name: str | Path | None, flag: str, job: str = "train") -> Found:
    """What a name means, without loading any weights."""
    if not name:
        return Found("", {}, flag)
    source = model_folder(str(name), flag, job)
    if _is_torchvisions(source):
        return Found(source, {"image_size": 224, **IMAGENET}, flag)
    own = stored_image_settings(Path(source)) or library_settings(source, flag)
    return Found(source, own, flag)


def looks_trained(backbone: nn.Module) -> bool:
    """A norm's gains and variances all start alike, and only training sets them apart."""
    norms = (module for module in backbone.modules() if "Norm" in type(module).__name__)
    states = (getattr(norm, name, None) for norm in norms for name in ("weight", "running_var"))
    return any(torch.is_tensor(state) and bool(state.min() < state.max()) for state in states)


def small_cnn() -> nn.Module:
    def block(inputs: int, outputs: int, kernel: int, stride: int = 1) -> tuple[nn.Module, ...]:
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
        return convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)

    return nn.Sequential(
        *block(3, 64, 4, stride=2),
        nn.MaxPool2d(2),
        *block(64, 128, 3),
        nn.MaxPool2d(2),
        *block(128, 256, 3),
        *block(256, 512, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


def build_backbone(arch: str, image_size: int, *, small_stem: bool = False) -> nn.Module:
    """An untrained network from images to one feature vector each.

    Its `recipe` attribute is the Python that builds the same network without byolkit.
    """
    if arch.startswith("timm/") and not small_stem:
        return timm_backbone(arch, image_size)
    known = ["small_cnn", *torchvision.models.list_models(torchvision.models)]
    if arch not in known:
        hint = suggestion(arch, known) or " Name small_cnn, a torchvision model, or timm/NAME."
        raise UserError(f"--arch: unknown model {arch!r}.{hint}")
    model: Any
    if arch == "small_cnn":
        model, recipe = small_cnn(), [inspect.getsource(small_cnn), "model = small_cnn()"]
    else:
        model, recipe = _torchvision_backbone(arch, image_size)
    if small_stem:
        if not isinstance(model, torchvision.models.ResNet):
            raise UserError(f"--small_stem is for ResNets, and {arch} is none. Leave it out.")
        model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
        recipe.append("model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)")
        recipe.append("model.maxpool = nn.Identity()")
    model.recipe = "\n".join(recipe)
    return model


def _torchvision_backbone(arch: str, size: int) -> tuple[nn.Module, list[str]]:
    needs: Settings = {"vit": {"image_size": size}, "maxvit": {"input_size": (size, size)}}
    needs["googlenet"] = needs["inception"] = {"aux_logits": False, "init_weights": True}
    settings = needs.get(arch.partition("_")[0], {})
    with _taking_size(size):
        model = torchvision.models.get_model(arch, **settings)
    *_, last = (n for n, part in model.named_modules() if isinstance(part, nn.Linear | nn.Conv2d))
    model.set_submodule(last, nn.Identity())
    arguments = ", ".join(f"{name}={value}" for name, value in settings.items())
    built = f"model = torchvision.models.{arch}({arguments})"
    return model, [built, f'model.set_submodule("{last}", nn.Identity())']


@torch.no_grad()
def feature_size(backbone: nn.Module, image_size: int) -> int:
    with _taking_size(image_size), evaluation_mode(backbone):
        return backbone(torch.zeros(2, 3, image_size, image_size)).shape[1]


def _taking_size(size: int) -> AbstractContextManager[None]:
    fault = f"this --arch cannot take --image_size {size}"
    return refusing(fault, "Try 224.", AssertionError, RuntimeError, ValueError)


def _is_torchvisions(name: str) -> bool:
    return bool(re.fullmatch(r"DEFAULT|IMAGENET1K_\w+", name.upper())) and not Path(name).exists()


def load_backbone_weights(
    backbone: nn.Module, source: str | Path | None, arch: str, flag: str = "--init_from"
) -> None:
    """From a run or its model, a weights file, torchvision's weights by name, or the Hub."""
    if not source:
        return
    cure = "Name a run, a .safetensors or .pth file, torchvision's DEFAULT, or a Hub model."
    with refusing(f"{flag}: cannot load {source}", cure):
        weights = _read_weights(model_folder(str(source), flag, "train"), arch)
    own = backbone.state_dict()
    missing = [n for n in own if n not in weights and not n.endswith("num_batches_tracked")]
    extra = [name for name in weights if name not in own and not name.startswith(_CLASSIFIERS)]
    reshaped = [name for name in own if name in weights and weights[name].shape != own[name].shape]
    if odd := missing + extra + reshaped:
        raise UserError(
            f"{flag}: {source} is another network than this {arch} ({len(odd)} tensors differ, "
            f"such as {odd[0]}). Leave --arch out, or give the --arch, --small_stem and "
            "--image_size that it had."
        )
    backbone.load_state_dict({name: weights.get(name, value) for name, value in own.items()})


def _read_weights(source: str, arch: str) -> dict[str, Tensor]:
    if _is_torchvisions(source):
        choices = torchvision.models.get_model_weights(arch)
        return dict(choices[source.upper()].get_state_dict(check_hash=True, weights_only=True))
    if Path(source).is_file() and not source.endswith(".safetensors"):
        saved = torch.load(source, map_location="cpu", weights_only=True)
        saved = saved.get("state_dict", saved.get("model", saved))
        return {name.removeprefix("module."): value for name, value in saved.items()}
    return load_file(model_file(source, "model.safetensors") or source)
