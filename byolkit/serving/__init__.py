"""From a stored encoder, of texts or of pictures, to vectors, labels and deployment."""

from byolkit.serving.classifier import Classifier, write_labels
from byolkit.serving.embedders import load_embedder
from byolkit.serving.hub import push_to_hub
from byolkit.serving.onnx_export import export_onnx
from byolkit.serving.vectors import write_vectors

__all__ = [
    "Classifier",
    "export_onnx",
    "load_embedder",
    "push_to_hub",
    "write_labels",
    "write_vectors",
]
