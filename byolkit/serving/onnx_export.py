"""An encoder as one ONNX file, which is checked against torch before it counts."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from byolkit.base.console import format_bytes, say
from byolkit.base.errors import UserError, first_line
from byolkit.formats.stamps import write_stamp
from byolkit.metrics.embeddings import unit_length
from byolkit.serving.classifier import Classifier
from byolkit.serving.embedders import Embedder, PictureEmbedder, TextEmbedder

Feed = dict[str, Tensor]
Trial = tuple[Feed, Tensor]  # inputs, and the vectors that embed.py gives for them

_TEXTS = [
    "How do I reset my password?",
    "The parcel arrived on Tuesday, two days late, and one of the cups in it was broken.",
    "Thanks",
    "A vaccine shows the immune system a harmless part of a virus. " * 60,
]
_LARGEST_ERROR, _LOWEST_INT8_COSINE = 1e-3, 0.9


class _Graph(nn.Module):
    def __init__(
        self, embedder: Embedder, names: list[str], classifier: Classifier | None, is_unit: bool
    ) -> None:
        super().__init__()
        self._names, self._is_unit, self.head = names, is_unit, None
        if isinstance(embedder, TextEmbedder):
            self.network, self.pooler = embedder.network, embedder.encoder.pooler
        elif isinstance(embedder, PictureEmbedder):
            own, self.network = embedder.encoder.settings, embedder.encoder.backbone
            self.mean, self.std = (
                torch.tensor(own[n]).view(3, 1, 1) for n in ("image_mean", "image_std")
            )
            self.network.to(memory_format=torch.contiguous_format)
        if classifier:
            self.head = [
                torch.tensor(a, dtype=torch.float32) for a in (classifier.weight, classifier.bias)
            ]

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        feed = dict(zip(self._names, inputs, strict=True))
        if "pixel_values" in feed:
            vectors = self.network((feed["pixel_values"] - self.mean) / self.std)
        else:
            states, lengths = self.network(**feed)[0], feed["attention_mask"].sum(1)
            vectors = self.pooler.finished(self.pooler.padded(states, lengths))
        outputs = [normalize(vectors) if self._is_unit else vectors]
        if self.head:
            outputs.append((normalize(vectors) @ self.head[0].T + self.head[1]).softmax(1))
        return outputs


def export_onnx(
    folder: Path, embedder: Embedder, classifier: Classifier | None, *, normalized: bool, int8: bool
) -> None:
    """`model.onnx` gives `embedding`, and with a classifier `scores` in the order of its labels."""
    path = folder / "model.onnx"
    if isinstance(embedder, TextEmbedder):
        trials, facts = _text_trials(folder, embedder)
    else:
        assert isinstance(embedder, PictureEmbedder)
        trials, facts = _picture_trials(folder, embedder)
    example = trials[0][0]
    graph = _Graph(embedder, list(example), classifier, normalized).eval()
    batch, length = torch.export.Dim("batch"), torch.export.Dim("length")
    axes = [{0: batch} if value.ndim == 4 else {0: batch, 1: length} for value in example.values()]
    outputs = ["embedding", "scores"][: 1 + bool(classifier)]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists operators that it lacks
    try:
        with warnings.catch_warnings(action="ignore"):  # on its own internals; the check follows
            program: Any = torch.onnx.export(
                graph,
                (list(example.values()),),
                input_names=list(example),
                output_names=outputs,
                dynamic_shapes=(axes,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise UserError(
            f"torch.onnx cannot export this model ({cause}). Serve it in torch."
        ) from None
    for value in (value for node in program.model.graph for value in node.outputs):
        if value.name in outputs and not value.is_graph_output():  # torch names a look-up so too
            value.name = f"inner_{value.name}"
    program.save(path)
    if int8:
        _quantize(path)
    _check(path, trials, classifier, normalized=normalized, int8=int8)
    write_stamp(folder, "onnx", **facts, outputs=outputs, labels=classifier and classifier.labels)


def _text_trials(folder: Path, embedder: TextEmbedder) -> tuple[list[Trial], dict[str, Any]]:
    """Writes the tokenizer, which pads and cuts as the model needs, and then uses that file."""
    from transformers import AutoTokenizer

    own = embedder.encoder
    own.modules.save_tokenizer(folder, own.tokenizer, pads=True)
    own.model.set_attn_implementation("eager")
    tokenizer, trials = AutoTokenizer.from_pretrained(folder), []
    for texts in (_TEXTS[:2], _TEXTS[2:3], _TEXTS):
        prompted = [own.modules.prompt + text for text in texts]
        prompted = [text.lower() for text in prompted] if own.modules.lower_case else prompted
        feed = tokenizer(prompted, padding=True, truncation=True, return_tensors="pt")
        trials.append((dict(feed), own.embed(texts)))
    if own.modules.prompt:
        say(f"Put {own.modules.prompt!r} before each text that you tokenize.")
    facts = {"prompt": own.modules.prompt, "lower_case": own.modules.lower_case}
    return trials, facts | {"max_seq_length": own.modules.max_seq_length}


def _picture_trials(folder: Path, embedder: PictureEmbedder) -> tuple[list[Trial], dict[str, Any]]:
    """The graph takes RGB from 0 to 1, and subtracts the mean itself."""
    from byolkit.vision.libraries import processor_config
    from byolkit.vision.shapes import draw_shapes

    own = embedder.encoder.settings
    config = json.loads(processor_config(own)) | {"do_normalize": False}
    (folder / "preprocessor_config.json").write_text(json.dumps(config, indent=2))
    shapes = torch.from_numpy(draw_shapes(6)[0]).permute(0, 3, 1, 2) / 255
    images = nn.functional.interpolate(shapes, own["image_size"], mode="bilinear").contiguous()
    trials = [
        ({"pixel_values": some}, embedder.embed(list(some))) for some in images.split([2, 1, 3])
    ]
    return trials, {name: own[name] for name in ("image_size", "image_fit", "pixel_range")}


def _quantize(path: Path) -> None:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    model = onnx.load(path)
    del model.graph.value_info[:]  # the quantizer infers its own, and refuses any that differ
    has_convolutions = sum(node.op_type == "Conv" for node in model.graph.node) > 1
    # Without VNNI, sums of 8-bit products overflow unless the weights keep to 7 bits.
    settings: dict[str, Any] = {"per_channel": True, "reduce_range": True}
    settings["op_types_to_quantize"] = ["MatMul", "Gather"]
    if has_convolutions:
        settings = {"weight_type": QuantType.QUInt8}
    logging.disable(logging.WARNING)  # it advises a preparation that the exporter has done
    try:
        quantize_dynamic(model, path, **settings)
    finally:
        logging.disable(logging.NOTSET)


def _check(
    path: Path, trials: list[Trial], classifier: Classifier | None, *, normalized: bool, int8: bool
) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    runs = [session.run(None, {n: v.numpy() for n, v in feed.items()}) for feed, _ in trials]
    found, *scores = map(np.concatenate, zip(*runs, strict=True))
    vectors = torch.cat([vectors for _, vectors in trials])
    expected = (normalize(vectors) if normalized else vectors).numpy()
    error = abs(found - expected).max()
    cosine = (unit_length(found) * unit_length(expected)).sum(1).min()
    outcome = f"largest difference {error:.2g}, lowest cosine {cosine:.4f}"
    is_close = (
        cosine >= _LOWEST_INT8_COSINE if int8 else error <= _LARGEST_ERROR * abs(expected).max()
    )
    if classifier:
        gap = abs(scores[0] - classifier.scores(expected)).max()
        outcome += f", largest difference in scores {gap:.2g}"
        is_close = is_close and (int8 or gap <= 10 * _LARGEST_ERROR)
    if not is_close:
        cure = "Leave --int8 out." if int8 else "Serve it in torch."
        raise UserError(f"onnxruntime does not give this model's vectors ({outcome}). {cure}")
    say(
        f"model.onnx ({format_bytes(path.stat().st_size)}) in onnxruntime, beside torch: {outcome}."
    )
