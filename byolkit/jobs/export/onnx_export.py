"""An encoder as one ONNX file, which is checked against torch before it counts."""

import json
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, normalizers
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize

from byolkit.core.console import format_bytes, say
from byolkit.core.errors import UserError, refusing
from byolkit.core.manifests import write_manifest
from byolkit.embedding.classifier import Classifier
from byolkit.embedding.embedders import Embedder, ImageEmbedder, StaticEmbedder
from byolkit.jobs.export.onnx_graphs import Graph, use_eight_bits
from byolkit.readers import python_reference
from byolkit.readers.inputs import Input

Feed = dict[str, Tensor]
Trial = tuple[list[Any], Callable[[list[Any]], Feed], dict[str, Any]]  # inputs, their feed, facts

_LARGEST_ERROR, _LOWEST_INT8_COSINE = 1e-3, 0.9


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

    It is checked on the user's `sample`, or without one on inputs of our own.
    """
    if isinstance(embedder, ImageEmbedder):
        inputs, feed, facts = _pictures(folder, embedder, sample)
    else:
        is_cut = not (classifier and embedder.reads_whole)
        inputs, feed, facts = _texts(folder, embedder, sample, is_cut=is_cut)
    if not inputs:
        raise UserError("--input holds nothing that the model can use. Check the path.")
    vectors = torch.cat([embedder.embed(some) for some in _batches(inputs)])
    expected = {"embedding": normalize(vectors) if normalized else vectors}
    if classifier:
        if not isinstance(embedder, ImageEmbedder):  # as classify.py reads a text
            vectors = torch.from_numpy(embedder.encode([Input("", text) for text in inputs])[1])
        expected["scores"] = classifier(vectors)
        facts |= {"labels": classifier.labels, "threshold": classifier.threshold}
    if int8:
        use_eight_bits(embedder.network)
    path = folder / "model.onnx"
    _save(path, Graph(embedder, classifier, normalized), feed((inputs * 3)[:3]), list(expected))
    found = _run(path, list(map(feed, _batches(inputs))))
    threshold = facts.get("threshold") if sample else None
    outcome = _check(found, expected, int8=int8, threshold=threshold)
    files = sorted(folder.glob("model.onnx*"))  # above 1.5 GiB, the weights get a file of their own
    size = format_bytes(sum(file.stat().st_size for file in files))
    whose = "your" if sample else "our own"
    say(f"{' and '.join(file.name for file in files)}: {size}.")
    say(f"In onnxruntime beside torch, on {len(inputs)} of {whose} inputs: {outcome}.")
    if int8 and classifier and not sample:
        say("To see how many labels 8 bits change, give some of your data to --input.")
    write_manifest(folder, "onnx", **facts, outputs=list(expected))


def _batches(inputs: list[Any]) -> list[list[Any]]:
    return [inputs[:1], *(inputs[start : start + 7] for start in range(1, len(inputs), 7))]


def _texts(folder: Path, embedder: Embedder, sample: Sequence[Input], *, is_cut: bool) -> Trial:
    """Writes a tokenizer that prepares texts as the model needs, and then uses that file."""
    own, prompt, length = embedder.encoder, "", None
    texts = [item.content for item in sample if item.content]
    if not sample:
        texts = list(python_reference.sentence_sections())[::80]
        texts += [own.tokenizer.decode(list(range(start, start + 9))) for start in (20, 40)]
        texts += ["My  Card Is LOST", " ".join(texts)]
    if isinstance(embedder, StaticEmbedder):
        tokenizer, pad_id = Tokenizer.from_str(own.tokenizer.to_str()), 0
        texts = [text for text, vector in zip(texts, own.embed(texts), strict=True) if vector.any()]
        tokenizer.post_processor = None
        tokenizer.no_truncation()
    else:
        own.model.set_attn_implementation("eager")
        tokenizer, pad_id = own.modules.plain_tokenizer(own.tokenizer), own.tokenizer.pad_token_id
        texts = [text for text, ids in zip(texts, own.tokenize.words(texts), strict=True) if ids]
        length, prompt = own.modules.max_seq_length, own.modules.prompt
        tokenizer.enable_truncation(length)
        if prompt and _joins_prompt(tokenizer, prompt, texts):
            prompt = ""
        elif prompt:
            say(f"Put {prompt!r} before each text that you tokenize.")
        if not is_cut:  # the graph reads a long text window by window
            tokenizer.no_truncation()
    pad = {"pad_token": tokenizer.id_to_token(pad_id)}
    tokenizer.enable_padding(pad_id=pad_id, **pad)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    # As a plain class, since transformers' others build their own normalizer.
    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **pad}
    config |= {"model_input_names": ["input_ids", "attention_mask"]}
    config |= {"model_max_length": length} if is_cut and length else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def feed(texts: list[str]) -> Feed:
        rows = saved.encode_batch([prompt + text for text in texts])
        ids, masks = [row.ids for row in rows], [row.attention_mask for row in rows]
        return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(masks)}

    return texts, feed, {"prompt": prompt, "max_seq_length": length}


def _joins_prompt(tokenizer: Tokenizer, prompt: str, texts: list[str]) -> bool:
    """Make the tokenizer put it first, unless that gives other tokens than joining the strings."""
    wanted, usual = [tokenizer.encode(prompt + text).ids for text in texts], tokenizer.normalizer
    later = [] if usual is None else [usual]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(prompt), *later])
    is_same = [tokenizer.encode(text).ids for text in texts] == wanted
    if not is_same:
        tokenizer.normalizer = usual
    return is_same


def _pictures(folder: Path, embedder: Embedder, sample: Sequence[Input]) -> Trial:
    """The graph takes RGB from 0 to 1, and subtracts the mean itself."""
    from byolkit.vision.embedding import image_inputs
    from byolkit.vision.pretrained import processor_config
    from byolkit.vision.shapes import draw_shapes

    own = embedder.encoder.settings
    config = json.loads(processor_config(own)) | {"do_normalize": False}
    (folder / "preprocessor_config.json").write_text(json.dumps(config, indent=2))
    read = image_inputs((Path(item.content) for item in sample), own)
    images = [item.content for item in read if item.content is not None]
    if not sample:
        shapes = torch.from_numpy(draw_shapes(6)[0]).permute(0, 3, 1, 2) / 255
        images = list(interpolate(shapes, own["image_size"], mode="bilinear"))
    facts = {name: own[name] for name in ("image_size", "image_fit", "pixel_range")}
    return images, lambda some: {"pixel_values": torch.stack(some).contiguous()}, facts


def _save(path: Path, graph: nn.Module, example: Feed, outputs: list[str]) -> None:
    batch, length = torch.export.Dim("batch"), torch.export.Dim("length")
    axes = [{0: batch} if value.ndim == 4 else {0: batch, 1: length} for value in example.values()]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists operators that it lacks
    fault, cure = "torch.onnx cannot export this model", "Serve it in torch."
    quietly = warnings.catch_warnings(action="ignore")  # on its own internals; the check follows
    with refusing(fault, cure, torch.onnx.OnnxExporterError), quietly:
        program: Any = torch.onnx.export(
            graph.eval(),
            (list(example.values()),),
            input_names=list(example),
            output_names=outputs,
            dynamic_shapes=(axes,),
            dynamo=True,
            verbose=False,
        )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
        for value in node.outputs:
            if value.name in outputs and not value.is_graph_output():  # torch names a look-up so
                value.name = f"inner_{value.name}"
    program.save(path)


def _run(path: Path, feeds: list[Feed]) -> list[Tensor]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    runs = [session.run(None, {name: v.numpy() for name, v in feed.items()}) for feed in feeds]
    return [torch.from_numpy(np.concatenate(parts)) for parts in zip(*runs, strict=True)]


def _check(found: list[Tensor], expected: Feed, *, int8: bool, threshold: float | None) -> str:
    """Labels are compared only with a `threshold`: on inputs of no class, they say nothing."""
    vectors = expected["embedding"]
    error = (found[0] - vectors).abs().max()
    cosine = torch.cosine_similarity(found[0], vectors).min()
    outcome = f"largest difference {error:.2g}, lowest cosine {cosine:.4f}"
    allowed = _LARGEST_ERROR * vectors.abs().max()
    is_close = cosine >= _LOWEST_INT8_COSINE if int8 else error <= allowed
    if "scores" in expected:
        gap = (found[1] - expected["scores"]).abs().max()
        is_close &= int8 or gap <= 10 * _LARGEST_ERROR
    if threshold is not None:
        best = (scores.max(1) for scores in (found[1], expected["scores"]))
        ours, theirs = (labels.where(score >= threshold, -1) for score, labels in best)
        changed = (ours != theirs).sum()
        outcome += f"; scores differ by {gap:.2g} at most, and {changed} labels differ"
    if not is_close:
        cure = "Leave --int8 out." if int8 else "Serve it in torch."
        raise UserError(f"onnxruntime does not give this model's vectors ({outcome}). {cure}")
    return outcome
