"""Parts for BYOL on images."""

from byolkit.vision import augment
from byolkit.vision.backbones import (
    USUAL,
    build_backbone,
    feature_size,
    find_model,
    load_backbone_weights,
    looks_trained,
)
from byolkit.vision.draws import Draws
from byolkit.vision.embedding import PictureEncoder, features_of
from byolkit.vision.export import export_image_model
from byolkit.vision.images import load_images
from byolkit.vision.labelled import find_metadata
from byolkit.vision.passes import Passes, contact_sheet
from byolkit.vision.store import Pictures
