"""COIL's score, training step and search, beside the methods of the original code.

Each contender runs in a process of its own, so the frameworks are imported inside the functions.
"""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from report import Settings, speed_row
from turns import Clock, best_device, run_script, script_options, take_turns

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from byolkit.core.data.randomness import Seeds
    from byolkit.jobs.coil.batches import TrainingQuery
    from byolkit.retrieval.inputs import Encoded
    from byolkit.retrieval.shards import Shard
    from byolkit.retrieval.word_pieces import Words

Texts = list[list[int]]  # token ids

SHARD_SIZE = 20_000
PASSAGE_TOKENS = 60  # about MS MARCO's mean
_TOKEN_DIM = 32
_QUERIES = 300
_TOP_K = 100


def scoring(settings: Settings) -> Iterator[list[str]]:
    contenders = {"ours": partial(our_scoring, settings), "dense": partial(dense_scoring, settings)}
    records = take_turns(contenders, settings.turns, 5)
    yield speed_row("COIL scoring", "the dense formula", records["ours"], records["dense"], 15)


def training(settings: Settings) -> Iterator[list[str]]:
    options = {
        "model_name_or_path": settings.small_model,
        "train_file": settings.data("formats/msmarco-triples.tsv"),
        "max_query_length": 16,  # the original's lengths
        "max_passage_length": 128,
        "bm25_weight": 0,
    }
    ours = partial(run_script, "train_coil.py", options)
    records = take_turns({"ours": ours, "padded": partial(padded_step, options)}, settings.turns)
    yield speed_row("COIL step", "padded and dense", records["ours"], records["padded"], 1.5)


def search(settings: Settings) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        queries = _write_made_up_index(settings, Path(scratch))
        contenders = {
            "ours": partial(searching, _list_by_list, Path(scratch), queries),
            "theirs": partial(searching, _token_by_token, Path(scratch), queries),
        }
        records = take_turns(contenders, settings.turns)
    yield speed_row("COIL search", "token by token", records["ours"], records["theirs"], 3)


def dense_scores(
    query_ids: Tensor, queries: Tensor, passage_ids: Tensor, passages: Tensor, pad: int
) -> Tensor:
    """Through a query x token x passage x token tensor."""
    products = queries.flatten(0, 1) @ passages.flatten(0, 1).T
    equal = query_ids[:, :, None, None] == passage_ids
    best = (products.view(equal.shape) * equal).max(3).values
    return (best * (query_ids != pad)[..., None]).sum(1)


def our_scoring(settings: Settings, clock: Clock) -> None:
    import train_coil

    queries, passages = (
        made_up(texts, best_device()) for texts in scifact_tokens(settings, 32, 32 * 8, length=128)
    )
    for _ in clock.forever():
        for side in (queries, passages):
            side.tokens.requires_grad_().grad = None
        train_coil.score(queries, passages).logsumexp(1).sum().backward()


def dense_scoring(settings: Settings, clock: Clock) -> None:
    import torch

    ids = [_padded(texts, -1) for texts in scifact_tokens(settings, 32, 32 * 8, length=128)]
    vectors = [torch.randn(*side.shape, _TOKEN_DIM, device=side.device) for side in ids]
    for _ in clock.forever():
        for side in vectors:
            side.requires_grad_().grad = None
        dense_scores(ids[0], vectors[0], ids[1], vectors[1], -1).logsumexp(1).sum().backward()


def padded_step(flags: Mapping[str, object], clock: Clock) -> None:
    """Our own batches. Queries and passages are each padded to their longest."""
    import torch
    import train_coil
    from accelerate import Accelerator
    from transformers import AutoModel

    from byolkit.core import pt
    from byolkit.core.options import fill
    from byolkit.jobs.coil.base_model import BaseModel
    from byolkit.jobs.coil.batches import GroupSampler
    from byolkit.jobs.coil.training_data import load_training_data

    options = script_options(train_coil, flags)
    accelerator = Accelerator()
    base_model = BaseModel(options.model_name_or_path)
    options = fill(options, **train_coil.RECIPES["usual"] | base_model.defaults)
    ours = base_model.retriever(train_coil.Model, asdict(options))
    data = load_training_data(options, ours)
    pad = ours.tokenizer.pad_token_id
    sampler = GroupSampler(data.collection, options.train_group_size)

    def as_lists(queries: list[TrainingQuery], seeds: Seeds) -> tuple[Texts, Texts]:
        return [query["tokens"] for query in queries], sampler.draw(queries, seeds).tokens

    steps = pt.StepLoader(data.train, as_lists, options, accelerator).after(0)
    model = ours.heads
    model["encoder"] = AutoModel.from_pretrained(options.model_name_or_path).train()
    del ours
    optimizer = torch.optim.AdamW(model.to(best_device()).parameters(), 1e-5, fused=True)

    def encode(texts: Texts) -> tuple[Tensor, Tensor, Tensor]:
        ids = _padded(texts, pad)
        states = model["encoder"](ids, attention_mask=ids != pad).last_hidden_state
        return ids, model["token"](states), model["cls"](states[:, 0])

    for _, (_, _, [batch]) in zip(clock.forever(), steps, strict=False):
        (query_ids, queries, query_pooled), (ids, passages, pooled) = map(encode, batch)
        scores = dense_scores(query_ids, queries, ids, passages, pad) + query_pooled @ pooled.T
        targets = torch.arange(len(scores), device=scores.device) * options.train_group_size
        torch.nn.functional.cross_entropy(scores, targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), options.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()


def searching(
    method: Callable[[list[Shard], Encoded], object], folder: Path, texts: Texts, clock: Clock
) -> None:
    """The lists alone, on the CPU: the queries are already encoded, and have no pooled half."""
    from byolkit.retrieval.shards import open_shards

    shards = open_shards(folder, sorted(os.listdir(folder)))
    queries = made_up(texts)
    for _ in clock.forever():
        method(shards, queries)


def _list_by_list(shards: list[Shard], queries: Encoded) -> object:
    from byolkit.retrieval.contents import Contents
    from byolkit.retrieval.top_k import best_passages

    contents = Contents(shards)
    return best_passages(contents, queries, _TOP_K, contents.live_pieces)


@cache
def _in_fp32(shard: Shard) -> Encoded:
    """Converted once, in the warm-up turn."""
    return shard.encoded(np.ones(len(shard.pooled), bool))


def _token_by_token(shards: list[Shard], queries: Encoded) -> object:
    """One matmul and one scatter-max for each query token."""
    import torch

    found = []
    for shard in shards:
        scores = torch.zeros(queries.terms.texts, len(shard.pooled))
        terms, vectors, _ = _in_fp32(shard)
        passages = torch.from_numpy(terms.owners)
        for entries, query, vector in zip(
            shard.tokens.spans(queries.terms.ids),
            queries.terms.owners.tolist(),
            queries.tokens,
            strict=True,
        ):
            best = torch.zeros(len(shard.pooled))
            products = vectors[entries] @ vector
            scores[query] += best.scatter_reduce_(0, passages[entries], products, "amax")
        found.append(scores.topk(_TOP_K).values)
    return torch.cat(found, 1).topk(_TOP_K)


def _write_made_up_index(settings: Settings, folder: Path) -> Texts:
    """Passages of tokens drawn from SciFact's abstracts. Returns real queries."""
    from byolkit.retrieval.word_pieces import Words

    queries, passages = scifact_tokens(settings, _QUERIES, 2000, length=512)
    tokens = np.concatenate(passages)
    rng = np.random.default_rng(0)
    no_words = Words(*np.zeros((3, 0), np.int64))
    for number, start in enumerate(range(0, settings.passages, SHARD_SIZE)):
        drawn = rng.choice(tokens, (min(SHARD_SIZE, settings.passages - start), PASSAGE_TOKENS))
        write_made_up(folder, number, made_up(drawn), no_words)
    return queries


def write_made_up(folder: Path, number: int, encoded: Encoded, counts: Words) -> None:
    """A shard without texts."""
    import pyarrow as pa

    from byolkit.formats.index import SCHEMA, shard_name
    from byolkit.retrieval.shards import write_shard

    rows = np.arange(encoded.terms.texts, dtype=np.int32)
    table = pa.Table.from_pylist([{}] * len(rows), SCHEMA)
    write_shard(
        folder / shard_name(number),
        table,
        encoded,
        counts,
        owners=rows,
        keys=rows.astype(np.int64),
    )


def scifact_tokens(settings: Settings, queries: int, passages: int, length: int) -> list[Texts]:
    from transformers import AutoTokenizer

    from byolkit.retrieval.texts import read_corpus, read_queries

    tokenizer = AutoTokenizer.from_pretrained(settings.small_model)
    query_texts = list(read_queries(str(settings.data("scifact/queries.jsonl"))).values())[:queries]
    rows = itertools.islice(read_corpus(str(settings.data("scifact/corpus.jsonl"))), passages)
    return [
        tokenizer(texts, add_special_tokens=False, truncation=True, max_length=length)["input_ids"]
        for texts in (query_texts, [passage.text for passage in rows])
    ]


def made_up(
    texts: Sequence[Sequence[int]] | np.ndarray, device: torch.device | str = "cpu"
) -> Encoded:
    """These token ids with random vectors, and no pooled half."""
    import torch

    from byolkit.retrieval.inputs import Encoded, Terms

    owners = np.repeat(np.arange(len(texts)), list(map(len, texts)))
    vectors = torch.randn(len(owners), _TOKEN_DIM, device=device)
    pooled = torch.zeros(len(texts), 0, device=device)
    ids = np.concatenate(texts).astype(np.int64)
    return Encoded(Terms(ids, owners, len(texts)), vectors, pooled)


def _padded(texts: Texts, pad: int) -> Tensor:
    import torch

    rows = [torch.tensor(ids) for ids in texts]
    return torch.nn.utils.rnn.pad_sequence(rows, True, pad).to(best_device())
