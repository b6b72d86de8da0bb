"""Parts for BYOL on images."""

from byolkit.vision import augment
from byolkit.vision.backbones import build_backbone, feature_size, load_backbone_weights
from byolkit.vision.draws import Draws
from byolkit.vision.export import export_image_model, images_to_embed, load_image_embedder
from byolkit.vision.images import Pictures, load_images
from byolkit.vision.probes import probe_metrics
from byolkit.vision.sheets import contact_sheet, neighbour_sheet

__all__ = [
    "Draws",
    "Pictures",
    "augment",
    "build_backbone",
    "contact_sheet",
    "export_image_model",
    "feature_size",
    "images_to_embed",
    "load_backbone_weights",
    "load_image_embedder",
    "load_images",
    "neighbour_sheet",
    "probe_metrics",
]
