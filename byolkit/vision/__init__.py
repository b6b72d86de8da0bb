"""Parts for BYOL on images."""

from byolkit.vision import augment
from byolkit.vision.backbones import build_backbone, feature_size, load_backbone_weights
from byolkit.vision.draws import Draws
from byolkit.vision.embedding import PictureEncoder, features_of
from byolkit.vision.export import export_image_model
from byolkit.vision.images import load_images
from byolkit.vision.labelled import find_metadata
from byolkit.vision.passes import Passes, contact_sheet
from byolkit.vision.starting import USUAL, find_model, looks_trained
from byolkit.vision.store import Pictures

__all__ = [
    "USUAL",
    "Draws",
    "Passes",
    "PictureEncoder",
    "Pictures",
    "augment",
    "build_backbone",
    "contact_sheet",
    "export_image_model",
    "feature_size",
    "features_of",
    "find_metadata",
    "find_model",
    "load_backbone_weights",
    "load_images",
    "looks_trained",
]
