"""timm's and transformers' vision models as backbones, and back into their own formats."""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from byolkit.base.console import warn
from byolkit.base.errors import UserError, first_line, suggestion
from byolkit.encoders.pretrained import load_with_report, model_json, quietly

_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


def library_settings(name: str) -> dict[str, Any]:
    """What a timm or transformers model's configs say of it; nothing for any other."""
    config = model_json(name, "config.json")
    if "architecture" in config:
        data = config.get("pretrained_cfg", config)
        settings = {"arch": f"timm/{config['architecture']}"}
        settings["image_size"] = data.get("input_size", [224])[-1]
        return settings | {key: tuple(data.get(key[6:], own)) for key, own in _IMAGENET.items()}
    if "model_type" not in config:
        return {}
    data, vision = model_json(name, "preprocessor_config.json"), config.get("vision_config", config)
    if not (data.keys() & {"size", "image_mean"} or vision.keys() & {"num_channels", "image_size"}):
        raise UserError(f"{name} is a {config['model_type']} model, which takes no pictures.")
    size = data.get("do_center_crop") and data.get("crop_size")
    size = size or data.get("size") or vision.get("image_size", 224)
    settings = {"arch": f"transformers/{config['model_type']}"}
    settings["image_size"] = min(filter(None, size.values())) if isinstance(size, dict) else size
    if not data.get("do_normalize", True):
        data |= {"image_mean": (0.0,) * 3, "image_std": (1.0,) * 3}
    return settings | {key: tuple(data.get(key) or own) for key, own in _IMAGENET.items()}


def timm_backbone(arch: str, image_size: int, source: str | None = None) -> nn.Module:
    """With random weights, or those of a folder or Hub model in timm's format."""
    import timm

    name = arch.removeprefix("timm/")
    if not timm.is_model(name):
        hint = suggestion(name, timm.list_models(), "timm/") or " timm.list_models() has the names."
        raise UserError(f"--arch: timm has no model {name!r}.{hint}")
    config: dict[str, Any] = (
        model_json(source, "config.json") if source else {"architecture": name.partition(".")[0]}
    )
    own = config.get("pretrained_cfg") or vars(
        timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    )
    sized: dict[str, Any] = {"img_size": image_size} if own.get("fixed_input_size") else {}
    if source:
        name = f"local-dir:{source}" if Path(source).is_dir() else f"hf-hub:{source}"
    elif "." in name:
        warn(f"--arch {arch} has random weights. For its trained ones, give it to --init_from.")
    try:
        model: Any = timm.create_model(name, pretrained=bool(source), num_classes=0, **sized)
    except Exception as error:  # timm, the Hub and safetensors share no class
        raise UserError(
            f"cannot build {source or arch} at --image_size {image_size} ({first_line(error)}). "
            "Check the name, and try the model's own size."
        ) from None
    model.timm_config = {
        **{key: config[key] for key in ("architecture", "global_pool") if key in config},
        "num_classes": 0,
        "model_args": config.get("model_args", {}) | sized | {"num_classes": 0},
        "pretrained_cfg": {
            k: own[k] for k in ("fixed_input_size", "first_conv", "classifier") if k in own
        },
    }
    model.recipe = 'import timm\n\nmodel = timm.create_model("local-dir:.", pretrained=True)'
    return model


class TransformersBackbone(nn.Module):
    """A picture's features are the model's pooled output, or else its first token's state."""

    def __init__(self, name: str, flag: str) -> None:
        from transformers import AutoModel

        super().__init__()
        model, missing = load_with_report(AutoModel, name, flag)
        if missing:
            warn(
                f"{name} lacks {len(missing)} weights, such as {missing[0]}. They start at random."
            )
        if hasattr(getattr(model, "vision_model", None), "save_pretrained"):  # CLIP and its kin
            model = model.vision_model
        if isinstance(getattr(getattr(model, "pooler", None), "dense", None), nn.Linear):
            model.pooler = None  # which a ViT's files lack
        if hasattr(model.config, "mask_ratio"):
            model.config.mask_ratio = 0.0
        can_stretch = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.model, self._settings = (
            model,
            {"interpolate_pos_encoding": True} if can_stretch else {},
        )
        arguments = "".join(f", {name}={value}" for name, value in self._settings.items())
        is_pooled = getattr(model, "pooler", True) is not None and not hasattr(
            model.config, "mask_ratio"
        )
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


def save_backbone(folder: Path, backbone: nn.Module, settings: Mapping[str, Any]) -> str | None:
    """In the format of the library that it came from, whose name is returned."""
    inner: Any = backbone.model if isinstance(backbone, TransformersBackbone) else backbone
    weights = {name: value.cpu().contiguous() for name, value in inner.state_dict().items()}
    size, is_cropped = settings["image_size"], settings["image_fit"] == "crop"
    if inner is not backbone:
        with quietly():
            inner.save_pretrained(folder, state_dict=weights)
        (folder / "preprocessor_config.json").write_text(processor_config(settings))
        return "transformers"
    save_file(weights, folder / "model.safetensors")
    if not hasattr(inner, "timm_config"):
        return None
    data = {
        "input_size": [3, size, size],
        "mean": settings["image_mean"],
        "std": settings["image_std"],
    }
    data |= {"crop_pct": 1.0, "interpolation": "bilinear", "num_classes": 0}
    data["crop_mode"] = (
        "center" if is_cropped else {"pad": "border"}.get(settings["image_fit"], "squash")
    )
    own: Any = inner.timm_config
    config = own | {"pretrained_cfg": own["pretrained_cfg"] | data}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return "timm"


def processor_config(settings: Mapping[str, Any]) -> str:
    """For AutoImageProcessor, which cannot pad: pad such a picture to a square first."""
    size, is_cropped = settings["image_size"], settings["image_fit"] == "crop"
    both_sides = {"height": size, "width": size}
    config = {"image_processor_type": "BitImageProcessor", "resample": 2, "crop_size": both_sides}
    config |= {"size": {"shortest_edge": size} if is_cropped else both_sides}
    return json.dumps(config | {name: settings[name] for name in _IMAGENET}, indent=2)
