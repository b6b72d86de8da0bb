"""An index's size, a query on a million passages, an update, and the time to a first answer."""

from __future__ import annotations

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import psutil
from coil_contests import PASSAGE_TOKENS, SHARD_SIZE, Texts, made_up, scifact_tokens, write_made_up
from report import Settings, figure_row, speed_row
from turns import ROOT, Clock, take_turns

if TYPE_CHECKING:
    from byolkit.retrieval.word_pieces import Words

RELEASE = "b447080"

# Those of all-MiniLM-L6-v2.
_VOCABULARY = 30_522
_POOLED = 384
_TOP_K = 10


def size(settings: Settings) -> Iterator[list[str]]:
    """One of SciFact's shards. The vectors' values do not matter."""
    import torch

    whole = scifact_tokens(settings, 1, 324, length=100_000)[1]
    cut = [ids[:254] for ids in whole]
    none: Texts = [[] for _ in cut]
    for name, vectors, target in (("no training", none, 8), ("trained COIL", cut, 40)):
        terms, tokens, _ = made_up(vectors)
        encoded = made_up(cut)._replace(terms=terms, tokens=tokens, pooled=torch.zeros(len(cut), 0))
        with tempfile.TemporaryDirectory() as scratch:
            write_made_up(Path(scratch), 0, encoded, _counted(whole))
            stored = sum(path.stat().st_size for path in Path(scratch).rglob("*.npy"))
        each = stored / (len(tokens) or sum(map(len, whole)))
        yield figure_row(f"bytes a token, {name}", "", each, "{:.1f}", at_most=target)


def large_query(settings: Settings) -> Iterator[list[str]]:
    from byolkit.retrieval.contents import Contents
    from byolkit.retrieval.shards import open_shards

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        queries = _write_both_indexes(settings, folder)
        contenders = {name: partial(ask, folder, queries) for name, ask in _ASKERS.items()}
        records = take_turns(contenders, settings.turns, len(queries))
        opened = psutil.Process().num_fds()
        contents = Contents(open_shards(folder, (path.name for path in folder.glob("shard-*"))))
        opened = psutil.Process().num_fds() - opened
    work = f"one query on {len(contents):,} passages"
    yield speed_row(work, "bm25s and NumPy", records["ours"], records["theirs"], 1)
    ours, theirs = (records[n].peak_bytes - records["idle"].peak_bytes for n in ("ours", "theirs"))
    yield figure_row("its memory, beyond torch", "theirs", ours / theirs, "{:.2f}x", at_most=0.5)
    yield figure_row(
        f"files held open by {len(contents.shards)} shards", "", opened, "{:.0f}", at_most=0
    )


def update(settings: Settings) -> Iterator[list[str]]:
    from byolkit.core.runs.hardware import keep_freed_memory
    from byolkit.retrieval import Index
    from byolkit.retrieval.building import Update

    keep_freed_memory()  # as the scripts do
    lines = settings.data("sentences/wiki.txt").read_text().splitlines()
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, "docs", str(n // 100), f"{n}.md") for n in range(settings.files)]
        for number, file in enumerate(files):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"# Page {number}\n{lines[2 * number]} {lines[2 * number + 1]}\n")
        retriever = Index.build(f"{scratch}/index", {}, model=settings.small_model).retriever
        seconds = []
        for turn in range(1 + settings.turns):
            files[turn].write_text(lines[-turn])
            began = time.perf_counter()
            Update(Path(scratch, "index"), retriever=retriever).follow_folder(f"{scratch}/docs")
            seconds.append(time.perf_counter() - began)
    percent = 100 * statistics.median(seconds[1:]) / seconds[0]
    yield figure_row(
        f"one changed file in {len(files):,}", "a full build", percent, "{:.2f}%", at_most=2
    )


def first_answer(settings: Settings) -> Iterator[list[str]]:
    """Both search one index, which the release has built. It is taken from git."""
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.run(
            ["git", "archive", RELEASE], cwd=ROOT, check=True, capture_output=True
        )
        subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)

        def seconds(root: Path, script: str, *words: str, **flags: object) -> float:
            command = [sys.executable, str(root / "scripts" / script), *words]
            command += [f"--{name}={value}" for name, value in flags.items()]
            env = os.environ | {"PYTHONPATH": str(root)}
            began = time.perf_counter()
            subprocess.run(command, cwd=scratch, env=env, check=True, capture_output=True)
            return time.perf_counter() - began

        release = Path(scratch)
        train = partial(seconds, release, "train_coil.py", max_eval_samples=1, eval_depth=1)
        train(model_name_or_path=settings.small_model, max_steps=1, output_dir="run")
        corpus = settings.data("formats/msmarco-collection.tsv")
        seconds(
            release, "search_coil.py", "index", model="run/model", corpus_file=corpus, index_dir="i"
        )

        def search(root: Path) -> float:
            query = "who built the atomic bomb"
            return seconds(root, "search_coil.py", "search", index_dir="i", query=query)

        ratios = [search(release) / search(ROOT) for _ in range(settings.turns)]
    yield figure_row(
        "search --query, from launch",
        "the release",
        statistics.median(ratios),
        "{:.2f}x",
        at_least=2,
    )


def _counted(texts: Texts | np.ndarray) -> Words:
    from byolkit.retrieval.word_pieces import Words

    owners = np.repeat(np.arange(len(texts)), list(map(len, texts)))
    cells, counts = np.unique(owners * _VOCABULARY + np.concatenate(texts), return_counts=True)
    return Words(cells % _VOCABULARY, cells // _VOCABULARY, counts.astype(np.uint8))


def _write_both_indexes(settings: Settings, folder: Path) -> Texts:
    """Passages of tokens drawn from SciFact's abstracts. Returns real queries."""
    import torch
    from scipy import sparse

    queries, passages = scifact_tokens(settings, 10, 2000, length=512)
    tokens = np.concatenate(passages)
    rng = np.random.default_rng(0)
    parts = []
    shape = settings.large_index // SHARD_SIZE, SHARD_SIZE, _POOLED
    pooled = np.lib.format.open_memmap(folder / "pooled.npy", "w+", np.float32, shape)
    for number, vectors in enumerate(pooled):
        counted = _counted(rng.choice(tokens, (SHARD_SIZE, PASSAGE_TOKENS)))
        vectors[:] = unit = torch.nn.functional.normalize(torch.randn(vectors.shape))
        encoded = made_up(np.zeros((SHARD_SIZE, 0), np.int64))._replace(pooled=unit)
        write_made_up(folder, number, encoded, counted)
        weights = (counted.values / (counted.values + 1.2)).astype(np.float32)
        places = counted.owners.astype(np.int32), counted.ids.astype(np.int32)
        parts.append(sparse.csr_array((weights, places), (SHARD_SIZE, _VOCABULARY)))
    sparse.save_npz(folder / "words.npz", sparse.vstack(parts).tocsc(), compressed=False)
    return queries


def _ours(folder: Path, queries: Texts, clock: Clock) -> None:
    from dataclasses import replace

    import torch

    from byolkit.retrieval.contents import Contents
    from byolkit.retrieval.inputs import Encoded
    from byolkit.retrieval.shards import open_shards
    from byolkit.retrieval.top_k import best_passages

    contents = Contents(open_shards(folder, sorted(path.name for path in folder.glob("shard-*"))))
    bm25 = contents.statistics(_VOCABULARY)
    terms, tokens, _ = made_up([[]])
    for _, ids in zip(clock.forever(), itertools.cycle(queries), strict=False):
        words = bm25.query_weights(_counted([ids]))
        query = Encoded(replace(terms, words=words), tokens, torch.randn(1, _POOLED) / 10)
        best_passages(contents, query, _TOP_K, contents.live_pieces, bm25)


def _theirs(folder: Path, queries: Texts, clock: Clock) -> None:
    """bm25s's own search on its own kind of matrix, which it would take minutes to build."""
    import bm25s
    import torch
    from scipy import sparse

    words = sparse.load_npz(folder / "words.npz")
    pooled = np.load(folder / "pooled.npy")
    bm25 = bm25s.BM25()
    bm25.nonoccurrence_array = None
    bm25.scores = {name: getattr(words, name) for name in ("data", "indices", "indptr")}
    bm25.scores["num_docs"] = words.shape[0]
    for _, ids in zip(clock.forever(), itertools.cycle(queries), strict=False):
        scores = bm25.get_scores_from_ids(ids)
        scores += pooled.reshape(-1, _POOLED) @ torch.randn(_POOLED).numpy()
        np.argpartition(scores, -_TOP_K)


def _idle(folder: Path, queries: Texts, clock: Clock) -> None:
    """What either needs to encode a query at all."""
    import torch

    for _ in clock.forever():
        torch.randn(_POOLED)


_ASKERS = {"ours": _ours, "theirs": _theirs, "idle": _idle}
