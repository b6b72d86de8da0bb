"""A backbone from wherever it is: a run, a weights file, torchvision, timm or transformers."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from byolkit.base.errors import UserError
from byolkit.formats.models import stored_image_settings
from byolkit.pt.optimizers import freeze_unused
from byolkit.vision.backbones import build_backbone, feature_size, load_backbone_weights
from byolkit.vision.libraries import TransformersBackbone, library_settings, timm_backbone


class _Start(Protocol):
    do_train: bool
    init_from: str | None
    arch: str
    small_stem: bool
    image_size: int

    def settle(self, **defaults: Any) -> None: ...


def start_backbone(options: _Start, checkpoint: Path | None) -> nn.Module:
    """The checkpoint's, `--init_from`'s or a new one. Options that it knows default to its own."""
    source = _folder_of(str(checkpoint or options.init_from or ""))
    own = model_settings(source) if source else {}
    if options.do_train and not checkpoint:  # new pictures have a scale of their own
        own.pop("pixel_range", None)
    options.settle(**own)
    backbone = load_backbone(source, vars(options), "--init_from")
    feature_size(backbone, options.image_size)  # refuses a size that it cannot take
    side = options.image_size
    freeze_unused(backbone, lambda: backbone(torch.zeros(1, 3, side, side)))
    return backbone


def model_settings(source: str) -> dict[str, Any]:
    """The architecture, size and normalisation, as far as the model's files tell."""
    if Path(source).is_file() or source.upper().startswith(("DEFAULT", "IMAGENET")):
        return {}
    with suppress(ValueError):  # no name of a folder or of a Hub model
        return stored_image_settings(Path(source)) or library_settings(source)
    return {}


def known_settings(name: str, flag: str) -> tuple[str, dict[str, Any]]:
    """For a model that is used as it is, and so must say what it is."""
    source = _folder_of(name)
    settings = {"small_stem": False, "image_fit": "crop", "pixel_range": ()} | model_settings(
        source
    )
    if "arch" in settings:
        return source, settings
    if "image_size" in settings:
        raise UserError(
            f"{flag}: {name} has a backbone of your own. Load it as its README.md shows."
        )
    raise UserError(
        f"{flag}: cannot load {name}. Name an image run, or a timm or transformers model in a "
        "folder or on the Hub, such as facebook/dinov2-small."
    )


def load_backbone(source: str, settings: Mapping[str, Any], flag: str) -> nn.Module:
    arch, size = settings["arch"], settings["image_size"]
    own = model_settings(source).get("arch", "") if source else ""
    if own.startswith("transformers/"):
        if arch != own:
            raise UserError(f"{flag}: {source} is a {own}, and no {arch}. Leave --arch out.")
        return TransformersBackbone(source, flag)
    if arch == own and arch.startswith("timm/"):
        return timm_backbone(arch, size, source)
    backbone = build_backbone(arch, size, small_stem=settings["small_stem"])
    load_backbone_weights(backbone, source or None, arch, flag)
    return backbone


def looks_trained(backbone: nn.Module) -> bool:
    """A norm's gains and variances all start alike, and only training sets them apart."""
    norms = (module for module in backbone.modules() if "Norm" in type(module).__name__)
    states = (getattr(norm, name, None) for norm in norms for name in ("weight", "running_var"))
    return any(torch.is_tensor(state) and bool(state.min() < state.max()) for state in states)


def _folder_of(source: str) -> str:
    path = Path(source).expanduser()
    if not source or not path.exists():
        return source
    return str(path / "model" if (path / "model").is_dir() else path)
