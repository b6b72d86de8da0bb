"""A transformers model sees an image as its own image processor prepares it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support.encoders import save_vision_model
from torchvision.transforms.functional import to_tensor

from byolkit.vision.embedding import ImageEncoder
from byolkit.vision.reading import ImageReader
from byolkit.vision.settings import ImageSettings

SQUARE = {"height": 32, "width": 32}
CROPPED = {"size": {"shortest_edge": 32}, "crop_size": SQUARE}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LAYERS |= {"intermediate_size": 16}


def assert_sees_as_its_processor(model):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), "u1"))
    image.save("a.png")
    inputs = transformers.AutoImageProcessor.from_pretrained("start")(image, return_tensors="pt")
    encoder = ImageEncoder("start")
    [prepared] = ImageReader(encoder.settings).read(["a.png"])
    expected = model.eval()(**inputs).pooler_output.flatten(1)
    torch.testing.assert_close(encoder.embed([prepared.content]), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_whole_processor_as_transformers_5_saves_it(kind, tiny_model):
    vision = LAYERS | {"image_size": 32, "patch_size": 8}
    config = transformers.AutoConfig.for_model(kind, text_config=LAYERS, vision_config=vision)
    model = transformers.AutoModel.from_config(config)
    model.save_pretrained("start")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model("bert"))
    if kind == "clip":
        whole = transformers.CLIPProcessor(transformers.CLIPImageProcessor(**CROPPED), tokenizer)
    else:
        whole = transformers.SiglipProcessor(
            transformers.SiglipImageProcessor(size=SQUARE), tokenizer
        )
    whole.save_pretrained("start")
    assert not Path("start/preprocessor_config.json").exists()
    assert_sees_as_its_processor(model.vision_model)


@pytest.mark.parametrize(
    ("processor", "stated"),
    [
        ("CLIP", CROPPED),  # its mean is its class's
        ("ViT", {"size": 32, "image_mean": 0.3, "image_std": 0.2}),
        ("ViT", {"size": SQUARE, "do_normalize": False, "image_mean": [0.5] * 3}),
        ("ViT", {"size": SQUARE, "rescale_factor": 1 / 127.5, "image_std": [0.5] * 3}),
        ("EfficientNet", {"size": SQUARE, "include_top": True, "image_std": [0.5] * 3}),
        ("MobileViT", CROPPED | {"do_flip_channel_order": True}),
    ],
)
def test_a_processors_own_defaults_and_switches(processor, stated):
    save_vision_model("start", "resnet")
    config = {"image_processor_type": f"{processor}ImageProcessor", **stated}
    Path("start/preprocessor_config.json").write_text(json.dumps(config))
    assert_sees_as_its_processor(transformers.AutoModel.from_pretrained("start"))


def test_threads_give_torchvisions_pixels_in_order(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    images = [Image.effect_noise((20 + 30 * n, 90), 80).convert("RGB") for n in range(7)]
    for number, image in enumerate(images):
        image.save(f"{number}.png")
    paths = ["gone.png", *(f"{number}.png" for number in range(7))]
    gone, *found = ImageReader(ImageSettings(image_size=24)).read(paths)
    assert (gone.content, "No such file" in gone.fault) == (None, True)
    for item, image in zip(found, images, strict=True):
        assert torch.equal(item.content, to_tensor(image.resize((24, 24), Image.BILINEAR)))
