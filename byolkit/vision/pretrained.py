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

IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


def library_settings(name: str, flag: str) -> dict[str, Any]:
    """What a timm or transformers model's configs say of it; nothing for any other."""
    config = model_json(name, "config.json")
    if "architecture" in config:
        data = config.get("pretrained_cfg", config)
        settings = {"arch": f"timm/{config['architecture']}"}
        settings["image_size"] = data.get("input_size", [224])[-1]
        return settings | {key: tuple(data.get(key[6:], own)) for key, own in IMAGENET.items()}
    if "model_type" not in config:
        return {}
    arch, vision = f"transformers/{config['model_type']}", config.get("vision_config", config)
    if stated := _processor_json(name):
        return {"arch": arch, **_processor_settings(name, flag, stated)}
    if not vision.keys() & {"num_channels", "image_size"}:
        raise UserError(f"{name} is a {config['model_type']} model, which takes no images.")
    warn(f"{name} has no image processor, so its mean and deviation are taken to be ImageNet's.")
    return {"arch": arch, "image_size": vision.get("image_size", 224), **IMAGENET}


def _processor_json(name: str) -> dict[str, Any]:
    nested = model_json(name, "processor_config.json").get("image_processor")
    return nested or model_json(name, "preprocessor_config.json")


def _processor_settings(name: str, flag: str, stated: dict[str, Any]) -> dict[str, Any]:
    """Processors have defaults and switches of their own, so see what it does to plain colours."""
    from transformers import AutoImageProcessor

    with loading(name, flag):
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        plain = [Image.new("RGB", (256, 256), colour) for colour in ("black", "white")]
        images = processor(plain, return_tensors="pt")["pixel_values"]
        black, white = images[:, :, images.shape[2] // 2, images.shape[3] // 2]
    settings = {"image_size": min(images.shape[2:])}
    for key, seen in zip(IMAGENET, (black / (black - white), 1 / (white - black)), strict=True):
        own: Any = stated.get(key)  # if it holds, it has the digits that stored classifiers hashed
        holds = isinstance(own, list) and torch.tensor(own).sub(seen).abs().max() < 1e-5
        settings[key] = tuple(own if holds else [round(v, 6) + 0.0 for v in seen.tolist()])
    return settings


def timm_backbone(arch: str, image_size: int, source: str | None = None) -> nn.Module:
    """With random weights, or those of a folder or Hub model in timm's format."""
    import timm

    name = arch.removeprefix("timm/")
    if not timm.is_model(name):
        hint = suggestion(name, timm.list_models(), "timm/") or " timm.list_models() has the names."
        raise UserError(f"--arch: timm has no model {name!r}.{hint}")
    config: Any = model_json(source, "config.json") if source else {}
    config.setdefault("architecture", name.partition(".")[0])
    usual = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    own = config.get("pretrained_cfg") or vars(usual)
    sized: dict[str, Any] = {"img_size": image_size} if own.get("fixed_input_size") else {}
    if source:
        name = f"local-dir:{source}" if Path(source).is_dir() else f"hf-hub:{source}"
    elif "." in name:
        warn(f"--arch {arch} has random weights. For its trained ones, give it to --init_from.")
    cure = "Check the connection, and try the model's own size."
    with refusing(f"cannot build {source or arch} at --image_size {image_size}", cure):
        model: Any = timm.create_model(name, pretrained=bool(source), num_classes=0, **sized)
    model.timm_config = _only(config, "architecture", "global_pool") | {
        "num_classes": 0,
        "model_args": config.get("model_args", {}) | sized | {"num_classes": 0},
        "pretrained_cfg": _only(own, "fixed_input_size", "first_conv", "classifier"),
    }
    model.recipe = 'import timm\n\nmodel = timm.create_model("local-dir:.", pretrained=True)'
    return model


def _only(config: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: config[key] for key in keys if key in config}


class TransformersBackbone(nn.Module):
    """An image's features are the model's pooled output, or else its first token's state."""

    def __init__(self, name: str, flag: str) -> None:
        from transformers import AutoModel

        super().__init__()
        model = load_weights(AutoModel, name, flag)
        if _processor_json(name).get("do_flip_channel_order"):  # it wants BGR, and gets RGB
            first = next(part for part in model.modules() if isinstance(part, nn.Conv2d))
            first.weight.data = first.weight.data.flip(1)
        if hasattr(getattr(model, "vision_model", None), "save_pretrained"):  # CLIP and its kin
            model = model.vision_model
        if isinstance(getattr(getattr(model, "pooler", None), "dense", None), nn.Linear):
            model.pooler = None  # which a ViT's files lack
        if is_masked := hasattr(model.config, "mask_ratio"):
            model.config.mask_ratio = 0.0
        known = inspect.signature(model.forward).parameters.keys()
        self._settings = dict.fromkeys(known & {"interpolate_pos_encoding"}, True)
        self.model = model
        arguments = "".join(f", {name}=True" for name in self._settings)
        is_pooled = getattr(model, "pooler", True) is not None and not is_masked
        features = "pooler_output.flatten(1)" if is_pooled else "last_hidden_state[:, 0]"
        self.recipe = (
            'from transformers import AutoModel\n\nnetwork = AutoModel.from_pretrained(".")\n'
            f"model = lambda images: network(images{arguments}).{features}"
        )

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self._settings)
        if getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        states = output.last_hidden_state
        return states.mean((2, 3)) if states.ndim == 4 else states[:, 0]


def processor_config(settings: Mapping[str, Any]) -> str:
    """For AutoImageProcessor, which cannot pad: pad such an image to a square first."""
    size, is_cropped = settings["image_size"], settings["image_fit"] == "crop"
    both_sides = {"height": size, "width": size}
    config = {"image_processor_type": "BitImageProcessor", "resample": 2, "crop_size": both_sides}
    config |= {"size": {"shortest_edge": size} if is_cropped else both_sides}
    return json.dumps(config | {name: settings[name] for name in IMAGENET}, indent=2)
