"""An index without training: its score, its documents, and its life."""

import json
import re
import shutil
import sys
import tarfile
from pathlib import Path
from unittest import mock

import bm25s
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.encoders import save_sentence_encoder
from support.models import sentences
from support.retrieval import new_retriever, toy_options
from support.scripts import COIL, ROOT, SEARCH, logged, refusal, run_here, run_process, snapshot

from byolkit.core.atomic import write_whole
from byolkit.core.errors import UserError
from byolkit.readers.trec import read_run
from byolkit.retrieval import Index, building, encoding, index_model, shards
from byolkit.retrieval.loading import export_retriever, load_retriever
from byolkit.retrieval.model import Retriever
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.scoring import coil_score
from byolkit.retrieval.splitting import Splitter

QUERIES = sentences(4, 9, 2, 6)


def answers(index, **filters):
    found = index.search_many(QUERIES, 1000, **filters)
    return [{hit.id: pytest.approx(hit.score, abs=2e-4) for hit in hits} for hits in found]


def normalised_bm25(query, texts):
    reference = bm25s.BM25(k1=1.2, b=0.75, method="lucene")
    reference.index([text.split() for text in texts], show_progress=False)
    holding = np.array([sum(word in text.split() for text in texts) for word in query.split()])
    idf = np.log(1 + (len(texts) - holding + 0.5) / (holding + 0.5))
    return reference.get_scores(query.split()) / idf.sum()


@pytest.mark.parametrize("largest_exact", [32, 0], ids=["fp32", "fp16"])
def test_the_score_is_normalised_bm25_plus_the_encoders_cosine(encoder, largest_exact, monkeypatch):
    monkeypatch.setattr(shards, "_LARGEST_EXACT_POOLED", largest_exact)
    texts = sentences(50, 1, 3, 60)  # some exceed the encoder, and count by their best piece
    Path("corpus.txt").write_text("\n".join(texts))
    Path("queries.txt").write_text("\n".join(QUERIES))
    files = {"model": "encoder", "corpus_file": "corpus.txt"}
    assert run_here(SEARCH, "index", index_dir="index", shard_size=17, **files) == 0
    asking = {"queries_file": "queries.txt", "output": "run.trec"}
    assert run_here(SEARCH, "search", index_dir="index", **asking) == 0
    assert run_here(SEARCH, "rerank", run_file="run.trec", **files | asking | {"output": "re"}) == 0
    index = Index("index")
    split = Splitter(index.retriever.preprocess.passages).pieces([Passage("", t) for t in texts])
    assert list(map(" ".join, split)) == texts == list(index.collection.scan("text"))
    pieces = [piece for of_one_text in split for piece in of_one_text]
    firsts = np.cumsum([0, *map(len, split)])
    assert all(len(encoder.tokenizer(f"w101 w102 {p}").input_ids) <= 24 for p in pieces)
    passages = encoder.encode_document(pieces, normalize_embeddings=True)
    for number, query in enumerate(QUERIES, 1):
        cosines = passages @ encoder.encode_query(query, normalize_embeddings=True)
        expected = np.maximum.reduceat(normalised_bm25(query, pieces) + cosines, firsts[:-1])
        for run in (read_run(name, "")[str(number)] for name in ("run.trec", "re")):
            np.testing.assert_allclose([run[str(n + 1)] for n in range(50)], expected, atol=1e-3)
        alone, among_others = index.search(query, 5), next(index.search_many([query] * 2, 5))
        assert [hit.score for hit in alone] == pytest.approx(
            [h.score for h in among_others], abs=1e-5
        )
        contributions = index.matched_tokens(query, alone[0])
        best = np.maximum.reduceat(normalised_bm25(query, pieces), firsts[:-1])
        assert sum(contributions.values()) == pytest.approx(best[alone[0].row], abs=1e-5)
        assert [hit.row for hit in alone] == list(np.argsort(-expected, kind="stable")[:5])


def test_a_query_is_answered_without_importing_transformers(encoder):
    Index.build("index", {"a": "w1 w2", "b": "w3"}, model="encoder")
    code = "import sys, byolkit.retrieval as r\n"
    code += "print(r.Index('index').search('w3')[0].id, *sys.modules)"
    printed = run_process([sys.executable, "-c", code]).split()
    assert printed[0] == Index("index").search("w3")[0].id
    assert not {"transformers", "datasets"} & set(printed)


def test_training_starts_from_the_untrained_score(tiny_model, beir):
    save_sentence_encoder("encoder", tiny_model("bert"), 32, prompts={"query": "w100 "})
    options = toy_options("encoder", beir, token_dim=32, cls_dim=768, max_steps=1)
    del options["bm25_weight"]  # and the default sizes, though given, leave BM25 on
    assert run_here(COIL, **options | {"learning_rate": 1e-12, "head_learning_rate": 1e-12}) == 0
    assert list(logged("run", "eval_new_ndcg@10")) == [0, 1]
    corpus = {"corpus_file": beir / "corpus.jsonl"}
    plain, trained = (Index.build(f"i-{name}", model=name, **corpus) for name in ("encoder", "run"))
    for query in QUERIES:
        expected = {hit.id: 20 * hit.score for hit in plain.search(query, 40)}
        assert {h.id: h.score for h in trained.search(query, 40)} == pytest.approx(
            expected, abs=0.2
        )

    # Vectors in 8 bits score as reranking's do, and are copied exactly when a shard is rewritten.
    write_whole(Path("in.trec"), "".join(f"q0 Q0 {n:03d} 1 1 x\n" for n in range(40)))
    files = {"queries_file": beir / "queries.jsonl", "run_file": "in.trec", "output": "out"}
    assert run_here(SEARCH, "rerank", model="run", **corpus, **files) == 0
    query = json.loads((beir / "queries.jsonl").read_text().splitlines()[0])["text"]
    scores = {hit.id: hit.score for hit in trained.search(query, 40)}
    assert scores == pytest.approx(read_run("out", "")["q0"], abs=5e-3)
    trained.delete(f"{n:03d}" for n in range(25))
    rest = [
        {"id": n, "text": t}
        for n, t in zip(*map(trained.collection.scan, ("id", "text")), strict=True)
    ]
    assert answers(trained) == answers(Index.build("fresh", rest, model="run"))


def test_only_what_changed_is_encoded_and_open_readers_keep_their_answers(encoder, encoded_texts):
    for number, text in enumerate(sentences(30, 2, 3, 8)):
        write_whole(Path(f"docs/{number}.md"), f"# w{number}\n{text}\n# w119\nw{number} w3")
    reader = Index.build("index", docs_dir="docs", model="encoder")
    before, stored = answers(reader), snapshot("index/shard-00000")
    Path("docs/3.md").write_text("# w50\nw51\n" + Path("docs/3.md").read_text())
    Path("docs/4.md").rename("docs/moved.md")
    Path("docs/5.md").unlink()
    encoded_texts.clear()
    updated = Index.build("index", docs_dir="docs")
    assert (sum(encoded_texts), snapshot("index/shard-00000")) == (1, stored)
    assert (
        answers(updated)
        == answers(Index.build("fresh", docs_dir="docs", model="encoder"))
        != before
    )
    for number in range(6, 30):
        Path(f"docs/{number}.md").unlink()
    Index.build("index", docs_dir="docs", allow_dropping=True)
    assert b"w29" not in b"".join(path.read_bytes() for path in Path("index").glob("*/*.arrow"))
    assert answers(reader) == before


def test_any_adding_and_deleting_ends_as_a_fresh_build(encoder):
    texts = sentences(12, 4)
    live = {}
    index = Index.build("index", live, model="encoder")
    retriever = load_retriever("encoder")

    @settings(max_examples=25)
    @given(
        st.dictionaries(
            st.sampled_from("abcdefghijklmnopqrstuvwxyz"),
            st.sampled_from([*texts, None]),
            max_size=6,
        )
    )
    def change(changes):
        gone = [name for name, text in changes.items() if text is None and name in live]
        added = {name: text for name, text in changes.items() if text}
        index.delete(gone)
        index.add(added)
        for name in [*gone, *added]:
            live.pop(name, None)
        live.update(added)
        shutil.rmtree("fresh", ignore_errors=True)
        with mock.patch.object(index_model, "load_retriever", lambda *_, **__: retriever):
            fresh = Index.build("fresh", live, model="encoder")
        assert list(index.collection.scan("id")) == list(live)
        assert answers(index) == answers(fresh)
        assert len(list(Path("index").glob("shard-*"))) <= 10

    change()
    with pytest.raises(KeyError, match="nowhere"):
        index.delete([*live, "nowhere"])
    assert len(Index("index")) == len(live) > 0


@pytest.mark.parametrize("moment", ["write_shard", "write_manifest", "remove_folder"])
def test_an_update_that_dies_leaves_the_old_index_or_the_new_one(encoder, moment):
    old, new = (dict(enumerate(sentences(9, seed))) for seed in (1, 2))
    before = answers(Index.build("index", old, model="encoder"))
    after = answers(Index.build("fresh", new, model="encoder"))
    module = encoding if moment == "write_shard" else building
    with mock.patch.object(module, moment, side_effect=SystemExit), pytest.raises(SystemExit):
        Index.build("index", new)
    assert answers(Index("index")) == (after if moment == "remove_folder" else before)
    assert answers(Index.build("index", new)) == after
    assert len(list(Path("index").glob("shard-*"))) == 1


@pytest.mark.parametrize("name", ["corpus.csv", "corpus.jsonl", "corpus.parquet"])
def test_further_fields_filter_before_the_top_k(encoder, name, capsys):
    import pandas as pd

    rows = [
        {"key": f"p{n}", "words": t, "year": 2020 + n % 3, "path": f"d{n % 2}/a"}
        for n, t in enumerate(sentences(30))
    ]
    table = pd.DataFrame(rows)
    table.to_csv("corpus.csv", index=False), table.to_parquet("corpus.parquet")
    table.to_json("corpus.jsonl", orient="records", lines=True)
    columns = {"id_column": "key", "text_column": "words"}
    assert (
        run_here(SEARCH, "index", corpus_file=name, index_dir="index", model="encoder", **columns)
        == 0
    )
    index = Index("index")
    wanted = [hit for hit in index.search("w1", 30) if hit.row % 3 == 1 and hit.row % 2 == 0]
    assert index.search("w1", 3, path="d0/*", where={"year": 2021}) == wanted[:3]
    assert len(index.search("w1", 30, where={"year": [2020, "2022"]})) == 20
    assert str(index.passage(wanted[0]).metadata["year"]) == "2021"
    with pytest.raises(UserError, match=r"no passage has a field 'yaer'.*Did you mean year"):
        index.search("w1", where={"yaer": 2021})
    assert index.search("w1", where={"year": 1999}) == []
    Path("twice.tsv").write_text("p0\tw1.\np0\tw2.\n")
    assert "have the id p0" in refusal(
        capsys, SEARCH, "index", corpus_file="twice.tsv", index_dir="index"
    )
    assert len(Index("index")) == 30


def test_an_index_of_format_1_is_converted_without_encoding(encoded_texts):
    with tarfile.open(ROOT / "tests/formats/b447080.tar.xz") as archive:
        archive.extractall(filter="data")
    before = answers(Index("index"))
    shutil.copytree("index", "copy")
    assert run_here(SEARCH, "index", corpus_file="beir/corpus.jsonl", index_dir="index") == 0
    Index("copy").delete("007")
    assert json.loads(Path("index/byolkit.json").read_text())["format_version"] == 3
    assert (sum(encoded_texts), answers(Index("index"))) == (0, before)
    assert answers(Index("copy")) == [{n: s for n, s in a.items() if n != "007"} for a in before]


def test_the_docs_query_gives_our_ranking_in_qdrant(encoder, capsys):
    from qdrant_client import QdrantClient

    texts = enumerate(sentences(60, longest=30))  # some are two points
    rows = [{"id": n, "text": text, "year": n % 2, "source": "wiki"} for n, text in texts]
    index = Index.build("index", rows, model="encoder")
    index.delete(["3"])
    assert run_here(SEARCH, "export", index_dir="index", qdrant_url="store") == 0
    assert "already has" in refusal(capsys, SEARCH, "export", index_dir="index", qdrant_url="store")
    assert "./q.lan" in refusal(capsys, SEARCH, "export", index_dir="index", qdrant_url="q.lan")
    page = (ROOT / "docs/search.md").read_text().partition("## Qdrant")[2]
    code = re.search(r"```python\n(.*?)```", page, re.S)[1].replace(
        "how do I reset my password", QUERIES[0]
    )
    client = QdrantClient(path="store")
    names = {}
    with mock.patch("qdrant_client.QdrantClient", lambda url: client):
        exec(code, names)
    found = [
        (point.payload["id"], pytest.approx(point.score, abs=1e-4)) for point in names["points"]
    ]
    assert found == [hit[:2] for hit in index.search(QUERIES[0], 10)]
    assert len({point.payload["id"] for point in client.scroll("index", limit=200)[0]}) == 59
    payload = names["points"][0].payload
    assert (payload["year"], payload["source"]) == (int(found[0][0]) % 2, "wiki")
    client.close()


@pytest.mark.parametrize("modules", ["plain", "max", "dense"])
def test_a_retriever_keeps_its_base_models_case_prompt_and_pooling(tiny_model, modules):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    prompts = {"query": "w100 ", "document": "w101 w102 "}
    original = save_sentence_encoder("base", tiny_model("bert"), 32, prompts=prompts)
    original[1].include_prompt = False
    if modules == "max":
        original[1].pooling_mode = "max"
    elif modules == "dense":
        original.insert(2, Dense(original.get_embedding_dimension(), 8))
    original.save("base")
    config = Path("base/sentence_bert_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"do_lower_case": True}))
    reference = SentenceTransformer("base")

    Path("trained").mkdir()
    retriever = new_retriever("base", token_dim=0, max_query_length=32, max_passage_length=32)
    export_retriever(Path("trained"), retriever, coil_score, "base")
    texts = sentences(6, 1, 3, 9)
    index = Index.build("index", dict(enumerate(map(str.upper, texts))), model="trained")
    assert retriever.tokenizer("W1").input_ids != retriever.tokenizer("w1").input_ids
    query = torch.tensor(index.query_vectors(QUERIES[0].upper())[1])
    found = torch.cosine_similarity(query, torch.tensor(index.collection.shards[0].pooled).float())
    passages = reference.encode_document(texts, normalize_embeddings=True)
    expected = passages @ reference.encode_query(QUERIES[0], normalize_embeddings=True)
    assert found.numpy() == pytest.approx(expected, abs=1e-4)


def test_an_index_keeps_its_prompts_when_its_model_is_named_again(encoder):
    texts = {"a": "w1 w2", "b": "w3"}
    first = Index.build("index", texts, model="encoder", query_prompt="", passage_prompt="")
    assert answers(Index.build("index", texts, model="encoder")) == answers(first)
    assert answers(Index.build("other", texts, model="encoder")) != answers(first)


def test_vectors_that_overflow_are_never_stored(encoder, monkeypatch):
    texts = dict(enumerate(sentences(5)))
    expected = answers(Index.build("exact", texts, model="encoder"))
    encode_ids = Retriever.encode_ids

    def overflowing(retriever, queries=(), passages=(), bm25=None):
        encoded = encode_ids(retriever, queries, passages, bm25)
        if always or torch.is_autocast_enabled("cpu"):
            encoded[1].pooled[:1] = torch.nan
        return encoded

    monkeypatch.setattr(Retriever, "encode_ids", overflowing)
    always = False
    with torch.autocast("cpu"):
        Index.build("index", texts, model="encoder")
    assert answers(Index("index")) == expected
    always = True
    with pytest.raises(UserError, match="infinite or NaN"):
        Index.build("broken", texts, model="encoder")

    # What an earlier release stored is refused, and mended by the next update.
    with mock.patch.object(encoding, "_can_be_stored"), pytest.raises(UserError, match="damaged"):
        Index.build("broken", texts, model="encoder")
    always = False
    assert answers(Index.build("broken", texts)) == expected


def test_int8_scores_are_close_and_an_index_ignores_its_batches(encoder, four_threads):
    Path("corpus.txt").write_text("\n".join(sentences(60, 1, 2, 9)))
    Path("queries.txt").write_text("\n".join(QUERIES))
    files = {"model": "encoder", "corpus_file": "corpus.txt"}
    asking = {"queries_file": "queries.txt"}
    ways = {
        "exact": {},
        "alone": {"int8": True, "batch_size": 1},
        "together": {"int8": True, "num_threads": 3},
    }
    for name, way in ways.items():
        assert run_here(SEARCH, "index", index_dir=name, **files, **way) == 0
        assert run_here(SEARCH, "search", index_dir=name, output=f"{name}.trec", **asking) == 0
    reranking = {"run_file": "exact.trec", "output": "reranked.trec", "int8": True}
    assert run_here(SEARCH, "rerank", **files, **asking, **reranking) == 0

    exact, alone, together, reranked = (read_run(f"{n}.trec", "") for n in [*ways, "reranked"])
    assert alone == together
    for rough in (together, reranked):
        errors = [
            abs(rough[query][id] - exact[query][id]) for query in exact for id in exact[query]
        ]
        assert 1e-5 < max(errors) < 0.02
