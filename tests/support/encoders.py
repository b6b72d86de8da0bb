"""Tiny sentence encoders and vision models, saved by their own libraries."""

import re

import torch
from PIL import Image

from support.scripts import ROOT


def as_the_docs_serve(texts):
    """The names that docs/deploying.md's snippet leaves, for the export in onnx/."""
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.S)[1]
    exec(re.sub(r"texts = .*", lambda _: f"texts = {texts!r}", code), names := {})
    return names


def save_sentence_encoder(folder, source, length=24, **settings):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(source), device="cpu", **settings)
    model.max_seq_length = length
    model.save(str(folder), create_model_card=False)
    return model


def save_vision_model(folder, kind):
    """ "timm/NAME", or a model type of transformers. Its mean and size are not the usual ones."""
    torch.manual_seed(0)
    if kind.startswith("timm/"):
        import timm

        size = {"img_size": 32} if "vit" in kind else {}
        model = timm.create_model(kind[5:], **size)
        data = {"input_size": (3, 32, 32), "mean": (0.4,) * 3, "std": (0.3,) * 3}
        model.pretrained_cfg |= data
        timm.models.save_for_hf(model, folder, model_args=size, safe_serialization=True)
        return folder
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 16, "image_size": 32, "patch_size": 8}
    if kind == "resnet":
        sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
    processor = {
        "size": {"height": 32, "width": 32},
        "image_mean": [0.4] * 3,
        "image_std": [0.3] * 3,
    }
    transformers.ViTImageProcessor(**processor).save_pretrained(folder)
    return folder


def features_in_its_own_library(folder, kind, path):
    """With the preparation that the folder's own configs ask for."""
    image = Image.open(path).convert("RGB")
    if kind.startswith("timm/"):
        import timm

        model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return model(prepare(image)[None])[0].detach().numpy()
    from transformers import AutoImageProcessor, AutoModel

    inputs = AutoImageProcessor.from_pretrained(folder)(image, return_tensors="pt")
    output = AutoModel.from_pretrained(folder)(**inputs)
    features = output.last_hidden_state[0, 0] if kind == "vit" else output.pooler_output.flatten()
    return features.detach().numpy()
