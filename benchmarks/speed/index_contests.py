"""An index's size, a query on a million passages, an update, and the time to a first answer."""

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
from typing import Any

import numpy as np
import psutil
from coil_contests import made_up, scifact_tokens, write_made_up
from report import Settings, figure_row, speed_row
from turns import ROOT, Clock, take_turns

RELEASE = "b447080"

_VOCABULARY, _POOLED, _TOKENS, _SHARD_SIZE, _TOP_K = 30_522, 384, 60, 20_000, 10


def size(settings: Settings) -> Iterator[list[str]]:
    """One of SciFact's shards. The vectors' values do not matter."""
    import torch

    whole = scifact_tokens(settings, 1, 324, length=100_000)[1]
    cut = [ids[:254] for ids in whole]
    none: list[list[int]] = [[]] * len(cut)
    for name, vectors, target in (("no training", none, 8), ("trained COIL", cut, 40)):
        terms, tokens, _ = made_up([np.array(ids, np.int64) for ids in vectors])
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
    share = 100 * statistics.median(seconds[1:]) / seconds[0]
    yield figure_row(
        f"one changed file in {len(files):,}", "a full build", share, "{:.2f}%", at_most=2
    )


def first_answer(settings: Settings) -> Iterator[list[str]]:
    """Both search one index, which the release has built. It is taken from git."""
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.run(
            ["git", "archive", RELEASE], cwd=ROOT, check=True, capture_output=True
        )
        subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)

        def seconds(root: Path, script: str, *words: object) -> float:
            began, command = (
                time.perf_counter(),
                [sys.executable, root / "scripts" / script, *words],
            )
            env = os.environ | {"PYTHONPATH": str(root)}
            subprocess.run(
                list(map(str, command)), cwd=scratch, env=env, check=True, capture_output=True
            )
            return time.perf_counter() - began

        then = partial(seconds, Path(scratch))
        brief = "--max_steps 1 --max_eval_samples 1 --eval_depth 1 --output_dir run".split()  # noqa: SIM905
        then("train_coil.py", "--model_name_or_path", settings.small_model, *brief)
        corpus = settings.data("formats/msmarco-collection.tsv")
        then(
            "search_coil.py",
            "index",
            "--model",
            "run/model",
            "--corpus_file",
            corpus,
            "--index_dir",
            "i",
        )
        asking = (
            "search_coil.py",
            "search",
            "--index_dir",
            "i",
            "--query",
            "who built the atomic bomb",
        )
        ratios = [then(*asking) / seconds(ROOT, *asking) for _ in range(settings.turns)]
    yield figure_row(
        "search --query, from launch",
        "the release",
        statistics.median(ratios),
        "{:.2f}x",
        at_least=2,
    )


def _counted(texts: Any) -> Any:
    from byolkit.retrieval.word_pieces import Words

    owners = np.repeat(np.arange(len(texts)), list(map(len, texts)))
    cells, counts = np.unique(owners * _VOCABULARY + np.concatenate(texts), return_counts=True)
    return Words(cells % _VOCABULARY, cells // _VOCABULARY, counts.astype(np.uint8))


def _write_both_indexes(settings: Settings, folder: Path) -> list[list[int]]:
    """Passages of tokens drawn from SciFact's abstracts. Returns real queries."""
    import torch
    from scipy import sparse

    queries, passages = scifact_tokens(settings, 10, 2000, length=512)
    tokens, rng, parts = np.concatenate(passages), np.random.default_rng(0), []
    shape = settings.large_index // _SHARD_SIZE, _SHARD_SIZE, _POOLED
    pooled = np.lib.format.open_memmap(folder / "pooled.npy", "w+", np.float32, shape)
    for number, vectors in enumerate(pooled):
        counted = _counted(rng.choice(tokens, (_SHARD_SIZE, _TOKENS)))
        vectors[:] = unit = torch.nn.functional.normalize(torch.randn(vectors.shape))
        encoded = made_up(np.zeros((_SHARD_SIZE, 0), np.int64))._replace(pooled=unit)
        write_made_up(folder, number, encoded, counted)
        shares = (counted.values / (counted.values + 1.2)).astype(np.float32)
        places = counted.owners.astype(np.int32), counted.ids.astype(np.int32)
        parts.append(sparse.csr_array((shares, places), (_SHARD_SIZE, _VOCABULARY)))
    sparse.save_npz(folder / "words.npz", sparse.vstack(parts).tocsc(), compressed=False)
    return queries


def _ours(folder: Path, queries: list[list[int]], clock: Clock) -> None:
    from dataclasses import replace

    import torch

    from byolkit.retrieval.contents import Contents
    from byolkit.retrieval.shards import open_shards

    contents = Contents(open_shards(folder, sorted(path.name for path in folder.glob("shard-*"))))
    counts, (terms, tokens, _) = (
        contents.statistics(_VOCABULARY),
        made_up(np.zeros((1, 0), np.int64)),
    )
    for _, ids in zip(clock.forever(), itertools.cycle(queries), strict=False):
        asked = replace(terms, words=counts.of_queries(_counted([ids])))
        query = made_up([ids])._replace(
            terms=asked, tokens=tokens, pooled=torch.randn(1, _POOLED) / 10
        )
        contents.best(query, _TOP_K, contents.allowed())


def _theirs(folder: Path, queries: list[list[int]], clock: Clock) -> None:
    """bm25s's own search on its own kind of matrix, which it would take minutes to build."""
    import bm25s
    import torch
    from scipy import sparse

    words, pooled = sparse.load_npz(folder / "words.npz"), np.load(folder / "pooled.npy")
    bm25 = bm25s.BM25()
    bm25.nonoccurrence_array = None
    bm25.scores = {name: getattr(words, name) for name in ("data", "indices", "indptr")}
    bm25.scores["num_docs"] = words.shape[0]
    for _, ids in zip(clock.forever(), itertools.cycle(queries), strict=False):
        scores = bm25.get_scores_from_ids(ids)
        scores += pooled.reshape(-1, _POOLED) @ torch.randn(_POOLED).numpy()
        np.argpartition(scores, -_TOP_K)


def _idle(folder: Path, queries: list[list[int]], clock: Clock) -> None:
    """What either needs to encode a query at all."""
    import torch

    for _ in clock.forever():
        torch.randn(_POOLED)


_ASKERS = {"ours": _ours, "theirs": _theirs, "idle": _idle}
