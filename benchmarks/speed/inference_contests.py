"""Networks that take no gradient: embedding, serving, indexing, the bank and the image teacher."""

import importlib.util
import itertools
import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from report import Row, Settings, fastest, figure_row, speed_row
from turns import ROOT, Clock, Contender, best_device, num_threads, take_turns

from byolkit.core.runs.hardware import faster_precision, keep_freed_memory
from byolkit.readers.columns import Column
from byolkit.readers.tables import read_rows

if TYPE_CHECKING:
    from byolkit.embedding.embedders import Embedder

Turns = list[list[str]]  # the texts of each turn
Feed = dict[str, NDArray[np.int64]]
Session = Callable[[Feed], NDArray[np.float32]]  # gives a graph's first output

_TARGETS = {"fp32": 1.2, "bf16": 1.5, "int8": 1.5}
_LOWEST_COSINES = {"bf16": 0.999, "int8": 0.99}
_ONNX_FILES = {"fp32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
_OUR_INPUTS = ("input_ids", "attention_mask")
_PEER_INPUTS = (*_OUR_INPUTS, "token_type_ids")
_MAX_TOKENS = 256  # as the sentence encoder cuts a text
_WINDOW_CHARACTERS = 800  # so many of an abstract nearly always fit in _MAX_TOKENS
_PEER_BATCH_ROWS = 32
_PEER_BATCH_TOKENS = 2048


def short_texts(settings: Settings) -> Iterator[Row]:
    """embed.py on messages of about 16 tokens."""
    yield from _embedding("messages", _turns(settings, "banking77/train.csv", 4096), settings)


def long_texts(settings: Settings) -> Iterator[Row]:
    """embed.py on abstracts of about 230 tokens."""
    yield from _embedding("abstracts", _turns(settings, "scifact/corpus.jsonl", 96), settings)


def _embedding(kind: str, turns: Turns, settings: Settings) -> Iterator[Row]:
    """At each precision beside every peer that has it. The target is for the fastest of them."""
    name = settings.small_model
    precisions = ["fp32", "int8", *(["bf16"] if faster_precision("cpu") == "bf16" else [])]
    for precision in precisions:
        peers = _peers(precision, turns, settings)
        contenders: dict[str, Contender] = {"ours": partial(embed, name, turns, precision)}
        for peer, ways in peers.items():
            contenders |= {f"{peer} {number}": way for number, way in enumerate(ways)}
        if precision == "fp32":
            contenders["matmul"] = partial(matmul_alone, name, turns)
        records = take_turns(contenders, settings.turns)
        for peer, ways in peers.items():
            records[peer] = fastest(*(records[f"{peer} {number}"] for number in range(len(ways))))
        best = fastest(*(records[peer] for peer in peers))
        work = f"embed.py, {kind}, {precision}"
        for peer in peers:
            target = _TARGETS[precision] if records[peer] is best else None
            yield speed_row(work, peer, records["ours"], records[peer], target)
        if precision == "fp32":
            yield speed_row(work, "the matmul rate", records["ours"], records["matmul"], 0.9)
        else:
            cosine = _lowest_cosine(name, turns[0][:256], precision)
            lowest = _LOWEST_COSINES[precision]
            yield figure_row("its lowest cosine", "fp32", cosine, "{:.4f}", at_least=lowest)


def _peers(precision: str, turns: Turns, settings: Settings) -> dict[str, list[Contender]]:
    """Each peer's ways to run. A runtime may share its threads within a batch, or among batches."""
    peers: dict[str, list[Contender]] = {}
    if precision != "int8":
        peers["sentence-transformers"] = [
            partial(their_encode, settings.small_model, turns, precision)
        ]
    runtimes = {"ONNX Runtime": _onnx_runtime} if precision != "bf16" else {}
    if importlib.util.find_spec("openvino"):
        runtimes["OpenVINO"] = _openvino
    for runtime, load in runtimes.items():
        peers[runtime] = [
            partial(public_graph, load, settings.onnx_model, precision, streams, turns)
            for streams in {1, num_threads()}
        ]
    return peers


def _lowest_cosine(name: str, texts: list[str], precision: str) -> float:
    import torch

    exact, rough = (_embedder(name, each).embed(texts) for each in ("fp32", precision))
    return float(torch.cosine_similarity(exact, rough).min())


def one_message(settings: Settings) -> Iterator[Row]:
    """An exported classifier, beside the public ONNX file of its encoder alone."""
    turns = _turns(settings, "banking77/test.csv", 200)
    model = ["--model", settings.small_model]
    with tempfile.TemporaryDirectory() as scratch:
        labels = Path(scratch, "labels.jsonl")
        columns = [Column(("text",)), Column(("category", "label"))]
        rows = list(read_rows([settings.data("banking77/train.csv")], columns))[::25]
        lines = (json.dumps({"text": text, "label": label}) for _, (text, label) in rows)
        labels.write_text("\n".join(lines))
        classifier = f"{scratch}/classifier.safetensors"
        _run("classify.py", *model, "--labels_file", str(labels), "--save_classifier", classifier)
        for precision, flags in {"fp32": [], "int8": ["--int8"]}.items():
            folder = f"{scratch}/{precision}"
            _run("export.py", *model, "--classifier", classifier, "--output_dir", folder, *flags)
            public = (_downloaded(settings.onnx_model, _ONNX_FILES[precision]), _PEER_INPUTS)
            contenders = {
                "ours": partial(serve, folder, f"{folder}/model.onnx", _OUR_INPUTS, turns),
                "peer": partial(serve, folder, *public, turns),
            }
            records = take_turns(contenders, settings.turns)
            work = f"one message through an export, {precision}"
            yield speed_row(work, "the public ONNX file", records["ours"], records["peer"], 1)


def indexing(settings: Settings) -> Iterator[Row]:
    """On passages that fit one window, since an index reads the rest and the peer would not."""
    abstracts = _turns(settings, "scifact/corpus.jsonl", 128)
    turns = [[text[:_WINDOW_CHARACTERS] for text in texts] for texts in abstracts]
    name = settings.small_model
    contenders = {
        "fp32": partial(index, name, turns, False),
        "int8": partial(index, name, turns, True),
        "peer": partial(their_encode, name, turns, "fp32"),
    }
    records = take_turns(contenders, settings.turns)
    peer = "sentence-transformers"
    yield speed_row("indexing", peer, records["fp32"], records["peer"], 1.3)
    yield speed_row("indexing --int8", peer, records["int8"], records["peer"], 2)


def frozen_passes(settings: Settings) -> Iterator[Row]:
    turns = _turns(settings, "banking77/train.csv", 128)
    passes: dict[str, Callable[[str, Clock], None]] = {
        "filling the bank, --int8": partial(embed, settings.text_model, turns),
        "the teacher's pass, --int8": teacher,
    }
    for work, contender in passes.items():
        contenders = {precision: partial(contender, precision) for precision in ("fp32", "int8")}
        records = take_turns(contenders, settings.turns)
        yield speed_row(work, "our fp32", records["int8"], records["fp32"], 1.5)


def _turns(settings: Settings, file: str, size: int) -> Turns:
    texts = [row.values[0] for row in read_rows([settings.data(file)], [Column(("text",))])]
    np.random.default_rng(0).shuffle(texts)
    endless = itertools.cycle(texts)
    return [list(itertools.islice(endless, size)) for _ in range(settings.turns + 1)]


def _each(turns: Turns, clock: Clock) -> Iterator[list[str]]:
    return (texts for _, texts in zip(clock.forever(), itertools.cycle(turns), strict=False))


def _run(script: str, *flags: str) -> None:
    command = [sys.executable, str(ROOT / "scripts" / script), *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _downloaded(model: str, file: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(model, file)


def _embedder(name: str, precision: str) -> "Embedder":
    import torch

    from byolkit.embedding.embedders import TextEmbedder, Usage

    keep_freed_memory()  # as the scripts do
    autocast = torch.bfloat16 if precision == "bf16" else None
    usage = Usage(int8=precision == "int8", autocast=autocast)
    return TextEmbedder(name, best_device(), None, usage)


def embed(name: str, turns: Turns, precision: str, clock: Clock) -> None:
    """All that embed.py does between reading and writing."""
    from byolkit.readers.inputs import Input

    embedder = _embedder(name, precision)
    for texts in _each(turns, clock):
        for _ in embedder.batches([Input("", text) for text in texts]):
            pass


def matmul_alone(name: str, turns: Turns, clock: Clock) -> None:
    """As many operations as the model's products need for the texts, in large square products."""
    import torch
    from transformers import AutoConfig, AutoTokenizer

    config = AutoConfig.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    width = config.hidden_size
    linear_weights = 4 * width**2 + 2 * width * config.intermediate_size
    size = 1024
    matrix = torch.randn(size, size, device=best_device())
    products = []
    for texts in turns:
        ids = tokenizer(texts, truncation=True, max_length=_MAX_TOKENS)["input_ids"]
        a_layer = sum(len(text) * (linear_weights + 2 * width * len(text)) for text in ids)
        products.append(round(config.num_hidden_layers * a_layer / size**3))
    for _, count in zip(clock.forever(), itertools.cycle(products), strict=False):
        for _ in range(count):
            torch.mm(matrix, matrix)


def their_encode(name: str, turns: Turns, precision: str, clock: Clock) -> None:
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(name)
    if precision == "bf16":
        encoder.bfloat16()
    is_long = np.mean([len(text) for text in turns[0]]) > _MAX_TOKENS
    batch_size = _PEER_BATCH_TOKENS // _MAX_TOKENS if is_long else _PEER_BATCH_ROWS
    for texts in _each(turns, clock):
        encoder.encode(texts, batch_size=batch_size)


def _onnx_runtime(path: str, precision: str, streams: int) -> Session:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = num_threads() // streams
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)[0]


def _openvino(path: str, precision: str, streams: int) -> Session:
    import openvino

    config = {
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
        "INFERENCE_NUM_THREADS": num_threads(),
        "NUM_STREAMS": streams,
    }
    compiled = openvino.Core().compile_model(path, "CPU", config)
    request_of = cache(lambda thread: compiled.create_infer_request())
    return lambda feed: request_of(threading.get_ident()).infer(feed)[0]


def public_graph(
    load: Callable[[str, str, int], Session],
    model: str,
    precision: str,
    streams: int,
    turns: Turns,
    clock: Clock,
) -> None:
    """In batches of like length, `streams` of them at once, with mean pooling."""
    from tokenizers import Tokenizer

    from byolkit.encoders.lengths import batches_by_length

    path = _downloaded(model, _ONNX_FILES.get(precision, _ONNX_FILES["fp32"]))
    session = load(path, precision, streams)
    tokenizer = Tokenizer.from_file(_downloaded(model, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(_MAX_TOKENS)

    def embed_batch(sequences: list[list[int]]) -> NDArray[np.float32]:
        feed = _feed(sequences, _PEER_INPUTS)
        mask = feed["attention_mask"][..., None].astype(np.float32)
        return (session(feed) * mask).sum(1) / mask.sum(1)

    pool = ThreadPoolExecutor(streams)
    for texts in _each(turns, clock):
        sequences = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        batches = batches_by_length(
            [len(ids) for ids in sequences],
            max_rows=_PEER_BATCH_ROWS,
            mixed_tokens=_PEER_BATCH_TOKENS,
            max_tokens=_PEER_BATCH_TOKENS,
        )
        list(pool.map(embed_batch, ([sequences[row] for row in rows] for rows in batches)))


def _feed(sequences: list[list[int]], names: tuple[str, ...]) -> Feed:
    """The first sequence is the longest."""
    ids = np.zeros((len(sequences), len(sequences[0])), np.int64)
    for row, sequence in enumerate(sequences):
        ids[row, : len(sequence)] = sequence
    arrays = [ids, (ids != 0).astype(np.int64), np.zeros_like(ids)]
    return dict(zip(names, arrays, strict=False))


def serve(folder: str, graph: str, names: tuple[str, ...], turns: Turns, clock: Clock) -> None:
    """One text at a time, with the tokenizer in `folder`."""
    from tokenizers import Tokenizer

    session = _onnx_runtime(graph, "fp32", streams=1)
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    for texts in _each(turns, clock):
        for text in texts:
            session(_feed([tokenizer.encode(text).ids], names))


def index(name: str, turns: Turns, int8: bool, clock: Clock) -> None:
    """With BM25's lists, and with writing."""
    from byolkit.retrieval import Index
    from byolkit.retrieval.building import Update
    from byolkit.retrieval.passages import Passage

    keep_freed_memory()
    retriever = Index.build("index", {}, model=name, device=best_device()).retriever
    replacing = partial(Update, allow_dropping=True)  # each turn's passages oust the last's
    update = replacing(Path("index"), device=best_device(), int8=int8, retriever=retriever)
    for texts in _each(turns, clock):
        passages = [Passage(str(number), text) for number, text in enumerate(texts)]
        update.run(lambda *_, passages=passages: passages, None)


def teacher(precision: str, clock: Clock) -> None:
    import torch

    from byolkit.encoders.quantization import for_inference
    from byolkit.vision.embedding import ImageEncoder

    keep_freed_memory()
    encoder = ImageEncoder("facebook/dinov2-small", image_size=112).to(best_device())
    for_inference(encoder, int8=precision == "int8")
    for _ in clock.forever():
        encoder.embed(list(torch.rand(64, 3, 112, 112))).cpu()
