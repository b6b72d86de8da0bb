"""COIL's score, training step and search, beside the ways of the original."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from report import Settings, speed_row
from turns import Clock, best_device, run_script, script_options, take_turns

_TOKEN_DIM = 32
_QUERIES, _PASSAGE_TOKENS, _SHARD_SIZE, _TOP_K = 300, 60, 20_000, 100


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
            "ours": partial(searching, _shared_lists, Path(scratch), queries),
            "theirs": partial(searching, _token_by_token, Path(scratch), queries),
        }
        records = take_turns(contenders, settings.turns)
    yield speed_row("COIL search", "token by token", records["ours"], records["theirs"], 3)


def dense_scores(query_ids: Any, queries: Any, passage_ids: Any, passages: Any, pad: int) -> Any:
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


def padded_step(flags: Mapping[str, Any], clock: Clock) -> None:
    """Our own batches. Queries and passages are each padded to their longest."""
    import torch
    import train_coil
    from accelerate import Accelerator
    from transformers import AutoModel

    from byolkit.core import pt
    from byolkit.core.options import fill
    from byolkit.jobs.coil.base_model import Start
    from byolkit.jobs.coil.batches import GroupSampler
    from byolkit.jobs.coil.training_data import load_training_data

    options, accelerator = script_options(train_coil, flags), Accelerator()
    start = Start(options.model_name_or_path)
    options = fill(options, **train_coil.RECIPES["usual"] | start.facts)
    ours = start.retriever(train_coil.Model, asdict(options))
    data, pad = load_training_data(options, ours), ours.tokenizer.pad_token_id
    groups = GroupSampler(data.collection, ours.preprocess, options.train_group_size)

    def as_lists(queries: list[Any], seeds: Any) -> Any:
        return [query["tokens"] for query in queries], groups.draw(queries, seeds)[0]

    steps = pt.StepLoader(data.train, as_lists, options, accelerator).after(0)
    model = ours.heads
    model["encoder"] = AutoModel.from_pretrained(options.model_name_or_path).train()
    del ours
    optimizer = torch.optim.AdamW(model.to(best_device()).parameters(), 1e-5, fused=True)

    def encode(texts: list[list[int]]) -> tuple[Any, Any, Any]:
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
    method: Callable[[Any, Any], Any], folder: Path, texts: list[list[int]], clock: Clock
) -> None:
    """The lists alone, on the CPU: the queries are already encoded, and have no pooled half."""
    from byolkit.retrieval.shards import open_shards

    shards, queries = open_shards(folder, sorted(os.listdir(folder))), made_up(texts)
    for _ in clock.forever():
        method(shards, queries)


def _shared_lists(shards: list[Any], queries: Any) -> Any:
    from byolkit.retrieval.contents import Contents

    contents = Contents(shards)
    return list(contents.best(queries, _TOP_K, contents.allowed()))


def _token_by_token(shards: list[Any], queries: Any) -> Any:
    """One matmul and one scatter-max for each query token."""
    import torch

    found = []
    for shard in shards:
        scores = torch.zeros(queries.terms.texts, len(shard.pooled))
        if not hasattr(shard, "plain"):  # in fp32, from the warm-up on
            shard.plain = shard.encoded(np.ones(len(shard), bool))
        passages, vectors = torch.from_numpy(shard.plain.terms.owners), shard.plain.tokens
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


def _write_made_up_index(settings: Settings, folder: Path) -> list[list[int]]:
    """Passages of tokens drawn from SciFact's abstracts. Returns real queries."""
    from byolkit.retrieval.word_pieces import Words

    queries, passages = scifact_tokens(settings, _QUERIES, 2000, length=512)
    tokens, rng = np.concatenate(passages), np.random.default_rng(0)
    no_words = Words(*np.zeros((3, 0), np.int64))
    for number, start in enumerate(range(0, settings.passages, _SHARD_SIZE)):
        drawn = rng.choice(tokens, (min(_SHARD_SIZE, settings.passages - start), _PASSAGE_TOKENS))
        write_made_up(folder, number, made_up(drawn), no_words)
    return queries


def write_made_up(folder: Path, number: int, encoded: Any, counted: Any) -> None:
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
        counted,
        owners=rows,
        keys=rows.astype(np.int64),
    )


def scifact_tokens(settings: Settings, queries: int, passages: int, length: int) -> list[Any]:
    from transformers import AutoTokenizer

    from byolkit.retrieval.texts import read_corpus, read_queries

    tokenizer = AutoTokenizer.from_pretrained(settings.small_model)
    asked = list(read_queries(str(settings.data("scifact/queries.jsonl"))).values())[:queries]
    rows = itertools.islice(read_corpus(str(settings.data("scifact/corpus.jsonl"))), passages)
    return [
        tokenizer(texts, add_special_tokens=False, truncation=True, max_length=length)["input_ids"]
        for texts in (asked, [passage.text for passage in rows])
    ]


def made_up(texts: Any, device: Any = "cpu") -> Any:
    import torch

    from byolkit.retrieval.model import Encoded, Terms

    owners = np.repeat(np.arange(len(texts)), list(map(len, texts)))
    vectors = torch.randn(len(owners), _TOKEN_DIM, device=device)
    pooled = torch.zeros(len(texts), 0, device=device)
    return Encoded(Terms(np.concatenate(texts), owners, len(texts)), vectors, pooled)


def _padded(texts: list[list[int]], pad: int) -> Any:
    import torch

    rows = [torch.tensor(ids) for ids in texts]
    return torch.nn.utils.rnn.pad_sequence(rows, True, pad).to(best_device())
