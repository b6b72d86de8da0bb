import json
from pathlib import Path

import numpy as np
import pytest
from support.retrieval import new_retriever, passages_of
from support.scripts import COIL, import_script, real_data

from byolkit.core.data.randomness import mix
from byolkit.core.errors import UserError
from byolkit.jobs.coil.batches import GroupSampler
from byolkit.jobs.coil.bm25 import BM25
from byolkit.jobs.coil.layouts import read_groups
from byolkit.jobs.coil.training_data import load_training_data
from byolkit.metrics.ranking import ranked, ranking_metrics
from byolkit.readers.trec import read_qrels, read_run, write_run
from byolkit.retrieval.texts import read_corpus, read_queries, with_chosen_metadata

Options = import_script(COIL).Options
ROWS = [("w1 w2", "w1 w9 w9", "w3 w3"), ("w4", "w4 w8", "w1 w9 w9"), ("w5 w6", "w4 w8", "w7")]


def saved(name, content, encoding="utf-8"):
    Path(name).write_bytes(content.encode(encoding))
    return name


@pytest.fixture
def load(tiny_model):
    def loaded(**settings):
        options = Options(model_name_or_path=tiny_model(), max_passage_length=32, **settings)
        retriever = new_retriever(tiny_model(), max_passage_length=32)
        data = load_training_data(options, retriever)
        texts = list(data.collection.scan("text"))
        groups = {
            retriever.tokenizer.decode(query["tokens"], skip_special_tokens=True): tuple(
                [texts[row] for row in query[side]] for side in ("positives", "negatives")
            )
            for query in data.train.take(range(len(data.train)))
        }
        return data, groups, retriever

    return loaded


def ids(text):
    return [int(word[1:]) + 5 for word in text.split()]


LAYOUTS = {
    "triples.tsv": "".join("\t".join(row) + "\n" for row in ROWS),
    "triples.csv": "Negative;Query;Positive\r\n" + "".join(f"{n};{q};{p}\r\n" for q, p, n in ROWS),
    "tevatron.jsonl": "\n".join(
        json.dumps(
            {
                "query": q,
                "positive_passages": [{"title": p[:2], "text": p[3:]}],
                "negative_passages": [{"text": n}],
            }
        )
        for q, p, n in ROWS
    ),
    "coil.jsonl": "\n".join(
        json.dumps(
            {"qry": {"query": ids(q)}, "pos": [{"passage": ids(p)}], "neg": [{"passage": ids(n)}]}
        )
        for q, p, n in ROWS
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_groups(load, name):
    data, groups, _ = load(train_file=saved(name, LAYOUTS[name]), eval_file=name)
    assert groups == {query: ([positive], [negative]) for query, positive, negative in ROWS}
    assert len(data.collection) == 4  # identical texts are one passage


def test_triples_of_ids_beside_a_corpus(load):
    files = {
        "corpus_file": saved("c.tsv", "007\tw1 w2\n7\tw3 w4\n"),
        "queries_file": saved("q.tsv", "1\tw1 w5\n2\tw3 w6\n"),
        "train_file": saved("t.tsv", "1\t007\t7\n"),
        "eval_qrels_file": saved("e.txt", "2 0 7 1\n"),
    }
    assert load(**files)[1] == {"w1 w5": (["w1 w2"], ["w3 w4"])}


def test_negatives_come_from_bm25_or_a_run_and_are_never_positives_or_their_copies(load):
    files = {
        "corpus_file": saved("c.tsv", "a\tw1 w2\nb\tw1 w2\nc\tw1 w3\nd\tw2 w4\ne\tw9 w9\n"),
        "queries_file": saved("q.tsv", "q\tw1 w2\nheld\tw9 w8\n"),
        "qrels_file": saved("train.txt", "q 0 a 1\nq 0 c 2\nq 0 d 0\n"),
        "eval_qrels_file": saved("dev.txt", "held 0 e 1\n"),
    }
    data, groups, _ = load(**files)
    assert groups == {"w1 w2": (["w1 w2", "w1 w3"], ["w2 w4"])}
    run = saved("run.trec", "q Q0 a 1 9 x\nq Q0 b 2 8 x\nq Q0 e 3 7 x\n")
    assert load(**files, negatives_file=run)[1]["w1 w2"][1] == ["w9 w9"]

    sampler = GroupSampler(data.collection, 4)
    keys = sampler.draw(data.train.take([0] * 20), mix(np.arange(20))).keys
    assert set(keys.passages[::4]) == set(keys.positives[0])
    assert set(keys.passages[1::4]) == set(data.collection.column("key", [3]))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '{"_id": 7, "title": "T", "text": "x y"}', [("7", "T x y")]),
        ("a.jsonl", '{"id": "007", "contents": "NA"}', [("007", "NA")]),
        ("a.tsv", '007\t"Hi" there.\n8\tnull\n', [("007", '"Hi" there.'), ("8", "null")]),
        ("a.txt", "d1\tOne text.\nd2\tTwo.\n", [("d1", "One text."), ("d2", "Two.")]),
        (
            "a.csv",
            "title,text\nMy title,x y\nOther one,z\n",
            [("1", "My title x y"), ("2", "Other one z")],
        ),
        ("a.csv", "text\nOne text.\nTwo.\n", [("1", "One text."), ("2", "Two.")]),
        ("a.csv", "name,text\nAnn,One text.\nBo,Two.\n", [("1", "One text."), ("2", "Two.")]),
        ("a.csv", "card number,message\n4111,My card is lost.\n", [("1", "My card is lost.")]),
        ("a.csv", "card number,Nachricht\n41 11,Karte ist weg.\n", [("1", "Karte ist weg.")]),
        ("a.csv", "api_key,ticket_id,text\nk9,T-1,Lost it.\n", [("T-1", "Lost it.")]),
        ("a.csv", "id,message,label\n7,My card is lost.,a\n", [("7", "My card is lost.")]),
        ("a.csv", "ticket_id,created,body\nT-1,2024-01-02,Lost it.\n", [("T-1", "Lost it.")]),
        ("a.csv", "text,label\nMy card is lost.,a\n", [("1", "My card is lost.")]),
        ("a.csv", "message,label\nMy card is lost.,a\n", [("1", "My card is lost.")]),
        ("a.jsonl", '{"title": "T", "text": "x y"}', [("1", "T x y")]),
        ("a.txt", "One text.\n\nTwo.\n", [("1", "One text."), ("3", "Two.")]),
        (
            "a.csv",
            "Question;Answer\nWhy?;So.\nHow?;So.\nWho?;Me.\n",
            [("a1", "So."), ("a2", "Me.")],
        ),
        ("a.csv", "question,answer\nWhy?,So.\n,And so.\n", [("a1", "So."), ("a2", "And so.")]),
        ("a.csv", "Why is it?,Because.\nWho is it?,Me.\n", [("a1", "Because."), ("a2", "Me.")]),
    ],
)
def test_corpus_layouts(name, content, expected):
    assert passages_of(saved(name, content)) == expected


@pytest.mark.parametrize(
    "content",
    [
        "q1 0 007 2\nq1 0 b 0\n",
        "q1\t0\t007\t2\r\n\r\nq1\t0\tb\t0\r\n",
        "query-id\tcorpus-id\tscore\nq1\t007\t2\nq1\tb\t0\n",
        "My judgments\nScore;QID;DocID\n2,0;q1;007\n0;q1;b\n",
        "q1,007,2\nq1,b,0\n",
    ],
)
def test_qrels_layouts(content):
    assert read_qrels(saved("qrels.txt", content, "utf-16"), "--f") == {"q1": {"007": 2, "b": 0}}


@pytest.mark.parametrize(
    ("reader", "content", "expected"),
    [
        (read_qrels, "q 0 a 1\nq 0 b\n", "line 2: expected `query 0 passage grade`"),
        (read_qrels, "q 0 a 1\nq 0 a 2\n", "line 2: q and a have two grades"),
        (read_qrels, "q 0 a high\nq 0 b 1\n", "line 1: 'high' is not a number"),
        (read_qrels, "qid\tpid\tscore\nq\ta\t1\nTotal\t\t1\n", "line 3: '' cannot be an id"),
        (read_run, "q Q0 a b 1 2.0 x\nq Q0 c 2 1.0 x\n", "line 1: expected"),
        (read_qrels, "", "holds no judgments"),
        (read_run, "q Q0 a 1 2.0 x\nq Q0 a 2 1.0 x\n", "line 2: a is ranked twice"),
        (read_run, "q Q0 a 1 2.0 x\nq Q0 b 2 high x\n", "line 2: 'high' is not a number"),
        (read_run, "q a 7\nq b 9\nq c 8\n", "cannot tell whether the third field is a rank"),
        (read_queries, "1\tOne thing?\n1\tAnother?\n", "line 2: another query has the id 1"),
        (read_queries, "1\tOne thing?\n2 b\tAnother?\n", "line 2: '2 b' cannot be an id"),
    ],
)
def test_a_fault_names_its_line(reader, content, expected):
    with pytest.raises(UserError, match=expected):
        reader(saved("a.txt", content), "--f")


@pytest.mark.parametrize(
    "content",
    [
        "q a 1\nq b 2\nq c 3\n",
        "q b 2\nq a 1\nq c 3\n",
        "q a 17\nq b 9\nq c 2\n",
        "q b 0.5\nq a 2.5\nq c 0\n",
        "qid docid score\nq c 1\nq b 2\nq a 3\n",
        '"qid","docid","rank"\n"q","c",3\n"q","b",2\n"q","a",1\n',
    ],
)
def test_a_third_field_is_a_rank_or_a_score(content):
    assert ranked(read_run(saved("run.txt", content), "--f")["q"]) == ["a", "b", "c"]


def test_a_quote_in_an_id_stays():
    write_run(Path("run"), [('q"', {'"a': 2.0, '5"': 1.0})])
    assert read_run("run", "--f") == {'q"': {'"a': 2.0, '5"': 1.0}}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "query,passage,label\nw1,w3,0\nw1,w2,1\nw1,w4,0.0\n"),
        ("a.csv", "query,positive,negative_1,negative_2\nw1,w2,w3,w4\n"),
        ("a.jsonl", '{"query": "w1", "positive": "w2", "negatives": ["w3", "w4"]}'),
    ],
)
def test_negatives_in_a_table_are_negatives(load, name, content):
    assert load(train_file=saved(name, content))[1] == {"w1": (["w2"], ["w3", "w4"])}


def test_a_query_in_the_corpus_does_not_find_itself(load):
    files = {
        "corpus_file": saved("corpus.tsv", "q\tw1 w2\na\tw1 w3\nb\tw2 w4 w5 w6\n"),
        "queries_file": saved("queries.tsv", "q\tw1 w2\n"),
        "qrels_file": saved("qrels.txt", "q 0 a 1\n"),
    }
    data, groups, _ = load(**files)
    assert data.held_out.bm25_metrics["bm25_ndcg@10"] == 1
    assert groups["w1 w2"][1] == ["w2 w4 w5 w6"]


def test_a_written_run_is_read_back_in_trec_evals_order():
    run = {"q": {"a": 1.5, "b": 1.5, "c": 20.000002}}
    write_run(Path("run.trec"), run.items())
    assert read_run("run.trec", "--f") == run
    assert [line.split()[2:4] for line in Path("run.trec").read_text().splitlines()] == [
        ["c", "1"],
        ["b", "2"],
        ["a", "3"],
    ]


def test_ndcg_equals_scikit_learns_with_grades():
    from sklearn.metrics import ndcg_score

    rng = np.random.default_rng(0)
    scores, grades = rng.normal(size=(5, 30)), rng.integers(0, 4, (5, 30))
    run, qrels = (
        {str(q): {str(p): v for p, v in enumerate(row)} for q, row in enumerate(t)}
        for t in (scores, grades)
    )
    assert ranking_metrics(run, qrels)["ndcg@10"] == pytest.approx(ndcg_score(grades, scores, k=10))


def test_metrics_equal_trec_evals_own_output():
    formats = real_data("formats")
    run, qrels = (
        read_run(str(formats / "trec-run.txt"), ""),
        read_qrels(str(formats / "trec-qrels.txt"), ""),
    )
    lines = (line.split() for line in (formats / "trec-eval-output.txt").read_text().splitlines())
    theirs = {(name, query): value for name, query, value in lines}
    for query in [*run, "all"]:
        ours = ranking_metrics(run if query == "all" else {query: run[query]}, qrels)
        for own, name in {
            "ndcg@10": "ndcg_cut_10",
            "recall@10": "recall_10",
            "recall@100": "recall_100",
        }.items():
            assert f"{ours[own]:.4f}" == theirs[name, query]
        if query != "all":
            reciprocal_rank = float(theirs["recip_rank", query])
            assert ours["mrr@10"] == pytest.approx(
                reciprocal_rank * (reciprocal_rank >= 0.1), abs=1e-4
            )


def test_the_public_samples_are_read_as_they_are():
    formats = real_data("formats")
    assert len(passages_of(formats / "msmarco-collection.tsv")) == 89
    assert len(read_queries(str(formats / "msmarco-queries.tsv"))) == 100
    assert sum(map(len, read_qrels(str(formats / "msmarco-qrels.txt"), "").values())) == 105
    for name, rows, negatives in [
        ("msmarco-triples.tsv", 100, 1),
        ("tevatron-train.jsonl", 20, 7),
        ("coil-train.jsonl", 20, 7),
    ]:
        assert [len(found) for _, _, found in read_groups([formats / name], str)] == [
            negatives
        ] * rows


def test_bm25_has_its_known_score_on_scifact():
    scifact = real_data("scifact")
    names, texts = zip(*passages_of(scifact / "corpus.jsonl"), strict=True)
    queries, qrels = (
        read_queries(str(scifact / "queries.jsonl")),
        read_qrels(str(scifact / "qrels/test.tsv"), ""),
    )
    bm25 = BM25(texts)
    run = {
        q: {names[row]: score for row, score in zip(*bm25.search(queries[q], 10), strict=True)}
        for q in qrels
    }
    assert ranking_metrics(run, qrels)["ndcg@10"] == pytest.approx(0.662, abs=0.002)


def test_metrics_equal_pytrec_evals_with_grades_and_ties():
    import pytrec_eval

    rng = np.random.default_rng(0)
    run = {f"q{q}": {f"d{p}": float(rng.integers(9)) for p in range(120)} for q in range(9)}
    qrels = {q: {f"d{p}": int(rng.integers(3)) for p in rng.choice(150, 9)} for q in run}
    theirs = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recall.100"}).evaluate(run)
    for own, name in {"ndcg@10": "ndcg_cut_10", "recall@100": "recall_100"}.items():
        assert ranking_metrics(run, qrels)[own] == pytest.approx(
            np.mean([q[name] for q in theirs.values()])
        )


def test_flags_overrule_the_guessed_columns(load):
    file = saved("a.csv", "question,answer,asked,told\nw1,w2,w3,w4\n")
    assert load(train_file=file, query_column="asked", text_column=("told",))[1] == {
        "w3": (["w4"], [])
    }


def test_several_text_columns_are_joined_and_a_title_comes_once():
    file = saved("a.csv", "id,title,subject,body\n7,Cards,Lost it,Please block it.\n")
    for columns, text in [
        (("subject", "body"), "Cards Lost it\nPlease block it."),
        (("title", "body"), "Cards\nPlease block it."),
    ]:
        assert [passage[:2] for passage in read_corpus(file, None, columns)] == [("7", text)]


def test_a_numbered_text_column_does_not_make_the_first_column_the_id():
    file = saved("a.csv", "card number,team,message\n4111,red,My card is lost.\n")
    assert [passage.id for passage in read_corpus(file, None, "3")] == ["1"]


def test_private_columns_are_stored_only_when_they_are_named(capsys):
    header = "id,text,year,card type,Card Number,E-Mail,customer_name,api_key,passport no"
    file = saved("a.csv", f"{header}\n7,Lost it.,2024,debit,4111,a@b.org,Ann,k9,X1\n")

    def metadata(*columns):
        [passage] = with_chosen_metadata(read_corpus(file), columns)
        return passage.metadata

    assert metadata() == {"year": "2024", "card type": "debit"}
    assert "look private: Card Number, E-Mail" in capsys.readouterr().out
    assert metadata("e-mail") == {"E-Mail": "a@b.org"}
    assert metadata("none") == {}
    with pytest.raises(UserError, match="Did you mean year"):
        metadata("yaer")
