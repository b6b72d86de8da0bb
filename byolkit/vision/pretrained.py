"""timm's and transformers' vision models as backbones."""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from byolkit.core.console import warn
from byolkit.core.errors import UserError, refusing, suggestion
from byolkit.encoders.pretrained import load_weights, loading
from byolkit.hub.files import model_json
from byolkit.vision.settings import ImageSettings, StatedSettings

Config = Mapping[str, Any]  # another library's JSON

_TIMM_LOADING_CODE = """\
import timm

model = timm.create_model("local-dir:.", pretrained=True).eval()"""
_TRANSFORMERS_LOADING_CODE = """\
from transformers import AutoModel

network = AutoModel.from_pretrained(".")
model = lambda images: network(images{arguments}).{features}"""


def set_loading_code(backbone: nn.Module, code: str) -> None:
    """Note the Python that builds this backbone without byolkit, for its model card."""
    vars(backbone)["loading_code"] = code


def default_statistics() -> StatedSettings:
    """ImageNet's mean and standard deviation."""
    return {"image_mean": ImageSettings.image_mean, "image_std": ImageSettings.image_std}


def library_settings(name: str, flag: str) -> StatedSettings:
    """Read what a timm or transformers model's configs state. Other models state nothing."""
    config = model_json(name, "config.json")
    if "architecture" in config:
        return _timm_settings(config)
    if "model_type" not in config:
        return {}
    arch = f"transformers/{config['model_type']}"
    if processor_json := _processor_json(name):
        return _processor_settings(name, flag, processor_json) | {"arch": arch}
    vision_config = config.get("vision_config", config)
    if not vision_config.keys() & {"num_channels", "image_size"}:
        raise UserError(f"{name} is a {config['model_type']} model, which takes no images.")
    warn(f"{name} has no image processor, so its mean and deviation are taken to be ImageNet's.")
    size = vision_config.get("image_size", ImageSettings.image_size)
    return default_statistics() | {"arch": arch, "image_size": size}


def _timm_settings(config: Config) -> StatedSettings:
    data_config = config.get("pretrained_cfg", config)
    return {
        "arch": f"timm/{config['architecture']}",
        "image_size": data_config.get("input_size", [ImageSettings.image_size])[-1],
        "image_mean": tuple(data_config.get("mean", ImageSettings.image_mean)),
        "image_std": tuple(data_config.get("std", ImageSettings.image_std)),
    }


def _processor_json(name: str) -> Config:
    nested = model_json(name, "processor_config.json").get("image_processor")
    return nested or model_json(name, "preprocessor_config.json")


def _processor_settings(name: str, flag: str, processor_json: Config) -> StatedSettings:
    """Processors have defaults and switches of their own, so measure it on black and on white."""
    from transformers import AutoImageProcessor

    with loading(name, flag):
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        plain = [Image.new("RGB", (256, 256), colour) for colour in ("black", "white")]
        images = processor(plain, return_tensors="pt")["pixel_values"]
        black, white = images[:, :, images.shape[2] // 2, images.shape[3] // 2]
    return {
        "image_size": min(images.shape[2:]),
        "image_mean": _as_stated(black / (black - white), processor_json.get("image_mean")),
        "image_std": _as_stated(1 / (white - black), processor_json.get("image_std")),
    }


def _as_stated(measured: Tensor, stated: object) -> tuple[float, ...]:
    """Prefer the config's digits where they are true, because stored classifiers hashed those."""
    if isinstance(stated, list) and (torch.tensor(stated) - measured).abs().max() < 1e-5:
        return tuple(stated)
    return tuple(round(value, 6) + 0.0 for value in measured.tolist())  # + 0.0 turns -0.0 into 0.0


def timm_backbone(arch: str, image_size: int, source: str | None = None) -> nn.Module:
    """Build `timm/NAME` with random weights, or with those of a folder or a Hub model."""
    import timm

    name = arch.removeprefix("timm/")
    if not timm.is_model(name):
        hint = suggestion(name, timm.list_models(), "timm/") or " timm.list_models() has the names."
        raise UserError(f"--arch: timm has no model {name!r}.{hint}")
    config = {"architecture": name.partition(".")[0]}
    config |= model_json(source, "config.json") if source else {}
    return _create_timm_model(name, config, image_size, source)


def _create_timm_model(name: str, config: Config, size: int, source: str | None) -> nn.Module:
    import timm

    registered = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    data_config = config.get("pretrained_cfg") or vars(registered)
    arguments: dict = {"img_size": size} if data_config.get("fixed_input_size") else {}
    arguments["num_classes"] = 0
    fault = f"cannot build {source or f'timm/{name}'} at --image_size {size}"
    if source:
        name = f"local-dir:{source}" if Path(source).is_dir() else f"hf-hub:{source}"
    elif "." in name:
        warn(f"--arch timm/{name} has random weights. For trained ones, give it to --init_from.")
    with refusing(fault, "Check the connection, and try the model's own size."):
        model = timm.create_model(name, pretrained=bool(source), **arguments)
    # The export's config.json, from which timm builds the same model again.
    vars(model)["timm_config"] = {
        **_subset(config, "architecture", "global_pool"),
        "num_classes": 0,
        "model_args": config.get("model_args", {}) | arguments,
        "pretrained_cfg": _subset(data_config, "fixed_input_size", "first_conv", "classifier"),
    }
    set_loading_code(model, _TIMM_LOADING_CODE)
    return model


def _subset(config: Config, *keys: str) -> dict[str, object]:
    return {key: config[key] for key in keys if key in config}


class TransformersBackbone(nn.Module):
    """An image's features are the model's pooled output, or else its first token's state."""

    def __init__(self, name: str, flag: str) -> None:
        from transformers import AutoModel

        super().__init__()
        model: Any = load_weights(AutoModel, name, flag)  # each family has parts of its own
        if _processor_json(name).get("do_flip_channel_order"):  # it expects BGR, and gets RGB
            first = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
            first.weight.data = first.weight.data.flip(1)
        if hasattr(getattr(model, "vision_model", None), "save_pretrained"):  # as in CLIP
            model = model.vision_model
        if isinstance(getattr(getattr(model, "pooler", None), "dense", None), nn.Linear):
            model.pooler = None  # a ViT's files have no weights for it
        is_masked_autoencoder = hasattr(model.config, "mask_ratio")
        if is_masked_autoencoder:
            model.config.mask_ratio = 0.0
        self.model = model
        self._arguments = {}
        if "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
            self._arguments["interpolate_pos_encoding"] = True

        is_pooled = getattr(model, "pooler", True) is not None and not is_masked_autoencoder
        code = _TRANSFORMERS_LOADING_CODE.format(
            arguments="".join(f", {argument}=True" for argument in self._arguments),
            features="pooler_output.flatten(1)" if is_pooled else "last_hidden_state[:, 0]",
        )
        set_loading_code(self, code)

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self._arguments)
        if getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        states = output.last_hidden_state
        return states.mean((2, 3)) if states.ndim == 4 else states[:, 0]


def processor_config(settings: ImageSettings) -> str:
    """Return JSON for AutoImageProcessor. That cannot pad: for "pad", make images square first."""
    size = settings.image_size
    both_sides = {"height": size, "width": size}
    config = {
        "image_processor_type": "BitImageProcessor",
        "resample": int(Image.Resampling.BILINEAR),
        "crop_size": both_sides,
        "size": {"shortest_edge": size} if settings.image_fit == "crop" else both_sides,
        "image_mean": settings.image_mean,
        "image_std": settings.image_std,
    }
    return json.dumps(config, indent=2)
