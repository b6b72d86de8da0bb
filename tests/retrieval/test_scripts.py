"""Training, indexing and searching as a user runs them."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import WORDS, sentences
from support.retrieval import dense_scores, passages_of, toy_options
from support.scripts import (
    COIL,
    SEARCH,
    TEXT,
    assert_close_logs,
    assert_resumes_exactly,
    edited_copy,
    forked,
    logged,
    refusal,
    results,
    run_forked,
    run_here,
    run_on_two_processes,
    snapshot,
    wait_for,
)
from support.text import toy_options as text_options

from byolkit.formats.manifests import read_manifest
from byolkit.formats.models import model_folder
from byolkit.readers.trec import read_run
from byolkit.retrieval import Index
from byolkit.retrieval.loading import load_retriever
from byolkit.retrieval.texts import read_queries

UNICOIL = {"token_dim": 1, "cls_dim": 0, "token_relu": True}


@pytest.fixture
def toy(tiny_model, beir):
    return lambda **changes: toy_options(tiny_model("bert"), beir) | changes


def index_options(beir, **changes):
    return {
        "model": "run/model",
        "corpus_file": beir / "corpus.jsonl",
        "index_dir": "index",
    } | changes


def test_training_learns_and_reports_beside_bm25(toy):
    assert (
        run_here(COIL, **toy(max_steps=60, cls_dim=0, head_init="random", head_learning_rate=1e-2))
        == 0
    )
    losses = list(logged("run", "loss").values())
    assert np.mean(losses[-10:]) < 0.6 * np.mean(losses[:10])
    assert {"eval_ndcg@10", "eval_mrr@10", "eval_recall@10", "eval_bm25_ndcg@10"} <= set(
        results("run")
    )


def test_the_demo_starts_from_a_text_model(tiny_model, corpus, capsys):
    assert run_here(TEXT, **text_options(tiny_model(), corpus, output_dir="text")) == 0
    assert (
        run_here(
            COIL, model_name_or_path="text/model", max_steps=1, max_passage_length=64, eval_depth=3
        )
        == 0
    )
    printed = capsys.readouterr().out
    assert "a demo on the Python language reference" in printed
    assert "mean-pooled" in printed


def test_a_resume_is_exact(toy):
    assert_resumes_exactly(COIL, toy(max_steps=8, gradient_accumulation_steps=2), stops=[1, 3, 5])
    assert run_here(COIL, do_train=False, output_dir="run") == 0
    assert (
        json.loads(Path("run/evaluation-1.json").read_text())["eval_ndcg@10"]
        == results("run")["eval_ndcg@10"]
    )


@pytest.mark.parametrize(
    ("change", "division"),
    [
        ({}, {"per_device_train_batch_size": 2}),
        ({"cls_dim": 0}, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}),
    ],
    ids=["full", "tokens-cached"],
)
def test_two_processes_get_the_gradient_of_the_joined_batch(toy, change, division):
    """Adam's first moment after one unclipped step is the gradient, times 0.1."""
    options = toy(dropout=0, max_grad_norm=0, save_steps=1, save_total_limit=0, **change)
    run_on_two_processes(COIL, options | division, "retriever")
    assert run_here(COIL, **options | {"output_dir": "alone"}) == 0
    states = (
        torch.load(f"{name}/checkpoint-1/training_state.pt", weights_only=True)
        for name in ("run", "alone")
    )
    moments = [
        [entry["exp_avg"] for entry in state["optimizer"]["state"].values()] for state in states
    ]
    torch.testing.assert_close(*moments, atol=2e-6, rtol=1e-4)
    assert_close_logs("run", "alone")


@pytest.mark.parametrize(
    ("change", "layout"),
    [
        ({}, {"batch_size": 1, "shard_size": 7}),
        ({"token_dim": 0}, {"batch_size": 64}),
        (UNICOIL, {"batch_size": 3, "shard_size": 39}),
    ],
    ids=["full", "pooled", "unicoil"],
)
def test_search_and_rerank_equal_brute_force(toy, beir, change, layout, capsys):
    assert run_here(COIL, **toy(**change)) == 0
    assert run_here(SEARCH, "index", **index_options(beir, **layout)) == 0
    files = {"queries_file": beir / "queries.jsonl", "qrels_file": beir / "qrels/dev.tsv"}
    assert run_here(SEARCH, "search", index_dir="index", output="run.trec", **files) == 0
    assert "6 of 6 judged queries" in capsys.readouterr().out
    reranking = {
        "model": "run/checkpoint-4",
        "corpus_file": beir / "corpus.jsonl",
        "run_file": "run.trec",
    }
    assert run_here(SEARCH, "rerank", output="again.trec", **reranking, **files) == 0

    queries, passages = (
        read_queries(str(files["queries_file"])),
        dict(passages_of(beir / "corpus.jsonl")),
    )
    index = Index("index")
    expected = dense_scores(index.retriever, list(queries.values()), list(passages.values()))
    for name in ("run.trec", "again.trec"):
        run = read_run(name, "")
        found = torch.tensor(
            [[run[query].get(passage, 0.0) for passage in passages] for query in queries]
        )
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)
    assert all(
        (shard.tokens.ids >= 5).all() for shard in index.collection.shards
    )  # no special id has a posting

    @settings(max_examples=15)
    @given(st.lists(st.sampled_from(WORDS[:30]), min_size=1, max_size=8), st.integers(1, 50))
    def the_best_k_are_brute_forces(words, top_k):
        scores = dense_scores(index.retriever, [" ".join(words)], list(passages.values()))[0]
        best = [
            s
            for s in scores.sort(descending=True).values[:top_k].tolist()
            if s > 0 or change != UNICOIL
        ]
        assert [hit.score for hit in index.search(" ".join(words), top_k)] == pytest.approx(
            best, abs=1e-4
        )

    the_best_k_are_brute_forces()


def test_an_faq_is_enough_to_train_index_and_ask(toy, capsys):
    answers = sentences(10, 3, 6, 12)
    rows = [f"{answers[n % 10][:8]} w{100 + n},{answers[n % 10]}\n" for n in range(20)]
    Path("faq.csv").write_text("question,answer\n" + "".join(rows))
    assert run_here(COIL, **toy(beir_dir=None, train_file="faq.csv", **UNICOIL)) == 0
    assert (
        run_here(SEARCH, "index", model="run/best", corpus_file="faq.csv", index_dir="index") == 0
    )
    shutil.rmtree("run")  # the index holds all that it needs
    capsys.readouterr()
    assert run_here(SEARCH, "search", index_dir="index", query=answers[3], top_k=1) == 0
    heading, text = capsys.readouterr().out.splitlines()
    assert (heading.split()[:2], text.strip()) == (["1.", "a4"], answers[3])
    assert all(f" {word} " in heading for word in answers[3].split())

    index = Index("index")
    [hit] = index.search(answers[3], 1)
    assert len(index) == 10
    assert sum(index.matched_tokens(answers[3], hit).values()) == pytest.approx(hit.score, rel=1e-5)

    Path("q.txt").write_text(f"{answers[3]}\nunknown")  # which would be an empty topic
    assert run_here(SEARCH, "export", index_dir="index", output="vectors.jsonl") == 0
    assert (
        run_here(SEARCH, "export", index_dir="index", output="topics.tsv", queries_file="q.txt")
        == 0
    )
    vectors = {
        row["id"]: row["vector"]
        for row in map(json.loads, Path("vectors.jsonl").read_text().splitlines())
    }
    topic = Counter(Path("topics.tsv").read_text().split()[1:])
    assert sum(
        count * vectors["a4"][token] for token, count in topic.items()
    ) / 1e4 == pytest.approx(hit.score, rel=0.02)


def test_an_index_survives_a_kill_and_damage_and_two_processes_build_the_same(toy, beir, capsys):
    assert run_here(COIL, **toy()) == 0
    Path("big.txt").write_text("\n".join(sentences(200)))
    options = index_options(beir, corpus_file="big.txt", shard_size=2)
    run_forked(SEARCH, "index", processes=2, **options | {"index_dir": "by-two"})
    with forked(SEARCH, "index", processes=1, **options) as process:
        wait_for(Path("index/shard-00005").exists, process)
    assert "is not finished" in refusal(capsys, SEARCH, "search", index_dir="index", query="w1")

    Path("index/shard-00001/token_values.npy").write_bytes(b"cut")
    before = snapshot("index/shard-00000")
    assert run_here(SEARCH, "index", **options) == 0
    assert snapshot("index/shard-00000") == before
    ours, theirs = (
        {(hit.row, hit.id): hit.score for hit in Index(name).search("w1 w7 w30", 200)}
        for name in ("index", "by-two")
    )
    assert len(ours) == 200
    assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-4)


def test_an_index_refuses_what_it_cannot_serve(toy, beir, capsys):
    assert run_here(COIL, **toy()) == 0
    assert run_here(COIL, **toy(output_dir="other", seed=1)) == 0
    edited = edited_copy(
        COIL, Path("mine"), ("return token_scores + ", "return 0.5 * token_scores + ")
    )
    assert run_here(edited, **toy(output_dir="edited")) == 0
    assert run_here(SEARCH, "index", **index_options(beir)) == 0
    shutil.copytree("run/model", "headless", ignore=shutil.ignore_patterns("heads.*"))
    Path("twice.tsv").write_text("a\tw1 w2.\na\tw3.\n")
    for change, expected in [
        ({"model": "other/model"}, "built from another model"),
        ({"corpus_file": beir / "queries.jsonl"}, "built from another corpus"),
        ({"model": "edited/model", "index_dir": "new"}, "edited score"),
        ({"model": "headless", "index_dir": "new"}, "heads.safetensors is missing"),
        ({"query_prompt": "w1 ", "index_dir": "new"}, "keeps the prompts"),
        ({"index_dir": "other"}, "holds other files"),
        ({"corpus_file": "twice.tsv", "index_dir": "new"}, "two passages have the id a"),
    ]:
        assert expected in refusal(capsys, SEARCH, "index", **index_options(beir, **change))
    asking = {"index_dir": "index", "query": "w1"}
    assert run_here(SEARCH, "search", model="run/checkpoint-4", **asking) == 0
    assert "not the model that built" in refusal(
        capsys, SEARCH, "search", model="other/model", **asking
    )
    assert "only uniCOIL" in refusal(capsys, SEARCH, "export", index_dir="index", output="x")
    assert "heads.safetensors is missing" in refusal(
        capsys, COIL, **toy(model_name_or_path="headless", output_dir="x")
    )
    manifest = Path("index/byolkit.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 4}))
    assert "format version 4" in refusal(capsys, SEARCH, "search", **asking)


def test_a_second_round_goes_on_from_the_first_models_heads_and_its_own_run(toy, beir):
    in_bf16 = {"ACCELERATE_MIXED_PRECISION": "bf16"}
    assert run_here(COIL, env=in_bf16, **toy()) == 0
    assert run_here(SEARCH, "index", env=in_bf16, **index_options(beir)) == 0
    assert (
        run_here(
            SEARCH,
            "search",
            index_dir="index",
            queries_file=beir / "queries.jsonl",
            output="own.trec",
        )
        == 0
    )
    assert (
        run_here(
            COIL,
            **toy(
                model_name_or_path="run/model",
                negatives_file="own.trec",
                output_dir="second",
                metric_for_best_model="bm25_mrr@10",
            ),
        )
        == 0
    )
    torch.testing.assert_close(
        load_retriever("second/best").state_dict(), load_retriever("run/model").state_dict()
    )


def test_many_shards_hold_no_files_open_and_a_changed_model_is_mended(toy, beir, capsys):
    assert run_here(COIL, **toy(max_steps=1)) == 0
    Path("many.txt").write_text("\n".join(sentences(60)))
    options = index_options(beir, corpus_file="many.txt", shard_size=1)
    assert run_here(SEARCH, "index", **options) == 0
    before = psutil.Process().num_fds()
    index = Index("index")
    assert psutil.Process().num_fds() < before + 10
    hits = index.search("w1 w2")
    with pytest.raises(TypeError):
        index.search_many("w1 w2")
    with pytest.raises(TypeError):
        index.search(["w1", "w2"])

    weights = Path("index/model/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    assert "mends it" in refusal(capsys, SEARCH, "search", index_dir="index", query="w1")
    assert run_here(SEARCH, "index", **options) == 0
    assert Index("index").search("w1 w2") == hits

    Path("qrels.txt").write_text("1 0 2 1\n")
    files = {"queries_file": "many.txt", "qrels_file": "qrels.txt", "output": "run.trec"}
    assert run_here(SEARCH, "search", index_dir="index", **files) == 0
    assert read_run("run.trec", "")["1"].keys() == set(map(str, range(2, 61)))
    Path("in.trec").write_text("1 Q0 1 1 2 x\n1 Q0 2 2 1 x\n")
    reranking = {"model": "run", "corpus_file": "many.txt", "run_file": "in.trec"}
    assert run_here(SEARCH, "rerank", **reranking, **files) == 0
    assert list(read_run("run.trec", "")["1"]) == ["2"]


def test_a_retriever_that_is_trained_further_keeps_its_settings(tiny_model, beir):
    own = {"token_relu": True, "score_separator": True, "max_query_length": 9}
    assert run_here(COIL, **toy_options(tiny_model(), beir, max_steps=1, **own)) == 0
    unsaid = dict.fromkeys(["bm25_weight", "token_dim", "cls_dim", "max_passage_length"])
    assert run_here(COIL, **toy_options("run", beir, max_steps=1, output_dir="more", **unsaid)) == 0
    first, second = (read_manifest(Path(run, "model"))["settings"] for run in ("run", "more"))
    assert first == second
    assert own.items() <= second.items()


def test_without_negatives_across_devices_each_process_is_a_micro_batch(toy):
    options = toy(dropout=0, max_steps=2, per_device_train_batch_size=2)
    run_on_two_processes(COIL, options | {"negatives_across_devices": False}, "retriever")
    separate = {"gradient_accumulation_steps": 2, "gradient_caching": False, "output_dir": "alone"}
    assert run_here(COIL, **options | separate) == 0
    assert_close_logs("run", "alone")


def test_a_collapsed_retriever_fails_and_its_folder_stands_for_an_earlier_model(toy, capsys):
    """With BM25 in its score it still ranks well, so only its vectors show the collapse."""
    step = "            optimizer.step()\n"
    collapse = "            retriever.encoder.encoder.layer[-1].output.LayerNorm.weight.data *= 0\n"
    collapse += (
        "            retriever.encoder.encoder.layer[-1].output.LayerNorm.bias.data[0] = 1\n"
    )
    script = edited_copy(COIL, Path("mine"), (step, step + collapse))
    assert "same vector" in refusal(capsys, script, **toy(max_steps=1, bm25_weight=20))
    assert logged("run", "eval_ndcg@10")[1] == pytest.approx(1, abs=0.1)
    assert Path(model_folder("run", "--model", "search")).name == "best"
