"""A backbone from wherever it is: a run, a weights file, torchvision, timm or transformers.

A backbone is any module from normalised images of shape (batch, 3, size, size) to features of
shape (batch, features).
"""

import inspect
import re
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import torchvision
from safetensors.torch import load_file
from torch import Tensor, nn

from byolkit.core.errors import UserError, refusing, suggestion
from byolkit.evaluator import evaluation_mode
from byolkit.formats.models import model_folder, stored_image_settings
from byolkit.hub.files import model_file
from byolkit.vision.pretrained import (
    TransformersBackbone,
    default_statistics,
    library_settings,
    set_loading_code,
    timm_backbone,
)
from byolkit.vision.settings import ImageSettings, StatedSettings

_CLASSIFIER_PREFIXES = ("fc.", "classifier.", "head.", "heads.", "aux", "AuxLogits.")


class ModelSource(NamedTuple):
    """Where a backbone's weights are, and what its files say about it."""

    path: str  # or a name on the Hub; empty for random weights
    stated: StatedSettings
    flag: str  # the option that named it, for messages

    def baseline_settings(self, used: ImageSettings) -> ImageSettings:
        """Return the settings that embed.py would give this model, in a run that has `used`."""
        if not self.path:
            return used
        settings = replace(used, image_fit=ImageSettings.image_fit)
        return replace(replace(settings, **self.stated), pixel_range=used.pixel_range)

    def load(self, settings: ImageSettings) -> nn.Module:
        backbone = self._build(settings)
        feature_size(backbone, settings.image_size)  # refuses a size that it cannot take
        return backbone

    def _build(self, settings: ImageSettings) -> nn.Module:
        arch = settings.arch
        stated_arch = self.stated.get("arch", "")
        if stated_arch.startswith("transformers/") and arch != stated_arch:
            raise UserError(
                f"{self.flag}: {self.path} is a {stated_arch}, and not a {arch}. Leave --arch out."
            )
        if arch == stated_arch and arch.startswith(("transformers/", "timm/")):
            if settings.small_stem and not self.stated.get("small_stem"):
                raise _no_small_stem(arch)
            if arch.startswith("timm/"):
                return timm_backbone(arch, settings.image_size, self.path)
            return TransformersBackbone(self.path, self.flag)
        backbone = build_backbone(arch, settings.image_size, small_stem=settings.small_stem)
        load_backbone_weights(backbone, self.path, arch, self.flag)
        return backbone


def find_model(name: str | Path | None, flag: str, job: str = "train") -> ModelSource:
    """Find out what a name means, without loading any weights. None means random weights."""
    if not name:
        return ModelSource("", {}, flag)
    path = model_folder(str(name), flag, job)
    if _names_torchvision_weights(path):
        return ModelSource(path, default_statistics() | {"image_size": 224}, flag)
    stated = StatedSettings(**stored_image_settings(Path(path)))  # type: ignore[typeddict-item]
    return ModelSource(path, stated or library_settings(path, flag), flag)


def looks_trained(backbone: nn.Module) -> bool:
    """A norm's gains and variances all start equal, and only training sets them apart."""
    norms = (module for module in backbone.modules() if "Norm" in type(module).__name__)
    tensors = (getattr(norm, name, None) for norm in norms for name in ("weight", "running_var"))
    return any(torch.is_tensor(tensor) and bool(tensor.min() < tensor.max()) for tensor in tensors)


def has_batch_norm(backbone: nn.Module) -> bool:
    return any(isinstance(module, nn.BatchNorm2d) for module in backbone.modules())


@torch.no_grad()
def feature_size(backbone: nn.Module, image_size: int) -> int:
    """Return the length of the backbone's feature vector, found by one forward."""
    with _refusing_size(image_size), evaluation_mode(backbone):
        return backbone(torch.zeros(2, 3, image_size, image_size)).shape[1]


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
    """Build `small_cnn`, a torchvision model or `timm/NAME`, with random weights."""
    if arch.startswith("timm/"):
        if small_stem:
            raise _no_small_stem(arch)
        return timm_backbone(arch, image_size)
    known = ["small_cnn", *torchvision.models.list_models(torchvision.models)]
    if arch not in known:
        hint = suggestion(arch, known) or " Name small_cnn, a torchvision model, or timm/NAME."
        raise UserError(f"--arch: unknown model {arch!r}.{hint}")
    if arch == "small_cnn":
        model = small_cnn()
        code = [inspect.getsource(small_cnn), "model = small_cnn()"]
    else:
        model, code = _torchvision_backbone(arch, image_size)
    if small_stem:
        if not isinstance(model, torchvision.models.ResNet):
            raise _no_small_stem(arch)
        model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
        code.append("model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)")
        code.append("model.maxpool = nn.Identity()")
    set_loading_code(model, "\n".join(code))
    return model


def load_backbone_weights(
    backbone: nn.Module, source: str | Path | None, arch: str, flag: str = "--init_from"
) -> None:
    """Load from a run or its model, a weights file, torchvision's weights by name, or the Hub."""
    if not source:
        return
    cure = "Name a run, a .safetensors or .pth file, torchvision's DEFAULT, or a Hub model."
    with refusing(f"{flag}: cannot load {source}", cure):
        weights = _read_weights(model_folder(str(source), flag, "train"), arch)
    current = backbone.state_dict()
    missing = [n for n in current if n not in weights and not n.endswith("num_batches_tracked")]
    extra = [n for n in weights if n not in current and not n.startswith(_CLASSIFIER_PREFIXES)]
    reshaped = [n for n in current if n in weights and weights[n].shape != current[n].shape]
    if differing := missing + extra + reshaped:
        raise UserError(
            f"{flag}: {source} is another network than this {arch} ({len(differing)} tensors "
            f"differ, such as {differing[0]}). Leave --arch out, or give the --arch, --small_stem "
            "and --image_size that it had."
        )
    backbone.load_state_dict({name: weights.get(name, value) for name, value in current.items()})


def _torchvision_backbone(arch: str, size: int) -> tuple[nn.Module, list[str]]:
    """Return the model without its last layer, and the lines of Python that build it."""
    without_side_heads = {"aux_logits": False, "init_weights": True}
    arguments_by_family: dict[str, dict] = {
        "vit": {"image_size": size},
        "maxvit": {"input_size": (size, size)},
        "googlenet": without_side_heads,
        "inception": without_side_heads,
    }
    arguments = arguments_by_family.get(arch.partition("_")[0], {})
    with _refusing_size(size):
        model = torchvision.models.get_model(arch, **arguments)
    layers = [n for n, module in model.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    model.set_submodule(layers[-1], nn.Identity())
    written = ", ".join(f"{name}={value}" for name, value in arguments.items())
    return model, [
        f"model = torchvision.models.{arch}({written})",
        f'model.set_submodule("{layers[-1]}", nn.Identity())',
    ]


def _read_weights(source: str, arch: str) -> dict[str, Tensor]:
    if _names_torchvision_weights(source):
        choices = torchvision.models.get_model_weights(arch)
        return dict(choices[source.upper()].get_state_dict(check_hash=True, weights_only=True))
    if Path(source).is_file() and not source.endswith(".safetensors"):
        saved = torch.load(source, map_location="cpu", weights_only=True)
        saved = saved.get("state_dict", saved.get("model", saved))
        return {name.removeprefix("module."): value for name, value in saved.items()}
    return load_file(model_file(source, "model.safetensors") or source)


def _names_torchvision_weights(name: str) -> bool:
    return bool(re.fullmatch(r"DEFAULT|IMAGENET1K_\w+", name.upper())) and not Path(name).exists()


def _refusing_size(size: int) -> AbstractContextManager[None]:
    fault = f"this --arch cannot take --image_size {size}"
    return refusing(fault, "Try 224.", AssertionError, RuntimeError, ValueError)


def _no_small_stem(arch: str) -> UserError:
    return UserError(f"--small_stem is for ResNets of torchvision, and not {arch}. Leave it out.")
