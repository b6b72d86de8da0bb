"""An image model's folder, which plain torchvision loads without byolkit."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torchvision import transforms

from byolkit.console.errors import UserError
from byolkit.files.cards import write_card
from byolkit.files.stamps import read_stamp, write_stamp
from byolkit.files.vectors import Input
from byolkit.vision.augment import normalize
from byolkit.vision.backbones import build_backbone, load_backbone_weights
from byolkit.vision.decoding import UnreadableImageError, decode
from byolkit.vision.sources import picture_files

_USAGE = """\
import torchvision
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import nn
from torchvision import transforms

{recipe}
model.load_state_dict(load_file("model.safetensors"))
model.eval()

prepare = transforms.Compose([
    transforms.Resize({image_size}),
    transforms.CenterCrop({image_size}),
    transforms.ToTensor(),
    transforms.Normalize({image_mean}, {image_std}),
])
image = ImageOps.exif_transpose(Image.open("picture.jpg")).convert("RGB")
features = model(prepare(image)[None])
"""


def export_image_model(folder: Path, backbone: nn.Module, options: Any) -> None:
    """`options` gives the architecture, the image size and the normalisation."""
    weights = {name: value.cpu().contiguous() for name, value in backbone.state_dict().items()}
    save_file(weights, folder / "model.safetensors")
    recipe = getattr(backbone, "recipe", None)
    settings = {
        "arch": options.arch if recipe else None,
        "small_stem": options.small_stem,
        "image_size": options.image_size,
        "image_mean": list(options.image_mean),
        "image_std": list(options.image_std),
    }
    usage = _USAGE.format(
        recipe=recipe or "model = ...  # built as in the run's script", **settings
    )
    facts = {
        "Architecture": settings["arch"],
        "Started from": options.init_from or "random weights",
    }
    write_card(
        folder, "An image backbone trained with BYOL", facts, usage, ["image-feature-extraction"]
    )
    write_stamp(folder, "image", **settings)


def load_image_embedder(name: str, device: torch.device) -> Callable[[Sequence[Tensor]], Tensor]:
    """A function from what `images_to_embed` yields to feature vectors."""
    stamp = read_stamp(Path(name))
    if stamp["arch"] is None:
        raise UserError(
            f"--model: {name} has a backbone of your own. Load it as its README.md shows."
        )
    backbone = build_backbone(stamp["arch"], stamp["image_size"], small_stem=stamp["small_stem"])
    load_backbone_weights(backbone, name, stamp["arch"], "--model")
    backbone.to(device).eval()

    @torch.no_grad()
    def embed(images: Sequence[Tensor]) -> Tensor:
        batch = torch.stack(list(images)).to(device)
        return backbone(normalize(batch, stamp["image_mean"], stamp["image_std"]))

    return embed


def images_to_embed(pattern: str, model: str) -> Iterator[Input]:
    """The central square of each picture, at the model's size, in path order."""
    size = read_stamp(Path(model))["image_size"]
    steps = [transforms.Resize(size), transforms.CenterCrop(size), transforms.ToTensor()]
    for path in picture_files(pattern, "--input"):
        try:
            image, _ = decode(path, at_least=4 * size)
        except UnreadableImageError as error:
            yield Input(str(path), None, str(error))
            continue
        if max(image.size) > 10 * min(image.size):  # resizing a thin strip whole could fill memory
            image = transforms.CenterCrop(min(image.size))(image)
        yield Input(str(path), transforms.Compose(steps)(image))
