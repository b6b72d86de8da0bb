"""Parts for BYOL on images."""

from byolkit.vision import augment
from byolkit.vision.backbones import build_backbone, feature_size, load_backbone_weights
from byolkit.vision.bank import PictureBank
from byolkit.vision.draws import Draws
from byolkit.vision.embedding import images_to_embed, load_image_embedder
from byolkit.vision.export import export_image_model
from byolkit.vision.images import Numbered, Pictures, load_images
from byolkit.vision.probes import probe_metrics
from byolkit.vision.sheets import contact_sheet, neighbour_sheet
from byolkit.vision.starting import looks_trained, start_backbone

__all__ = [
    "Draws",
    "Numbered",
    "PictureBank",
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
    "looks_trained",
    "neighbour_sheet",
    "probe_metrics",
    "start_backbone",
]
