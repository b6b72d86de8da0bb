"""An encoder as one ONNX file, which is checked against embed.py and classify.py."""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from byolkit.core.console import format_bytes, say
from byolkit.core.errors import UserError, refusing
from byolkit.embedding.classifier import Classifier
from byolkit.embedding.embedders import Embedder, ImageEmbedder, StaticEmbedder, TextEmbedder
from byolkit.formats.manifests import write_manifest
from byolkit.jobs.export.onnx_graphs import Graph, ImageGraph, StaticGraph, TransformerGraph
from byolkit.jobs.export.onnx_int8 import use_eight_bits
from byolkit.jobs.export.onnx_tokenizer import write_static_tokenizer, write_transformer_tokenizer
from byolkit.readers import python_reference
from byolkit.readers.inputs import Input

T = TypeVar("T")
Tensors = dict[str, Tensor]  # a graph's inputs or outputs, by name

_LARGEST_ERROR = 1e-3  # as a fraction of the vectors' largest value
_LARGEST_SCORE_ERROR = 1e-2
_LOWEST_INT8_COSINE = 0.9
_TRACED_ROWS = 3  # the tracer would take a size of 0 or 1 for a constant
_CHECKED_ROWS = 7  # in a batch; the first batch has one row
_CHECKED_CHARACTERS = 10_000  # of a user's text: several windows, in bounded time and memory
_ODD_TEXTS = ["", "\N{POUTING FACE}", "บัตรของฉันหาย", "???", "My  Card Is LOST", "a [SEP] b </s> c"]
_NOTHING_USABLE = "--input holds nothing that the model can use. Check the path."


class Trial(NamedTuple):
    """A graph, with the inputs that it is traced and checked on, and the right results."""

    graph: Graph
    example: Tensors  # for tracing
    batches: list[Tensors]  # for the check
    embeddings: Tensor  # (inputs, size), as embed.py gives them, with zeros for none
    classified: Tensor  # (inputs, size), as classify.py takes them, with zeros for unreadable ones
    facts: dict[str, object]  # for the manifest


def export_onnx(
    folder: Path,
    embedder: Embedder,
    classifier: Classifier | None,
    sample: Sequence[Input],
    *,
    normalized: bool,
    int8: bool,
) -> None:
    """`model.onnx` gives `embedding`, and with a classifier `scores` in the order of its labels.

    It is checked on the user's `sample`, or without one on built-in inputs.
    """
    if isinstance(embedder, ImageEmbedder):
        trial = _image_trial(folder, embedder, classifier, sample, normalized)
    else:
        assert isinstance(embedder, TextEmbedder | StaticEmbedder)
        trial = _text_trial(folder, embedder, classifier, sample, normalized)
    facts = dict(trial.facts)
    expected = {"embedding": normalize(trial.embeddings) if normalized else trial.embeddings}
    if classifier:
        expected["scores"] = classifier(trial.classified) * trial.classified.any(1, keepdim=True)
        facts["labels"] = classifier.labels
        facts["threshold"] = classifier.threshold
        facts["multi_label"] = classifier.multi_label

    if int8:
        use_eight_bits(embedder.network)
    path = folder / "model.onnx"
    _save(path, trial.graph, trial.example, list(expected))
    found = dict(zip(expected, _run(path, trial.batches), strict=True))
    outcome = _check(found, expected, int8=int8)
    if classifier and sample:  # on inputs of no class, labels say nothing
        outcome += f"; {_compare_labels(classifier, found['scores'], expected['scores'])}"

    files = sorted(folder.glob("model.onnx*"))  # above 1.5 GiB, the weights get a file of their own
    size = format_bytes(sum(file.stat().st_size for file in files))
    say(f"{' and '.join(file.name for file in files)}: {size}.")
    inputs = f"{len(sample)} of your inputs" if sample else "built-in inputs"
    say(f"In onnxruntime beside torch, on {inputs}: {outcome}.")
    if int8 and classifier and not sample:
        say("To see how many labels 8 bits change, give some of your data to --input.")
    write_manifest(folder, "onnx", **facts, outputs=list(expected))


def _text_trial(
    folder: Path,
    embedder: TextEmbedder | StaticEmbedder,
    classifier: Classifier | None,
    sample: Sequence[Input],
    normalized: bool,
) -> Trial:
    """Writes the tokenizer, and takes the graph's inputs from that file."""
    if sample:
        texts = [(item.content or "")[:_CHECKED_CHARACTERS].strip() for item in sample]
    else:
        texts = _built_in_texts(embedder)
    texts += _ODD_TEXTS
    classified = embedder.vectors(texts)
    if sample and not classified[: len(sample)].any():
        raise UserError(_NOTHING_USABLE)
    embeddings = torch.where(classified.any(1, keepdim=True), embedder.embed(texts), 0)
    is_readable = embedder.can_read([Input("", text) for text in texts])
    classified[torch.from_numpy(~is_readable)] = 0

    graph: Graph
    if isinstance(embedder, StaticEmbedder):
        write_static_tokenizer(folder, embedder)
        graph = StaticGraph(embedder, classifier, normalized)
        prompt = ""
        length = None
    else:
        prompt = write_transformer_tokenizer(folder, embedder, texts)
        embedder.encoder.model.set_attn_implementation("eager")
        graph = TransformerGraph(embedder, classifier, normalized)
        length = embedder.encoder.modules.max_seq_length
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def tokenized(texts: Sequence[str]) -> Tensors:
        rows = tokenizer.encode_batch([prompt + text for text in texts])
        return {
            "input_ids": torch.tensor([row.ids for row in rows], dtype=torch.int64),
            "attention_mask": torch.tensor([row.attention_mask for row in rows], dtype=torch.int64),
        }

    example = tokenized(["a b c d"] * _TRACED_ROWS)
    batches = [tokenized(batch) for batch in _in_batches(texts)]
    facts: dict[str, object] = {"prompt": prompt, "max_seq_length": length}
    return Trial(graph, example, batches, embeddings, classified, facts)


def _built_in_texts(embedder: TextEmbedder | StaticEmbedder) -> list[str]:
    """Sentences, runs of tokens that any vocabulary knows, and all those as one long text."""
    texts = list(python_reference.sentence_sections())[::80]
    decode = embedder.encoder.tokenizer.decode
    texts += [str(decode(list(range(first, first + 9)))).strip() for first in (20, 40)]
    return [*texts, " ".join(texts)]


def _image_trial(
    folder: Path,
    embedder: ImageEmbedder,
    classifier: Classifier | None,
    sample: Sequence[Input],
    normalized: bool,
) -> Trial:
    """Writes the config of an image processor that prepares the graph's inputs."""
    from byolkit.vision.pretrained import processor_config
    from byolkit.vision.reading import ImageReader
    from byolkit.vision.shapes import draw_shapes

    settings = embedder.encoder.settings
    config = json.loads(processor_config(settings)) | {"do_normalize": False}
    (folder / "preprocessor_config.json").write_text(json.dumps(config, indent=2))
    if sample:
        paths = [item.content for item in sample]
        decoded = ImageReader.for_files(paths, settings, may_refuse=False).read(paths)
        images = [item.content for item in decoded if item.content is not None]
    else:
        shapes = torch.from_numpy(draw_shapes(6)[0]).permute(0, 3, 1, 2) / 255
        images = list(interpolate(shapes, settings.image_size, mode="bilinear"))
    if not images:
        raise UserError(_NOTHING_USABLE)
    vectors = torch.cat([embedder.embed(batch) for batch in _in_batches(images)])
    example = {"pixel_values": torch.stack(images[:1] * _TRACED_ROWS).contiguous()}
    batches = [{"pixel_values": torch.stack(batch).contiguous()} for batch in _in_batches(images)]
    facts = {name: getattr(settings, name) for name in ("image_size", "image_fit", "pixel_range")}
    graph = ImageGraph(embedder, classifier, normalized)
    return Trial(graph, example, batches, vectors, vectors, facts)


def _in_batches(inputs: list[T]) -> list[list[T]]:
    starts = range(1, len(inputs), _CHECKED_ROWS)
    return [inputs[:1], *(inputs[start : start + _CHECKED_ROWS] for start in starts)]


def _save(path: Path, graph: Graph, example: Tensors, outputs: list[str]) -> None:
    batch = torch.export.Dim("batch")
    axes = {0: batch} if "pixel_values" in example else {0: batch, 1: torch.export.Dim("length")}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists operators that it lacks
    fault = "torch.onnx cannot export this model"
    with (
        refusing(fault, "Serve it in torch.", torch.onnx.OnnxExporterError),
        warnings.catch_warnings(action="ignore"),  # on its own internals; the check follows
    ):
        program = torch.onnx.export(
            graph.eval(),
            tuple(example.values()),
            input_names=list(example),
            output_names=outputs,
            dynamic_shapes=tuple(axes for _ in example),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
        for value in node.outputs:
            if value.is_graph_output():
                continue
            # Given shapes, onnxruntime fuses each LayerNorm with its sum, into a slower kernel.
            value.shape = None
            if value.name in outputs:  # torch names a look-up so
                value.name = f"inner_{value.name}"
    program.save(path)


def _run(path: Path, batches: list[Tensors]) -> list[Tensor]:
    """Each output, for all the batches' rows."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feeds = ({name: value.numpy() for name, value in batch.items()} for batch in batches)
    results = [session.run(None, feed) for feed in feeds]
    return [torch.from_numpy(np.concatenate(parts)) for parts in zip(*results, strict=True)]


def _check(found: Tensors, expected: Tensors, *, int8: bool) -> str:
    """Refuse a graph that gives other results. Otherwise, returns how close they are."""
    vectors = expected["embedding"]
    error = (found["embedding"] - vectors).abs().max()
    cosines = torch.cosine_similarity(found["embedding"], vectors)
    both_zero = ~vectors.any(1) & ~found["embedding"].any(1)
    cosine = cosines.masked_fill(both_zero, 1).min()
    outcome = f"largest difference {error:.2g}, lowest cosine {cosine:.4f}"
    if int8:
        is_close = cosine >= _LOWEST_INT8_COSINE
    else:
        is_close = error <= _LARGEST_ERROR * vectors.abs().max()
        if "scores" in expected:
            is_close &= (found["scores"] - expected["scores"]).abs().max() <= _LARGEST_SCORE_ERROR
    if not is_close:
        cure = "Leave --int8 out." if int8 else "Serve it in torch."
        raise UserError(f"onnxruntime does not give this model's vectors ({outcome}). {cure}")
    return outcome


def _compare_labels(classifier: Classifier, found: Tensor, expected: Tensor) -> str:
    differs = classifier.decide(found.numpy()) != classifier.decide(expected.numpy())
    gap = (found - expected).abs().max()
    return f"scores differ by {gap:.2g} at most, and {differs.any(1).sum()} labels differ"
