"""From a stored encoder, of texts or of pictures, to vectors, groups, labels and deployment."""

from byolkit.serving.classifier import Classifier, one_hot
from byolkit.serving.copies import first_copies
from byolkit.serving.embedders import Embedder, load_embedder, load_labelled, load_models
from byolkit.serving.findings import Findings, write_findings
from byolkit.serving.hub import push_to_hub
from byolkit.serving.onnx_export import export_onnx
from byolkit.serving.vectors import write_vectors
