from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from accelerate.utils import send_to_device
from support.models import sentences
from support.retrieval import dense_scores, new_retriever
from support.scripts import COIL, import_script

from byolkit.core import pt
from byolkit.core.runs.processes import Processes
from byolkit.formats.index import SCHEMA
from byolkit.jobs.coil.batches import GroupSampler, TextKeys, TrainingBatch, contrastive_targets
from byolkit.jobs.coil.evaluation import describe_failure
from byolkit.jobs.coil.training_data import load_training_data
from byolkit.retrieval import shards
from byolkit.retrieval.contents import Contents
from byolkit.retrieval.inputs import Encoded, Terms
from byolkit.retrieval.scoring import coil_score, join
from byolkit.retrieval.top_k import best_passages
from byolkit.retrieval.word_pieces import Words

script = import_script(COIL)
QUERIES = [*sentences(5, 1, 2, 8), "unknown w119"]
PASSAGES = [*sentences(9, 2, 5, 30), "unknown"]


def small_retriever(model, **settings):
    torch.manual_seed(0)
    small = {"token_dim": 4, "cls_dim": 8, "max_passage_length": 64, "head_init": "random"}
    return new_retriever(model, **small | settings)


def encoded(retriever, device="cpu"):
    prepare = retriever.preprocess
    inputs = send_to_device(
        prepare(prepare.queries(QUERIES), prepare.passages(PASSAGES)), torch.device(device)
    )
    return inputs.split(*retriever(inputs))


@pytest.mark.parametrize("score", [script.score, coil_score])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"cls_dim": 0, "token_layer_norm": True, "score_separator": True},
        {"token_dim": 0, "pooling": "mean", "cls_layer_norm": False},
        {"token_dim": 1, "cls_dim": 0, "token_relu": True, "head_init": "encoder"},
    ],
    ids=["full", "tokens", "pooled", "unicoil"],
)
def test_scores_and_gradients_equal_the_dense_formulas(tiny_model, score, settings):
    retriever = small_retriever(tiny_model("bert", 0.0), **settings)
    ours, expected = score(*encoded(retriever)), dense_scores(retriever, QUERIES, PASSAGES)
    torch.testing.assert_close(ours, expected)
    direction, parameters = torch.randn_like(ours), list(retriever.parameters())
    gradients = [torch.autograd.grad(scores, parameters, direction) for scores in (ours, expected)]
    assert gradients[0][0].any()
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-3)


def test_untrained_heads_keep_the_encoders_cosine(tiny_model):
    retriever = small_retriever(
        tiny_model("bert", 0.0), token_dim=0, cls_dim=32, head_init="encoder", pooling="mean"
    )
    means = [
        torch.stack(
            [
                retriever.encoder(**retriever.tokenizer(t, return_tensors="pt"))[0][0].mean(0)
                for t in texts
            ]
        )
        for texts in (QUERIES, PASSAGES)
    ]
    cosines = torch.cosine_similarity(means[0][:, None], means[1], dim=2)
    torch.testing.assert_close(coil_score(*encoded(retriever)), 20 * cosines, atol=1e-2, rtol=0)


def test_a_known_positive_is_never_a_negative():
    # Two queries with two passages each. Text 7 is both queries' positive, and 9 the first one's.
    batch = TrainingBatch(None, TextKeys(np.array([7, 8, 7, 9]), [[7, 9], [7]]))
    targets, also_positive = contrastive_targets([batch], torch.device("cpu"))
    assert targets.tolist() == [0, 2]
    assert also_positive.int().tolist() == [[0, 0, 1, 1], [1, 0, 0, 0]]


def test_scoring_on_the_meta_device_reads_no_value_and_mixes_no_devices(tiny_model):
    retriever = small_retriever(tiny_model("bert")).to("meta")
    queries, passages = encoded(retriever, "meta")
    scores = script.score(join([queries, queries]), passages)
    scores.sum().backward()
    assert (scores.is_meta, scores.shape) == (True, (12, 10))


@pytest.mark.parametrize("caching", [True, False])
def test_gradient_caching_gives_one_loss_over_all_micro_batches(tiny_model, beir, caching):
    """Dropout is on. Without caching, each micro-batch has only its own passages as negatives."""
    options = script.Options(
        beir_dir=beir,
        gradient_accumulation_steps=3,
        per_device_train_batch_size=2,
        gradient_caching=caching,
    )
    options = replace(options, **options.beir_files())
    retriever = small_retriever(tiny_model("bert"))
    data = load_training_data(options, retriever)
    alone = SimpleNamespace(
        process_index=0, num_processes=1, device=torch.device("cpu"), backward=torch.Tensor.backward
    )
    sampler = GroupSampler(data.collection, 3)
    batch_of = partial(script.make_batch, sampler=sampler, preprocess=retriever.preprocess)
    _, _, batches = next(pt.StepLoader(data.train, batch_of, options, alone).after(0))
    run = SimpleNamespace(processes=Processes(), measure=lambda loss: None)
    script.backward_pass(batches, retriever, alone, run, options)

    outputs = [retriever(batch.inputs) for batch in pt.accumulate(batches, retriever)]
    joint = script.contrastive_loss(batches, outputs, run, options)
    pairs = zip(batches, outputs, strict=True)
    separate = sum(script.contrastive_loss([b], [o], run, options) for b, o in pairs) / 3
    assert joint > separate
    expected = torch.autograd.grad(joint if caching else separate, list(retriever.parameters()))
    torch.testing.assert_close([weight.grad for weight in retriever.parameters()], list(expected))


def test_a_collapsed_constant_or_infinite_retriever_is_a_failure():
    healthy = {"eval_spread": 0.8, "eval_effective_rank": 20.0}
    ranks = {"q": {"a": 2.0, "b": 1.0}, "r": {"a": 1.0, "b": 1.0}}
    assert describe_failure(ranks, healthy, healthy) == ""
    assert "same vector" in describe_failure(ranks, healthy | {"eval_spread": 0.05}, healthy)
    assert "same vector" in describe_failure(ranks, {"eval_spread": 0.0}, baseline={})
    assert "same score" in describe_failure({"q": {"a": 0.0, "b": 0.0}}, healthy, healthy)
    assert "NaN" in describe_failure({"q": {"a": float("nan"), "b": 0.0}}, healthy, healthy)


@pytest.mark.parametrize("pooled_dim", [0, 3])
def test_long_and_short_lists_in_several_shards_equal_a_loop_over_tokens(pooled_dim, monkeypatch):
    monkeypatch.setattr(shards, "_ENTRIES_AT_ONCE", 7)  # so that a passage's entries get split
    rng = np.random.default_rng(0)

    def made_up(texts):
        ids = rng.zipf(1.3, texts * 8) % 200
        tokens = torch.tensor(rng.normal(size=(len(ids), 4))).float()
        pooled = torch.tensor(rng.normal(size=(texts, pooled_dim))).float()
        return Encoded(Terms(ids, np.arange(len(ids)) // 8, texts), tokens, pooled)

    queries = made_up(6)
    parts = [made_up(60), made_up(45)]
    passages = join(parts)
    expected = queries.pooled @ passages.pooled.T
    for token, owner, vector in zip(
        queries.terms.ids, queries.terms.owners, queries.tokens, strict=True
    ):
        products = (passages.tokens @ vector) * torch.tensor(passages.terms.ids == token)
        expected[owner] += products.view(-1, 8).amax(1).clamp(min=0)
    nothing = Words(*np.zeros((3, 0), np.int64))
    for number, part in enumerate(parts):
        rows = np.arange(part.terms.texts)
        table = pa.Table.from_pylist([{}] * len(rows), SCHEMA)
        shards.write_shard(Path(str(number)), table, part, nothing, owners=rows, keys=rows)
    contents = Contents(shards.open_shards(Path(), "01"))
    answers = best_passages(contents, queries, 70, contents.live_pieces)
    for reference, found in zip(expected, answers, strict=True):
        rows, scores = list(found), list(found.values())
        best = [score for score in reference.topk(70).values.tolist() if pooled_dim or score > 0]
        assert scores == pytest.approx(best, abs=1e-5)
        assert scores == pytest.approx(reference[rows].tolist(), abs=1e-5)
