"""Networks that take no gradient: embedding, indexing, filling the bank and the teacher's pass."""

import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from report import Settings, fastest, figure_row, speed_row
from turns import ROOT, Clock, Contender, best_device, take_turns

from byolkit.core.runs.hardware import keep_freed_memory
from byolkit.readers.columns import Column
from byolkit.readers.tables import read_rows

Turns = list[list[str]]


def embedding(settings: Settings) -> Iterator[list[str]]:
    turns, name = _turns(settings, "banking77/train.csv", 640), settings.small_model
    with tempfile.TemporaryDirectory() as scratch:
        export = [sys.executable, str(ROOT / "scripts/export.py"), "--int8", "--model", name]
        subprocess.run([*export, "--output_dir", scratch], check=True, stdout=subprocess.DEVNULL)
        peers: dict[str, Contender] = {"onnx": partial(onnx_int8, scratch, turns)}
        records = yield from _beside_peers("embed.py", embed, name, turns, settings, peers)
    yield speed_row("embed.py --int8", "onnxruntime's int8", records["int8"], records["onnx"], None)
    exact, rough = (_embedder(name, int8=int8)(turns[0]) for int8 in (False, True))
    cosine = float((exact * rough).sum(1).div(exact.norm(dim=1) * rough.norm(dim=1)).mean())
    yield figure_row("its mean cosine", "fp32", cosine, "{:.4f}", at_least=0.98)


def indexing(settings: Settings) -> Iterator[list[str]]:
    turns = _turns(settings, "scifact/corpus.jsonl", 64)
    yield from _beside_peers("indexing", index, settings.small_model, turns, settings, {})


def frozen_passes(settings: Settings) -> Iterator[list[str]]:
    turns = _turns(settings, "banking77/train.csv", 128)
    passes: dict[str, Callable[..., None]] = {
        "filling the bank, --int8": partial(embed, settings.text_model, turns),
        "the teacher's pass, --int8": teacher,
    }
    for work, contender in passes.items():
        records = take_turns({str(q): partial(contender, q) for q in (False, True)}, settings.turns)
        yield speed_row(work, "our fp32", records["True"], records["False"], 1.5)


def _beside_peers(
    work: str,
    ours: Callable[..., None],
    name: str,
    turns: Turns,
    settings: Settings,
    others: dict[str, Contender],
) -> Any:
    contenders = {
        "fp32": partial(ours, name, turns, False),
        "int8": partial(ours, name, turns, True),
    }
    peers = {f"peer-{size}": partial(their_encode, name, turns, size) for size in (16, 64)}
    records = take_turns({**contenders, **peers, **others}, settings.turns)
    peer = fastest(*map(records.__getitem__, peers))
    yield speed_row(work, "sentence-transformers", records["fp32"], peer, 1.3)
    yield speed_row(f"{work} --int8", "sentence-transformers", records["int8"], peer, 2)
    return records


def _turns(settings: Settings, file: str, size: int) -> Turns:
    texts = [row.values[0] for row in read_rows([settings.data(file)], [Column(("text",))])]
    np.random.default_rng(0).shuffle(texts)
    return [texts[at : at + size] for at in range(0, size * (settings.turns + 1), size)]


def _each(turns: Turns, clock: Clock) -> Iterator[list[str]]:
    return (texts for _, texts in zip(clock.forever(), itertools.cycle(turns), strict=False))


def _embedder(name: str, *, int8: bool) -> Any:
    from byolkit.embedding.embedders import load_embedder
    from byolkit.embedding.options import EmbeddingOptions

    keep_freed_memory()  # as the scripts do
    return load_embedder(EmbeddingOptions(model=name, int8=int8), best_device(), "embed").embed


def embed(name: str, turns: Turns, int8: bool, clock: Clock) -> None:
    vectors_of = _embedder(name, int8=int8)
    for texts in _each(turns, clock):
        for start in range(0, len(texts), 64):
            vectors_of(texts[start : start + 64]).cpu()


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


def their_encode(name: str, turns: Turns, size: int, clock: Clock) -> None:
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(name)
    for texts in _each(turns, clock):
        encoder.encode(texts, batch_size=size)


def onnx_int8(folder: str, turns: Turns, clock: Clock) -> None:
    """In batches of like length."""
    import onnxruntime
    from transformers import AutoTokenizer

    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for texts in map(partial(sorted, key=len), _each(turns, clock)):
        for start in range(0, len(texts), 32):
            feed = tokenizer(
                texts[start : start + 32], padding=True, truncation=True, return_tensors="np"
            )
            session.run(None, dict(feed))


def teacher(int8: bool, clock: Clock) -> None:
    import torch

    from byolkit.encoders.quantization import for_inference
    from byolkit.vision.embedding import ImageEncoder

    keep_freed_memory()
    encoder = ImageEncoder("facebook/dinov2-small", image_size=112).to(best_device())
    for_inference(encoder, int8=int8)
    for _ in clock.forever():
        encoder.embed(list(torch.rand(64, 3, 112, 112))).cpu()
